import pytest

import fnopt
from fnopt.graph.analysis import working_graph
from fnopt.graph.copying import fresh_copy
from fnopt.graph.from_ir import Promises, WorkingGraph
from fnopt.graph.inference import Inference
from fnopt.model.load import load
from tests.support import parse

PLAIN = "(float[N,2] x) => (float[N,2] y) <float[2] b = {1, 2}> { a = Add(x, b)  i = Identity(a)  y = Relu(i) }"
UNRANKED = "(float[] x) => (float[] y) { i = Identity(x)  y = Relu(i) }"
BRANCHING = """(float[N,2] x, bool c) => (float[N,2] y) <float[2] b = {1, 2}> { i = Identity(x)  m = Abs(i)
    y = If<then_branch = t () => (float[N,2] p) { p = Add(m, b) },
        else_branch = e () => (float[N,2] q) { q = Neg(m) }>(c) }"""


def described(working):
    def facts(value):
        readers = [(reader.position, place) for reader, place in value.uses]
        return value.name, value.dtype, str(value.shape), str(value.items), value.nbytes, readers

    nodes = (*working.graph.walk(), working.graph.result)
    return [(node.op, node.graph.origin, [facts(value) for value in (*node.inputs, *node.outputs)]) for node in nodes]


def test_a_copy_gets_the_shapes_of_a_new_graph_and_leaves_its_source_alone():
    model = load(parse(BRANCHING)).to_model()
    source, new = working_graph(model, "run"), working_graph(model, "run")
    before, copy = described(source), fresh_copy(source, Promises())
    for working in (copy, new):
        Inference(working).derive()
    assert described(copy) == described(new) != before
    assert described(source) == before


@pytest.mark.parametrize("text", [PLAIN, UNRANKED, BRANCHING], ids=["plain", "unranked", "branching"])
@pytest.mark.parametrize(("job", "count"), [(fnopt.optimize, 2), (fnopt.compile, 2)], ids=["optimize", "compile"])
def test_the_pass_the_verifier_and_the_planner_build_a_model_s_graph_once(text, job, count, monkeypatch):
    built, build = [], WorkingGraph.__init__
    monkeypatch.setattr(WorkingGraph, "__init__", lambda *given, **keywords: built.append(build(*given, **keywords)))
    assert job(parse(text), cache=False).report.verification.outcome == "verified"
    assert len(built) == count
