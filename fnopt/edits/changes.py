"""The edits that a caller asks for. This module imports no onnx, since the cache may have the answer."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from fnopt.context import names
from fnopt.errors import UsageError

InputShape: TypeAlias = Sequence[int | str | None]
"""None or -1 leaves a dimension as it is, and a string names a dynamic one."""


class Edits(TypedDict, total=False):
    """The keywords that edit a model. docs/edits.md describes them."""

    input_shapes: Mapping[str, InputShape] | None
    dims: Mapping[str, int] | None
    outputs: Sequence[str] | None
    start_at: Sequence[str]
    set_inputs: Mapping[str, Any] | None
    drop_unused_inputs: bool
    rename: Mapping[str, str] | None
    freeze_defaults: bool


@dataclass(frozen=True)
class Changes:
    """The user's edits, which apply before any pass."""

    input_shapes: Mapping[str, InputShape] = field(default_factory=dict)
    """By input. The name "" stands for the only input."""
    dims: Mapping[str, int] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    start_at: Sequence[str] = ()
    set_inputs: Mapping[str, Any] = field(default_factory=dict)
    drop_unused_inputs: bool = False
    rename: Mapping[str, str] = field(default_factory=dict)
    freeze_defaults: bool = False
    opset: int | None = None
    exact_opset: bool = False

    @classmethod
    def of(cls, edits: Edits, opset: int | None = None, *, exact_opset: bool = False) -> Changes:
        """Check the keywords, and read the files that `set_inputs` names."""
        if unknown := [key for key in edits if key not in Edits.__annotations__]:
            raise UsageError(f"there is no keyword {unknown[0]!r}")
        given: dict[str, Any] = {key: value for key, value in edits.items() if value is not None}
        for key in given.keys() & {"input_shapes", "dims", "set_inputs", "rename"}:
            if not isinstance(given[key], Mapping):
                raise UsageError(f"{key} must be a dict by name, not {given[key]!r}")
        given |= {key: names(given[key]) for key in given.keys() & {"outputs", "start_at"}}
        given["set_inputs"] = {name: _loaded(value) for name, value in given.get("set_inputs", {}).items()}
        return cls(**given, opset=opset, exact_opset=exact_opset)


def _loaded(value: Any) -> Any:
    if not isinstance(value, os.PathLike):
        return value
    from fnopt.runtime.archives import read_arrays  # a cache hit does without NumPy

    if isinstance(array := read_arrays(Path(value)), dict):
        raise UsageError(f"{os.fspath(value)}: an input's value must be in an .npy file, and this is an archive")
    return array
