"""OpenVINO on the CPU, as a runtime for fnopt."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fnopt

if TYPE_CHECKING:
    import numpy as np

_TYPES = {"float32": "f32", "bfloat16": "bf16"}
_LARGEST_INTEGER = 2**31 - 1


class OpenVINO(fnopt.Runtime):
    name = "openvino"

    def lower_precisions(self) -> list[str]:
        return ["bfloat16"] if "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") else []

    def open(
        self, model: Path, precision: str, threads: int | None
    ) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        graph = _core().read_model(model)
        if any(each.get_element_type().get_type_name() == "f64" for op in graph.get_ops() for each in op.outputs()):
            raise ValueError("OpenVINO would compute float64 in float32")
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": _TYPES[precision]}
        if precision == "float32":  # or else it rounds activations and caches to 8 bits by itself
            config["EXECUTION_MODE_HINT"] = "ACCURACY"
        if threads:
            config["INFERENCE_NUM_THREADS"] = str(threads)
        compiled, of_thread = _core().compile_model(graph, "CPU", config), threading.local()

        def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            for array in (each for each in inputs if each.dtype.kind in "iu" and each.itemsize >= 4 and each.size):
                if array.max() > _LARGEST_INTEGER or array.min() < -_LARGEST_INTEGER - 1:
                    raise ValueError("OpenVINO computes integers in 32 bits, and an input does not fit")
            if not hasattr(of_thread, "request"):
                of_thread.request = compiled.create_infer_request()
            results = of_thread.request.infer(list(inputs))
            return [results[output] for output in compiled.outputs]

        return run


@functools.cache
def _core() -> Any:
    """Import OpenVINO, which would report that to its vendor if it found the package for doing so."""
    is_hidden = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if is_hidden:
            del sys.modules["openvino_telemetry"]
    return openvino.Core()


@fnopt.hookimpl
def fnopt_runtimes() -> list[fnopt.Runtime]:
    return [OpenVINO()]
