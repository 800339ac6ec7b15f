"""Lowering the opset, on one-node samples of every operator and on whole layers."""

from collections import Counter

import numpy as np
import onnx
import pytest

import fnopt
from tests.edits.raising import check_against_the_schemas, raised
from tests.edits.test_opset_steps import VERSIONS, is_comparable, outcome
from tests.operator_samples import samples
from tests.support import assert_close, assert_same_results, operators, parse, run

OLDEST = 11
NEWER = sorted(op for op, versions in VERSIONS.items() if versions[-1].since_version > OLDEST)
MUST_REACH_THE_OLDEST = """Attention CastLike Celu Clip Conv Dropout Gelu GreaterOrEqual GroupNormalization HardSwish
    LayerNormalization Max Mish Pad Pow RMSNormalization ReduceMean ReduceSum Reshape Resize RotaryEmbedding Shape
    Softmax Split Squeeze Swish Trilu Unsqueeze""".split()  # noqa: SIM905


@pytest.mark.parametrize("op", NEWER)
def test_a_lowered_sample_gives_the_same_results_or_is_refused(op):
    lowered = Counter()
    for sample in (each for each in samples() if each.op == op and not each.schema.domain and each.opset > OLDEST):
        for constants in (True, False):
            model, feed = sample.model(constants, dynamic=not constants), sample.feed(constants)
            if (op, sample.opset) == ("ReduceLogSumExp", 28):  # The runtime takes it apart, and Exp then overflows.
                continue
            if (expected := outcome(run, model, feed)) is None:
                continue
            for target in {sample.opset - 1, OLDEST} if constants else {OLDEST}:
                try:
                    result = raised(model, target)
                except fnopt.ModelError as error:
                    assert f"{op} node" in str(error) and "is not valid" not in str(error), sample
                    continue
                try:
                    check_against_the_schemas(result)
                    # The runtime has fewer kernels for old opsets than the specification allows.
                    actual = outcome(run, result, feed) or fnopt.InterpreterExecutable(result).run(None, feed)
                    if is_comparable(sample):
                        assert_close(actual, expected)
                except Exception as error:
                    error.add_note(f"{sample}, lowered to opset {target}")
                    raise
                lowered[target] += 1
    assert lowered[OLDEST] or op not in MUST_REACH_THE_OLDEST


@pytest.mark.parametrize("opset", [11, 13, 16, 19])
def test_a_transformer_layer_is_lowered_and_verified(opset):
    text = """(float[B,S,8] x) => (float[B,S,8] y) { n = LayerNormalization(x, gain, gain)  s = Shape<end=2>(x)
        t = Concat<axis=0>(s, heads)  h = Reshape<allowzero=1>(n, t)  p = Softmax<axis=1>(h)  whole = Shape(x)
        m = Reshape<allowzero=1>(p, whole)  g = Gelu(m)  y = RMSNormalization(g, gain) }"""
    result = fnopt.optimize(model := parse(text, 23, gain=(8,), heads=[-1, 4]), opset=opset)
    optimized = result.to_proto()
    assert (result.report.after.opset, result.report.verification.outcome) == (opset, "verified")
    assert optimized.ir_version == onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    assert "If" not in operators(optimized.graph)
    assert_same_results(optimized, model)


def test_a_reshape_to_a_real_zero_keeps_it():
    model = parse(
        "(float[N,M] x) => (float[M,N] y) { s = Shape(x)  t = Gather(s, turn)  y = Reshape<allowzero=1>(x, t) }",
        turn=[1, 0],
    )
    feeds = [{"x": np.ones(shape, np.float32)} for shape in ((2, 3), (0, 3), (3, 0))]
    assert_same_results(raised(model, 13), model, feeds)


@pytest.mark.parametrize(
    ("body", "opset", "cause"),
    [
        ("y = ReduceSum(x, axes)", 12, "ReduceSum node 'y' computes its axes"),
        ('y = Pad<mode="wrap">(x, axes)', 18, "has the mode 'wrap'"),
        ('y = Einsum<equation="ij->ji">(x)', 11, "came in opset 12"),
        ("b = Cast<to=17>(x)  y = Cast<to=1>(b)", 18, "float8e4m3fn"),
    ],
)
def test_what_the_older_opset_cannot_say_is_refused_with_its_node(body, opset, cause):
    with pytest.raises(fnopt.ModelError, match=f"cannot be lowered from opset 21 to {opset}: .*{cause}"):
        raised(parse(f"(float[2,2] x, int64[4] axes) => (float[] y) {{ {body} }}", 21), opset)


def test_a_function_is_lowered_too():
    text = """<ir_version: 10, opset_import: ["" : 20, "local" : 1]>
        main (float[N] x) => (float[N] y) { y = local.f(x) }
        <domain: "local", opset_import: ["" : 20]> f (a) => (b) { b = Gelu(a) }"""
    assert_same_results(lowered := raised(model := parse(text), 12), model)
    assert "Erf" in operators(lowered.graph)
