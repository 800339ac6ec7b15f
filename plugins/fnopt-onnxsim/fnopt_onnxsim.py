"""onnxsim as an fnopt pass."""

from __future__ import annotations

import inspect
import os
import threading
from typing import TYPE_CHECKING, Any

import fnopt

if TYPE_CHECKING:
    import onnx

_WITH_FILES = {"output_path", "custom_lib", "profile", "ort_profile"}
"""These read or write files of their own, which the cache would know nothing of."""

_one_at_a_time = threading.Lock()  # onnxsim hands options to its core through the environment


def simplify(model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
    import onnxsim  # not needed when the result is in the cache

    known = sorted(inspect.signature(onnxsim.simplify).parameters.keys() - _WITH_FILES - {"model"})
    fnopt.check_options(options, known)
    simplified: onnx.ModelProto
    with _one_at_a_time:
        simplified, is_right = onnxsim.simplify(model, **options)
    if not is_right:
        raise fnopt.PassError("onnxsim's own check found that the results differ")
    return simplified


@fnopt.hookimpl
def fnopt_pass() -> fnopt.Pass:
    return fnopt.proto_pass("onnxsim", simplify, cache_key=_settings)


def _settings() -> str:
    return repr([os.environ.get(name) for name in ("ONNXSIM_CERTIFY", "ONNXSIM_FIXED_POINT_ITERS")])
