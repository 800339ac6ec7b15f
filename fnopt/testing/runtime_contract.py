"""What every runtime must do, as tests."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx

import fnopt
from fnopt.testing.assertions import model_text

_WIDTH = 128
_LAYER = f"""(float[N,{_WIDTH}] x, float[N,{_WIDTH}] z) => (float[N,{_WIDTH}] y, float[N,{_WIDTH}] d) {{
    d = Sub(x, z)  m = MatMul(d, w)  y = Relu(m) }}"""
_WEIGHT = np.random.default_rng(0).normal(size=(_WIDTH, _WIDTH)).astype(np.float32)


class RuntimeContract:
    """Subclass it under a name that starts with Test, and supply a fixture `runtime` with an fnopt.Runtime."""

    def test_a_layer_is_computed_in_float32_at_any_batch(self, runtime: fnopt.Runtime) -> None:
        executable = _compiled(runtime, _LAYER)
        assert {each.where for each in executable.placement} == {runtime.name}
        for rows in (1, 7, 2):
            _assert_right(executable.run(None, feed := _feed(rows)), feed)

    def test_a_run_changes_neither_its_inputs_nor_earlier_results(self, runtime: fnopt.Runtime) -> None:
        executable, feed = _compiled(runtime, _LAYER), _feed(3)
        first = executable.run(None, feed)
        executable.run(None, _feed(3, seed=1))
        _assert_right(first, _feed(3))
        np.testing.assert_array_equal(feed["x"], _feed(3)["x"])

    def test_threads_may_share_it(self, runtime: fnopt.Runtime) -> None:
        executable, feeds = _compiled(runtime, _LAYER, threads=2), [_feed(1 + seed % 5, seed) for seed in range(64)]
        with ThreadPoolExecutor(8) as pool:
            for feed, outputs in zip(feeds, pool.map(lambda each: executable.run(None, each), feeds), strict=True):
                _assert_right(outputs, feed)

    def test_float64_is_kept_or_refused(self, runtime: fnopt.Runtime) -> None:
        executable = _compiled(runtime, "(double[2] x, double[2] z) => (double[2] y) { y = Sub(x, z) }")
        (result,) = executable.run(None, {"x": np.array([1 + 2**-40, 2]), "z": np.ones(2)})
        np.testing.assert_array_equal(result, np.array([2**-40, 1]), strict=True)

    def test_a_large_integer_is_kept_or_raises(self, runtime: fnopt.Runtime) -> None:
        executable = _compiled(runtime, "(int64[1] x) => (int64[1] y) { y = Add(x, x) }")
        try:
            (result,) = executable.run(None, {"x": np.array([2**40])})
        except fnopt.RunError:
            return
        np.testing.assert_array_equal(result, np.array([2**41]), strict=True)

    def test_the_nodes_around_a_host_kernel_still_run_in_it(self, runtime: fnopt.Runtime) -> None:
        kernel = fnopt.host_kernel("my.domain", "Same")(lambda x: x.copy())
        executable = _compiled(
            runtime, _LAYER.replace("m = MatMul(d,", "s = my.domain.Same(d)  m = MatMul(s,"), [kernel]
        )
        assert [each.where for each in executable.placement] == [runtime.name, "host kernel", *[runtime.name] * 2]
        _assert_right(executable.run(None, feed := _feed(2)), feed)


def _compiled(runtime: fnopt.Runtime, text: str, kernels: Any = (), threads: int | None = None) -> fnopt.Executable:
    model = onnx.parser.parse_model(model_text(text).decode())
    model.graph.initializer.append(onnx.numpy_helper.from_array(_WEIGHT, "w"))
    return fnopt.compile(model, runtime=runtime, passes=(), host_kernels=kernels, threads=threads, verify=False)


def _feed(rows: int, seed: int = 0) -> dict[str, np.ndarray]:
    x, z = np.random.default_rng(seed).normal(size=(2, rows, _WIDTH)).astype(np.float32)
    return {"x": x, "z": z}


def _assert_right(outputs: list[Any], feed: dict[str, np.ndarray]) -> None:
    difference = feed["x"] - feed["z"]
    for actual, expected in zip(outputs, (np.maximum(difference @ _WEIGHT, 0), difference), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
