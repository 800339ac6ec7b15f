import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fnopt.testing
from fnopt.passes.tune import fusing
from fnopt.passes.tune.merging import merged
from fnopt.rules import RulePass
from tests.passes.standard.fuzz import fusion_motifs
from tests.passes.standard.fuzz.builder import Builder, InvalidError
from tests.passes.standard.fuzz.graphs import grow
from tests.passes.standard.fuzz.test_random_graphs import accepted_feeds
from tests.passes.tune.support import RNG, cosine, prefer, tune, weights
from tests.support import assert_close, assert_same_results, operators, parse, run, session

LAYER = """q{i} = MatMul(x{i}, wq{i})  k{i} = MatMul(x{i}, wk{i})  v{i} = MatMul(x{i}, wv{i})
    a{i} = Reshape(q{i}, heads)  b{i} = Reshape(k{i}, heads)  c{i} = Reshape(v{i}, heads)
    d{i} = Transpose<perm=[0,2,1,3]>(a{i})  e{i} = Transpose<perm=[0,2,1,3]>(b{i})
    f{i} = Transpose<perm=[0,2,1,3]>(c{i})
    keys{i} = Concat<axis=2>(pk{i}, e{i})  values{i} = Concat<axis=2>(pv{i}, f{i})
    t{i} = Transpose<perm=[0,1,3,2]>(keys{i})  s{i} = MatMul(d{i}, t{i})  h{i} = Mul(s{i}, scale)
    m{i} = Add(h{i}, mask)  p{i} = Softmax(m{i})  o{i} = MatMul(p{i}, values{i})  r{i} = Transpose<perm=[0,2,1,3]>(o{i})
    u{i} = Reshape(r{i}, width)  z{i} = MatMul(u{i}, wo{i})  x{j} = Add(z{i}, x{i})"""
EXACT = {"precision": "float32"}


def decoder():
    caches = ", ".join(f"float[B,4,P,16] p{part}{i}" for i in range(2) for part in "kv")
    outputs = ", ".join(f"float[?,4,?,16] {part}{i}" for i in range(2) for part in ("keys", "values"))
    body = " ".join(LAYER.format(i=i, j=i + 1) for i in range(2))
    text = f"(float[B,S,64] x0, float[B,1,S,1] mask, {caches}) => (float[?,?,64] x2, {outputs}) {{ {body} }}"
    matrices = {f"w{part}{i}": weights(64, 64) for i in range(2) for part in "qkvo"}
    return parse(text, heads=[0, 0, 4, 16], width=[0, 0, 64], scale=np.float32(0.25), **matrices)


