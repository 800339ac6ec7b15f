"""What fnopt knows about ONNX Runtime: its opsets and types, its faults, its optimizer and its error messages.

Only `providers`, `options`, `sessions` and `profiling` load onnxruntime. When a new release of ONNX Runtime comes out,
this is the package to check. Four modules in the layers below it, which cannot import it, go with it:
`kernels.signature` has the schemas of the runtime's own operators, `graph.inference.runtime_operators` their shapes,
`graph.shape_notes` how it plans memory by names, and `model.external` which tensors it must read early.
"""
