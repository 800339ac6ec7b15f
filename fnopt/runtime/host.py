"""Operators written in Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np

Bounds: TypeAlias = Mapping[int, Mapping[int, int]]
"""The largest size that each axis of each output may have, by the output's index and then by the axis."""
Operator: TypeAlias = tuple[str, str]


@dataclass(frozen=True)
class TensorSpec:
    """The type and shape of an input or output of a host kernel."""

    dtype: Any
    """A NumPy type, or None if it is not known."""
    shape: Sequence[Any] | None
    """While compiling, a dynamic size is a symbol that takes +, -, * and //. None is one that depends on the data."""
    value: np.ndarray | None = None
    """The data of one of the kernel's `constant_inputs`."""


class HostKernel:
    """Subclass it, set `domain` and `op_type`, and write `run`. One instance serves all nodes, from any thread.

    Each method gets the node's attributes as keywords, and None for an optional input that is left out.
    """

    domain: str = ""
    op_type: str = ""
    constant_inputs: Sequence[int] = ()
    """The places of the inputs that must be known at compile time. `outputs` can see their values."""

    def run(self, *inputs: Any, **attributes: Any) -> Any:
        """Compute an array, or a tuple of arrays, from read-only arrays."""
        raise NotImplementedError

    def outputs(self, *inputs: Any, **attributes: Any) -> TensorSpec | Sequence[TensorSpec]:
        """Declare the outputs, given a TensorSpec for each input. By default there is one, like the first input."""
        first: TensorSpec = inputs[0]
        return first

    def bounds(self, **attributes: Any) -> Bounds:
        """Limit the sizes that depend on the data. By default there is no limit."""
        return {}

    def cache_key(self) -> str | None:
        """Return a string for all that the results depend on besides the code. With None, nothing is cached."""
        return None


def host_kernel(
    domain: str,
    op_type: str,
    *,
    outputs: Callable[..., TensorSpec | Sequence[TensorSpec]] | None = None,
    bounds: Callable[..., Bounds] | None = None,
    constant_inputs: Sequence[int] = (),
    cache_key: str | None = None,
) -> Callable[[Callable[..., Any]], HostKernel]:
    """Make a HostKernel of the function that follows, which becomes its `run`."""

    def make(run: Callable[..., Any]) -> HostKernel:
        functions: dict[str, Any] = {"run": run, "outputs": outputs, "bounds": bounds, "cache_key": lambda: cache_key}
        methods = {name: staticmethod(function) for name, function in functions.items() if function}
        members = {"domain": domain, "op_type": op_type, "constant_inputs": tuple(constant_inputs), **methods}
        kernel: HostKernel = type(op_type, (HostKernel,), members)()
        return kernel

    return make
