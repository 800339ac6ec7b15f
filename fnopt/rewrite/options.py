"""The options of the standard pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fnopt.context import names
from fnopt.errors import UsageError, listing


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

    @classmethod
    def parse(cls, given: Mapping[str, Any], rule_names: Collection[str]) -> Options:
        known = [field.name for field in dataclasses.fields(cls)]
        options = {key.replace("-", "_"): value for key, value in given.items()}
        if unknown := [key for key in options if key not in known]:
            raise UsageError(f"the pass has no option {listing(unknown)}; it has {listing(known)}")
        skip, only = (_rule_names(key, options.pop(key, ())) for key in ("skip", "only"))
        if unknown := sorted((skip | only).difference(rule_names)):
            raise UsageError(f"there is no rule {listing(unknown)}; the rules are {', '.join(sorted(rule_names))}")
        for key, value in options.items():
            if value not in (True, False):
                raise UsageError(f"the option {key!r} is true or false, not {value!r}")
        return cls(skip, only, **options)

    def allows(self, rule_name: str) -> bool:
        return rule_name not in self.skip and (rule_name in self.only or not self.only)


def _rule_names(key: str, given: Any) -> frozenset[str]:
    if not isinstance(given, Collection) or not all(isinstance(entry, str) for entry in given):
        raise UsageError(f"the option {key!r} takes the names of rules, not {given!r}")
    return frozenset(name.strip() for entry in names(given) for name in entry.split(","))
