"""The interface of a runtime other than ONNX Runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import numpy as np

DEFAULT_RUNTIME, AUTO, FULL_PRECISION = "onnxruntime", "auto", "float32"

RunFunction: TypeAlias = "Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]"


class Runtime(ABC):
    """Runs ONNX graphs. fnopt chooses the nodes that it gets, checks its results and times it."""

    name: str

    @abstractmethod
    def open(self, model: Path, precision: str, threads: int | None) -> RunFunction:
        """Load an ONNX file, which is deleted afterwards, or raise any exception to refuse it.

        Return a function from the graph's inputs to its outputs, in order, that any thread may call. It must not change
        its arguments or reuse its results. `precision` is "float32", which forbids computing in fewer bits than the
        graph says, or one of `lower_precisions`. `threads` is None if the caller has no wish.
        """

    def lower_precisions(self) -> Sequence[str]:
        """Name the faster and less exact modes of this machine, the fastest first. A quality budget decides on them."""
        return ()

    def cache_key(self) -> object:
        """Return what the results depend on beyond the code and the CPU, such as the version of a driver."""
        return ""
