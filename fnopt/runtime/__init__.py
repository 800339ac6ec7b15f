"""Running models: on NumPy, on ONNX Runtime, and on kernels written in Python."""