def step(batch=2, length=3, past=5, masks=None):
    shapes = {"x0": (batch, length, 64), "mask": (masks or batch, 1, length, 1)}
    shapes |= {f"p{part}{i}": (batch, 4, past, 16) for i in range(2) for part in "kv"}
    return {name: RNG.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def encoder():
    text = """(float[2,40,64] x) => (float[2,40,64] y) {
        q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x) }"""
    return parse(text, w=weights(64, 64) / 8), [{"x": RNG.standard_normal((2, 40, 64), np.float32)} for _ in range(4)]


@pytest.fixture
def fused_is_faster(monkeypatch):
    monkeypatch.setattr(fusing, "speed_up", lambda *arguments: 2)


@pytest.mark.usefixtures("fused_is_faster")
def test_a_decoder_is_fused_and_still_takes_every_input_that_it_took():
    result = tune(model := decoder(), [step() for _ in range(4)], options=EXACT)
    tuned, verification = result.to_proto(), result.report.verification
    assert (verification.outcome, result.report.rule_hits["fuse_attention"]) == ("verified", 2)
    assert "attend_over_cache" in result.report.rule_hits
    assert verification.performance.bytes_after < verification.performance.bytes_before * 1.1
    onnx.checker.check_model(tuned, full_check=True)
    assert_same_results(tuned, model, [step(), step(past=0), step(batch=0), step(masks=1)])
    assert [node.op_type for node in tuned.graph.node].count("MatMul") == 4  # The weights stand once.


@pytest.mark.usefixtures("fused_is_faster")
def test_the_layers_between_the_checks_are_quantized(monkeypatch):
    prefer(monkeypatch, "int8")
    result = tune(model := decoder(), [step() for _ in range(8)])
    assert result.report.verification.outcome == "within_budget"
    assert {"Attention", "MatMulIntegerToFloat"} <= set(operators(result.to_proto().graph))
    for feed in (step(), step(past=0)):
        assert cosine(run(result.to_proto(), feed)[0], run(model, feed)[0]) > 0.995


@pytest.mark.parametrize(
    ("gains", "operator"), [((0.9, 0.9), "Softmax"), ((1.1, 0.9), "Attention"), ((1.1, 1.1), "MultiHeadAttention")]
)
def test_the_clock_chooses_the_form_of_attention(gains, operator, monkeypatch):
    monkeypatch.setattr(fusing, "speed_up", lambda *arguments, times=iter(gains): next(times))  # noqa: B008
    result = tune(*encoder(), options=EXACT)
    assert operator in operators(result.to_proto().graph)
    assert result.report.verification.outcome == "verified"


@pytest.mark.usefixtures("fused_is_faster")
def test_an_opset_that_the_user_names_is_kept():
    assert tune(*encoder(), options=EXACT, opset=19).report.after.opset == 19


@pytest.mark.usefixtures("fused_is_faster")
def test_exact_work_that_fails_verification_is_undone_before_any_precision_is_lowered(monkeypatch):
    @fnopt.rules.rule("Attention")
    def wrong(node, rewriter):
        return rewriter.add("com.microsoft.MultiHeadAttention", *node.inputs, num_heads=1, scale=0.99)

    monkeypatch.setattr(fusing, "attend_in_blocks", wrong)
    result = tune(*encoder())
    assert "Attention" in operators(result.to_proto().graph)
    assert any("failed verification" in note for note in result.report.notes)


def test_a_pass_that_wrongly_calls_its_result_exact_is_refused():
    class Boastful:
        name, lossy = "boastful", True

        def run(self, model, context):
            (weight,) = model.graph.initializers.values()
            weight.const_value, context.is_exact = ir.tensor(weight.const_value.numpy() * np.float32(1.02)), True

    model, feeds = encoder()
    with pytest.raises(fnopt.VerificationError, match="mismatch"):
        fnopt.optimize(model, passes=Boastful(), feeds=feeds, quality="features")


def test_a_weight_that_training_info_names_stays():
    model, feeds = encoder()
    model.training_info.add().update_binding.add(key="w", value="new")
    tuned = tune(model, feeds, options={"goal": "size"}).to_proto()
    assert model.graph.initializer[0] in tuned.graph.initializer


@pytest.mark.parametrize("settings", [", is_causal=1", ", softcap=2.0"])
def test_attention_with_further_settings_is_not_run_in_blocks(settings):
    text = f"(float[2,5,8] x) => (float[2,5,8] y) {{ y = Attention<q_num_heads=2, kv_num_heads=2{settings}>(x, x, x) }}"
    fnopt.testing.assert_unchanged(fusing.attend_in_blocks, onnx.printer.to_text(parse(text, 23)))


@settings(max_examples=settings.default.max_examples // 3)
@given(st.randoms(use_true_random=True))
def test_merged_versions_of_random_graphs_keep_their_results(source):
    builder = Builder(source)
    builder.opset = 23
    try:
        builder.choose(fusion_motifs.attention, fusion_motifs.short_attention)(builder)
    except InvalidError:
        assume(False)
    grow(builder, builder.choose(0, 1, 2))
    model, _ = builder.model()
    assume(accepted := accepted_feeds(builder, model))
    loaded, context = fnopt.optimize(model, passes=(), verify=False, cache=False).model, fnopt.PassContext()
    careful = fusing.simplified(loaded, context, "fuse_attention").model
    bold = fusing.simplified(loaded, context, nonempty=True, trust_names=True).model
    RulePass("blocks", fusing.attend_in_blocks).run(bold, context)
    assume(not fusing._has_bodies(careful) and not fusing._has_bodies(bold))
    assume((result := merged(careful, bold, fusing._keeps_promises)) is not None)
    after = session(fnopt.optimize(result, passes=(), verify=False, cache=False).to_proto())
    for index, expected in accepted.items():
        assert_close(after.run(None, builder.feeds[index]), expected)
