"""Small models that each tempt an optimizer into one wrong rewrite. The first line of each says which."""

import numpy as np
import onnx
import pytest

from fnopt.testing.suite import TRAPS, trap_feeds
from tests.support import optimize_unverified, session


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
    for feed in trap_feeds(path):
        for actual, expected in zip(after.run(None, feed), before.run(None, feed), strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)
