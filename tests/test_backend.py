"""ONNX's own suite, through the standard backend API, and through the interpreter."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest

import fnopt
import fnopt.backend
from tests.node_cases import node_cases

KNOWN_FAILURES = set(re.findall(r"`(test_\w+)`", (Path(__file__).parents[1] / "docs/running.md").read_text("utf-8")))


class InterpreterBackend(fnopt.backend.FnoptBackend):
    @classmethod
    def prepare(cls, model, device="CPU", **keywords):
        return fnopt.backend.Prepared(fnopt.InterpreterExecutable(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", [fnopt.backend, InterpreterBackend], ids=["compile", "interpreter"])
def test_onnxs_suite_passes_but_for_what_the_docs_list(backend):
    node_cases()
    suites = onnx.backend.test.BackendTest(backend, __name__).test_cases
    failures, count = {}, 0
    for name, suite in suites.items():
        for test in (
            each for each in vars(suite) if each.endswith("_cpu") and "RealModel" not in name
        ):  # those download
            count += 1
            try:
                getattr(suite(test), test)()
            except Exception as error:
                failures[test.removesuffix("_cpu")] = " ".join(str(error).split())[:200]
    assert count >= len(node_cases())
    unexpected = failures.keys() - KNOWN_FAILURES
    assert not unexpected, "\n".join(f"{name}: {failures[name]}" for name in sorted(unexpected))


def test_a_lone_node_and_devices():
    (total,) = fnopt.backend.run_node(onnx.helper.make_node("Add", ["a", "b"], ["c"]), [np.int64([1]), np.int64([2])])
    assert total.tolist() == [3]
    assert fnopt.backend.supports_device("CPU")
    assert not fnopt.backend.supports_device("TPU:7")
