"""The operators of ai.onnx.ml. Where their specification is vague they follow ONNX Runtime, as the converters do."""

from fnopt.kernels.ml import features, linear, trees  # noqa: F401 - each registers its kernels

DOMAIN = "ai.onnx.ml"
