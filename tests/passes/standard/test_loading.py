"""What ONNX Runtime loads and runs with its default settings, it still does after the pass."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import fnopt
from tests.support import assert_becomes, assert_close, no_pass, operators, optimize_unverified, parse, sample_feed


def run_by_default(model, feed):
    return ort.InferenceSession(model.SerializeToString()).run(None, feed)


def assert_runs_alike(model, feed):
    optimized = optimize_unverified(model).to_proto()
    assert_close(run_by_default(optimized, feed), run_by_default(model, feed))
    assert (optimized.graph.input, optimized.graph.output) == (model.graph.input, model.graph.output)
    return optimized


def greedy_search(before="", inside="", hidden="e"):
    """The operator finds its decoder's inputs and outputs by name, and `input_ids` is the model's input too."""
    model = parse(
        f"""(int32[B,S] input_ids, int32[1] max_length) => (int32[B,M] sequences) {{ {before}
        sequences = com.microsoft.GreedySearch<eos_token_id=7, pad_token_id=7, model_type=0, decoder = gpt
            (int32[B,T] input_ids, int32[B,T] position_ids, int32[B,L] attention_mask, float[2,B,1,P,4] past_0)
            => (float[B,T,8] logits, float[2,B,1,L,4] present_0) <int64[2] axes = {{0, 2}}> {{
            e = Gather(table, input_ids)  {inside}  scores = MatMul({hidden}, out)  logits = Identity(scores)
            k = Unsqueeze(e, axes)  kv = Concat<axis=0>(k, k)  present_0 = Concat<axis=3>(past_0, kv)
        }}>(input_ids, max_length) }}""",
        13,
    )
    rng = np.random.default_rng(0)
    model.graph.node[-1].attribute[-1].g.initializer.extend(
        onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name)
        for name, shape in (("table", (8, 4)), ("out", (4, 8)))
    )
    return model


PROMPT = {"input_ids": np.int32([[1, 2]]), "max_length": np.int32([6])}
SEARCHES = {
    "plain": greedy_search(),
    # Without the Identity, the decoder would read the outer `input_ids`, which its own input hides.
    "captures": greedy_search(
        "prompt = Identity(input_ids)",
        "top = ReduceMax<keepdims=0>(prompt)  shift = Cast<to=1>(top)  h = Sub(e, shift)",
        "h",
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_the_subgraph_of_a_search_operator_keeps_its_interface(name):
    before, after = (
        m.graph.node[-1].attribute[-1].g for m in (SEARCHES[name], assert_runs_alike(SEARCHES[name], PROMPT))
    )
    assert (after.input, after.output) == (before.input, before.output)
    assert "Identity" not in operators(after)


@pytest.mark.parametrize("optimizes", [False, True])
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_operator_compiles(name, optimizes):
    executable = fnopt.compile(SEARCHES[name], verify=False, **{} if optimizes else {"registry": no_pass()})
    assert_close(executable.run(None, PROMPT), run_by_default(SEARCHES[name], PROMPT))


def test_subgraphs_of_an_unknown_operator_keep_their_names_and_read_nothing_new():
    body = """{} (float[300] x) => (float[300] y) <float k = {{2}}> {{
        t = Mul(x, k)  s = Sin(outer)  u = Sub(t, s)  y = Div(u, w) }}"""
    model = parse(f"""(float[300] x, float[300] outer) => (float[300] y, float[300] z) <float two = {{2}}> {{
        m = Mul(x, two)  n = Sin(outer)
        z = local.Unknown<first = {body.format("a")}, second = {body.format("b")}>(m, n)  y = Identity(m) }}""")
    for attribute in model.graph.node[2].attribute:
        attribute.g.initializer.append(onnx.numpy_helper.from_array(np.arange(300, dtype=np.float32), "w"))
    optimized = optimize_unverified(model).to_proto()
    onnx.checker.check_model(optimized)
    for attribute in next(node for node in optimized.graph.node if node.domain).attribute:
        graph = attribute.g
        defined = {value.name for value in (*graph.input, *graph.initializer)} | {n.output[0] for n in graph.node}
        assert [node.output[0] for node in graph.node] == ["t", "s", "u", "y"]
        assert {name for node in graph.node for name in node.input} - defined == {"outer"}


@pytest.mark.parametrize("inputs", ['n, ""', '"", go'])
def test_a_loop_lists_the_inputs_that_it_leaves_out(inputs):
    model = parse(f"""(int64 n, bool go, float[2] x) => (float[?,2] y) {{ y = Loop<body = b (int64 i, bool c)
        => (bool d, float[2] r) <int64 last = {{2}}> {{ d = Less(i, last)  r = Neg(x) }}>({inputs}) }}""")
    feed = {"n": np.array(3), "go": np.array(True), "x": np.float32([1, 2])}
    assert_becomes(model, "Loop Less Neg", feeds=[feed])
    for jit_level in (0, 2):
        assert_close(fnopt.compile(model, jit_level=jit_level).run(None, feed), run_by_default(model, feed))


UNEQUAL_NAMESAKES = {
    "inputs": """(float[B,S,8] x, float[B,S,8] y) => (float[?,?,?] p, float[?,?,?] q) {
        a = Sin(x)  p = Cos(a)  s = Shape(y)  r = Reshape(y, s)  b = Sin(r)  q = Cos(b) }""",
    "notes": """(float[B,S,8] x, float[B,T,8] y) => (float[?,?,?] p, float[?,?,?] q) <float[B,S,8] r> {
        a = Sin(x)  p = Cos(a)  r = Abs(y)  s = Shape(r)  v = Reshape(r, s)  b = Sin(v)  c = Tan(b)  q = Cos(c) }""",
    "an output": """(float[B,S,8] x, float[B,T,8] y) => (float[?,?,?] p, float[?,?,?] q, float[B,S,8] z) {
        a = Sin(x)  p = Cos(a)  r = Abs(y)  z = Identity(r)  b = Sin(r)  q = Cos(b) }""",
}


@pytest.mark.parametrize("name", UNEQUAL_NAMESAKES)
def test_dimensions_that_share_a_name_may_differ_in_size(name):
    model = parse(UNEQUAL_NAMESAKES[name])
    optimized = optimize_unverified(model).to_proto()
    assert (optimized.graph.input, optimized.graph.output) == (model.graph.input, model.graph.output)
    for lengths in ((7, 5), (5, 7)):
        feed = {name: np.ones((2, length, 8), np.float32) for name, length in zip("xy", lengths, strict=True)}
        assert_close(run_by_default(optimized, feed), fnopt.compile(model, jit_level=0).run(None, feed))


def test_sizes_that_are_vouched_to_be_equal_need_no_notes():
    result = optimize_unverified(parse(UNEQUAL_NAMESAKES["inputs"]), options={"trust_names": True, "value_info": False})
    assert not result.to_proto().graph.value_info


@pytest.mark.parametrize("copy", ["Identity(t)", "Sin(x)"])
def test_a_stale_output_shape_does_not_reach_other_readers(copy):
    model = parse(f"""(float[N,2] x) => (float[1,2] y, int64[2] z) {{
        t = Sin(x)  y = {copy}  g = com.microsoft.FastGelu(t)  z = Shape(g) }}""")
    feed = sample_feed(model)
    assert_close(run_by_default(optimize_unverified(model).to_proto(), feed), [np.sin(feed["x"]), np.array([3, 2])])


@pytest.mark.parametrize("step", [-1, -2])
@pytest.mark.parametrize(("dtype", "end"), [(np.int64, 2**63 - 1), (np.int64, 2**31 - 1), (np.int32, 2**31 - 1)])
def test_a_backward_slice_to_the_largest_integer_keeps_its_length_once_its_start_is_known(dtype, end, step):
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = f"""(float[5] x, float[N,3] z) => (float[?] y, int64[1] n) {{
        s = Shape(z)  m = Gather(s, one)  start = Cast<to={to}>(m)
        y = Slice(x, start, end, axis, step)  n = Shape(y) }}"""
    model = parse(text, end=dtype([end]), axis=dtype([0]), step=dtype([step]), one=[1])
    feed = sample_feed(model)
    expected = feed["x"][3::step]
    assert_close(run_by_default(optimize_unverified(model).to_proto(), feed), [expected, np.int64(expected.shape)])


def test_a_forward_slice_keeps_its_end_beside_a_backward_one():
    text = "(float[N,M] x) => (float[?,?] y) { y = Slice(x, starts, ends, axes, steps) }"
    model = parse(text, starts=[1, -1], ends=[2**63 - 1] * 2, axes=[0, 1], steps=[1, -1])
    assert_becomes(model, "Slice", by="spell_backward_end", feeds=[sample_feed(model, size) for size in (0, 1, 3)])


TARGETS = {
    "a size is reused": "b = Slice(s, zero, one)  t = Concat<axis=0>(b, six, c, eight)",
    "a size is folded beside a copy": "t = Concat<axis=0>(a, most, c, eight)",
    "a size is folded beside a zero": "t = Concat<axis=0>(zero, most, c, eight)",
}


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("name", TARGETS)
def test_a_computed_reshape_target_still_fits_an_empty_batch(name, opset):
    text = f"""(float[N,6,K] x, float[M,6] z) => (float[?,?,?,?] y, int64 g, int64[1] a) {{
        s = Shape(x)  g = Gather(s, first)  a = Unsqueeze(g, zero)
        other = Shape(z)  c = Gather(other, zero)  least = Min(c, six)  most = Max(least, six)
        {TARGETS[name]}  y = Reshape(x, t) }}"""
    model = parse(text, opset, first=np.int64(0), zero=[0], one=[1], six=[6], eight=[8])
    feeds = [{"x": np.ones((batch, 6, 24), np.float32), "z": np.ones((3, 6), np.float32)} for batch in (0, 2)]
    for feed in feeds:
        assert_runs_alike(model, feed)
    unguarded = optimize_unverified(model, options={"skip": "guard_reshape_target"}).to_proto()
    with pytest.raises(Exception, match="0,6,-1,8"):
        run_by_default(unguarded, feeds[0])


def test_a_folded_output_may_be_declared_with_a_stale_shape():
    model = parse("(float[2] x) => (float[2] y, float[1] k) { y = Sin(x)  k = Concat<axis=0>(w, w) }", w=(2,))
    assert_runs_alike(model, sample_feed(model))
