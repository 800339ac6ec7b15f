"""The code that steps over protobuf's framing agrees with the library, or refuses.

For a longer search, guided by coverage: `pip install atheris`, then `python -m tests.model.test_framing`.
"""

import inspect
import sys

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from fnopt.errors import ModelError
from fnopt.model import extra_fields, framing, load
from fnopt.model.sources import SourceBytes
from tests.support import parse


def _model():
    """With a tensor that is stepped over on each route to one, in both kinds of encoding."""
    model = parse(
        """(bool c) => (float[] y) { k = Constant<value = float {0}>()
            y = local.Op<list = [1, 2], body = b () => () {}>(k) }
        <domain: "local", opset_import: ["" : 18]> F (a) => (b) { b = Constant<value = float {0}>() }""",
        w=(256,),
    )
    large, body = model.graph.initializer[0], model.graph.node[1].attribute[1].g
    body.initializer.append(onnx.helper.make_tensor("v", onnx.TensorProto.INT64, [110], np.full(110, -1)))
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.helper.make_tensor("", 1, [256], np.ones(256)))
    model.functions[0].node[0].attribute[0].t.CopyFrom(large)
    return model.SerializeToString()


def _places(start, end):
    """Where fields begin, as damage in the middle of a weight shows nothing."""
    try:
        found = list(framing.fields(WHOLE, start, end))
    except DecodeError:
        return
    for _, kind, at, content, stop in found:
        yield from range(at, content + 1)
        yield from _places(content, stop) if kind == framing.DELIMITED else ()


WHOLE = _model()
PLACES = sorted(set(_places(0, len(WHOLE))))


def parsed(wire):
    try:
        return onnx.ModelProto.FromString(wire)
    except DecodeError:
        return None


def check(wire):
    expected = parsed(wire)
    try:
        pieces = framing.edit_tensors(wire, lambda start, end: True, lambda start, end: [wire[start:end]])
    except DecodeError:
        assert wire != WHOLE
    else:
        assert serialized(parsed(b"".join(pieces))) == serialized(expected)
    try:
        actual = with_payloads(load._parse(wire), wire)
    except (ModelError, DecodeError, ValueError, TypeError):  # loading reports each of these
        assert wire != WHOLE
    else:
        assert load.textual.is_text(wire) or serialized(actual) == serialized(expected)


def with_payloads(model, wire):
    for tensor in [each for each in extra_fields.messages(model) if isinstance(each, onnx.TensorProto)]:
        for note in [entry for entry in tensor.external_data if entry.key == load._STEPPED_OVER]:
            if not (stored := load._locate(tensor, SourceBytes(wire), None)):
                raise ModelError("strings have no other data")
            tensor.MergeFromString(framing.header(stored.field, stored.length) + stored.read())
            tensor.external_data.remove(note)
    return model


def serialized(model):
    for message in extra_fields.messages(model) if model is not None else ():
        if hasattr(message, "doc_string"):  # the loader mends them
            message.ClearField("doc_string")
    return model and model.SerializeToString()


@given(st.lists(st.tuples(st.sampled_from(PLACES), st.integers(0, 2), st.binary(max_size=3)), max_size=4))
def test_on_damaged_bytes(damage):
    wire = bytearray(WHOLE)
    for place, length, content in damage:
        wire[place : place + length] = content
    check(bytes(wire))


def wrapped(*numbers):
    def wrap(content):
        for number in reversed(numbers):
            content = framing.header(number, len(content)) + content
        return content

    return wrap


@given(st.data())
def test_on_fields_that_are_repeated_and_out_of_order(data):
    """Protobuf lets a later field replace an earlier one, or merge with it."""
    fields = [wrapped(number)(bytes([number]) * size) for number in (4, 7, 9, 10) for size in (8, 1024)]
    fields += [b"\x25\0\0\0\0", b"\x38\x05", b"\x48\x01", b"\x4d\0\0\0\0", b"\x08\x02", b"\x10\x01"]
    tensors = st.lists(st.sampled_from(fields), max_size=3).map(b"".join)
    tensors |= tensors.map(onnx.TensorProto(dims=[256], data_type=1).SerializeToString().__add__)
    attributes = st.lists(tensors.map(wrapped(5)) | st.just(b"\x40\x01"), max_size=3).map(b"".join)
    check(WHOLE + data.draw(tensors.map(wrapped(7, 5)) | attributes.map(wrapped(7, 1, 5))))


def test_a_tensor_that_a_later_field_merges_into_is_refused():
    first = onnx.TensorProto(dims=[256], data_type=1, raw_data=bytes(1024)).SerializeToString()
    check(WHOLE + wrapped(7, 1, 5)(wrapped(5)(first) + wrapped(5, 9)(b"later")))


if __name__ == "__main__":
    import tempfile
    from pathlib import Path

    import atheris

    for function in (*vars(framing).values(), load._parse):
        if inspect.isfunction(function):
            atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "whole").write_bytes(WHOLE)
        atheris.Setup([*sys.argv, corpus, "-timeout=2"], check)
        atheris.Fuzz()
