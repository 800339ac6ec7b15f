"""What fnopt knows about ONNX Runtime: its opsets and types, its faults, its optimizer and its error messages.

Only `sessions` imports onnxruntime, so any other module here can be used without loading it. When a new release of
ONNX Runtime comes out, this is the package to check.
"""
