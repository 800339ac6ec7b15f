"""The steps of `tune`: exact work, which is verified, and then whatever the budget allows."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.equalizing import equalize
from fnopt.passes.tune.float16 import to_float16
from fnopt.passes.tune.fusing import Version, difference, faster_versions, simplified, with_notes, with_opset
from fnopt.passes.tune.layers import find_groups
from fnopt.passes.tune.options import Options
from fnopt.passes.tune.padding import skip_padding
from fnopt.passes.tune.running import LEAST_SPEED_UP, speed_up
from fnopt.passes.tune.search import Search, plan_details
from fnopt.passes.tune.values import has_named_weights

_LEAST_OPSET = 13
_OPSET_FOR_SPEED = 20
"""It has Gelu and LayerNormalization, which ONNX Runtime does not find in every spelling by itself."""
_QUANTIZED = re.compile("Quantize|QLinear|Integer|MatMulNBits|MatMulBnb4|QAttention|QGemm")


def tune(model: ir.Model, context: fnopt.PassContext) -> ir.Model:
    names = [field.name for field in dataclasses.fields(Options)]
    options = fnopt.parse_options({key: value for key, value in context.options.items() if key in names}, Options)
    if options.goal == "size" and options.precision != "int8":
        raise fnopt.UsageError(f"goal=size chooses each layer's precision, so it does not go with {options.precision}")
    # This copy has only the options of the standard pass. It shares the lists and the counter of the report.
    inner = dataclasses.replace(context, options={k: v for k, v in context.options.items() if k not in names})
    try:
        with np.errstate(all="ignore"):
            model = _tune(model, options, inner)
        model = model if context.quality is None else with_notes(model, inner)
    except fnopt.UsageError as error:
        if "has no option" in str(error):
            raise fnopt.UsageError(f"{error}, {', '.join(map(repr, names))}") from None
        raise
    context.is_exact = inner.is_exact
    return model


def _tune(source: ir.Model, options: Options, context: fnopt.PassContext) -> ir.Model:
    context.is_exact = options.precision == "float32"
    if context.quality is None:
        if options.precision != "float32":
            context.notes.append(
                "Without real inputs, tune does only exact work. Given some, with --inputs FOLDER or feeds=, it lowers "
                "the precision of each layer as far as the measured quality allows, for a faster and smaller model."
            )
        return _reported(simplified(source, context), context)
    if obstacle := _obstacle(source, context):
        context.notes.append(f"Tune did only exact work, as {obstacle}.")
        return _reported(simplified(source, context), context)
    is_for_speed = options.goal == "speed" and options.precision != "float16"
    opset = _OPSET_FOR_SPEED if is_for_speed else _LEAST_OPSET if options.goal == "size" else 0
    plain = simplified(with_opset(source, opset, context), context)
    try:
        versions = faster_versions(source, plain, context) if is_for_speed else [plain]
        model = _reported(_last_verified(source, versions, context), context)
        packed, note = _without_padding(source, model, context) if is_for_speed else (model, None)
        tuned = packed if options.precision == "float32" else _with_lower_precision(packed, options, context)
    except (fnopt.CompileError, fnopt.RunError) as error:
        if isinstance(error, fnopt.RunError):
            context.quality.score(plain.model)  # If the original fails on a sample too, this names it in an InputError.
        needs_trust = any((node.domain, node.op_type) in context.host_ops for node in source.graph.all_nodes())
        hint = " With trust_host_kernels=True it uses the host kernels." * (needs_trust and not context.trusted_kernels)
        context.notes.append(f"Tune did only exact work, as it cannot run the model: {error}.{hint}")
        return _reported(plain, context)
    # The packing was tried on a few inputs only. If the search has returned a model, the budget has accepted that too.
    if tuned is packed and packed is not model and not context.quality.accepts(packed):
        return model
    context.is_exact &= packed is model or not context.quality.ignore_padding
    context.notes += filter(None, [note])
    return tuned


def _obstacle(model: ir.Model, context: fnopt.PassContext) -> str | None:
    """Return why the model's layers must not be replaced, if that is so."""
    nodes = *model.graph.all_nodes(), *(node for each in model.functions.values() for node in each.all_nodes())
    if op_type := next((n.op_type for n in nodes if not n.domain and ("", n.op_type) in context.host_ops), None):
        return f"a host kernel overrides the operator {op_type}"
    return "training info or an annotation names the model's weights" if has_named_weights(model) else None


