"""Past a limit the refusal is clear, and within a cap on memory that going on would break."""

import json
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fnopt
from fnopt import limits
from tests.support import assert_same_results, cli, optimize_unverified, parse

HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>'
FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def ifs(depth, inner="y0 = Neg(x)"):
    opening = (
        "y{0} = If<else_branch = e () => (float[2] z{0}) {{ z{0} = Abs(x) }}, then_branch = t () => (float[2] y{1}) {{"
    )
    return " ".join(opening.format(level, level - 1) for level in range(depth, 0, -1)) + inner + " }>(c)" * depth


def nested(depth):
    return f"g (float[2] x, bool c) => (float[2] y{depth}) {{ {ifs(depth)} }}"


def calls(depth, body="y = local.F{0}(x, c)", result="y"):
    functions = [f"F{level + 1} (x, c) => ({result}) {{ {body.format(level)} }}" for level in range(1, depth)]
    main = f"g (float[2] x, bool c) => (float[2] y) {{ y = local.F{depth}(x, c) }}"
    return f" {FUNCTION} ".join([main, "F1 (x, c) => (y) { y = Sin(x) }", *functions])


def chain(step, count, declared):
    steps = " ".join(step.format(index, index + 1) for index in range(count))
    return f"g (float[{declared}] v0) => (float[1] y) {{ {steps} y = ReduceSum(v{count}) }}"


@pytest.fixture
def capped(tmp_path):
    """Runs a command on a model, in a process that may write to no more than 2 GB of memory."""
    if sys.platform != "linux":
        pytest.skip("only Linux caps the memory of a process")
    import resource

    def run(command, text, *flags):
        (tmp_path / "m.onnxtxt").write_text(f"{HEADER} {text}")
        cap = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))}
        return cli(command, tmp_path / "m.onnxtxt", *flags, timeout=120, **cap)

    return run


@pytest.mark.parametrize(
    "text", [nested(limits.MOST_NESTED_GRAPHS), calls(limits.MOST_NESTED_CALLS)], ids=["ifs", "calls"]
)
@pytest.mark.parametrize("options", [{}, {"keep_functions": True}])
def test_a_model_at_a_limit_is_optimized_verified_and_run(text, options):
    model, feed = parse(f"{HEADER} {text}"), {"x": np.float32([1, -2]), "c": np.array(True)}
    optimized = fnopt.optimize(model, options=options, strict=True).to_proto()
    assert_same_results(optimized, model, [feed])
    runs = fnopt.compile(model, options=options), fnopt.InterpreterExecutable(model)
    np.testing.assert_allclose(*(each.run(None, feed) for each in runs), rtol=1e-6)


PAST = {
    "subgraphs": (nested(limits.MOST_NESTED_GRAPHS + 1), "limit is 30 levels"),
    "past protobuf's depth": (nested(40), "limit is 30 levels"),
    "past the parser's depth": (nested(5000), "depth of 100"),
    "subgraphs through calls": (
        calls(6, ifs(8, "y0 = local.F#(x, c)").replace("{", "{{").replace("}", "}}").replace("#", "{0}"), "y8"),
        "limit is 30 levels",
    ),
    "calls": (calls(limits.MOST_NESTED_CALLS + 1), "limit of 64"),
    "many calls": (calls(3000), "limit of 64"),
    "expansion": (calls(40, "t = local.F{0}(x, c)  y = local.F{0}(t, c)"), "limit of 1,000,000 nodes"),
}


@pytest.mark.parametrize("case", PAST)
def test_nesting_past_a_limit_is_refused(capped, case):
    text, message = PAST[case]
    done = capped("optimize", text)
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (1, 1, True)


@pytest.mark.parametrize("depth", [31, 33, 34, 1000])
@pytest.mark.parametrize("size", [0, 2000])
def test_a_deep_model_is_refused_in_each_form(depth, size):
    proto = parse("(float x) => (float x) {}")
    model = ir.from_proto(proto)
    graph, body = proto.graph, model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="g", type=onnx.AttributeProto.GRAPH).g
        body.append(ir.node("If", [], {"g": (body := ir.Graph([], [], nodes=[], name="g"))}))
    graph.doc_string = " " * size  # so that the loader enters each level
    for form in (proto, proto.SerializeToString(), model):
        for call in (fnopt.optimize, fnopt.InterpreterExecutable):
            with pytest.raises(fnopt.ModelError, match="nested too deep"):
                call(form)


GREEDY = {
    "one input": "g (float[40000,40000] x) => (float[1,1] y) { y = ReduceSum(x) }",
    "inputs together": "g (float[200000000] a, float[200000000] b) => (float[] y) { y = Add(a, b) }",
    "axes": f"g (float[{','.join('1' * 65)}] x) => (float[] y) {{ y = Neg(x) }}",
    "a size past int64": "g (float[4000000000,4000000000,4000000000] x) => (int64 y) { y = Size(x) }",
    "a broadcast": "g (float[200000,1] x) => (float[1,1] y) { t = Transpose(x)  a = Add(x, t)  y = ReduceSum(a) }",
    "a fill": """g (float[1] x) => (float[1] y) <int64[2] s = {100000, 50000}> {
        c = ConstantOfShape<value = float[1] {1}>(s)  r = ReduceSum<keepdims = 0>(c)  y = Add(x, r) }""",
    "a range": """g (float[1] x) => (float[1] y) <float a = {0}, float b = {5e9}, float d = {1}> {
        c = Range(a, b, d)  r = ReduceSum(c)  y = Add(x, r) }""",
    "doubling": chain("v{1} = Concat<axis = 0>(v{0}, v{0})", 1100, "N"),
    "squaring": chain("s{0} = Shape(v{0})  t{0} = Concat<axis = 0>(v{0}, v{0})  v{1} = Tile(t{0}, s{0})", 40, "N"),
    "a growing loop": """g (float[2] x) => (float[N] y) <int64 n = {1000}, bool t = {1}> { y = Loop<body = b
        (int64 i, bool c, float[N] v) => (bool d, float[M] w) { d = Identity(c)
        w = Concat<axis = 0>(v, v) }>(n, t, x) }""",
}


@pytest.mark.parametrize("case", GREEDY)
def test_neither_folding_nor_generated_inputs_take_memory_past_the_limits(capped, case):
    verification = json.loads(capped("optimize", GREEDY[case], "--json").stdout)["verification"]
    assert verification["outcome"] == "not_verifiable"
    assert "the limit of" in verification["reason"]


def test_run_makes_up_no_inputs_past_the_limit(capped):
    done = capped("run", GREEDY["a broadcast"])
    assert (done.returncode, "limit of 4 GiB; give some with --inputs" in done.stderr) == (2, True)


def test_folds_together_stop_at_the_limit():
    """Each makes 64 MiB, and reduces that to one number."""
    folds = " ".join(f"c{i} = ConstantOfShape<value = float[1] {{{i}}}>(s)  r{i} = ArgMax(c{i})" for i in range(8))
    results = ", ".join(f"int64[1] r{i}" for i in range(8))
    model = parse(f"() => ({results}) {{ {folds} }}", s=np.array([limits.MOST_FOLDED_BYTES // 16]))
    assert optimize_unverified(model).report.after.operators["ArgMax"] == 5
