"""Opening a model as its users will: saved to a file, and loaded by ONNX Runtime with its default settings."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from fnopt.errors import CompileError
from fnopt.graph.operators import RANDOM
from fnopt.model.packing import pack
from fnopt.model.save import Packed, save, save_without_weights
from fnopt.model.walk import Parts
from fnopt.runtime.ort import messages
from fnopt.runtime.ort.sessions import Session, Sessions


def pack_with_seeds(model: ir.Model, seeds: Mapping[str, int]) -> Packed:
    """`seeds` has the seed for each node that draws random numbers, by the name of its output."""
    packed = pack(model)
    if not seeds:
        return packed
    proto = onnx.ModelProto.FromString(packed.wire)
    for node in (node for graph in Parts(proto).graphs for node in graph.node):
        is_open = node.op_type in RANDOM and all(attribute.name != "seed" for attribute in node.attribute)
        if is_open and (seed := seeds.get(node.output[0])):
            node.attribute.append(
                onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            )
    return dataclasses.replace(packed, wire=proto.SerializeToString())


def open_as_deployed(packed: Packed, *, with_weights: bool = True) -> Session:
    """Raise CompileError if the runtime refuses the model, and OSError or SaveError if it cannot be written.

    Without its weights, the model has zeros in their place, and is only good to show that it loads.
    """
    # Where the system allows it, the files go at once: the session has copied or mapped what it needs.
    with tempfile.TemporaryDirectory(prefix="fnopt-verify-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        if with_weights:
            # With external data the runtime maps the weights, and is stricter about what it must read early.
            save(packed, path, external=True)
        else:
            save_without_weights(packed, path)
        try:
            return Sessions(["cpu"], 2).open_file(path, leaves_weights_unread=not with_weights)
        except Exception as error:
            raise CompileError(messages.why_not_loaded(error, path)) from None
