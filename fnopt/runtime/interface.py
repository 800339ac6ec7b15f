"""A model's inputs and outputs. onnx is imported late here, so that an executable from the cache starts without it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fnopt.errors import InputError, listing

if TYPE_CHECKING:
    import onnx_ir as ir

    from fnopt.graph.nodes import Graph

_NO_VERSION = 2**63 - 1
"""What ONNX Runtime reports for a model without a version."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output, described as ONNX Runtime does it."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, value: ir.Value) -> NodeArg:
        from fnopt.model.extra_fields import declared_type
        from fnopt.runtime.arguments import type_name

        declared = declared_type(value)
        dims = [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape or ()]
        return cls(value.name or "", type_name(declared), dims if declared.HasField("tensor_type") else [])


@dataclass(frozen=True)
class ModelMeta:
    """What a model says of itself, under the names that ONNX Runtime uses."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: ir.Model) -> ModelMeta:
        from fnopt.model.extra_fields import EXTRA_FIELDS

        texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
        producer, graph, domain, description, graph_description = (text or "" for text in texts)
        version = _NO_VERSION if model.model_version is None else model.model_version
        own = {key: value for key, value in model.metadata_props.items() if key != EXTRA_FIELDS}
        return cls(producer, graph, domain, description, graph_description, version, own)


class Interface:
    def __init__(
        self, inputs: list[NodeArg], defaults: list[NodeArg], outputs: list[NodeArg], types: Mapping[str, bytes]
    ) -> None:
        """`types` has the serialized type of each input, with a default or without."""
        self.inputs, self.defaults, self.outputs, self._types = inputs, defaults, outputs, types
        self._required = [arg.name for arg in inputs if not arg.type.startswith("optional")]
        self._places = {arg.name: place for place, arg in enumerate(outputs)}

    @classmethod
    def of(cls, graph: Graph) -> Interface:
        from fnopt.model.extra_fields import declared_type

        assert graph.origin is not None
        declared = [value.origin for value in graph.inputs if value.origin]
        return cls(
            [NodeArg.of(value) for value in declared if not value.is_initializer()],
            [NodeArg.of(value) for value in declared if value.is_initializer()],
            [NodeArg.of(value) for value in graph.origin.outputs],
            {value.name or "": declared_type(value).SerializeToString() for value in declared},
        )

    def to_plain(self) -> list[Any]:
        groups = [[vars(arg) for arg in group] for group in (self.inputs, self.defaults, self.outputs)]
        return [groups, {name: declared.hex() for name, declared in self._types.items()}]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> Interface:
        inputs, defaults, outputs = ([NodeArg(**arg) for arg in group] for group in plain[0])
        return cls(inputs, defaults, outputs, {name: bytes.fromhex(declared) for name, declared in plain[1].items()})

    def output_places(self, names: Sequence[str] | None) -> Sequence[int]:
        if isinstance(names, str):
            raise InputError(f"the outputs must be a list of names or None, not the string {names!r}")
        if unknown := [name for name in names or () if name not in self._places]:
            raise InputError(f"the model has no output {listing(unknown)}; its outputs are {listing(self._places)}")
        return [self._places[name] for name in names] if names else range(len(self.outputs))

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return the feed with read-only values, or raise InputError if it does not fit the model's inputs."""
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
        check = _argument_checker()
        return {name: check(name, value, self._types[name]) for name, value in feed.items()}


@functools.cache
def _argument_checker() -> Callable[[str, Any, bytes], Any]:
    from fnopt.runtime.arguments import checked_argument

    return checked_argument
