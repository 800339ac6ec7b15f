from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

import fnopt


@dataclass
class Options:
    least_columns: int = 1
    """A weight is split only if each GPU gets this many of its columns."""


class Shard:
    """Splits each product with a weight into one part for each GPU."""

    name = "shard"

    def run(self, model: ir.Model, context: fnopt.PassContext) -> None:
        options = fnopt.parse_options(context.options, Options)
        gpus = [device for device in context.devices if device.startswith("gpu")]
        if len(gpus) < 2 or context.jit_level == 0 or ("", "MatMul") in context.host_ops:
            return
        for node in list(model.graph):
            is_product = (node.domain, node.op_type) == ("", "MatMul") and node.name not in context.control_rets
            if is_product and split(node, model.graph, gpus, options.least_columns):
                context.rule_hits["shard_matmul"] += 1

    def cache_key(self) -> str:
        return ""  # the results depend on nothing but the model, the context and this code


def split(node: ir.Node, graph: ir.Graph, gpus: list[str], least_columns: int) -> bool:
    x, weight = node.inputs
    if weight is None or weight.const_value is None or weight.is_graph_input() or len(weight.uses()) > 1:
        return False
    matrix = weight.const_value.numpy()
    if matrix.ndim != 2 or matrix.shape[1] < len(gpus) * max(least_columns, 1) or weight.is_graph_output():
        return False
    products = []
    for gpu, columns in zip(gpus, np.array_split(matrix, len(gpus), axis=1), strict=True):
        part = ir.Value(name=f"{weight.name}@{gpu}", const_value=ir.tensor(columns))
        graph.register_initializer(part)
        products.append(ir.node("MatMul", [x, part], metadata_props={"device": gpu}))
    joined = ir.node("Concat", [product.outputs[0] for product in products], {"axis": -1})
    ir.convenience.replace_nodes_and_values(graph, node, [node], [*products, joined], node.outputs, joined.outputs)
    del graph.initializers[str(weight.name)]
    return True


@fnopt.hookimpl
def fnopt_pass() -> Shard:
    return Shard()
