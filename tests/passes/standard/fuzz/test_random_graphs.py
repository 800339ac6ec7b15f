"""For a long run: pytest tests/passes/standard/fuzz --hypothesis-profile=long"""

import random

import numpy as np
import onnx
import onnxruntime as ort
from hypothesis import assume, given, note
from hypothesis import strategies as st

from fnopt.graph.analysis import working_graph
from fnopt.graph.inference import Inference
from fnopt.model.load import load
from fnopt.passes.standard.rules import RULES
from tests.passes.standard.fuzz.graphs import random_graph
from tests.support import assert_close, optimize_unverified, session


def accepted_feeds(builder, model, open_session=session):
    """By index, with their results."""
    try:
        original = open_session(model)
    except Exception:  # its shape inference refuses some graphs whose nodes all run
        return {}
    accepted = {}
    for index, feed in enumerate(builder.feeds):
        try:
            if index not in builder.undefined_feeds:
                accepted[index] = original.run(None, feed)
        except Exception:
            continue
    return accepted


def session_that_reuses_memory(model):
    """It takes dimensions of one name for equal, which on some feeds they are not."""
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    return ort.InferenceSession(model.SerializeToString(), options)


def passes_full_check(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def check_results(builder, model, outputs, accepted):
    optimized = optimize_unverified(model).to_proto()
    onnx.checker.check_model(optimized, full_check=passes_full_check(model))
    bare = optimize_unverified(model, options={"value_info": False}).to_proto()
    assert bare.ByteSize() <= model.ByteSize() * 1.1 + 1024
    assert list(optimized.graph.input) == list(model.graph.input)
    assert list(optimized.graph.output) == list(model.graph.output)
    after = session(optimized)
    for index, expected in accepted.items():
        for tensor, actual, wanted in zip(outputs, after.run(None, builder.feeds[index]), expected, strict=True):
            assert_close(actual, wanted, signed_zero=not tensor.rounded)
    with_reuse = (accepted_feeds(builder, each, session_that_reuses_memory).keys() for each in (model, optimized))
    assert next(with_reuse) <= next(with_reuse)


def check_exact_results(builder, model, accepted):
    """With `exact`, each bit stays, NaN's payload aside."""
    after = session(optimize_unverified(model, options={"exact": True}).to_proto())
    for index, expected in accepted.items():
        for actual, wanted in zip(after.run(None, builder.feeds[index]), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)
            if wanted.dtype.kind == "f":
                np.testing.assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]))


def check_shapes(builder, model, accepted):
    """A derived number is the real size, and one expression is one size."""
    working = working_graph(load(model).to_model(), "inspect", inline=False)
    inference = Inference(working)
    for _ in range(3):
        inference.bind_inputs()
        inference.infer_graph(working.graph)
    derived = {declared.name: value for declared, value in working.values.items()}
    for index in accepted:
        sizes = {}
        for tensor in builder.tensors:
            value, array = derived[tensor.name], tensor.arrays[index]
            if array is not None and value.shape is not None:
                assert value.dtype is None or value.dtype.numpy() == array.dtype
                pairs = [*zip(value.shape, array.shape, strict=True), *zip(value.items or (), array.flat, strict=False)]
                for dim, real in pairs:
                    assert real == (dim if isinstance(dim, int) else sizes.setdefault(dim, real)), (tensor.name, dim)


@given(st.randoms(use_true_random=True))
def test_results_and_derived_shapes_hold(source):
    builder, model, outputs = random_graph(source)
    accepted = accepted_feeds(builder, model) if outputs else {}
    assume(accepted)
    note(onnx.printer.to_text(model))
    check_shapes(builder, model, accepted)
    check_results(builder, model, outputs, accepted)
    check_exact_results(builder, model, accepted)


def test_the_generator_makes_every_rule_fire():
    waiting = {"merge_duplicate_weights", *(rule.name for rule in RULES)}
    for seed in range(6000):
        _, model, outputs = random_graph(random.Random(seed))
        if outputs:
            waiting -= optimize_unverified(model).report.rule_hits.keys()
        if not waiting:
            break
    assert not waiting
