"""What fnopt knows about ONNX Runtime: its opsets and types, its faults, its optimizer and its error messages.

Only `sessions` imports onnxruntime, so any other module here can be used without loading it. When a new release of
ONNX Runtime comes out, this is the package to check. The layers below it cannot import it, and read the runtime's own
operators in two places: `kernels.signature` has their schemas, and `graph.inference.runtime_operators` their shapes.
"""
