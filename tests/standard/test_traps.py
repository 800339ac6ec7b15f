"""Small models that each tempt an optimizer into one wrong rewrite. The first line of each says which."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import optimize_unverified, session

TRAPS = sorted((Path(__file__).parents[1] / "traps").glob("*.onnxtxt"))


def interface(model):
    return list(model.graph.input), list(model.graph.output), model.doc_string, model.model_version


@pytest.mark.parametrize("keywords", [{}, {"opset": 23}, {"options": {"keep_functions": True}}], ids=str)
@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_trap_holds(path, keywords):
    original = onnx.parser.parse_model(path.read_text())
    result = optimize_unverified(original, **keywords).to_proto()

    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(original)
    assert list(result.metadata_props) == list(original.metadata_props)
    assert result.ByteSize() <= original.ByteSize() * 1.1 + 1024
    before, after = session(original), session(result)
    for described in json.loads(path.with_suffix(".feeds.json").read_text()):
        feed = {name: np.array(t["data"], t["dtype"]).reshape(t["shape"]) for name, t in described.items()}
        for actual, expected in zip(after.run(None, feed), before.run(None, feed), strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)
