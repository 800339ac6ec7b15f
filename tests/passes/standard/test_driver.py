import sys

import pytest

import fnopt
from fnopt.context import PassContext
from fnopt.model.load import load
from fnopt.passes.standard import StandardPass
from fnopt.passes.standard.rules import RULES
from fnopt.rewrite.rule import Stage, rule
from fnopt.rules import RulePass, analysis
from tests.support import assert_stays, optimize_unverified, parse


def deep(count):
    layers = " ".join(
        f"s{i} = Shape(v{i})  r{i} = Reshape(v{i}, s{i})  m{i} = Mul(r{i}, one)  v{i + 1} = Sin(m{i})"
        for i in range(count)
    )
    return f"(float[N,2] v0) => (float[N,2] v{count}) <float one = {{1}}> {{ {layers} }}"


def wide(count):
    branches = " ".join(
        f"k{i} = Constant<value_float={i + 2}.0>()  a{i} = Sub(x, k{i})  b{i} = Identity(a{i})" for i in range(count)
    )
    outputs, operands = (", ".join(form.format(i) for i in range(count)) for form in ("float[N] a{}", "b{}"))
    return f"(float[N] x) => (float[?] y, {outputs}) {{ {branches}  y = Concat<axis=0>({operands}) }}"


def nested_concats(count):
    chain = " ".join(f"v{i + 1} = Concat<axis=0>(v{i}, v0)" for i in range(count))
    return f"(float[N] v0) => (float[?] v{count}) {{ {chain} }}"


def many_slices(count):
    cuts = " ".join(
        f"k{i} = Constant<value_ints=[{i}]>()  s{i} = Slice(x, k{i}, k{i + 1})  e{i} = Exp(s{i})" for i in range(count)
    )
    return f"""(float[{count}] x) => (float[?] y) <int64[1] k{count} = {{{count}}}> {{ {cuts}
        y = Concat<axis=0>({", ".join(f"e{i}" for i in range(count))}) }}"""


def many_attributes(count):
    nodes = " ".join(f"a{i} = Elu<alpha={i}.0>(x)" for i in range(count))
    return f"(float[N] x) => (float[N] y) {{ {nodes}  y = Sum({', '.join(f'a{i}' for i in range(count))}) }}"


GRAPH_SHAPES = (deep, wide, nested_concats, many_slices, many_attributes)


def work(model):
    """The lines of Python that optimizing `model` takes, which unlike time is the same on every run."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        optimize_unverified(model)
    finally:
        sys.settrace(tracer)
    return lines


@pytest.mark.parametrize("shape", GRAPH_SHAPES)
def test_work_is_linear_in_the_graph(shape):
    optimize_unverified(parse(shape(2)))  # imports
    assert work(parse(shape(1500))) <= 12 * work(parse(shape(150)))


def test_rules_that_undo_each_other_fail_loudly():
    @rule("Add")
    def swap(node, rewriter):
        return rewriter.add("Add", *node.inputs[::-1])

    model = parse("(float a, float b) => (float y) { y = Add(a, b) }")
    with pytest.raises(fnopt.PassError, match=r"does not end.*swap"):
        fnopt.PassRunner().run(RulePass("swapping", swap), model)


def test_an_analysis_is_computed_again_only_after_its_node_has_changed():
    computed = []

    @analysis
    def source_of(rewriter, node):
        computed.append(node.inputs[0].name)
        return node.inputs[0]

    @rule("Exp")
    def ask(node, rewriter):
        assert source_of(rewriter, node) is source_of(rewriter, node) is node.inputs[0]

    @rule("Identity", stage=Stage.FUSE)
    def remove_late(node, rewriter):
        return node.inputs[0]

    model = parse("(float[2] x) => (float[2] y) { t = Identity(x)  y = Exp(t) }")
    fnopt.PassRunner().run(RulePass("asking", ask, remove_late), model)
    assert computed == ["t", "x"]


def test_a_lifted_branch_stays_in_place_if_the_rule_gives_up():
    @rule("If")
    def hesitate(node, rewriter):
        rewriter.lift(node.bodies["then_branch"][0])

    branches = "then_branch = a () => (float[2] t) { t = Neg(x) }, else_branch = b () => (float[2] e) { e = Abs(x) }"
    model = parse(f"(bool c, float[2] x) => (float[2] y) {{ y = If<{branches}>(c) }}")
    assert [node.op_type for node in fnopt.PassRunner().run(RulePass("hesitating", hesitate), model).graph] == ["If"]


def test_a_skipped_rule_does_not_fire():
    assert_stays("(float[2] x) => (float[2] y) { t = Neg(x)  y = Neg(t) }", options={"skip": ["cancel_negations"]})


@pytest.mark.parametrize(
    "node", ["Transpose<perm=[0,0]>(x)", "Concat(x, x)", "Squeeze(x, x, x)", "Gather<axis=7>(x, i)", "Relu<beta=1>(x)"]
)
def test_a_malformed_node_is_left_as_it_is(node):
    model = parse(f"(float[2,2] x) => (float[] y) {{ t = {node}  y = Relu(t) }}", i=0)
    assert optimize_unverified(model).to_proto().graph.node == model.graph.node


def test_each_rule_is_headed_by_its_identity():
    assert all(rule.identity for rule in RULES)


def test_the_context_lists_the_rules_in_the_order_in_which_they_first_fired():
    text = """(float[2] x) => (float[2] y) { a = local.F(x)  n = Neg(a)  m = Neg(n)
        i = Identity(m)  j = Identity(i)  k = Identity(j)  y = Sin(k) }
        <domain: "local", opset_import: ["" : 18]> F (a) => (b) { b = Cos(a) }"""
    context = PassContext()
    StandardPass().run(load(parse(text)).to_model(), context)
    assert list(context.rule_hits.items()) == [("inline_functions", 1), ("cancel_negations", 1), ("remove_copy", 3)]


def test_the_engine_leaves_the_source_graph_for_the_verifier_to_use():
    branches = "then_branch = a () => (float[2] t) { t = Neg(i) }, else_branch = b () => (float[2] e) { e = Abs(i) }"
    text = f"(bool c, float[2] x) => (float[2] y) <float k = {{1}}> {{ i = Mul(x, k)  y = If<{branches}>(c) }}"
    model = load(parse(text)).to_model()
    source, before = model.graph, str(model.graph)
    StandardPass().run(model, PassContext())
    assert str(source) == before != str(model.graph)
