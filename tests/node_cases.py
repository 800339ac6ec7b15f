"""ONNX's backend node tests, as plain models with their data."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def plain(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def feed_and_results(case):
    inputs, outputs = case.data_sets[0]
    feed = {value.name: plain(data) for value, data in zip(case.model.graph.input, inputs, strict=False)}
    return feed, [plain(data) for data in outputs]


def assert_matches(actual, expected, case):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_matches(*map(plain, pair), case)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind in "OUS":
        np.testing.assert_array_equal(np.asarray(actual).astype(str), expected.astype(str))
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), rtol=case.rtol, atol=case.atol)
