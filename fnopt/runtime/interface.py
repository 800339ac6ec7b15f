"""A model's inputs and outputs, and checking a run's arguments against them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fnopt.errors import InputError, listing
from fnopt.graph.nodes import Graph
from fnopt.model.stowage import declared_type
from fnopt.runtime.values import read_only


@dataclass(frozen=True)
class NodeArg:
    """An input or output, described as ONNX Runtime does it."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, value: ir.Value) -> NodeArg:
        dims = [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape or ()]
        return cls(
            value.name or "", type_name(declared_type(value)), dims if isinstance(value.type, ir.TensorType) else []
        )


class Interface:
    def __init__(self, graph: Graph) -> None:
        assert graph.origin is not None
        declared = [value.origin for value in graph.inputs if value.origin]
        self._types = {value.name or "": declared_type(value) for value in declared}
        self.inputs = [NodeArg.of(value) for value in declared if not value.is_initializer()]
        self.defaults = [NodeArg.of(value) for value in declared if value.is_initializer()]
        self.outputs = [NodeArg.of(value) for value in graph.origin.outputs]
        self._required = [arg.name for arg in self.inputs if not arg.type.startswith("optional")]
        self._places = {arg.name: place for place, arg in enumerate(self.outputs)}
        self._takes_as_it_is = functools.lru_cache(maxsize=1024)(self._check_layout)

    def output_places(self, names: Sequence[str] | None) -> Sequence[int]:
        if isinstance(names, str):
            raise InputError(f"the outputs must be a list of names or None, not the string {names!r}")
        if unknown := [name for name in names or () if name not in self._places]:
            raise InputError(f"the model has no output {listing(unknown)}; its outputs are {listing(self._places)}")
        return [self._places[name] for name in names] if names else range(len(self.outputs))

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as read-only values."""
        if not isinstance(feed, Mapping):
            raise InputError(f"the inputs must be a dict from names to arrays, not a {type(feed).__name__}")
        if "" in feed and len(self.inputs) == 1:  # an array without a name, from an .npy file
            feed = {name or self.inputs[0].name: value for name, value in feed.items()}
        if unknown := [name for name in feed if name not in self._types]:
            raise InputError(
                f"the model has no input {listing(unknown)}; its inputs are {listing(a.name for a in self.inputs)}"
            )
        if missing := [name for name in self._required if name not in feed]:
            raise InputError(f"the input {listing(missing)} is missing; what came is {listing(feed)}")
        return {
            name: read_only(value)
            if type(value) is np.ndarray and self._takes_as_it_is(name, value.dtype, value.shape)
            else _checked(name, value, self._types[name])
            for name, value in feed.items()
        }

    def _check_layout(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
        return bool(_checked(name, np.broadcast_to(np.zeros((), dtype), shape), self._types[name]).dtype == dtype)


def type_name(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({ir.DataType(proto.tensor_type.elem_type).name.lower()})"
        case "sequence_type":
            return f"seq({type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({ir.DataType(proto.map_type.key_type).name.lower()},{type_name(proto.map_type.value_type)})"
    return "unknown"


def _checked(name: str, value: Any, wanted: onnx.TypeProto, *, has_shape: bool = True) -> Any:
    match wanted.WhichOneof("value"):
        case "tensor_type":
            return _checked_tensor(name, value, wanted.tensor_type, has_shape)
        case "optional_type":
            return None if value is None else _checked(name, value, wanted.optional_type.elem_type)
        case "sequence_type" if isinstance(value, list | tuple):
            return [_checked(name, item, wanted.sequence_type.elem_type, has_shape=False) for item in value]
        case "map_type" if isinstance(value, Mapping):
            return value
        case "sequence_type" | "map_type":
            raise InputError(f"the input {name!r} must be a {type_name(wanted)}, not a {type(value).__name__}")
    return read_only(value)


def _checked_tensor(name: str, value: Any, wanted: onnx.TypeProto.Tensor, has_shape: bool) -> Any:
    dtype = ir.DataType(wanted.elem_type).numpy()
    try:
        # Python's own numbers and lists have no type to disagree with, as long as nothing is lost.
        array = np.asarray(value)
        if array.dtype == f"V{dtype.itemsize}":  # how an .npz file gives back the types that NumPy lacks
            array = array.view(dtype)
        elif not hasattr(value, "dtype") and (array.dtype.kind == "i" or not array.size):
            array = np.array(value, dtype)  # which refuses an integer that does not fit
        elif array.dtype.kind == "U" or not hasattr(value, "dtype"):
            array = array.astype(dtype, casting="same_kind")
    except (TypeError, ValueError, OverflowError):
        array = np.empty(0, "V1")
    if array.dtype != dtype:
        raise InputError(f"the input {name!r} must be {dtype}, not {getattr(value, 'dtype', type(value).__name__)}")
    if has_shape and wanted.HasField("shape"):
        dims = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
            for d in wanted.shape.dim
        ]
        if len(dims) != array.ndim or any(
            isinstance(d, int) and d != n for d, n in zip(dims, array.shape, strict=True)
        ):
            raise InputError(f"the input {name!r} must have the shape {dims}, not {list(array.shape)}")
    return read_only(array)
