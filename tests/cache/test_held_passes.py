"""The key of a pass covers the passes and the other code that it holds, wherever it holds them."""

import collections
import dataclasses
import functools
import logging
import subprocess
import sys
import threading
import types
import weakref

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes import common

import fnopt
from fnopt.registry import registry_of
from tests.support import parse

MODEL = parse("(float[2] x) => (float[2] y) { y = Sin(x) }")
GLOBAL_PASSES = []


class Append:
    name, key = "append", ""

    def cache_key(self):
        return self.key


class AppendA(Append):
    def run(self, model, context):
        model.graph.name += "a"


class AppendB(Append):
    def run(self, model, context):
        model.graph.name += "b"


class Outer:
    """Its key says nothing of what it holds."""

    name = "outer"

    def __init__(self, held, unpack):
        self.held, self.unpack = held, unpack

    def run(self, model, context):
        for each in self.unpack(self.held):
            each.run(model, context)

    def cache_key(self):
        return ""


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


class Private:
    def __init__(self, inner):
        self.__inner = inner

    @property
    def inner(self):
        return self.__inner


Pair = collections.namedtuple("Pair", ["inner", "other"])


def run_inner(inner, model):
    inner.run(model, None)


def run_global_passes(model):
    for each in GLOBAL_PASSES:
        each.run(model, None)


def in_global(inner):
    GLOBAL_PASSES[:] = [inner]
    return fnopt.ir_pass("outer", run_global_passes, cache_key="")


def adapted(function):
    return fnopt.ir_pass("outer", function, cache_key="")


def by_attribute(holder):
    return Outer(holder, lambda held: [held.inner])


HOLDERS = {
    "attribute": lambda inner: Outer(inner, lambda held: [held]),
    "tuple": lambda inner: Outer((inner,), iter),
    "nested list": lambda inner: Outer([[inner]], lambda held: held[0]),
    "set": lambda inner: Outer({inner}, iter),
    "deque": lambda inner: Outer(collections.deque([inner]), iter),
    "dict value": lambda inner: Outer({"it": inner}, lambda held: held.values()),
    "dict key": lambda inner: Outer({inner: 1}, iter),
    "chain map": lambda inner: Outer(collections.ChainMap({"it": inner}), lambda held: held.values()),
    "namespace": lambda inner: by_attribute(types.SimpleNamespace(inner=inner)),
    "slots": lambda inner: by_attribute(Slotted(inner)),
    "plain object": lambda inner: by_attribute(Private(inner)),
    "named tuple": lambda inner: by_attribute(Pair(inner, 0)),
    "class attribute": lambda inner: by_attribute(type("Holder", (), {"inner": inner})),
    "weak reference": lambda inner: Outer(weakref.ref(inner), lambda held: [held()]),
    "registry": lambda inner: Outer(registry_of(inner), lambda held: [held.held]),
    "closure": lambda inner: adapted(lambda model: inner.run(model, None)),
    "default": lambda inner: adapted(lambda model, it=inner: it.run(model, None)),
    "partial": lambda inner: adapted(functools.partial(run_inner, inner)),
    "bound method": lambda inner: adapted(functools.partial(inner.run, context=None)),
    "adapter in a list": lambda inner: Outer([adapted(functools.partial(run_inner, inner))], iter),
    "global": in_global,
}


def outcome(outer):
    result = fnopt.optimize(MODEL, registry=registry_of(outer), verify=False)
    return result.model.graph.name.removeprefix("main"), result.report.cached


@pytest.mark.parametrize("holder", HOLDERS)
def test_another_inner_pass_or_key_is_a_miss_and_an_equal_one_a_hit(holder):
    rekeyed = AppendA()
    rekeyed.key = "other"
    outcomes = [outcome(HOLDERS[holder](inner)) for inner in (AppendA(), AppendB(), rekeyed, AppendA())]
    assert outcomes == [("a", False), ("b", False), ("a", False), ("a", True)]


def test_the_order_and_the_repeats_of_inner_passes_count():
    a, b = AppendA(), AppendB()
    for word, passes in {"ab": [a, b], "ba": [b, a], "aba": [a, b, a], "abb": [a, b, b]}.items():
        assert outcome(Outer(passes, iter)) == (word, False)


def test_the_passes_in_a_sequence_of_onnx_ir_count():
    def sequence(*passes):
        return outcome(adapted(ir.passes.Sequential(*passes)))[1]

    kinds = [common.RemoveUnusedNodesPass, common.TopologicalSortPass, common.RemoveUnusedNodesPass]
    assert [sequence(kind()) for kind in kinds] == [False, False, True]


def test_an_inner_pass_without_a_key_keeps_the_outer_out_of_the_cache():
    outer = Outer([fnopt.ir_pass("keyless", lambda model: None)], iter)
    report = [fnopt.optimize(MODEL, registry=registry_of(outer)).report for _ in range(2)][-1]
    assert (report.cached, report.cache_notes) == (False, ["the pass 'keyless' has no cache_key"])


def test_ordinary_state_does_not_spoil_the_key():
    outer = Outer([AppendA()], iter)
    outer.log, outer.lock, outer.table, outer.itself = logging.getLogger(), threading.Lock(), np.ones(9), outer
    outer.records = [Slotted(0)]
    assert outcome(outer) == ("a", False)
    outer.records += [Slotted(1), ("text", 2)]
    outer.latest = ir.from_proto(MODEL)
    assert outcome(outer) == ("a", True)


@pytest.mark.parametrize("kind", ["name = 'inner'; cache_key = lambda self: ''", "pass"], ids=["pass", "helper"])
def test_an_edit_to_what_is_held_is_a_miss_though_the_outer_pass_does_not_import_it(tmp_path, kind):
    (tmp_path / "m.onnx").write_bytes(MODEL.SerializeToString())
    (tmp_path / "outer.py").write_text("""
class Outer:
    name = "outer"
    def __init__(self, *passes): self.passes = passes
    def cache_key(self): return ""
    def run(self, model, context): self.passes[0].run(model, context)
""")
    job = """import fnopt, inner, outer
fnopt.global_registry().init(outer.Outer(inner.Inner()))
result = fnopt.optimize("m.onnx", verify=False)
print(result.model.graph.name, result.report.cache_notes)"""
    for word in ("first", "second"):
        code = f"class Inner:\n    {kind}\n    def run(self, model, context): model.graph.name = {word!r}"
        (tmp_path / "inner.py").write_text(code)
        assert subprocess.check_output([sys.executable, "-Bc", job], cwd=tmp_path, text=True) == f"{word} []\n"
