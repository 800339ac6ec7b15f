"""Sessions that hold a single node. Nodes with the same operator, attributes and input types share one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fnopt.errors import CompileError
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.model.lists import attribute_key
from fnopt.runtime.fragments import Fragment, free_values
from fnopt.runtime.ort.large_outputs import on_huge_pages
from fnopt.runtime.ort.messages import why_refused
from fnopt.runtime.ort.support import PASSABLE_TYPES

if TYPE_CHECKING:
    from fnopt.runtime.ort.sessions import Session, Sessions

_Kept = TypeVar("_Kept")
_PASSABLE = {f"tensor({dtype.name.lower()})" for dtype in PASSABLE_TYPES}


class NodeSessions(Generic[_Kept]):
    """Opens a session for each kind of node once, and caches what the function `keep` makes of that session."""

    def __init__(self, sessions: Sessions, keep: Callable[[Node, Session], _Kept]) -> None:
        self._sessions, self._keep = sessions, keep
        self._cache: dict[Hashable, _Kept | str] = {}

    def get(
        self, node: Node, operands: Sequence[Value], opsets: Mapping[str, int], threads: int = 1, *, reuse: bool = True
    ) -> _Kept | str:
        """Return what was kept for `node` with `operands` as its inputs, or else why ONNX Runtime refuses that."""
        key = kind_of(node, operands), opsets.get(node.domain), threads
        if key not in self._cache or not reuse:
            alone = node if operands is node.inputs else _with_inputs(node, operands)
            fragment = Fragment([alone], free_values([alone]), node.named_outputs, opsets)
            fragment.take_weights_as_inputs()
            try:
                self._cache[key] = self._keep(node, self._sessions.open_lightly(fragment.proto, threads))
            except CompileError:  # The device is at fault, not the node.
                raise
            except Exception as error:
                self._cache[key] = why_refused(error)
        return self._cache[key]


def kind_of(node: Node, operands: Sequence[Value]) -> Hashable:
    """Return a key that nodes share if they have the same operator, attributes, input types and outputs."""
    types = [v is not ABSENT and (v.dtype, v.type and v.type.SerializeToString(), v.rank) for v in operands]
    attributes, outputs = map(attribute_key, node.attributes), [value.name != "" for value in node.outputs]
    return node.domain, node.op_type, *map(tuple, (attributes, types, outputs))


def output_types(node: Node, session: Session) -> list[str]:
    """Return the types that ONNX Runtime gives the node's outputs, such as "tensor(float)"."""
    return [output.type for output in session.get_outputs()]


def as_kernel(node: Node, session: Session) -> Callable[..., list[Any]] | None:
    """Return a function from the node's inputs to its outputs, or None if NumPy cannot hold one of the outputs."""
    if not all(name in _PASSABLE or "map" in name for name in output_types(node, session)):
        return None
    inputs, outputs = ([value.name for value in side] for side in (session.get_inputs(), session.get_outputs()))
    given, wanted = [value is not ABSENT for value in node.inputs], [value.name != "" for value in node.outputs]
    run = session._sess.run  # The wrapper in Python takes longer than a small node does.

    def plain(*arguments: Any) -> list[Any]:
        return run(outputs, dict(zip(inputs, arguments, strict=True)), None)  # type: ignore[no-any-return]

    if all(given) and all(wanted):
        return on_huge_pages(node.op, session, plain)

    def kernel(*arguments: Any) -> list[Any]:
        results = iter(run(outputs, dict(zip(inputs, itertools.compress(arguments, given), strict=True)), None))
        return [next(results) if is_wanted else None for is_wanted in wanted]

    return kernel


def _with_inputs(node: Node, operands: Sequence[Value]) -> Node:
    copy = Node(node.graph, node.signature, operands, node.attrs, 0)
    copy.origin, copy.attributes, copy.outputs = node.origin, node.attributes, node.outputs
    return copy
