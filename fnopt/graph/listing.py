"""Printing a model for diffs: like ONNX text, but with constants inline and weights as digests."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import xxhash

from fnopt.graph.analysis import function_graph, working_graph
from fnopt.graph.nodes import ABSENT, Graph, Node, Value

_MOST_ELEMENTS_SHOWN = 32
_comma = ", ".join


def model_lines(model: ir.Model, *, canonical: bool = False) -> list[str]:
    """Return the model as lines of text. `canonical` hides inner names, node order and declared shapes."""
    opsets = ", ".join(f'"{domain}" : {version}' for domain, version in sorted(model.opset_imports.items()))
    lines = [] if canonical else [f"<ir_version: {model.ir_version}, opset_import: [{opsets}]>"]
    main = working_graph(model, "run", inline=False).graph
    lines += _Lister(canonical).graph("main" if canonical else model.graph.name or "", main, keep_names=True)
    for (domain, name, _), function in sorted(model.functions.items()):
        lines += _Lister(canonical).graph(f"{domain}.{name}", function_graph(model, function).graph)
    return lines


class _Lister:
    def __init__(self, canonical: bool) -> None:
        self._canonical = canonical
        self._names: dict[Value, str] = {ABSENT: '""'}
        self._numbers = itertools.count(1)

    def graph(self, title: str, graph: Graph, *, keep_names: bool = False) -> Iterator[str]:
        assert graph.origin is not None
        if keep_names:
            self._names |= {value: value.name or "" for value in graph.inputs}
        inputs = ", ".join(self._declared(value.origin, self._name(value)) for value in graph.inputs)
        outputs = [self._declared(value, value.name or "") for value in graph.origin.outputs] if keep_names else []
        yield f"{title} ({inputs}){f' => ({_comma(outputs)})' if outputs else ''} {{"
        for value in graph.defaults:
            if value.origin and value.origin.const_value:
                yield f"   {self._name(value)} defaults to {_tensor(value.origin.const_value)}"
        for node in _by_need(graph) if self._canonical else graph.nodes:
            yield from (f"   {line}" for line in self._node(node))
        yield f"   return {_comma(map(self._name, graph.outputs))}"
        yield "}"

    def _node(self, node: Node) -> Iterator[str]:
        defaults = node.signature.defaults if node.signature else {}
        settings = _comma(
            f"{each.name} = {_attribute(each)}"
            for each in sorted(node.attributes, key=lambda each: each.name)
            if each.name not in node.bodies and (each.name not in defaults or each.value != defaults[each.name])
        )
        operator = node.full_op_type + (f" <{settings}>" if settings else "")
        inputs = _comma(map(self._name, node.inputs))
        yield f"{_comma(map(self._name, node.outputs))} = {operator} ({inputs})"
        for name, bodies in sorted(node.bodies.items()):
            for body in bodies:
                yield from (f"   {line}" for line in self.graph(name, body))

    def _name(self, value: Value) -> str:
        if value not in self._names:
            if value.tensor is not None:
                self._names[value] = _tensor(value.tensor)
            else:
                self._names[value] = f"%{next(self._numbers)}" if self._canonical and value.name else value.name or '""'
        return self._names[value]

    def _declared(self, value: ir.Value | None, name: str) -> str:
        if self._canonical or value is None or value.type is None:
            return name
        return f"{str(value.type).lower()}{'' if value.shape is None else value.shape} {name}"


def _by_need(graph: Graph) -> list[Node]:
    """Order the nodes depth first from the outputs, followed by those that no output needs."""
    for index, value in enumerate(graph.outputs):
        if value.producer and value.producer.graph is graph:
            value.producer.position = min(value.producer.position, index - graph.output_count)
    return graph.sort()


def _attribute(attribute: ir.Attr) -> str:
    if attribute.is_ref():
        return f"@{attribute.ref_attr_name}"
    if attribute.type == ir.AttributeType.TENSOR:
        return _tensor(attribute.value)
    return repr(list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value)


def _tensor(tensor: ir.TensorProtocol) -> str:
    kind = f"{tensor.dtype.name.lower()}{list(tensor.shape.numpy()) or ''}".replace(" ", "")
    if tensor.size <= _MOST_ELEMENTS_SHOWN:
        return f"{kind} {{{_comma(map(str, tensor.numpy().flat))}}}"
    content = repr(tensor.numpy().tolist()).encode() if tensor.dtype == ir.DataType.STRING else tensor.tobytes()
    return f"{kind} #{xxhash.xxh3_64_hexdigest(content)}"


def unified_diff(before: list[str], after: list[str]) -> Iterator[str]:
    for number, hunk in enumerate(_Matcher(None, before, after).get_grouped_opcodes()):
        yield from () if number else ("--- before", "+++ after")
        (_, old, _, new, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
        yield f"@@ -{old + 1},{old_end - old} +{new + 1},{new_end - new} @@"
        for kind, old, old_end, new, new_end in hunk:
            yield from (f"{' ' if kind == 'equal' else '-'}{line}" for line in before[old:old_end])
            yield from (f"+{line}" for line in after[new:new_end] if kind != "equal")


class _Matcher(difflib.SequenceMatcher[str]):
    def find_longest_match(self, alo: int = 0, ahi: Any = None, blo: int = 0, bhi: Any = None) -> difflib.Match:
        """Prefer a match near the middle. difflib takes the first of many equal ones, which takes quadratic time."""
        middle, search = (alo + ahi) // 2, super().find_longest_match
        near = search(max(alo, middle - 100), min(ahi, middle + 100), blo, bhi)
        return near if near.size else search(alo, ahi, blo, bhi)
