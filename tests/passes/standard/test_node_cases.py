"""Each of ONNX's node tests that ONNX Runtime passes must still pass after the standard pass."""

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.graph.analysis import working_graph
from fnopt.graph.inference import Inference
from fnopt.model.load import load
from tests.node_cases import assert_matches, feed_and_results, node_cases
from tests.support import optimize_unverified, run


@pytest.fixture(scope="module")
def passing():
    cases = []
    for case in node_cases():
        feed, expected = feed_and_results(case)
        try:
            assert_matches(run(case.model, feed), expected, case)
        except Exception:
            continue
        cases.append(case)
    assert len(cases) > 1500
    return cases


def copy(case):
    return onnx.ModelProto.FromString(case.model.SerializeToString())


def as_it_is(case, feed):
    return case.model, feed, {}


def with_constant_inputs(case, feed):
    model = copy(case)
    for value in list(model.graph.input):
        if value.type.HasField("tensor_type") and isinstance(feed.get(value.name), np.ndarray):
            model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(value.name), value.name))
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return model, feed, {}


def with_dynamic_shapes(case, feed):
    model = copy(case)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    try:
        run(model, feed)
    except Exception:
        return case.model, feed, {}
    return model, feed, {}


def with_a_later_opset(case, feed):
    opset = next((entry.version for entry in case.model.opset_import if not entry.domain), 28)
    return case.model, feed, {"opset": max(opset, 28)}


@pytest.mark.parametrize("variant", [as_it_is, with_constant_inputs, with_dynamic_shapes, with_a_later_opset])
def test_they_still_pass(passing, variant):
    failures = {}
    for case in passing:
        feed, expected = feed_and_results(case)
        model, feed, keywords = variant(case, feed)
        try:
            assert_matches(run(optimize_unverified(model, **keywords).to_proto(), feed), expected, case)
        except Exception as error:
            if not (
                keywords
                and isinstance(error, fnopt.ModelError)
                and "cannot be raised" in str(error)
                and "Scan" in str(error)
            ):
                failures[case.name] = " ".join(str(error).split())[-200:]
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())


@pytest.mark.parametrize("variant", [as_it_is, with_constant_inputs, with_dynamic_shapes])
def test_derived_shapes_are_the_real_ones(passing, variant):
    failures = {}
    for case in passing:
        feed, expected = feed_and_results(case)
        model, feed, _ = variant(case, feed)
        working = working_graph(load(model).to_model(), "inspect", inline=False)
        inference = Inference(working)
        inference.bind_inputs()
        inference.infer_graph(working.graph)
        sizes = {}
        inputs = [(value, feed[value.name]) for value in working.graph.inputs if value.name in feed]
        for value, array in (*inputs, *zip(working.graph.outputs, expected, strict=True)):
            if value.shape is not None:
                derived = tuple(
                    dim if isinstance(dim, int) else sizes.setdefault(dim, real)
                    for dim, real in zip(value.shape, array.shape, strict=False)
                )
                if (value.rank, derived) != (array.ndim, array.shape):
                    failures[case.name] = value.shape, array.shape
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())
