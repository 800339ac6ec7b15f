"""Converting the nodes of one working graph."""

from __future__ import annotations

from fnopt.edits.analysis import Analysis
from fnopt.edits.opset.draft import Draft, Site, fits
from fnopt.edits.opset.table import InexpressibleError, conversions
from fnopt.errors import ModelError, summary
from fnopt.graph.from_ir import WorkingGraph
from fnopt.graph.nodes import Graph, Node
from fnopt.kernels.signature import signature


def convert_nodes(working: WorkingGraph, target: int, *, with_shapes: bool) -> None:
    """Make each standard node mean in the opset `target` what it means in the graph's own."""
    analysis = Analysis(working)
    analysis.bind_inputs()
    _Converter(analysis, target, with_shapes).convert_graph(working.graph)
    analysis.forget()


class _Converter:
    """Converts nodes in order, and derives shapes from the converted ones, as inference lacks the oldest operators."""

    def __init__(self, analysis: Analysis, target: int, with_shapes: bool) -> None:
        self._analysis, self._working, self._target, self._with_shapes = analysis, analysis.working, target, with_shapes

    def convert_graph(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            # The only Constant nodes that a working graph keeps are sparse ones, which every opset from 11 on has.
            is_standard = not node.domain and node.op_type != "Constant"
            changes = is_standard and conversions(node.op_type, self._working.opset, self._target)
            if self._with_shapes and (node.bodies or not changes):
                if not (node.signature or node.domain or changes):
                    self._recognize(node)
                self._analysis.infer(node, learn=False)
            for body in node.subgraphs():
                self.convert_graph(body)
            if changes:
                self._replace(node)

    def _recognize(self, node: Node) -> None:
        """Let inference look through a control node, or a node of an opset that rules leave alone."""
        known = signature(node.op_type, self._target)
        attrs = {attribute.name: attribute.value for attribute in node.attributes}
        if known is None or not node.outputs or not fits(known, node.inputs, list(attrs)):
            return
        if all(known.attributes[each.name] == each.type and each.value is not None for each in node.attributes):
            node.signature, node.op, node.attrs, node.inferred = known, known.op, known.defaults | attrs, -1

    def _replace(self, old: Node) -> None:
        site = Site(old, self._target, self._analysis)
        attrs = {attribute.name: attribute.value for attribute in old.attributes if attribute.name not in old.bodies}
        draft = Draft(site, old.op_type, self._working.opset, old.inputs, attrs)
        draft.outputs, draft.bodies = list(old.outputs), old.bodies
        for value in old.outputs:
            self._analysis.record(value, value.dtype, value.shape)  # which looks up the declared type
        try:
            new = draft.finish()
        except InexpressibleError as error:
            raise ModelError(f"{old.describe()} {error}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"{old.describe()} is not valid in opset {self._working.opset}: {summary(error)}"
            ) from error
        old.alive, new.name, new.origin = False, old.name, old.origin
        for index, value in enumerate(old.inputs):
            value.uses.pop((old, index), None)
        if old.origin is not None and old.origin.device_configurations:
            old.origin.resize_inputs(len(new.inputs))  # packing pairs the old operands with the new ones by place
        if old in self._working.control_nodes:
            self._working.control_nodes.add(new)
        site.infer_stale_nodes()