def _reported(version: Version, context: fnopt.PassContext) -> ir.Model:
    context.rule_hits.clear()
    context.rule_hits.update(version.rule_hits)
    context.near_misses[:] = version.near_misses
    context.notes += [note for note in version.notes if note not in context.notes]
    return version.model


def _last_verified(source: ir.Model, versions: list[Version], context: fnopt.PassContext) -> Version:
    for version in reversed(versions):
        if (reason := difference(source, version.model, context)) is None:
            return version
        context.notes.append(f"Some exact work was undone, as it failed verification: {reason}.")
    return Version(source)


def _without_padding(source: ir.Model, model: ir.Model, context: fnopt.PassContext) -> tuple[ir.Model, str | None]:
    """Return a model that skips the padding, or else the same model, and a note for the report."""
    assert context.quality is not None
    packed = skip_padding(model, context) if model.opset_imports.get("", 0) >= _LEAST_OPSET else None
    if packed is None or (gain := speed_up(model, packed.model, context, packed.typical_sample)) < LEAST_SPEED_UP:
        return model, None
    facts = f"{packed.padding:.0%} of the samples' positions are padding"
    if context.quality.ignore_padding or (packed.is_exact and difference(source, packed.model, context) is None):
        return packed.model, f"{facts}. Most layers now skip it, which makes the model {gain:.1f} times as fast."
    return model, f"{facts}. If you never read the results there, --ignore-padding gains a factor of {gain:.1f}."


def _with_lower_precision(model: ir.Model, options: Options, context: fnopt.PassContext) -> ir.Model:
    if any(_QUANTIZED.search(node.op_type) for node in model.graph.all_nodes()):
        context.notes.append("The model is already quantized, so tune did only exact work.")
        return model
    if "" not in model.opset_imports:
        context.notes.append("The model has no standard operators, so tune did only exact work.")
        return model
    return to_float16(model, context) if options.precision == "float16" else _quantize(model, options, context)


def _quantize(model: ir.Model, options: Options, context: fnopt.PassContext) -> ir.Model:
    groups, others = find_groups(model, context.control_rets)
    if model.opset_imports.get("", 0) < _LEAST_OPSET or not (groups or others):
        why = (
            f"its opset {'is to stay below' if context.keeps_opset else 'cannot be raised to'} {_LEAST_OPSET}"
            if groups or others
            else "no large float32 weight is constant"
        )
        context.notes.append(f"Tune did only exact work on this model, as {why}.")
        return model
    if balanced := equalize(model, groups, context):
        groups, others = find_groups(balanced, context.control_rets)
    search = Search(balanced or model, groups, others, options, context)
    if left := sum(len(group.layers) for group in groups) - sum(len(each.group.layers) for each in search.choices):
        context.notes.append(
            f"Layers that stay exact, as no sample reaches them or their numbers are out of range: {left}."
        )
    if (found := search.run()) is None:
        context.notes.append("No lower precision kept the quality budget, so tune did only exact work.")
        return model
    plan, tuned = found
    context.details += plan_details(plan)
    forms = Counter(form.name for form in plan.values() for _ in form.group.layers)
    counts = "; ".join(f"{count} {name}" for name, count in forms.most_common())
    context.notes.append(f"Layers by form: {counts}." if forms else "Large constants are now stored as float16.")
    return tuned
