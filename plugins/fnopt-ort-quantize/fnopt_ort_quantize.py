"""ONNX Runtime's int8 quantizer as a lossy fnopt pass."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

import fnopt

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir


@dataclasses.dataclass
class Options:
    mode: Literal["dynamic", "static"] = "dynamic"
    per_channel: bool = False
    reduce_range: bool = False
    op_types_to_quantize: frozenset[str] = frozenset()
    nodes_to_exclude: frozenset[str] = frozenset()


class Quantize:
    name = "ort-quantize"
    lossy = True

    def run(self, model: ir.Model, context: fnopt.PassContext) -> ir.Model | None:
        options = fnopt.parse_options(context.options, Options)
        if not context.samples:
            context.notes.append("Nothing was quantized, as that needs real inputs: give several with --inputs.")
            return None
        adapted = fnopt.proto_pass(self.name, functools.partial(quantize, options=options, samples=context.samples))
        return adapted.run(model, dataclasses.replace(context, options={}))

    def cache_key(self) -> str:
        return ""  # the job's own key covers the samples and the version of ONNX Runtime


def quantize(model: onnx.ModelProto, options: Options, samples: Sequence[Mapping[str, Any]]) -> onnx.ModelProto:
    import onnx  # neither is needed when the result is in the cache
    from onnxruntime import quantization

    keywords = {
        "per_channel": options.per_channel,
        "reduce_range": options.reduce_range,
        "op_types_to_quantize": sorted(options.op_types_to_quantize) or None,
        "nodes_to_exclude": sorted(options.nodes_to_exclude),
        "use_external_data_format": True,  # which a model over 2 GB needs
    }
    with tempfile.TemporaryDirectory(prefix="fnopt-ort-quantize-") as folder:
        source, target = Path(folder, "source.onnx"), Path(folder, "target.onnx")
        onnx.save(model, source, save_as_external_data=True)
        if options.mode == "dynamic":
            quantization.quantize_dynamic(source, target, **keywords)
        else:
            reader = SimpleNamespace(get_next=functools.partial(next, map(dict, samples), None))
            quantization.quantize_static(source, target, reader, **keywords)
        return onnx.load(target)


@fnopt.hookimpl
def fnopt_pass() -> Quantize:
    return Quantize()
