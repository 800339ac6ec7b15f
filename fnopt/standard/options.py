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
            raise UsageError(f"the pass 'standard' has no option {listing(unknown)}; it has {listing(known)}")
        skip = frozenset(name.strip() for entry in names(options.pop("skip", ())) for name in entry.split(","))
        if unknown := sorted(skip.difference(rule_names)):
            raise UsageError(f"there is no rule {listing(unknown)}; the rules are {', '.join(sorted(rule_names))}")
        for key, value in options.items():
            if value not in (True, False):
                raise UsageError(f"the option {key!r} is true or false, not {value!r}")
        return cls(skip, **options)
