"""One node's use of a host kernel: what it declares while compiling, and the checks on each result."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt import metrics
from fnopt.errors import CompileError, summary
from fnopt.graph.dims import Dim, Expr
from fnopt.graph.inference.table import Fact
from fnopt.graph.nodes import ABSENT, Node
from fnopt.graph.sizes import Sizes
from fnopt.runtime.host import HostKernel, Operator, TensorSpec
from fnopt.runtime.values import constant_array, read_only

_Layout = tuple[np.dtype[Any], tuple[int, ...]] | None


class HostCalls(dict[Node, "HostCall"]):
    """The calls of host kernels in one working graph, by node. Each is made when inference reaches its node."""

    def __init__(self, kernels: Mapping[Operator, HostKernel], sizes: Sizes) -> None:
        self._kernels, self._sizes = kernels, sizes

    def declare(self, node: Node) -> list[Fact]:
        kernel = self._kernels.get((node.domain, node.op_type))
        if kernel is None:
            return []
        if node not in self:
            self[node] = HostCall(kernel, node, _constant_inputs(node, kernel))
        return self[node].facts(self._sizes)

    def declare_if_ready(self, node: Node) -> list[Fact]:
        """Do as `declare` does, but allow for a constant input that a pass has yet to fold."""
        try:
            return self.declare(node)
        except CompileError:
            return []


class HostCall:
    def __init__(self, kernel: HostKernel, node: Node, constants: Mapping[int, Any]) -> None:
        if node.bodies:
            raise CompileError(f"{node.describe()} has a subgraph, which a host kernel cannot take")
        self._kernel, self._node, self._constants = kernel, node, constants
        self._operator = node.full_op_type
        defaults = node.signature.defaults if node.signature else {}
        self._attributes = defaults | {attribute.name: _plain(attribute) for attribute in node.attributes}
        self._expected = functools.lru_cache(maxsize=256)(self._declare_for)
        try:
            self._bounds = kernel.bounds(**self._attributes)
        except Exception as error:
            raise CompileError(
                f"the host kernel of {node.describe()} failed to give its bounds: {summary(error)}"
            ) from error

    def facts(self, sizes: Sizes) -> list[Fact]:
        """Return the types and symbolic shapes that the kernel declares for the outputs."""
        node = self._node
        specs = [
            None if v is ABSENT else TensorSpec(v.dtype and v.dtype.numpy(), v.shape, self._constants.get(index))
            for index, v in enumerate(node.inputs)
        ]

        def fact(index: int, spec: TensorSpec) -> Fact:
            def dim(axis: int, size: Any) -> Dim:
                if size is None:
                    return sizes.unknown(node.outputs[index], axis)
                return size if isinstance(size, Expr) else operator.index(size)

            dtype = None if spec.dtype is None else ir.DataType.from_numpy(np.dtype(spec.dtype))
            return dtype, None if spec.shape is None else tuple(dim(*pair) for pair in enumerate(spec.shape))

        try:
            return [fact(*pair) for pair in enumerate(self._declare(specs))]
        except Exception as error:
            raise CompileError(
                f"the host kernel of {node.describe()} failed to declare its outputs: {summary(error)}"
            ) from error

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        start = time.perf_counter()
        try:
            returned = self._kernel.run(*map(read_only, inputs), **self._attributes)
        finally:
            metrics.HOST_KERNEL_SECONDS.add(time.perf_counter() - start, self._operator)
            metrics.HOST_KERNEL_CALLS.add(1, self._operator)
        count = len(self._node.outputs)
        results = returned if isinstance(returned, tuple | list) else () if returned is None else (returned,)
        if len(results) < count:
            raise ValueError(f"its host kernel returned {len(results)} of {count} outputs")
        expected = self._expected(tuple((a.dtype, a.shape) if isinstance(a, np.ndarray) else None for a in inputs))
        return [
            self._checked(index, result, spec)
            for index, (result, spec) in enumerate(zip(results, expected, strict=False))
        ]

    def _declare(self, specs: Sequence[TensorSpec | None]) -> Sequence[TensorSpec]:
        count = len(self._node.outputs)
        declared = self._kernel.outputs(*specs, **self._attributes) if count else ()
        declared = [declared] if isinstance(declared, TensorSpec) else list(declared)
        if len(declared) < count:
            raise ValueError(f"it declares {len(declared)} outputs, and the node has {count}")
        return declared[:count]

    def _declare_for(self, layouts: tuple[_Layout, ...]) -> Sequence[TensorSpec]:
        return self._declare(
            [layout and TensorSpec(*layout, self._constants.get(i)) for i, layout in enumerate(layouts)]
        )

    def _checked(self, index: int, result: Any, spec: TensorSpec) -> np.ndarray:
        if not isinstance(result, np.ndarray | np.generic):
            raise TypeError(f"its host kernel returned a {type(result).__name__} for output {index}, not an array")
        array = np.asarray(result, object) if result.dtype.kind == "U" else np.asarray(result)
        if spec.dtype is not None and array.dtype != (object if spec.dtype is str else spec.dtype):
            raise TypeError(
                f"its host kernel returned {array.dtype} for output {index}, but declares {np.dtype(spec.dtype)}"
            )
        if spec.shape is not None and (
            len(spec.shape) != array.ndim
            or any(d not in (None, n) for d, n in zip(spec.shape, array.shape, strict=True))
        ):
            raise ValueError(
                f"its host kernel returned the shape {array.shape} for output {index}, but declares {tuple(spec.shape)}"
            )
        for axis, bound in self._bounds.get(index, {}).items():
            if array.shape[axis] > bound:
                raise ValueError(
                    f"its host kernel returned the size {array.shape[axis]} on axis {axis} of output {index}, "
                    f"past its bound of {bound}"
                )
        return np.asarray(read_only(array))  # the kernel may have kept it


def _constant_inputs(node: Node, kernel: HostKernel) -> dict[int, Any]:
    constants = {}
    for index in kernel.constant_inputs:
        if (value := node.input(index)).tensor is not None:
            constants[index] = constant_array(value.tensor)
        elif value is not ABSENT:
            raise CompileError(f"the host kernel of {node.describe()} needs its input {value.name!r} to be a constant")
    return constants


def _plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return read_only(attribute.value.numpy())
    return (
        [read_only(t.numpy()) for t in attribute.value]
        if attribute.type == ir.AttributeType.TENSORS
        else attribute.value
    )
