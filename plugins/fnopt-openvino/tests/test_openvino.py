import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from fnopt_openvino import OpenVINO

import fnopt
from fnopt.testing import RuntimeContract, model_text

os.environ |= {"CI": "true", "ORT_DISABLE_TELEMETRY": "1"}
pytestmark = pytest.mark.usefixtures("fnopt_cache")
FEEDS = [{"x": each} for each in np.random.default_rng(0).normal(size=(12, 8, 256)).astype(np.float32)]


class TestOpenVINO(RuntimeContract):
    @pytest.fixture
    def runtime(self):
        return OpenVINO()


def layers():
    text = model_text("(float[N,256] x) => (float[N,256] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w) }")
    model = onnx.parser.parse_model(text.decode())
    weight = np.random.default_rng(1).normal(0, 0.1, (256, 256)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def test_it_is_found_by_name_checked_and_then_remembered():
    reports = [fnopt.compile(layers(), runtime="openvino").report for _ in range(2)]
    assert [(each.runtime, each.runtime_check.outcome, each.runtime_check.cached) for each in reports] == [
        ("openvino", "verified", False),
        ("openvino", "verified", True),
    ]


def test_a_node_that_it_lacks_goes_to_onnx_runtime():
    model = model_text("(float[N,4,4] x) => (float[N] y) { a = Tanh(x)  d = Det(a)  y = Exp(d) }")
    executable = fnopt.compile(model, runtime="openvino")
    assert [each.where for each in executable.placement] == ["openvino", "onnxruntime", "openvino"]


def test_a_tuned_model_keeps_its_budget_in_it():
    report = fnopt.compile(layers(), runtime="openvino", passes="tune", feeds=FEEDS).report
    assert report.runtime_check.outcome == "within_budget"


def test_auto_times_both_runtimes():
    trials = fnopt.compile(layers(), runtime="auto", feeds=FEEDS).report.runtime_trials
    assert [each.name for each in trials if each.seconds] == ["onnxruntime", "openvino"]


def test_the_package_that_sends_usage_reports_is_never_imported():
    script = "import sys, fnopt_openvino; fnopt_openvino._core(); assert 'openvino_telemetry' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{script}; import openvino; openvino.convert_model"], check=True)
