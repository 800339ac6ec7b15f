"""The step in which Scan lost its batch axis."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.table import step
from fnopt.graph.nodes import ABSENT, Value


@step(9, "Scan", needs_shapes=True)
def batch_becomes_a_loop(draft: Draft) -> None:
    """Replace the batch axis by a Loop that scans each sample in turn and stacks the results."""
    lengths, *operands = draft.inputs
    (body,) = draft.bodies["body"]
    state_count = len(operands) - draft.attrs["num_scan_inputs"]
    attrs = {"body": body, "num_scan_inputs": draft.attrs["num_scan_inputs"]}
    if "directions" in draft.attrs:
        attrs["scan_input_directions"] = draft.attrs["directions"]
    shape = draft.add("Shape", operands[-1])

    def scan(sample: list[Value]) -> list[Value]:
        return draft.add_node("Scan", sample, [Value() for _ in body.outputs], attrs)

    def scan_the_start(states: list[Value], sequences: list[Value], length: Value) -> list[Value]:
        """Scan a sequence up to its length. An empty one is scanned for one step, to learn the rows' shapes."""
        is_empty = draft.add("Not", draft.add("Cast", length, to=int(ir.DataType.BOOL)))
        scanned = draft.add("Add", length, draft.add("Cast", is_empty, to=int(ir.DataType.INT64)))
        results = scan([*states, *(_first(draft, each, scanned) for each in sequences)])
        finals = [Value() for _ in states]
        if states:
            kept, updated = draft.subgraph(lambda: states), draft.subgraph(lambda: results[:state_count])
            draft.add_node("If", [is_empty], finals, {"then_branch": kept, "else_branch": updated})
        missing = draft.add("Sub", draft.add("Gather", shape, draft.ints(1)), length)
        pairs = list(zip(results, body.outputs, strict=True))[state_count:]
        return [*finals, *(_padded(draft, rows, row.dtype, length, missing) for rows, row in pairs)]

    def scan_one(index: Value, *carried: Value) -> list[Value]:
        sample = [draft.add("Gather", operand, index) for operand in operands]
        if lengths is ABSENT:
            return [*carried, *scan(sample)]
        length = draft.add("Unsqueeze", draft.add("Gather", lengths, index), axes=[0])
        return [*carried, *scan_the_start(sample[:state_count], sample[state_count:], length)]

    batch = draft.add("Gather", shape, draft.constants.of_array(0, ir.DataType.INT64))
    loop_body = draft.subgraph(scan_one, ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.INT64)
    # Before opset 11 a Loop must carry at least one value, so it carries the batch size.
    draft.become("Loop", batch, draft.constants.of_array(True), batch, body=loop_body)
    draft.outputs.insert(0, Value())


def _first(draft: Draft, rows: Value, count: Value) -> Value:
    """Take the first `count` rows, without Range or a Slice with computed bounds, which opset 9 lacks."""
    places = draft.add("NonZero", draft.add("Expand", draft.constants.of_array(True), count))
    return draft.add("Gather", rows, draft.add("Reshape", places, draft.ints(-1)))


def _padded(draft: Draft, rows: Value, dtype: ir.DataType | None, kept: Value, added: Value) -> Value:
    """Take the first `kept` rows, and append `added` further ones.

    The specification leaves their values open. They are zeros as in ONNX Runtime, unless their type is unknown.
    """
    if dtype is None:
        filler = draft.add("Gather", rows, draft.ints(0))
    else:
        filler = draft.constants.of_array(b"" if dtype == ir.DataType.STRING else 0, dtype)
    row_shape = draft.add("Slice", draft.add("Shape", rows), starts=[1], ends=[2**31 - 1])
    padding = draft.add("Expand", filler, draft.add("Concat", added, row_shape, axis=0))
    return draft.add("Concat", _first(draft, rows, kept), padding, axis=0)
