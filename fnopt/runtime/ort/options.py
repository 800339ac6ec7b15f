"""A caller's SessionOptions, which must reach each session without being changed, and libraries of custom operators."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fnopt.errors import UsageError
from fnopt.runtime.ort.messages import cause_of
from fnopt.runtime.ort.providers import CPU, ort

_EMPTY_MODEL = bytes.fromhex("08083a1d1201675a0b0a017812060a0408011200620b0a017812060a040801120042040a001011")
"""The model `g (float x) => (float x) {}`, serialized, as a start from the cache does without onnx."""
_WRITING_FILES = {"optimized_model_filepath": "", "enable_profiling": False}
_CHANGING_THE_GRAPH = (
    *("optimization.disable_specified_optimizers", "optimization.enable_gelu_approximation"),
    *("optimization.enable_cast_chain_elimination", "optimization.minimal_build_optimizations"),
    *("session.disable_quant_qdq", "session.disable_double_qdq_remover", "session.enable_quant_qdq_cleanup"),
    *("session.qdqisint8allowed", "session.x64quantprecision", "session.qdq_matmulnbits_accuracy_level"),
    *("session.disable_aot_function_inlining", "session.graph_optimizations_loop_level", "ep.context_enable"),
)
_copying = threading.Lock()


def check_session_options(given: Any) -> None:
    if given is not None and not isinstance(given, ort.SessionOptions):
        raise UsageError(f"sess_options must be an onnxruntime.SessionOptions, not a {type(given).__name__}")
    if given is not None and given.has_providers():
        raise UsageError("fnopt cannot read the providers that were added to sess_options; give them as providers")


def check_libraries(paths: Iterable[Path]) -> None:
    for path in paths:
        try:
            ort.SessionOptions().register_custom_ops_library(str(path))
        except Exception as error:
            raise UsageError(f"{path} is no library of custom operators: {cause_of(error)}") from None


def copy_of(given: Any) -> Any:
    """Return new options with all the settings of `given`, but without its custom operators.

    The class has no way to copy an object or to list its entries. A session has one, so an empty model is opened.
    """
    with _copying:
        held_back = {name: value for name in _WRITING_FILES if (value := getattr(given, name))}
        _set(given, {name: _WRITING_FILES[name] for name in held_back})
        try:
            copy = ort.InferenceSession(_EMPTY_MODEL, given, [CPU]).get_session_options()
        except Exception as error:
            raise UsageError(f"sess_options cannot be used: {cause_of(error)}") from None
        finally:
            _set(given, held_back)
    _set(copy, held_back)
    return copy


def config_entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def setting_that_needs_the_source(given: Any) -> str | None:
    """Return a setting that would have no effect on a graph that ONNX Runtime has optimized before, or None."""
    found = [key for key in _CHANGING_THE_GRAPH if config_entry(given, key)]
    return "optimized_model_filepath" if given.optimized_model_filepath else next(iter(found), None)


def _set(options: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(options, name, value)
