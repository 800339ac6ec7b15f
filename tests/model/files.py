"""Models on disk."""

import numpy as np
import onnx

from tests.support import parse


def weighted(seed=0):
    """One weight that no rule reads, and one that is transposed."""
    rng = np.random.default_rng(seed)
    text = """(float[N,64] x) => (float[N,48] y) { a = MatMul(x, kept)  r = Relu(a)  t = Transpose(turned)
        y = MatMul(r, t) }"""
    return parse(text, kept=rng.random((64, 32), np.float32), turned=rng.random((48, 32), np.float32))


def write(path, model=None, external=False, **options):
    copy = onnx.ModelProto.FromString((model or weighted()).SerializeToString())
    options = {"location": f"{path.name}.data"} | options
    onnx.save(copy, path, format="protobuf", save_as_external_data=external, **options)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
