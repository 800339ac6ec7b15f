"""Telling users what they have given instead of an ONNX model."""

import re

_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer: fetch the real file with `git lfs pull`",
    rb"PK\x03\x04": "a ZIP archive, such as a PyTorch or Keras checkpoint: export it to ONNX first",
    rb"\x80[\x02-\x05]": "a Python pickle, such as a PyTorch checkpoint: export it to ONNX first",
    rb"\x89HDF": "an HDF5 file, such as a Keras model: convert it to ONNX first",
    rb"\x1f\x8b": "compressed with gzip: unpack it first",
    rb"GGUF": "a GGUF file",
    rb"\x93NUMPY": "a NumPy array",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....ORTM": "in ONNX Runtime's own .ort format",
    rb"....\0\0\0\0\{": "a safetensors file, which has weights but no graph",
    rb"(?i)\s*<(!doctype html|html)": "a web page, as a failed download leaves it",
    rb"(\xef\xbb\xbf)?[\t\r\n -~]+\Z": "text",
}
HEAD_BYTES = 64
TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
"""The suffixes that onnx takes for its text syntax."""


def other_format(head: bytes) -> str | None:
    """Describe a file that starts with `head`, if it has a format that people mistake for ONNX."""
    return next((name for signature, name in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)
