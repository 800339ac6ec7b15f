"""Sessions of ONNX Runtime."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fnopt import notices
from fnopt.errors import CompileError, ProviderWarning, UsageError, listing, summary
from fnopt.runtime.ort.messages import lacks_an_operator
from fnopt.runtime.ort.options import config_entry, copy_of
from fnopt.runtime.ort.providers import CPU, ON_THE_CPU, for_device, ort
from fnopt.runtime.settings import DEFAULT_SETTINGS, SessionSettings, operator_sources

if TYPE_CHECKING:
    import onnx

    from fnopt.runtime.fragments import Fragment

Session: TypeAlias = Any

_DATA_FILE = "weights"
_FAILING_OPTIMIZER = "FuseReluClip"
"""It refuses a whole model for a Relu and a Clip of integers."""
_MOST_ARENAS = 4
"""An arena keeps its peak memory between runs, so in a model of many sessions only the first few get one."""
_DISABLED = "optimization.disable_specified_optimizers"
_WEIGHT_COPYING_OPTIMIZERS = "ConstantFolding;NchwcTransformer;ConvBNFusion;ConvAddFusion;ConvMulFusion;AttentionFusion"
_LEVELS = {
    0: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    1: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    2: ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class Sessions:
    """Opens sessions on the chosen devices."""

    def __init__(self, devices: Sequence[str], jit_level: int, settings: SessionSettings = DEFAULT_SETTINGS) -> None:
        """`jit_level` chooses ONNX Runtime's optimizations, unless the settings do. At level 0 there are none."""
        self._settings, self._given = settings, settings.sess_options
        self._operators = settings if self._given is not None or settings.custom_ops else operator_sources.get()
        self._providers = list(settings.providers or map(for_device, devices))
        self._level = _LEVELS[jit_level] if self._given is None else self._given.graph_optimization_level
        self._opened = itertools.count()

    @property
    def on_cpu_only(self) -> bool:
        return all(name in ON_THE_CPU for name, _ in self._providers)

    def open(self, fragment: Fragment, *, is_alone: bool) -> Session:
        """Open a session, which copies the weights. `is_alone` says that no other session runs in turn with it."""
        if not is_alone and self._given is not None and self._given.optimized_model_filepath:
            raise UsageError("the model runs in several parts, so optimized_model_filepath cannot hold it")
        options, files = self._options_for_running(self._level, is_alone), fragment.files()
        options.enable_cpu_mem_arena &= next(self._opened) < _MOST_ARENAS
        _set_up_for_fragment(options, files)
        self.adjust(options)
        return self._start_with_all_operators(fragment.proto.SerializeToString(), options, fragment)

    def adjust(self, options: Any) -> None:
        """A subclass may change the options of the sessions that `open` makes."""

    def export(self, fragment: Fragment, folder: Path) -> tuple[Path, Path]:
        """Write the fragment as ONNX Runtime has optimized it for this CPU: a model file and a data file."""
        options, files, model = self._options(self._level), fragment.files(), folder / "model.onnx"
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
        options = self._options_for_running(_LEVELS[0], is_alone)
        files = {_DATA_FILE: np.frombuffer(data, np.uint8)} if len(data) else {}
        _set_up_for_fragment(options, files)
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        session = self._start(model, options)
        session.fnopt_files = files  # ONNX Runtime keeps no reference of its own
        return session

    def open_lightly(self, proto: onnx.ModelProto, threads: int = 1) -> Session:
        """Open a model without weights in half a millisecond, as a session that holds no memory between runs."""
        options = self._options(_LEVELS[0])
        options.intra_op_num_threads, options.enable_cpu_mem_arena, options.enable_mem_pattern = threads, False, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # No second node follows.
        return self._start_with_all_operators(proto.SerializeToString(), options)

    def open_file(self, path: Path, *, leaves_weights_unread: bool = False) -> Session:
        """Open a saved model as its users would, with ONNX Runtime's default settings."""
        options = self._options(self._level)
        if leaves_weights_unread:
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.add_session_config_entry(_DISABLED, _WEIGHT_COPYING_OPTIMIZERS)
        return self._start_with_all_operators(str(path), options)

    def _options(self, level: Any, *, is_alone: bool = False) -> Any:
        options = ort.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = level, 4
        options.intra_op_num_threads = self._settings.threads or 0
        for path in self._operators.custom_ops:
            options.register_custom_ops_library(str(path))
        return options if is_alone else _taking_turns(options)

    def _options_for_running(self, level: Any, is_alone: bool) -> Any:
        if self._given is None:
            return self._options(level, is_alone=is_alone)
        options = copy_of(self._given)
        options.graph_optimization_level = level
        if options.log_severity_level < 0:  # The caller has not asked for a log, and errors are raised anyway.
            options.log_severity_level = 4
        return options if is_alone else _taking_turns(options)

    def _start_with_all_operators(self, model: bytes | str, options: Any, fragment: Fragment | None = None) -> Session:
        """Only the caller's own options hold the libraries that were registered there. They take weights from files."""
        try:
            return self._start(model, options)
        except Exception as error:
            if self._operators.sess_options is None or not lacks_an_operator(error):
                raise
        if fragment is None:
            return self._start(model, self._operators.sess_options)
        with tempfile.TemporaryDirectory(prefix="fnopt-session-", ignore_cleanup_errors=True) as folder:
            return self._start(str(fragment.save(Path(folder))), self._operators.sess_options)

    def _start(self, model: bytes | str, options: Any) -> Session:
        """Raise CompileError if a device is at fault. Any other exception means that the runtime refuses the model."""
        try:
            session = ort.InferenceSession(model, options, self._providers, enable_fallback=0)
        except Exception as error:
            if self.on_cpu_only:
                raise
            ort.InferenceSession(model, options, [CPU], enable_fallback=0)  # This raises if the model is at fault.
            first = next(name for name, _ in self._providers if name not in ON_THE_CPU)
            self._pass_over([first], summary(error))
            return self._start(model, options)
        if lost := [name for name, _ in self._providers if name not in session.get_providers()]:
            self._pass_over(lost, "the device or its libraries are absent")
        return session

    def _pass_over(self, names: Sequence[str], cause: str) -> None:
        """Go on without these providers if the caller has given a list to fall through, and else raise CompileError."""
        problem = f"ONNX Runtime could not start {listing(names)}: {cause}"
        if self._settings.providers is None:
            raise CompileError(problem) from None
        notices.warn(ProviderWarning(problem))
        self._providers = [each for each in self._providers if each[0] not in names] or [(CPU, {})]


def _taking_turns(options: Any) -> Any:
    """Each session has its own threads, which would otherwise spin on the cores that the next session needs."""
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _set_up_for_fragment(options: Any, files: dict[str, np.ndarray]) -> None:
    options.add_session_config_entry(_DISABLED, f"{_FAILING_OPTIMIZER};{config_entry(options, _DISABLED)}")
    # For a file that it does not find here, ONNX Runtime would look in the working folder. No file is under this path.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    if files:
        buffers = list(files.values())
        options.add_external_initializers_from_files_in_memory(list(files), buffers, [b.nbytes for b in buffers])
