"""The compilation cache: where entries are kept, what they hold, and the keys that name them. It imports no onnx."""
