"""Judging the interpreter, the derived shapes and the placement of one sample by ONNX Runtime."""

import functools
from dataclasses import replace

import numpy as np

import fnopt
from fnopt.kernels.refusals import is_hint
from fnopt.runtime.ort.deviations import deviation
from tests.kernels.derived_shapes import assert_claims_hold, inferred
from tests.operator_samples import schemas
from tests.support import assert_close, session

NO_KERNEL, FAILS = "ONNX Runtime does not load it", "ONNX Runtime loads it and fails to run it"
_ROUND_TO_INTEGERS = ("QuantizeLinear", "ReduceLogSumExp", "Resize", "Upsample")


def has_no_defined_result(sample):
    """The specification leaves it open, or the sample is invalid in a way that ONNX Runtime does not notice."""
    first, attributes = next(iter(sample.inputs), None), sample.attributes
    match sample.op:
        case "Constant":  # ONNX Runtime hands out a sparse tensor
            return "sparse_value" in attributes
        case "ReduceMean" | "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss" | "RoiAlign":  # 0 / 0
            return not first.size
        case "MeanVarianceNormalization":  # 0 / 0
            return all(first.shape[axis] == 1 for axis in attributes.get("axes", (0, 2, 3)))
        case "Clip" | "Sign":  # ONNX Runtime's own types differ on NaN and infinity
            return first.dtype == np.float16 and not np.isfinite(first).all()
        case "AffineGrid":  # one element cannot be at both corners
            return first.dtype == np.float16 and attributes.get("align_corners") and 1 in sample.inputs[1][2:]
        case "MaxPool":  # a window with nothing but padding
            return "dilations" in attributes and 1 in first.shape[2:]
        case "Multinomial":  # several classes are likely
            return (first == 0).sum() != len(first)
        case "Compress":  # the condition is longer than the data
            return len(sample.inputs[1]) > (first.shape[attributes["axis"]] if "axis" in attributes else first.size)
        case "DFT":  # no signal, or more frequencies than the length has
            return not first.size or (attributes.get("onesided") and attributes.get("inverse") and first.shape[1] != 5)
        case "Imputer" | "LinearClassifier" | "LinearRegressor":  # another number of features than the model has
            return first.shape[-1] != 3
        case "OneHotEncoder":  # categories of another type than the data's
            return (first.dtype == object) != ("cats_strings" in attributes)
        case "GatherND":  # batches of unequal size
            return attributes.get("batch_dims") and len(first) != len(sample.inputs[1])
        case "Attention":  # the formula that ONNX Runtime uses for this version broadcasts where it must not
            return sample.schema.since_version >= 25 and not _is_valid_attention(*sample.inputs)
    return False


def _is_valid_attention(query, key, value, mask=None, past=None, _=None, lengths=None):
    keys = key.shape[-2] + (0 if past is None else past.shape[-2])
    scores = (*query.shape[:-1], keys)
    return (
        key.shape[:-1] == value.shape[:-1]
        and len(query) == len(key) == len(query if lengths is None else lengths)
        and (query.ndim == 3 or query.shape[3] == key.shape[3])
        and (mask is None or (mask.shape[-1] <= keys and mask.dtype.kind in "bf"))
        and (mask is None or all(a in (1, b) for a, b in zip(mask.shape[-2::-1], scores[-2::-1], strict=False)))
    )


def known_deviation(sample):
    graph, *_ = inferred(sample.model(constants=True))
    return next(map(deviation, graph.nodes), None)


def runtime_results(sample):
    """The outputs, or else NO_KERNEL or FAILS."""
    try:
        opened = session(sample.model())
    except Exception:
        return NO_KERNEL
    try:
        return opened.run(None, sample.feed())
    except Exception:
        return FAILS


def results_in_another_version(sample):
    """ONNX Runtime lacks some versions that only add types or drop a hint. The nearest one that it has can judge."""
    attributes = {name: value for name, value in sample.attributes.items() if not is_hint(name)}
    for schema in sorted(_versions(sample.op), key=lambda each: abs(each.since_version - sample.schema.since_version)):
        if schema is not sample.schema and _spelling(schema) == _spelling(sample.schema):
            twin = replace(sample, schema=schema, attributes=attributes)
            if not known_deviation(twin) and isinstance(results := runtime_results(twin), list):
                return results
    return NO_KERNEL


@functools.cache
def _versions(op):
    return [schema for schema in schemas() if schema.name == op]


@functools.cache
def _spelling(schema):
    defaults = {
        name: (each.type, str(each.default_value)) for name, each in schema.attributes.items() if not is_hint(name)
    }
    return defaults, len(schema.inputs), len(schema.outputs)


def interpret(sample):
    return fnopt.InterpreterExecutable(sample.model()).run(None, sample.feed())


def assert_same(sample, actual, expected):
    if sample.op in _ROUND_TO_INTEGERS and expected[0].dtype.kind in "iu":  # a last bit can tip it to the next integer
        assert (actual[0].shape, actual[0].dtype) == (expected[0].shape, expected[0].dtype)
        np.testing.assert_allclose(actual[0].astype(float), expected[0], atol=1)
    elif sample.attributes.get("post_transform") == "PROBIT":  # ONNX Runtime approximates it to three digits
        np.testing.assert_allclose(actual[-1], expected[-1], rtol=5e-3, atol=1e-3)
    else:
        assert_close(actual, expected)


def assert_shapes_hold(sample, results):
    """With fixed and with dynamic sizes, and with the parameters known and unknown."""
    for constants, dynamic in ((True, False), (True, True), (False, True)):
        if constants or len(sample.feed(True)) < len(sample.feed()):
            assert_claims_hold(sample.model(constants, dynamic), sample.feed(constants), results)
