import onnx
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from fnopt.model import framing
from tests.model.files import weighted

WHOLE = weighted().SerializeToString()


def parsed(wire):
    try:
        return onnx.ModelProto.FromString(wire).SerializeToString()
    except DecodeError:
        return None


@given(st.lists(st.tuples(st.integers(-200, 200), st.integers(0, 255)), max_size=4))
def test_on_damaged_bytes_it_agrees_with_the_library_or_refuses(damage):
    wire = bytearray(WHOLE)
    for place, byte in damage:
        wire[place] = byte
    wire = bytes(wire)
    try:
        pieces = framing.edit_tensors(wire, lambda start, end: True, lambda start, end: [wire[start:end]])
    except DecodeError:
        assert wire != WHOLE
    else:
        assert parsed(b"".join(pieces)) == parsed(wire)
