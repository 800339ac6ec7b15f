"""ONNX's own suite, through the standard backend API, and through the interpreter."""

import re
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest

import fnopt
import fnopt.backend
from tests.node_cases import node_cases


def known_failures(backend_name):
    """The patterns in the table of the docs."""
    page = (Path(__file__).parents[1] / "docs/running.md").read_text("utf-8")
    rows = re.findall(rf"^\| (`test_.*) \| (?:both|{backend_name}) \|", page, re.MULTILINE)
    return re.findall("`(.*?)`", " ".join(rows))


class InterpreterBackend(fnopt.backend.FnoptBackend):
    @classmethod
    def prepare(cls, model, device="CPU", **keywords):
        return fnopt.backend.Prepared(fnopt.InterpreterExecutable(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("backend_name", "backend"), [("compile", fnopt.backend), ("the interpreter", InterpreterBackend)]
)
def test_onnxs_suite_passes_but_for_what_the_docs_list(backend_name, backend):
    node_cases()
    suites = onnx.backend.test.BackendTest(backend, __name__).test_cases
    failures, count = {}, 0
    del suites["OnnxBackendRealModelTest"]  # it downloads
    for suite in suites.values():
        for test in (each for each in vars(suite) if each.endswith("_cpu")):
            count += 1
            try:
                getattr(suite(test), test)()
            except Exception as error:
                failures[test.removesuffix("_cpu")] = " ".join(str(error).split())[:200]
    assert count >= len(node_cases())
    unexpected = [name for name in failures if not any(fnmatch(name, each) for each in known_failures(backend_name))]
    assert not unexpected, "\n".join(f"{name}: {failures[name]}" for name in sorted(unexpected))


def test_a_lone_node_and_devices():
    (total,) = fnopt.backend.run_node(onnx.helper.make_node("Add", ["a", "b"], ["c"]), [np.int64([1]), np.int64([2])])
    assert total.tolist() == [3]
    assert fnopt.backend.supports_device("CPU")
    assert not fnopt.backend.supports_device("TPU:7")
