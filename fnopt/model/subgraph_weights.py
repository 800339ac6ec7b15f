"""Moving the weights of subgraphs from a data file into the model file."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from fnopt.model.skeleton import make_inline
from fnopt.model.walk import Parts


def embed_subgraph_weights(path: Path) -> None:
    """Rewrite the model at `path` so that only the initializers of its main graph are external data."""
    proto = onnx.ModelProto.FromString(path.read_bytes())
    subgraphs = Parts(proto).graphs[1:]
    if external := [tensor for graph in subgraphs for tensor in graph.initializer if uses_external_data(tensor)]:
        for tensor in external:
            load_external_data_for_tensor(tensor, str(path.parent))
            make_inline(tensor)
        path.write_bytes(proto.SerializeToString())
