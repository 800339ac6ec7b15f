"""The options that every pass made of rules takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fnopt.errors import UsageError, listing
from fnopt.options import parse_options, parse_size


@dataclass(frozen=True)
class Options:
    skip: frozenset[str] = frozenset()
    """Rules not to apply."""
    only: frozenset[str] = frozenset()
    """If there are any, the only rules to apply."""
    keep_functions: bool = False
    nonempty: bool = False
    """The caller's promise that no dynamic dimension of an input is ever zero."""
    trust_names: bool = False
    """The caller's promise that the inputs' dimensions of one name are always of one size."""
    exact: bool = False
    """Forbids the rules that change rounding."""
    requantize: bool = False
    """Allows changes in rounding before a quantizer, which can move an activation by a whole step."""
    max_growth: int | str | None = None
    """The bytes that new constants may add to the model, as a number or as in "10MB"."""
    trust_value_info: bool = False
    """The caller's promise that the declared shapes of unknown operators' outputs are right."""
    value_info: bool = True
    """Whether to declare the type and shape of every tensor."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], rule_names: Collection[str]) -> Options:
        options = parse_options(given, cls)
        if unknown := sorted((options.skip | options.only).difference(rule_names)):
            raise UsageError(f"there is no rule {listing(unknown)}; the rules are {', '.join(sorted(rule_names))}")
        return options

    @property
    def allowed_growth(self) -> int | None:
        return None if self.max_growth is None else parse_size(str(self.max_growth), "the option 'max_growth'")

    def allows(self, rule_name: str) -> bool:
        return rule_name not in self.skip and (rule_name in self.only or not self.only)
