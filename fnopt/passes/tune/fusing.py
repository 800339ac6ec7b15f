"""The exact work of `tune`: the standard pass, and the fused operators that measure faster on a sample."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes import standard
from fnopt.passes.tune.editor import Editor
from fnopt.passes.tune.merging import merged
from fnopt.passes.tune.running import speed_up
from fnopt.rules import Node, Rewriter, RulePass, Value, rule

_OPSET_WITH_ATTENTION = 23
_PROMISES = ("nonempty", "trust_names")
_NEED_PROMISES = ("fuse_attention", "fuse_rotary_embedding", "attend_over_cache")
_CHANGING_WEIGHTS = ("fold_scalar_upstream",)
"""It would put an attention's scale into the weights of only the version that is not fused."""
_CHECKED = (
    "Attention runs fused if no input is empty and the dimensions of one name have one size. The model checks that in "
    "each run, and otherwise computes it as before."
)


@dataclass(frozen=True)
class Version:
    """A model with the original's results, and what the report is to say of it."""

    model: ir.Model
    rule_hits: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    near_misses: list[fnopt.NearMiss] = field(default_factory=list)


@rule("Attention", rounds=True)
def attend_in_blocks(node: Node, rewriter: Rewriter) -> Value | None:
    """attention(q, k, v) = multi_head_attention(q, k, v), which never holds all the scores of a long sequence"""
    attrs, shapes = node.attrs, [value.shape or () for value in node.inputs]
    changed = {
        name for name, default in (node.signature.defaults if node.signature else {}).items() if attrs[name] != default
    }
    if (
        changed
        or len(node.outputs) > 1
        or list(map(len, shapes)) != [3, 3, 3]
        or node.output.dtype != ir.DataType.FLOAT
    ):
        return None
    if attrs["q_num_heads"] != attrs["kv_num_heads"] or not attrs.get("scale", 1):  # There a zero means the default.
        return None
    settings = {"num_heads": attrs["q_num_heads"], "scale": attrs.get("scale")}
    return rewriter.add("com.microsoft.MultiHeadAttention", *node.inputs, **settings)


def simplified(model: ir.Model, context: fnopt.PassContext, *skipped: str, **options: Any) -> Version:
    """Return a copy after the standard pass, with the context's options and these."""
    given: dict[str, Any] = {key.replace("-", "_"): value for key, value in context.options.items()} | options
    if skipped:
        given["skip"] = [*_settings(given).skip, *skipped]
    inner = dataclasses.replace(context, options=given, rule_hits=Counter(), notes=[], near_misses=[])
    standard.fnopt_pass().run(model := model.clone(), inner)
    return Version(model, inner.rule_hits, inner.notes, inner.near_misses)


def with_notes(model: ir.Model, context: fnopt.PassContext) -> ir.Model:
    """Return a copy that declares the derived type and shape of each tensor, as any pass made of rules leaves it."""
    options = {"value_info": _settings(context.options).value_info}
    RulePass("notes").run(model := model.clone(), dataclasses.replace(context, options=options))
    return model


def with_opset(model: ir.Model, opset: int, context: fnopt.PassContext) -> ir.Model:
    """Return the model at this opset or a later one, or as near to it as it can be brought and the user allows."""
    if context.keeps_opset or model.opset_imports.get("", opset) >= opset:
        return model
    try:
        keywords = {"passes": (), "verify": False, "cache": False, "control_rets": context.control_rets}
        return fnopt.optimize(model, opset=opset, **keywords).model  # type: ignore[arg-type]
    except (fnopt.ModelError, fnopt.UsageError):
        return model


def faster_versions(source: ir.Model, plain: Version, context: fnopt.PassContext) -> list[Version]:
    """Return `plain`, followed by each version with more fused operators that is faster than the one before."""
    versions = [plain]
    if any(node.op_type in ("Softmax", "Attention") for node in plain.model.graph.all_nodes()):
        context.progress("Timing fused operators", 0, 0)
        for version in _fused_versions(source, context):
            if speed_up(versions[-1].model, version.model, context) > 1:
                versions.append(version)
    return versions


