"""Checking the options that a user gives to a pass."""

from __future__ import annotations

import dataclasses
import re
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, TypeVar

from fnopt.errors import UsageError, listing

_Options = TypeVar("_Options")
_DESCRIPTIONS: dict[Any, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    type(None): "null",
    frozenset[str]: "a list of names",
}


def as_keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with underscores in place of the dashes in their keys."""
    return {key.replace("-", "_"): value for key, value in options.items()}


def check_options(options: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    """Return the options as keywords, or raise UsageError if one of them is not among the `known` names."""
    keywords, names = as_keywords(options), list(known)
    if unknown := [key for key in keywords if key not in names]:
        raise UsageError(f"the pass has no option {listing(unknown)}; it has {', '.join(map(repr, names)) or 'none'}")
    return keywords


def parse_options(options: Mapping[str, Any], schema: type[_Options]) -> _Options:
    """Fill the dataclass `schema` with the options, or raise UsageError for a wrong name or type.

    It checks fields of the types bool, int, float, str, `Literal[...]` and `frozenset[str]`, and unions of these.
    """
    fields = dataclasses.fields(schema)  # type: ignore[arg-type]
    keywords = check_options(options, [field.name for field in fields])
    if missing := [field.name for field in fields if field.name not in keywords and _is_required(field)]:
        raise UsageError(f"the pass needs the option {listing(missing)}")
    hints = typing.get_type_hints(schema) if keywords else {}
    return schema(**{key: parse_option(key, value, hints[key]) for key, value in keywords.items()})


def parse_option(key: str, value: Any, annotation: Any) -> Any:
    """Return one option's value as the annotated type. A list of names may be a string with commas."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    wanted = []
    for kind in typing.get_args(annotation) if is_union else [annotation]:
        if typing.get_origin(kind) is Literal:
            if value in typing.get_args(kind):
                return value
            wanted.append(f"one of {listing(typing.get_args(kind))}")
        elif kind not in _DESCRIPTIONS or type(value) is kind:
            return value
        elif kind in (bool, float) and isinstance(value, int | float) and (kind is float or value in (0, 1)):
            return kind(value)
        elif kind == frozenset[str] and isinstance(value, Collection) and all(isinstance(each, str) for each in value):
            entries = [value] if isinstance(value, str) else value
            return frozenset(name.strip() for entry in entries for name in entry.split(","))
        else:
            wanted.append(_DESCRIPTIONS[kind])
    raise UsageError(f"the option {key!r} is {', or '.join(wanted)}, not {value!r}")


def parse_size(text: str, origin: str) -> int:
    """Parse a size such as 500MB or 20GiB into bytes. `origin` names the setting in an error."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise UsageError(f"{origin} is {text!r}, which is no size: write it as in 500MB or 20GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
