"""The values that must survive under their names although no node may read them."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.model.extra_fields import names_used_in_training

_QUANTIZATION_ANNOTATION = "quant_parameter_tensor_names"


def names_to_keep(model: ir.Model) -> set[str]:
    """Those that training info mentions, the annotated tensors, and the scales and zero points of the annotations."""
    graph = model.graph
    values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
    annotated = ((value.name or "", value.meta.get(_QUANTIZATION_ANNOTATION)) for value in values)
    quantized = {name for own, parameters in annotated if parameters for name in (own, *parameters.values())}
    return names_used_in_training(model) | quantized
