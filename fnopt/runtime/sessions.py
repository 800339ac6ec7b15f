"""Sessions of ONNX Runtime. This is the only module that imports it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

# ONNX Runtime reports usage to its vendor unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort

from fnopt.errors import CompileError, listing
from fnopt.runtime.fragments import Fragment

Session: TypeAlias = Any

_CPU = "CPUExecutionProvider"
_LEVELS = {
    0: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    1: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}

if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
    ort.disable_telemetry_events()  # what is left to stop if the program imported it first


class Sessions:
    """Opens sessions on the chosen devices."""

    def __init__(self, devices: Sequence[str], jit_level: int) -> None:
        """At level 0, ONNX Runtime runs each node as it is."""
        self._providers, self._jit_level = [_provider(device) for device in devices], jit_level
        self.on_cpu_only = all(name == _CPU for name, _ in self._providers)

    def open(self, fragment: Fragment, files: Mapping[str, np.ndarray], *, is_alone: bool) -> Session:
        """`files` are the fragment's weights, which the session copies."""
        options = _options(self._jit_level, is_alone)
        if files:
            buffers = list(files.values())
            options.add_external_initializers_from_files_in_memory(list(files), buffers, [b.nbytes for b in buffers])
        return self._start(fragment.proto, options)

    def open_lightly(self, proto: onnx.ModelProto, threads: int = 1) -> Session:
        """A session that holds no memory between runs, for a model without weights. It takes half a millisecond."""
        options = _options(0, is_alone=False)
        options.intra_op_num_threads, options.enable_cpu_mem_arena, options.enable_mem_pattern = threads, False, False
        return self._start(proto, options)

    def _start(self, proto: onnx.ModelProto, options: Any) -> Session:
        session = ort.InferenceSession(proto.SerializeToString(), options, self._providers, enable_fallback=0)
        if lost := [name for name, _ in self._providers if name not in session.get_providers()]:
            raise CompileError(f"ONNX Runtime could not start {listing(lost)}: the device or its libraries are absent")
        return session


def _options(jit_level: int, is_alone: bool) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = _LEVELS[jit_level], 4
    if not is_alone:  # each session has its own threads, which would spin on the cores that the next one needs
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _provider(device: str) -> tuple[str, dict[str, str]]:
    kind, _, index = device.lower().partition(":")
    available = {name.removesuffix("ExecutionProvider").lower(): name for name in ort.get_available_providers()}
    gpus = [available[name] for name in ("cuda", "migraphx", "rocm", "dml") if name in available]
    provider = next(iter(gpus), None) if kind == "gpu" else available.get(kind)
    if provider is None or (provider == _CPU and int(index or 0)):
        raise CompileError(f"the device {device!r} is absent; this build of ONNX Runtime has {listing(available)}")
    return provider, {"device_id": index} if index and provider != _CPU else {}