def difference(source: ir.Model, result: ir.Model, context: fnopt.PassContext) -> str | None:
    """Verify a result as exact, and return how it differs from the source, if it does."""
    context.progress("Verifying the exact work", 0, 0)
    settings, kernels = _settings(context.options), context.trusted_kernels.values()
    try:
        fnopt.verify_models(
            source, result, nonempty=settings.nonempty, trust_names=settings.trust_names, host_kernels=kernels
        )
    except fnopt.VerificationError as error:
        if path := error.verification.inputs_path:
            os.remove(path)
        return error.verification.reason
    return None


@dataclass(frozen=True)
class _Settings:
    """The options of the standard pass that matter here too."""

    skip: frozenset[str] = frozenset()
    nonempty: bool = False
    trust_names: bool = False
    exact: bool = False
    value_info: bool = True


def _settings(options: Mapping[str, Any]) -> _Settings:
    names = [each.name for each in dataclasses.fields(_Settings)]
    return fnopt.parse_options({k: v for k, v in options.items() if k.replace("-", "_") in names}, _Settings)


def _fused_versions(source: ir.Model, context: fnopt.PassContext) -> Iterator[Version]:
    source = with_opset(source, _OPSET_WITH_ATTENTION, context)
    if source.opset_imports.get("", 0) < _OPSET_WITH_ATTENTION or _settings(context.options).exact:
        return
    fused = simplified(source, context)
    fused = _checking_sizes(source, fused, context) or fused
    if any(node.op_type == "Attention" for node in fused.model.graph.all_nodes()):
        yield fused
        inner = dataclasses.replace(context, options={}, rule_hits=Counter(), notes=[])
        RulePass("blocks", attend_in_blocks).run(model := fused.model.clone(), inner)
        if inner.rule_hits and context.jit_level:  # At level 0 the model is interpreted.
            yield Version(model, fused.rule_hits + inner.rule_hits, fused.notes, fused.near_misses)


def _checking_sizes(source: ir.Model, proved: Version, context: fnopt.PassContext) -> Version | None:
    """Return a version that also fuses what needs a promise about the inputs' sizes, in each run that keeps it."""
    bold = simplified(source, context, *_CHANGING_WEIGHTS, **dict.fromkeys(_PROMISES, True))
    has_more = any(bold.rule_hits[name] > proved.rule_hits[name] for name in _NEED_PROMISES)
    if not has_more or context.control_rets or _has_bodies(bold.model):
        return None
    careful = simplified(source, context, *_CHANGING_WEIGHTS, *_NEED_PROMISES)
    model = None if _has_bodies(careful.model) else merged(careful.model, bold.model, _keeps_promises)
    return None if model is None else Version(model, bold.rule_hits, [*bold.notes, _CHECKED], bold.near_misses)


def _has_bodies(model: ir.Model) -> bool:
    return bool(model.functions) or any(True for _ in model.graph.subgraphs())


def _keeps_promises(editor: Editor) -> ir.Value:
    """Add the nodes that tell whether no dynamic dimension is zero, and those of one name have one size."""
    inputs = [value for value in editor.model.graph.inputs if isinstance(value.type, ir.TensorType) and value.shape]
    dims = [dim for value in inputs for dim in value.shape or ()]
    first: dict[object, int] = {}
    names = (None if isinstance(dim, int) or dim.value in ("", "?") else dim.value for dim in dims)
    namesakes = np.array([first.setdefault(name or place, place) for place, name in enumerate(names)], np.int64)
    least = np.array([not isinstance(dim, int) or dim < 0 for dim in dims], np.int64)
    sizes = editor.add("Concat", *(editor.add("Shape", value) for value in inputs), axis=0)
    return editor.add_all_equal(sizes, editor.add("Max", editor.add("Gather", sizes, namesakes), least))
