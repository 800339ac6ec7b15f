"""ONNX's text syntax."""

from __future__ import annotations

import re
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from fnopt.errors import ModelError
from fnopt.model import extra_fields
from fnopt.model.nesting import TOO_DEEP

_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+<(?:\s|#[^\n]*+)*+[a-z_]+\s*:")


def is_text(content: Any) -> bool:
    """Return True if the content begins with the header of ONNX text."""
    return _HEADER.match(content) is not None


def parse(content: bytes) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(content.decode("utf-8-sig"))
    except onnx.parser.ParseError as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        place, *_, cause = detail.splitlines()  # what lies between is the line itself, which can be a whole weight
        raise ModelError(f"it is not valid ONNX text: {cause} {place}") from None
    except DecodeError:  # of what the parser has just serialized
        raise ModelError(TOO_DEEP) from None
    except (UnicodeDecodeError, RuntimeError, ValueError, IndexError) as error:
        raise ModelError(f"it is not valid ONNX text: {error}") from None


def render(proto: onnx.ModelProto) -> bytes:
    """Return the model as text. It is parsed again as a check, since onnx's printer omits what the syntax lacks."""
    try:
        text = f"{onnx.printer.to_text(proto)}\n".encode()
        is_whole = _normalized(parse(text)) == _normalized(proto)
    except (ModelError, UnicodeDecodeError):
        is_whole = False
    if not is_whole:
        raise ModelError("ONNX text cannot hold all of this model, such as a sparse, complex or 4-bit tensor")
    return text


def _normalized(model: onnx.ModelProto) -> bytes:
    """Serialize a model without its choices of encoding and its inner comments, which text cannot keep."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for message in list(extra_fields.messages(model))[1:]:
        if isinstance(message, onnx.TensorProto) and message.data_type != onnx.TensorProto.STRING:
            message.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(message), message.name))
        for field, value in message.ListFields():
            is_comment = field.name in ("doc_string", "metadata_props", "denotation")
            if is_comment or (isinstance(value, str | int | float) and not value and not field.containing_oneof):
                message.ClearField(field.name)
    return model.SerializeToString(deterministic=True)
