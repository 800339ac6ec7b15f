"""OnnxSlim as an fnopt pass."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

import fnopt

if TYPE_CHECKING:
    import onnx

_WITH_FILES = {"dump_to_disk", "inspect", "model_check_inputs", "save_as_external_data"}
"""These concern files of OnnxSlim's own, which the cache would know nothing of."""

_one_at_a_time = threading.Lock()  # OnnxSlim keeps its settings in a global


def slim(model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
    import onnxslim.argparser  # not needed when the result is in the cache

    known = sorted(onnxslim.argparser.OnnxSlimKwargs.__annotations__.keys() - _WITH_FILES)
    fnopt.check_options(options, known)
    description = {name: getattr(model, name) for name in ("doc_string", "domain", "model_version")}
    with _one_at_a_time:
        slimmed: onnx.ModelProto | None = onnxslim.slim(model, **options)
    if slimmed is None:
        raise fnopt.PassError("OnnxSlim's own check found that the results differ")
    slimmed.MergeFrom(type(model)(**description))  # which OnnxSlim drops
    return slimmed


@fnopt.hookimpl
def fnopt_pass() -> fnopt.Pass:
    return fnopt.proto_pass("onnxslim", slim, cache_key=_settings)


def _settings() -> str:
    return repr(sorted((name, value) for name, value in os.environ.items() if name.startswith("ONNXSLIM_")))
