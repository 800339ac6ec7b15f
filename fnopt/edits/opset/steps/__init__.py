"""The version steps of ONNX's operators, by family. Importing this fills the table."""

from fnopt.edits.opset.steps import (  # noqa: F401
    back,
    early,
    experimental,
    normalization,
    operands,
    resize,
    scan,
    taking_apart,
    unchanged,
)
