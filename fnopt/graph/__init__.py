"""The working graph: a model unpacked for analysis and rewriting, with a symbolic shape on every value.

onnx_ir's own graph takes time in proportion to a node's inputs to replace one of them, to a value's readers to count
them, and to the graph's outputs to remove a node. Here each of those takes constant time.
"""
