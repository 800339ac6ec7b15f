"""Kernels for sequences (as lists), optionals (as their element or None) and maps (as dicts)."""

from __future__ import annotations

from typing import Any

import numpy as np

from fnopt.kernels.layout import split
from fnopt.kernels.table import KERNELS, kernel
from fnopt.model.weights import Array

KERNELS.update(
    Identity=lambda value: (value,),
    Optional=lambda value=None, type=None: (value,),
    OptionalHasElement=lambda value=None: value is not None,
    SequenceConstruct=lambda *tensors: (list(tensors),),
    SequenceEmpty=lambda dtype=None: ([],),
    SequenceAt=lambda sequence, position: sequence[position.item()],
    SequenceLength=lambda sequence: np.int64(len(sequence)),
    ConcatFromSequence=lambda sequence, axis, new_axis: (np.stack if new_axis else np.concatenate)(sequence, axis),
)


@kernel("OptionalGetElement")
def optional_element(value: Any) -> tuple[Any]:
    if value is None:
        raise ValueError("the optional is empty")
    return (value,)


@kernel("SequenceInsert")
def insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> tuple[list[Array]]:
    place = len(sequence) if position is None else position.item()
    if abs(place) > len(sequence):
        raise IndexError(f"a sequence of {len(sequence)} has no position {place}")
    return ([*sequence[:place], tensor, *sequence[place:]],)


@kernel("SequenceErase")
def erase(sequence: list[Array], position: Array | None = None) -> tuple[list[Array]]:
    rest = list(sequence)
    del rest[-1 if position is None else position.item()]
    return (rest,)


@kernel("SplitToSequence")
def split_to_sequence(data: Array, sizes: Array | None = None, *, axis: int, keepdims: int) -> tuple[list[Array]]:
    if sizes is not None and sizes.ndim:
        return (list(split(data, sizes, output_count=sizes.size, axis=axis)),)
    each = 1 if sizes is None else sizes.item()
    parts = np.split(data, range(each, data.shape[axis], each), axis) if data.shape[axis] else []
    return (parts if keepdims or sizes is not None else [part.squeeze(axis) for part in parts],)
