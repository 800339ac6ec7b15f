"""Finding the padded positions of an input, at which the user has promised to read no result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np


def masks_in(feed: Mapping[str, Any]) -> list[np.ndarray]:
    """Return the inputs that look like masks of the shape [batch, length], with True at the real positions."""
    found = []
    for name, value in feed.items():
        is_named = "mask" in name.lower()
        if not (isinstance(value, np.ndarray) and value.ndim == 2 and value.size):
            continue
        if value.dtype.kind not in ("biuf" if is_named else "biu") or not np.isin(value, (0, 1)).all():
            continue
        mask = value.astype(bool)
        if is_named and "pad" in name.lower() and not mask[:, 0].any():  # PyTorch's masks are True at the padding
            mask = ~mask
        if mask.any() and (is_named or _is_right_padded(mask) or _is_left_padded(mask)):
            found.append(mask)
    return found


def positions_that_count(masks: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of an output's shape that is False where every mask that fits the output says padding."""
    for axis in (2, 1) if len(shape) == 4 else (1,):  # the heads of attention come before the positions
        if fitting := [mask for mask in masks if len(shape) > axis and mask.shape == (shape[0], shape[axis])]:
            others = [each for each in range(1, len(shape)) if each != axis]
            return np.broadcast_to(np.expand_dims(np.any(fitting, axis=0), others), shape)
    return np.broadcast_to(True, shape)


def _is_right_padded(mask: np.ndarray) -> bool:
    return bool(mask[:, 0].all() and (mask[:, 1:] <= mask[:, :-1]).all())


def _is_left_padded(mask: np.ndarray) -> bool:
    """The segment ids of sentence pairs look the same, except that they have no row of ones."""
    return _is_right_padded(mask[:, ::-1]) and bool(mask.all(axis=1).any())
