"""Nodes that ONNX Runtime cannot judge. Each is held against an equivalent node that it does run."""

from dataclasses import replace

import numpy as np
import pytest

import fnopt
from tests.kernels.differential import interpret, known_deviation, runtime_results
from tests.operator_samples import samples
from tests.support import assert_close, parse, run, sample_feed


def recurrent_samples(op, layout):
    newest = (each for each in samples(3) if each.op == op and each.schema.since_version == 22)
    chosen = [each for each in newest if each.attributes.get("layout", 0) == layout and not known_deviation(each)]
    assert len(chosen) >= 6
    return chosen


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_with_the_batch_first(op):
    for sample in recurrent_samples(op, layout=1):
        inputs = [
            x.swapaxes(0, 1) if place in (0, 5, 6) and x is not None else x for place, x in enumerate(sample.inputs)
        ]
        history, *states = runtime_results(replace(sample, inputs=inputs, attributes=sample.attributes | {"layout": 0}))
        assert_close(interpret(sample), [np.moveaxis(history, 2, 0), *(each.swapaxes(0, 1) for each in states)])


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_in_float64_compiles_and_runs(op):
    for sample in recurrent_samples(op, layout=0)[:6]:
        wide = replace(
            sample, inputs=[x if x is None or x.dtype.kind == "i" else x.astype(float) for x in sample.inputs]
        )
        results = fnopt.compile(wide.model(constants=True)).run(None, wide.feed(constants=True))
        assert_close(results, [each.astype(float) for each in runtime_results(sample)])


WINDOW = "dilations=[2], kernel_shape=[3], strides=[2]"
TENSORS = {"w": (2, 2, 3), "key": (1, 2, 7, 4), "mask": (1, 7)}
TENSORS |= {"rows": [4, 7], "shape": [1, 2, 4, 4], "eight": [1, 2, 2, 4]}


@pytest.mark.parametrize(
    ("kept", "equivalent"),
    [
        (f'y = Conv<{WINDOW}, auto_pad="SAME_UPPER">(x, w)', f"y = Conv<{WINDOW}, pads=[1, 2]>(x, w)"),
        (f'y = MaxPool<{WINDOW}, auto_pad="SAME_LOWER">(x)', f"y = MaxPool<{WINDOW}, pads=[2, 1]>(x)"),
        (f'y = LpPool<{WINDOW}, auto_pad="SAME_UPPER">(x)', f"y = LpPool<{WINDOW}, pads=[1, 2]>(x)"),
        ('y = Einsum<equation="bAa">(x)', "y = Transpose<perm=[1, 2, 0]>(x)"),
        (
            "y = LRN<size=3, alpha=0.5>(x)",
            "a = Reshape(x, eight) b = LRN<size=3, alpha=0.5>(a) s = Shape(x) y = Reshape(b, s)",
        ),
        (
            "a = Concat<axis=2>(x, x) q = Reshape(a, shape) y = Attention(q, key, key, mask)",
            "a = Concat<axis=2>(x, x) q = Reshape(a, shape) m = Expand(mask, rows) y = Attention(q, key, key, m)",
        ),
    ],
)
def test_what_compile_keeps_from_the_runtime_is_right(kept, equivalent):
    model, twin = (parse(f"(float[1,2,8] x) => (float[] y) {{ {text} }}", 23, **TENSORS) for text in (kept, equivalent))
    executable, feed = fnopt.compile(model, verify=False), sample_feed(model)
    assert "interpreter" in [each.where for each in executable.placement]
    assert_close(executable.run(None, feed), run(twin, feed))


def test_an_empty_batch_does_not_reach_a_kernel_that_would_end_the_process():
    model = parse(
        "(float[5,0,4] x) => (float[5,1,0,3] y) { y = GRU<hidden_size=3>(x, w, r) }", w=(1, 9, 4), r=(1, 9, 3)
    )
    executable = fnopt.compile(model, verify=False)
    assert [each.where for each in executable.placement] == ["interpreter"]
    assert executable.run(None, sample_feed(model))[0].shape == (5, 1, 0, 3)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = MatMul(x, w) y = LogSoftmax(a)",
        "a = ArgMax<axis=1, keepdims=0>(x) y = SoftmaxCrossEntropyLoss(x, a)",
        "a = Unsqueeze(x, last) y = DFT<axis=1>(a)",
        'y = Dropout(x, "", training)',
    ],
)
def test_last_digits_and_random_draws_keep_no_node_from_the_runtime(nodes):
    model = parse(f"(float[N,6] x, bool training) => (float[] y) {{ {nodes} }}", w=(6, 4), last=[2])
    assert {(each.where, each.session) for each in fnopt.compile(model).placement} == {("onnxruntime", 0)}


@pytest.mark.parametrize(
    ("dtype", "length", "where"),
    [
        ("float", 400, "onnxruntime"),
        ("float", 4000, "onnxruntime"),
        ("float", 16384, "onnxruntime"),
        ("double", 16000, "onnxruntime"),
        ("float", 16000, "interpreter"),
    ],
)
def test_a_dft_leaves_the_runtime_only_where_that_is_far_off(dtype, length, where):
    model = parse(f"({dtype}[1,{length},1] x) => ({dtype}[1,{length},2] y) {{ y = DFT<axis=1>(x) }}")
    executable, feed = fnopt.compile(model), sample_feed(model)
    exact = np.fft.fft(feed["x"][..., 0].astype(float))
    errors = [
        np.abs(y @ [1, 1j] - exact).max() / np.abs(exact).max()
        for (y,) in (executable.run(None, feed), run(model, feed))
    ]
    assert [each.where for each in executable.placement] == [where]
    assert errors[0] < 2e-3
    assert (errors[1] > 2e-3) == (where == "interpreter")
