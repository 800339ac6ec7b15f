"""Sessions of ONNX Runtime."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fnopt.errors import CompileError, listing, summary
from fnopt.telemetry import import_onnxruntime

if TYPE_CHECKING:
    import onnx

    from fnopt.runtime.fragments import Fragment

ort = import_onnxruntime()

Session: TypeAlias = Any

_DATA_FILE = "weights"
_FAILING_OPTIMIZER = "FuseReluClip"
"""It refuses a whole model for a Relu and a Clip of integers."""
_MOST_ARENAS = 4
"""An arena keeps its peak memory between runs, so in a model of many sessions only the first few get one."""
_CPU = "CPUExecutionProvider"
_WEIGHT_COPYING_OPTIMIZERS = "ConstantFolding;NchwcTransformer;ConvBNFusion;ConvAddFusion;ConvMulFusion;AttentionFusion"
_LEVELS = {
    0: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    1: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class Sessions:
    """Opens sessions on the chosen devices."""

    def __init__(self, devices: Sequence[str], jit_level: int) -> None:
        """`jit_level` chooses ONNX Runtime's optimizations. At level 0 there are none."""
        self._providers, self._jit_level = [_provider(device) for device in devices], jit_level
        self._opened = itertools.count()
        self.on_cpu_only = all(name == _CPU for name, _ in self._providers)

    def open(self, fragment: Fragment, *, is_alone: bool) -> Session:
        """Open a session, which copies the weights. `is_alone` says that no other session runs in turn with it."""
        options, files = _options(self._jit_level, is_alone), fragment.files()
        options.enable_cpu_mem_arena = next(self._opened) < _MOST_ARENAS
        _set_up_for_fragment(options, files)
        self.adjust(options)
        return self._start(fragment.proto.SerializeToString(), options)

    def adjust(self, options: Any) -> None:
        """A subclass may change the options of the sessions that `open` makes."""

    def export(self, fragment: Fragment, folder: Path) -> tuple[Path, Path]:
        """Write the fragment as ONNX Runtime has optimized it for this CPU: a model file and a data file."""
        options, files, model = _options(self._jit_level, is_alone=False), fragment.files(), folder / "model.onnx"
        _set_up_for_fragment(options, files)
        options.optimized_model_filepath = str(model)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", _DATA_FILE)
        # Packed weights in the file would double its size, and ONNX Runtime would pack them again to look them up.
        options.add_session_config_entry("session.disable_prepacking", "1")
        self._start(fragment.proto.SerializeToString(), options)
        (folder / _DATA_FILE).touch()
        from fnopt.model.subgraph_weights import embed_subgraph_weights  # `reopen` must do without onnx

        embed_subgraph_weights(model)  # ONNX Runtime reads only the main graph's weights from memory
        return model, folder / _DATA_FILE

    def reopen(self, model: bytes, data: memoryview, *, is_alone: bool) -> Session:
        """Open a session from what `export` wrote. It reads its weights from `data`, without a copy."""
        options, files = _options(0, is_alone), {_DATA_FILE: np.frombuffer(data, np.uint8)} if len(data) else {}
        _set_up_for_fragment(options, files)
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        session = self._start(model, options)
        session.fnopt_files = files  # ONNX Runtime keeps no reference of its own
        return session

    def open_lightly(self, proto: onnx.ModelProto, threads: int = 1) -> Session:
        """Open a model without weights in half a millisecond, as a session that holds no memory between runs."""
        options = _options(0, is_alone=False)
        options.intra_op_num_threads, options.enable_cpu_mem_arena, options.enable_mem_pattern = threads, False, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # No second node follows.
        return self._start(proto.SerializeToString(), options)

    def open_file(self, path: Path, *, leaves_weights_unread: bool = False) -> Session:
        """Open a saved model as its users would, with ONNX Runtime's default settings."""
        options = _options(self._jit_level, is_alone=False)
        if leaves_weights_unread:
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.add_session_config_entry("optimization.disable_specified_optimizers", _WEIGHT_COPYING_OPTIMIZERS)
        return self._start(str(path), options)

    def _start(self, model: bytes | str, options: Any) -> Session:
        """Raise CompileError if a device is at fault. Any other exception means that the runtime refuses the model."""
        try:
            session = ort.InferenceSession(model, options, self._providers, enable_fallback=0)
        except Exception as error:
            if self.on_cpu_only:
                raise
            ort.InferenceSession(model, options, [_CPU], enable_fallback=0)  # This raises if the model is at fault.
            names = listing(name for name, _ in self._providers if name != _CPU)
            raise CompileError(f"ONNX Runtime could not start {names}: {summary(error)}") from None
        if lost := [name for name, _ in self._providers if name not in session.get_providers()]:
            raise CompileError(f"ONNX Runtime could not start {listing(lost)}: the device or its libraries are absent")
        return session


def _options(jit_level: int, is_alone: bool) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = _LEVELS[jit_level], 4
    if not is_alone:  # each session has its own threads, which would spin on the cores that the next one needs
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _set_up_for_fragment(options: Any, files: dict[str, np.ndarray]) -> None:
    options.add_session_config_entry("optimization.disable_specified_optimizers", _FAILING_OPTIMIZER)
    # For a file that it does not find here, ONNX Runtime would look in the working folder. No file is under this path.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    if files:
        buffers = list(files.values())
        options.add_external_initializers_from_files_in_memory(list(files), buffers, [b.nbytes for b in buffers])


def _provider(device: str) -> tuple[str, dict[str, str]]:
    kind, _, index = device.lower().partition(":")
    available = {name.removesuffix("ExecutionProvider").lower(): name for name in ort.get_available_providers()}
    gpus = [available[name] for name in ("cuda", "migraphx", "rocm", "dml") if name in available]
    provider = next(iter(gpus), None) if kind == "gpu" else available.get(kind)
    if provider is None or (provider == _CPU and int(index or 0)):
        raise CompileError(f"the device {device!r} is absent; this build of ONNX Runtime has {listing(available)}")
    return provider, {"device_id": index} if index and provider != _CPU else {}
