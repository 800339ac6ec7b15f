"""The step in which Scan lost its batch axis."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.edits.opset.draft import Draft
from fnopt.edits.opset.table import InexpressibleError, step
from fnopt.graph.nodes import ABSENT, Value


@step(9, "Scan", needs_shapes=True)
def batch_becomes_a_loop(draft: Draft) -> None:
    """A Loop takes the samples in turn, scans each, and stacks the results."""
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
        """An empty sequence is scanned as one of length 1, as only a run tells the shapes of the rows."""
        is_empty = draft.add("Not", draft.add("Cast", length, to=int(ir.DataType.BOOL)))
        scanned = draft.add("Add", length, draft.add("Cast", is_empty, to=int(ir.DataType.INT64)))
        results = scan([*states, *(_first(draft, each, scanned) for each in sequences)])
        finals = [Value() for _ in states]
        if states:
            kept, updated = draft.subgraph(lambda: states), draft.subgraph(lambda: results[:state_count])
            draft.add_node("If", [is_empty], finals, {"then_branch": kept, "else_branch": updated})
        missing = draft.add("Sub", draft.add("Gather", shape, draft.ints(1)), length)
        pairs = list(zip(results, body.outputs, strict=True))[state_count:]
        return [*finals, *(_padded(draft, _first(draft, rows, length), row.dtype, missing) for rows, row in pairs)]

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
    """The first `count` rows. The Slice of opset 9 takes no computed bounds."""
    return draft.add("Compress", rows, draft.add("Expand", draft.constants.of_array(True), count), axis=0)


def _padded(draft: Draft, rows: Value, dtype: ir.DataType | None, count: Value) -> Value:
    """With `count` rows of zeros at the end, as ONNX Runtime fills up a short sequence."""
    if dtype is None:
        raise InexpressibleError("has sequence lengths, and its body does not declare the types of its outputs")
    row_shape = draft.add("Slice", draft.add("Shape", rows), starts=[1], ends=[2**31 - 1])
    zero = draft.constants.of_array(b"" if dtype == ir.DataType.STRING else 0, dtype)
    return draft.add("Concat", rows, draft.add("Expand", zero, draft.add("Concat", count, row_shape, axis=0)), axis=0)
