"""What tests of several packages share: models from text, ONNX Runtime as the judge, and the installed command."""

import subprocess
import sysconfig
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from prometheus_client import REGISTRY

import fnopt

FNOPT = str(Path(sysconfig.get_path("scripts"), "fnopt"))
SPECIAL_FLOATS = (np.nan, np.inf, -np.inf, 0.0, -0.0)

ort.set_default_logger_severity(4)


def parse(text, opset=18, ir_version=10, **tensors):
    """A model from ONNX text. The header may be left out; each keyword adds an initializer, random if it is a shape."""
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(text if "ir_version" in text else f"{header} main {text}")
    for node in model.graph.node:
        if not node.domain:
            node.ClearField("domain")  # as exporters write it
    rng = np.random.default_rng(1)
    for name, given in tensors.items():
        array = rng.uniform(0.5, 1.5, given).astype(np.float32) if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def optimize_unverified(model, **keywords):
    """The rules themselves must be right."""
    return fnopt.optimize(model, verify=False, cache=False, **keywords)


def metric(name, **labels):
    return REGISTRY.get_sample_value(name, labels) or 0


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def no_pass():
    registry = fnopt.PassRegistry()
    registry.load("none")
    return registry


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    # Its planner would reuse a buffer for another size wherever two dimensions share a name.
    options.enable_mem_reuse = False
    return ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)


def run(model, feed):
    return session(model).run(None, feed)


def sample_feed(model, size=3, seed=0, special=False):
    """Random inputs, with `size` for every dynamic dimension."""
    rng, feed = np.random.default_rng(seed), {}
    defaults = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input:
        if value.name not in defaults:
            tensor = value.type.tensor_type
            shape = [dim.dim_value if dim.HasField("dim_value") else size for dim in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            array = rng.normal(0, 2, shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
            if special and dtype.kind == "f":
                array = np.where(rng.random(shape) < 0.2, rng.choice(SPECIAL_FLOATS, shape), array)
            feed[value.name] = np.asarray(array).astype(dtype)
    return feed


def assert_close(actual, expected, *, signed_zero=False):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, signed_zero=signed_zero)
    elif getattr(expected, "dtype", np.dtype(object)).kind == "f":
        tolerance = 2e-2 if expected.dtype == np.float16 else 1e-4
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale / 4, strict=True)
        if signed_zero:
            np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_same_results(optimized, original, feeds=None):
    """On the given feeds, or else on each that the original accepts of: ordinary, special floats, ones, empty."""
    before, after = session(original), session(optimized)
    kinds = [{"size": 3}, {"size": 4, "special": True}, {"size": 1}, {"size": 0}]
    for index, feed in enumerate(feeds or [sample_feed(original, **kind) for kind in kinds]):
        try:
            expected = before.run(None, feed)
        except Exception:
            if feeds or index == 0:
                raise
            continue
        assert_close(after.run(None, feed), expected)


def operators(graph):
    """The operators in a graph and its subgraphs, in order."""
    found = []
    for node in graph.node:
        found.append(node.op_type)
        for attribute in node.attribute:
            found += operators(attribute.g)
    return found


def assert_becomes(model, expected, *, by=None, feeds=None, **keywords):
    """Optimize `model`, and check its operators, that the rule `by` fired, and that it is valid and gives the same."""
    model = parse(model) if isinstance(model, str) else model
    result = optimize_unverified(model, **keywords)
    optimized = result.to_proto()
    assert Counter(operators(optimized.graph)) == Counter(expected.split())
    assert by is None or by in result.report.rule_hits
    onnx.checker.check_model(optimized, full_check=True)
    assert_same_results(optimized, model, feeds)
    return optimized


def assert_stays(model, feeds=None, **keywords):
    """For a near miss: no rule may fire."""
    model = parse(model) if isinstance(model, str) else model
    assert optimize_unverified(model, **keywords).report.rule_hits == {}
    assert_becomes(model, " ".join(operators(model.graph)), feeds=feeds, **keywords)


def install(site, modules, group, entry_point):
    """Lay a package out in the folder `site` as pip does, for tests that need many or edit one."""
    (site / "my_plugin-1.dist-info").mkdir(parents=True)
    (site / "my_plugin-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: my-plugin\nVersion: 1\n")
    (site / "my_plugin-1.dist-info/entry_points.txt").write_text(f"[{group}]\n{entry_point.strip()}\n")
    for name, text in modules.items():
        (site / name).write_text(text)
    return site


def cli(*arguments, **options):
    return subprocess.run([FNOPT, *map(str, arguments)], capture_output=True, check=False, **{"text": True} | options)
