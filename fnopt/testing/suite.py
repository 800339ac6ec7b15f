"""The conformance suite: what any pass must keep, whatever it does."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import pytest

import fnopt
from fnopt.context import JIT_LEVELS
from fnopt.errors import listing
from fnopt.model.load import load
from fnopt.registry import registry_of
from fnopt.testing.assertions import assert_same_results, model_text
from fnopt.verify.static_checks import lost_metadata

TRAPS = sorted((Path(__file__).parent / "cases").glob("*.onnxtxt"))
"""Small models that each tempt an optimizer into one wrong rewrite. The first line of each says which."""

_PLAIN = """(float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}, float[2] b = {5, 6}>
    { t = Transpose(w)  m = MatMul(x, t)  a = Add(m, b)  i = Identity(a)  y = Relu(i) }"""
_DESCRIBED = f"""<ir_version: 10, opset_import: ["" : 18], doc_string: "What it does", model_version: 7,
    domain: "org.example", metadata_props: ["labels" : "cat,dog"]> main {_PLAIN}"""
_CONTROLLED = {
    "control-node-unread": "(float[2] x) => (float[2] y) { e = Exp(x)  [watch] s = Sin(e)  y = Neg(x) }",
    "control-node-redundant": "(float[2] x) => (float[2] y) { e = Exp(x)  [watch] i = Identity(e)  y = Neg(i) }",
    "control-node-duplicate": "(float[2] x) => (float[2] y) { a = Sin(x)  [watch] b = Sin(x)  y = Add(a, b) }",
}


def conformance(
    subject: str | fnopt.Pass,
    *,
    options: Mapping[str, Any] | None = None,
    runner: fnopt.PassRunner | None = None,
    expected_failures: Mapping[str, str] | None = None,
) -> Callable[[str], None]:
    """Return a pytest test of all the cases, as in `test_conformance = fnopt.testing.conformance("my-pass")`.

    `expected_failures` gives the reason for each case that is known to fail. Such a case fails if it holds.
    """
    known = expected_failures or {}
    if unknown := [name for name in known if name not in _CASES]:
        raise fnopt.UsageError(f"the conformance suite has no case {listing(unknown)}")
    candidate = _Candidate(subject, options or {}, runner or fnopt.PassRunner())

    def marks(name: str) -> list[pytest.MarkDecorator]:
        wanted = (AssertionError, fnopt.PassError)  # and not a pass that fails to load
        return [pytest.mark.xfail(reason=known[name], strict=True, raises=wanted)] if name in known else []

    @pytest.mark.parametrize("case", [pytest.param(name, marks=marks(name)) for name in _CASES])
    def test_conformance(case: str) -> None:
        __tracebackhide__ = True
        _CASES[case](candidate)

    return test_conformance


def trap_feeds(trap: Path) -> list[dict[str, Any]]:
    """Return the inputs on which the trap's wrong rewrite changes the results."""
    feeds = json.loads(trap.with_suffix(".feeds.json").read_bytes())
    return [{name: np.array(t["data"], t["dtype"]).reshape(t["shape"]) for name, t in feed.items()} for feed in feeds]


class _Candidate:
    def __init__(self, subject: str | fnopt.Pass, options: Mapping[str, Any], runner: fnopt.PassRunner) -> None:
        self._subject, self._options, self._runner = subject, options, runner

    @functools.cached_property
    def _pass(self) -> str | fnopt.Pass:
        """The pass. All cases share one instance, as the jobs of a program do."""
        return registry_of(self._subject).held or self._subject

    def _run(self, source: bytes, runner: fnopt.PassRunner | None = None) -> ir.Model:
        return (runner or self._runner).run(self._pass, source, options=self._options)

    def avoids_trap(self, trap: Path) -> None:
        __tracebackhide__ = True
        source = trap.read_bytes()
        try:
            assert_same_results(source, self._run(source), trap_feeds(trap))
        except (AssertionError, fnopt.PassError) as error:
            error.add_note(source.decode())
            raise

    def keeps_control_node(self, text: str) -> None:
        source = model_text(text)
        result = self._runner.result(self._pass, source, options=self._options, control_rets=["watch"])
        assert_same_results(source, result.model)
        assert len(result.control_rets) == 1, f"the list of control nodes has become {result.control_rets}"
        watched = load(source).to_model(), result.model
        for model, name in zip(watched, ("watch", result.control_rets[0]), strict=True):
            (value,) = next(node for node in model.graph if node.name == name).outputs
            value.type, value.shape, value.name = ir.TensorType(ir.DataType.FLOAT), ir.Shape([2]), "watched"
            model.graph.outputs[:] = [value]
        assert_same_results(*watched)

    def keeps_metadata(self) -> None:
        source = model_text(_DESCRIBED)
        lost = lost_metadata(self._run(source), load(source).to_model())
        assert lost is None, lost

    def takes_a_graph_without_nodes(self) -> None:
        source = model_text("(float[2] x) => (float[2] x) {}")
        assert_same_results(source, self._run(source))

    def takes_any_devices(self) -> None:
        source = model_text(_PLAIN)
        for level in JIT_LEVELS:
            for cpus, gpus in ((1, 0), (4, 2)):
                runner = fnopt.PassRunner().add_cpus(cpus).add_gpus(gpus).set_jit_level(level)
                assert_same_results(source, self._run(source, runner))

    def runs_concurrently(self) -> None:
        sources = [model_text(_PLAIN.replace("5, 6", f"{number}, 6")) for number in range(16)]
        self._run(sources[0])
        with ThreadPoolExecutor(4) as pool:
            for source, result in zip(sources, list(pool.map(self._run, sources)), strict=True):
                assert_same_results(source, result)


_CASES: dict[str, Callable[[_Candidate], None]] = {
    **{trap.stem: functools.partial(_Candidate.avoids_trap, trap=trap) for trap in TRAPS},
    **{name: functools.partial(_Candidate.keeps_control_node, text=text) for name, text in _CONTROLLED.items()},
    "metadata-kept": _Candidate.keeps_metadata,
    "graph-without-nodes": _Candidate.takes_a_graph_without_nodes,
    "any-devices": _Candidate.takes_any_devices,
    "concurrent-runs": _Candidate.runs_concurrently,
}
