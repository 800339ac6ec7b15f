"""The steps of `tune`: the exact work of the standard pass, and then whatever the budget allows."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes import standard
from fnopt.passes.tune.equalizing import equalize
from fnopt.passes.tune.float16 import to_float16
from fnopt.passes.tune.layers import find_groups
from fnopt.passes.tune.options import Options
from fnopt.passes.tune.padding import skip_padding
from fnopt.passes.tune.running import LEAST_SPEED_UP, speed_up
from fnopt.passes.tune.search import Search, plan_details

_LEAST_OPSET = 13
_OPSET_FOR_SPEED = 20
"""It has Gelu and LayerNormalization, which ONNX Runtime does not find in every spelling by itself."""
_QUANTIZED = re.compile("Quantize|QLinear|Integer|MatMulNBits|MatMulBnb4|QAttention|QGemm")


def tune(model: ir.Model, context: fnopt.PassContext) -> ir.Model:
    names = [field.name for field in dataclasses.fields(Options)]
    options = fnopt.parse_options({key: value for key, value in context.options.items() if key in names}, Options)
    if options.goal == "size" and options.precision != "int8":
        raise fnopt.UsageError(f"goal=size chooses each layer's precision, so it does not go with {options.precision}")
    overridden = _overridden_operator(model, context)
    if context.quality is not None and options.precision != "float16" and not overridden:
        model = _with_opset(model, _OPSET_FOR_SPEED if options.goal == "speed" else _LEAST_OPSET, context)
    _do_exact_work(model, context, names)
    if context.quality is None:
        if options.precision != "float32":
            context.notes.append(
                "Without real inputs, tune does only exact work. Given some, with --inputs FOLDER or feeds=, it lowers "
                "the precision of each layer as far as the measured quality allows, for a faster and smaller model."
            )
        return model
    if overridden:
        context.notes.append(f"Tune did only exact work, as a host kernel overrides the operator {overridden}.")
        return model
    try:
        with np.errstate(all="ignore"):
            return _do_measured_work(model, options, context)
    except (fnopt.CompileError, fnopt.RunError) as error:
        if isinstance(error, fnopt.RunError):
            context.quality.score(model)  # If the original fails on a sample too, this names it in an InputError.
        needs_trust = any((node.domain, node.op_type) in context.host_ops for node in model.graph.all_nodes())
        hint = " With trust_host_kernels=True it uses the host kernels." * (needs_trust and not context.trusted_kernels)
        context.notes.append(f"Tune did only exact work, as it cannot run the model: {error}.{hint}")
        return model


def _overridden_operator(model: ir.Model, context: fnopt.PassContext) -> str | None:
    """Return a standard operator of the model that a host kernel replaces, and that so may mean something else."""
    nodes = *model.graph.all_nodes(), *(node for each in model.functions.values() for node in each.all_nodes())
    used = (node.op_type for node in nodes if not node.domain)
    return next((op_type for op_type in used if ("", op_type) in context.host_ops), None)


def _do_measured_work(model: ir.Model, options: Options, context: fnopt.PassContext) -> ir.Model:
    assert context.quality is not None
    may_pack = options.goal == "speed" and options.precision != "float16"
    packed, note = _without_padding(model, context) if may_pack else (model, None)
    tuned = packed if options.precision == "float32" else _with_lower_precision(packed, options, context)
    # The packing was tried on a few inputs only. If the search has returned a model, the budget has accepted that too.
    if tuned is packed and packed is not model and not context.quality.accepts(packed):
        return model
    context.notes += filter(None, [note])
    return tuned


def _with_lower_precision(model: ir.Model, options: Options, context: fnopt.PassContext) -> ir.Model:
    if any(_QUANTIZED.search(node.op_type) for node in model.graph.all_nodes()):
        context.notes.append("The model is already quantized, so tune did only exact work.")
        return model
    if "" not in model.opset_imports:
        context.notes.append("The model has no standard operators, so tune did only exact work.")
        return model
    return to_float16(model, context) if options.precision == "float16" else _quantize(model, options, context)


def _with_opset(model: ir.Model, opset: int, context: fnopt.PassContext) -> ir.Model:
    """Return the model at this opset or a later one, or as near to it as the model can be brought."""
    if model.opset_imports.get("", opset) >= opset:
        return model
    try:
        keywords = {"passes": (), "verify": False, "cache": False, "control_rets": context.control_rets}
        return fnopt.optimize(model, opset=opset, **keywords).model  # type: ignore[arg-type]
    except (fnopt.ModelError, fnopt.UsageError):
        return model


def _do_exact_work(model: ir.Model, context: fnopt.PassContext, own_options: list[str]) -> None:
    options = {key: value for key, value in context.options.items() if key not in own_options}
    inner = dataclasses.replace(context, options=options, rule_hits=Counter(), notes=[])
    try:
        standard.fnopt_pass().run(model, inner)
    except fnopt.UsageError as error:
        if "has no option" in str(error):
            raise fnopt.UsageError(f"{error}, {', '.join(map(repr, own_options))}") from None
        raise
    context.rule_hits.update(inner.rule_hits)
    context.notes += inner.notes


def _without_padding(model: ir.Model, context: fnopt.PassContext) -> tuple[ir.Model, str | None]:
    """Return a model that skips the padding, or else the same model, and a note for the report."""
    assert context.quality is not None
    packed = skip_padding(model, context) if model.opset_imports.get("", 0) >= _LEAST_OPSET else None
    if packed is None or (gain := speed_up(model, packed.model, packed.typical_sample, context)) < LEAST_SPEED_UP:
        return model, None
    facts = f"{packed.padding:.0%} of the samples' positions are padding"
    if packed.is_exact or context.quality.ignore_padding:
        return packed.model, f"{facts}. Most layers now skip it, which makes the model {gain:.1f} times as fast."
    return model, f"{facts}. If you never read the results there, --ignore-padding gains a factor of {gain:.1f}."


def _quantize(model: ir.Model, options: Options, context: fnopt.PassContext) -> ir.Model:
    groups, others = find_groups(model, context.control_rets)
    if model.opset_imports.get("", 0) < _LEAST_OPSET or not (groups or others):
        why = (
            f"its opset cannot be raised to {_LEAST_OPSET}"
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
