"""What `fnopt run` does around a run: making up inputs, and saving what came out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fnopt.errors import InputError, RunError
from fnopt.jobs.compiled import CompiledExecutable
from fnopt.model.atomic import Transaction
from fnopt.model.save import failing_to_write
from fnopt.runtime.archives import write_arrays

if TYPE_CHECKING:
    from fnopt.model.weights import Array


def accepted_feed(executable: CompiledExecutable, *, realistic: bool) -> dict[str, Any]:
    """Return the first generated inputs on which the model runs. They are small, unless `realistic` is set."""
    # A cached model on given inputs needs no onnx.
    from fnopt.verify.inputs.ordinary import TOO_LARGE, sample_feeds

    reason = TOO_LARGE
    for group in sample_feeds(executable.model, realistic=realistic):
        try:
            executable.run(None, group[0])
        except RunError as error:
            reason = str(error)
        else:
            return group[0]
    raise InputError(f"the model runs on no generated input: {reason}; give some with --inputs")


def shapes_of(executable: CompiledExecutable, feed: Mapping[str, Any]) -> dict[str, list[int]]:
    arrays = {name or executable.get_inputs()[0].name: value for name, value in feed.items()}
    return {name: list(value.shape) for name, value in arrays.items() if isinstance(value, np.ndarray)}


def named_arrays(executable: CompiledExecutable, outputs: list[Any]) -> dict[str, Array]:
    """Flatten outputs into arrays by name. A member of a sequence or map is `NAME/0` or `NAME/key`."""
    names = [arg.name for arg in executable.get_outputs()]
    return dict(pair for name, value in zip(names, outputs, strict=True) for pair in _flattened(name, value))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, list | dict):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{name}/{key}", member)
    elif value is not None:
        yield name, np.asarray(value)


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            write_arrays(file, arrays)

    save_atomically(path, write)


def save_atomically(path: Path, write: Callable[[Path], None]) -> None:
    with failing_to_write(path), contextlib.closing(Transaction(path)) as transaction:
        transaction.commit(transaction.draft(write))
