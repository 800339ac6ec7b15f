"""ONNX's standard backend API over `fnopt.compile`, so that `onnx.backend.test` can run against it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

import fnopt


class Prepared(BackendRep):
    def __init__(self, executable: fnopt.Executable) -> None:
        self.executable = executable

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model. `inputs` is a dict by name, a list in the model's order, or a single array."""
        if not isinstance(inputs, Mapping):
            given = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = [
                arg.name for arg in (*self.executable.get_inputs(), *self.executable.get_overridable_initializers())
            ]
            if len(given) > len(names):
                raise fnopt.InputError(f"the model has {len(names)} inputs, and {len(given)} came")
            inputs = dict(zip(names, given, strict=False))
        outputs = namedtupledict("Outputs", [arg.name for arg in self.executable.get_outputs()])
        return outputs(*self.executable.run(None, inputs))


class FnoptBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Compile the model. The keywords are those of `fnopt.compile`."""
        return Prepared(fnopt.compile(model, devices=[device.lower()], **kwargs))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(n, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in feed.items()
        ]
        graph = onnx.helper.make_graph(
            [node], "node", declared, [onnx.ValueInfoProto(name=name) for name in node.output if name]
        )
        opsets = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        opsets[node.domain] = kwargs.pop("opset_version", opsets.get(node.domain, 1))
        model = onnx.helper.make_model(
            graph, opset_imports=[onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
        )
        return cls.prepare(model, device, **kwargs).run(feed)

    @classmethod
    @functools.cache  # ONNX's suite asks once for each of its thousands of tests.
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.float32(1)], device)
        except fnopt.Error:
            return False
        return True


is_compatible = FnoptBackend.is_compatible
prepare = FnoptBackend.prepare
run_model = FnoptBackend.run_model
run_node = FnoptBackend.run_node
supports_device = FnoptBackend.supports_device
