"""Choosing ONNX Runtime's execution providers, by device or by their own names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from fnopt.errors import CompileError, UsageError, listing
from fnopt.telemetry import import_onnxruntime

ort = import_onnxruntime()

Provider: TypeAlias = tuple[str, dict[str, str]]
"""The name of an execution provider, and its options."""

CPU = "CPUExecutionProvider"
ON_THE_CPU = (CPU, "AzureExecutionProvider")
"""The second is in every build, and takes no nodes."""
_GPUS = ("cuda", "migraphx", "rocm", "dml")
_TAKE_A_DEVICE_ID = (*_GPUS, "tensorrt", "nvtensorrtrtx", "cann", "qnn")


def device_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider").lower()


def for_device(device: str) -> Provider:
    """Raise CompileError if this build has no provider for the device."""
    kind, _, index = device.lower().partition(":")
    present = {device_name(name): name for name in ort.get_available_providers()}
    kind = next((name for name in _GPUS if name in present), kind) if kind == "gpu" else kind
    if kind not in present or (kind == "cpu" and int(index or 0)):
        raise CompileError(f"the device {device!r} is absent; this build of ONNX Runtime has {listing(present)}")
    if kind == "openvino":  # It computes in 16 bits on a GPU unless it is told not to.
        return present[kind], {"device_type": f"GPU.{index}" if index else "CPU", "precision": "FP32"}
    if index and kind not in ("cpu", *_TAKE_A_DEVICE_ID):
        raise UsageError(f"{present[kind]} takes no index; choose its device with providers and provider_options")
    return present[kind], {"device_id": index} if index and kind != "cpu" else {}


def available(providers: Sequence[Any] | None, options: Sequence[dict[Any, Any]] | None) -> list[Provider] | None:
    """Read the arguments as InferenceSession does, which warns of each provider that this build lacks."""
    if not providers:
        if options:
            raise UsageError("provider_options needs providers")
        return None
    present, module = ort.get_available_providers(), ort.capi.onnxruntime_inference_collection
    try:
        names, own_options = module.check_and_normalize_provider_args(providers, options, present)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return [each for each in zip(names, own_options, strict=True) if each[0] in present] or [(CPU, {})]
