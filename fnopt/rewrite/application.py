"""Applying rules to a model: unpack each graph, run the driver on it, and pack it again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from fnopt.context import PassContext
from fnopt.graph import functions
from fnopt.graph.from_ir import FIRST_IR_WITH_DEFAULTS, Promises, WorkingGraph
from fnopt.graph.inference import Inference
from fnopt.graph.to_ir import to_ir
from fnopt.kernels.signature import signature
from fnopt.model.extra_fields import names_used_in_training
from fnopt.model.memory import collection_paused
from fnopt.rewrite import duplicates
from fnopt.rewrite.budget import Budget
from fnopt.rewrite.driver import Driver
from fnopt.rewrite.options import Options
from fnopt.rewrite.rule import Rule
from fnopt.runtime.host_call import HostCalls

_INLINING = "inline_functions"
STEPS = (duplicates.RULE_NAME, _INLINING)
"""No rules, but counted and skipped as if they were."""

_WORTH_AN_OPSET = ("HardSwish", "RotaryEmbedding")
"""The fusions that tests/benchmarks/fusions.py finds faster in each form that needs a later opset."""

_QUANTIZATION_ANNOTATION = "quant_parameter_tensor_names"


def apply_rules(model: ir.Model, context: PassContext, rules: Sequence[Rule], steps: Sequence[str] = ()) -> None:
    with collection_paused():
        _Run(model, context, rules, steps).run()


class _Run:
    def __init__(self, model: ir.Model, context: PassContext, rules: Sequence[Rule], steps: Sequence[str]) -> None:
        self._model, self._context = model, context
        self._options = options = Options.parse(context.options, [*(rule.name for rule in rules), *steps])
        self._rules = [rule for rule in rules if options.allows(rule.name) and not (rule.rounds and options.exact)]
        self._steps = set(filter(options.allows, steps))
        self._budget = Budget(sum(tensor.nbytes for tensor in model.graph.initializers.tensors()))
        self._overridden = {
            (function.domain, function.name) for function in model.functions.values()
        } | context.host_ops
        self._wanted: Counter[str] = Counter()
        self._advice: Counter[str] = Counter()

    def run(self) -> None:
        model, context = self._model, self._context
        inline = self._functions_to_inline()
        trained = names_used_in_training(model)
        unit = WorkingGraph(
            model.graph,
            inline=inline,
            opaque=self._overridden - {(function.domain, function.name) for function in inline.values()},
            control_nodes=context.control_rets,
            kept_names=trained | _quantization_parameters(model.graph),
            ir_version=model.ir_version,
            promises=Promises(self._options.nonempty, self._options.trust_names),
        )
        context.rule_hits += Counter({_INLINING: unit.inlined_calls})
        model.graph = self._optimize(unit, is_function=False)
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_DEFAULTS)
        if model.functions and not trained:  # a training step may call any of them
            self._optimize_called_functions()
        self._advise()

    def _functions_to_inline(self) -> dict[ir.OperatorIdentifier, ir.Function]:
        if self._options.keep_functions or _INLINING not in self._steps:
            return {}
        return functions.inlinable_functions(self._model, self._context.host_ops)

    def _optimize_called_functions(self) -> None:
        model = self._model
        optimized: dict[ir.OperatorIdentifier, ir.Function] = {}
        pending = functions.called_functions(model, model.graph.all_nodes())
        while pending:
            if (identifier := pending.pop()) not in optimized:
                old = model.functions[identifier]
                graph = self._optimize(WorkingGraph(old.graph, opaque=self._overridden), is_function=True)
                for domain, version in graph.opset_imports.items():
                    if domain not in old.opset_imports:
                        model.opset_imports.setdefault(domain, version)
                optimized[identifier] = ir.Function(*identifier, graph=graph, attributes=old.attributes.values())
                pending += functions.called_functions(model, graph.all_nodes())
        for identifier in list(model.functions):
            if identifier in optimized:
                model.functions[identifier] = optimized[identifier]
            else:
                del model.functions[identifier]

    def _optimize(self, unit: WorkingGraph, *, is_function: bool) -> ir.Graph:
        calls = HostCalls(self._context.trusted_kernels, unit.sizes)
        driver = Driver(
            Inference(unit, typed_inputs=not is_function, declare=calls.declare_if_ready),
            self._rules,
            self._budget,
            exact_before_quantizers=not self._options.requantize,
            exact=self._options.exact,
        )
        if duplicates.RULE_NAME in self._steps and (repeated := duplicates.duplicate_weights(unit.graph)):
            driver.rewriter.commit(None, repeated)
            driver.hits[duplicates.RULE_NAME] = len(repeated)
        driver.run()
        self._context.rule_hits += driver.hits
        self._advice.update(driver.rewriter.advice.values())
        self._wanted.update(op for node, op in driver.wanted.items() if node.alive and op in _WORTH_AN_OPSET)
        return to_ir(unit, is_function=is_function)

    def _advise(self) -> None:
        graph, notes = self._model.graph, self._context.notes
        if self._wanted:
            opsets = range(1, onnx.defs.onnx_opset_version() + 1)
            opset = next(opset for opset in opsets if all(signature(op, opset) for op in self._wanted))
            found = ", ".join(f"{count} {op}" for op, count in self._wanted.most_common())
            notes.append(f"With --opset {opset}, groups of nodes would become standard operators: {found}.")
        notes += (advice.format(count=count) for advice, count in self._advice.items())
        if defaults := sum(value.is_initializer() for value in graph.inputs):
            notes.append(
                f"{defaults} of the inputs have defaults, which a caller may override. "
                "If none does, --freeze-defaults lets them be optimized as constants."
            )


def _quantization_parameters(graph: ir.Graph) -> set[str]:
    """Annotated tensors, and the scales and zero points that the annotations name although no node may read them."""
    values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
    annotated = ((value.name or "", value.meta.get(_QUANTIZATION_ANNOTATION)) for value in values)
    return {name for own, parameters in annotated if parameters for name in (own, *parameters.values())}
