import threading
import time
from concurrent.futures import ThreadPoolExecutor

import onnx_ir as ir
import pytest
from prometheus_client import REGISTRY, generate_latest

import fnopt
from tests.support import parse


class Pass:
    def __init__(self, name, run=lambda model, context: None):
        self.name, self.run = name, run


def registry_of(a_pass):
    registry = fnopt.PassRegistry()
    registry.init(a_pass)
    return registry


def seconds(name):
    return REGISTRY.get_sample_value("fnopt_pass_seconds_total", {"pass_name": name})


@pytest.fixture
def model():
    return ir.from_proto(parse("(float[2] x) => (float[2] y) { [log] t = Abs(x)  y = Neg(x) }"))


def test_an_empty_registry_returns_the_model_and_records_nothing(model):
    def recorded():
        return [line for line in generate_latest().splitlines() if line.startswith(b"fnopt_")]

    before = recorded()
    assert fnopt.PassRegistry().run(model, fnopt.PassContext()) is model
    assert recorded() == before


def test_a_second_pass_is_refused_by_name():
    registry = registry_of(Pass("first"))
    with pytest.raises(fnopt.PassAlreadyRegisteredError, match=r"'second'.*'first'"):
        registry.init(Pass("second"))
    with pytest.raises(fnopt.PassAlreadyRegisteredError, match=r"'standard'.*'first'"):
        registry.load("standard")
    assert registry.pass_name == "first"


def test_of_racing_threads_one_wins():
    registry, barrier = fnopt.PassRegistry(), threading.Barrier(16)

    def enter(name):
        barrier.wait()
        registry.init(Pass(name))
        return name

    with ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(enter, f"racer{index}") for index in range(16)]
    assert [future.result() for future in futures if not future.exception()] == [registry.pass_name]


def test_runs_overlap_and_all_their_time_is_counted(model):
    barrier = threading.Barrier(4, timeout=30)

    def run(model, context):
        barrier.wait()
        time.sleep(0.05)

    registry = registry_of(Pass("sleepy", run))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(registry.run, [model] * 4, [fnopt.PassContext()] * 4)) == [model] * 4
    assert seconds("sleepy") >= 0.2


def test_a_failed_run_is_counted_and_keeps_its_cause(model):
    registry = registry_of(Pass("unlucky", lambda model, context: time.sleep(0.01) or 1 / 0))
    with pytest.raises(fnopt.PassError, match="'unlucky' failed: ZeroDivisionError") as caught:
        registry.run(model, fnopt.PassContext())
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert seconds("unlucky") >= 0.01


def test_a_pass_may_return_a_new_model_but_nothing_else(model):
    assert registry_of(Pass("clone", lambda model, context: model.clone())).run(model, fnopt.PassContext()) is not model
    with pytest.raises(fnopt.PassError, match="returned a ModelProto"):
        registry_of(Pass("proto", lambda model, context: ir.to_proto(model))).run(model, fnopt.PassContext())


def test_a_lost_control_node_is_an_error(model):
    registry = registry_of(Pass("careless", lambda model, context: model.graph.remove(model.graph.node("log"))))
    with pytest.raises(fnopt.PassError, match="lost the control nodes 'log'"):
        registry.run(model, fnopt.PassContext(control_rets=["log"]))


@pytest.mark.parametrize("thing", [Pass, object(), Pass(""), Pass("idle", None)])
def test_what_is_no_pass_does_not_take_the_slot(thing):
    registry = fnopt.PassRegistry()
    with pytest.raises(fnopt.PluginError):
        registry.init(thing)
    assert registry.pass_name is None


@pytest.mark.parametrize("keywords", [{"jit_level": 3}, {"devices": ["gpu 0"]}])
def test_a_wrong_context_is_refused(keywords):
    with pytest.raises(fnopt.UsageError):
        fnopt.PassContext(**keywords)
