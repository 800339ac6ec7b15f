"""Applying a set of rules to a model: to its main graph, and to the functions that are still called afterwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from fnopt.context import PassContext
from fnopt.graph.analysis import function_graph, working_graph
from fnopt.graph.from_ir import FIRST_IR_WITH_DEFAULTS, Promises, WorkingGraph
from fnopt.graph.functions import called_functions
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import Graph, Value
from fnopt.graph.to_ir import to_ir
from fnopt.model.extra_fields import names_used_in_training
from fnopt.model.memory import collection_paused
from fnopt.rewrite.budget import Budget
from fnopt.rewrite.driver import Driver
from fnopt.rewrite.options import Options
from fnopt.rewrite.rule import Rule
from fnopt.runtime.host_call import HostCalls


@dataclass(frozen=True)
class RuleSet:
    """All that a pass gives the engine to do. The options `skip` and `only` accept each of its `names`."""

    rules: Sequence[Rule]
    steps: Mapping[str, Callable[[Graph], Mapping[Value, Value]]] = field(default_factory=dict)
    """Whole-graph steps by name, which run before the rules. Each returns the values to replace."""
    inlining: str | None = None
    """The name under which inlined calls are counted. Without one, functions are not inlined."""

    @property
    def names(self) -> list[str]:
        return [*(rule.name for rule in self.rules), *self.steps, *filter(None, [self.inlining])]


def apply_rules(model: ir.Model, context: PassContext, rule_set: RuleSet) -> Counter[str]:
    """Rewrite `model` in place, with the options in `context`, and report hits and advice there.

    Returns the operators that rules would have built if the model's opset had them, each with a count.
    """
    with collection_paused():
        application = _Application(model, context, rule_set)
        application.run()
    return application.missing_operators


class _Application:
    def __init__(self, model: ir.Model, context: PassContext, rule_set: RuleSet) -> None:
        self._model, self._context, self._rule_set = model, context, rule_set
        self._options = options = Options.parse(context.options, rule_set.names)
        self._rules = [r for r in rule_set.rules if options.allows(r.name) and not (r.rounds and options.exact)]
        weight_bytes = sum(tensor.nbytes for tensor in model.graph.initializers.tensors())
        self._budget = Budget(weight_bytes, options.allowed_growth)
        self._advice: Counter[str] = Counter()
        self.missing_operators: Counter[str] = Counter()

    def run(self) -> None:
        model = self._model
        model.graph = self._rewrite(self._main_graph())
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_DEFAULTS)
        if model.functions and not names_used_in_training(model):  # a training step may call any of them
            self._rewrite_called_functions()
        self._context.notes += (advice.format(count=count) for advice, count in self._advice.items())

    def _main_graph(self) -> WorkingGraph:
        """Return the working graph that the stage before has left, if it suits this one, or else a new one."""
        model, context, options, inlining = self._model, self._context, self._options, self._rule_set.inlining
        promises = Promises(options.nonempty, options.trust_names, options.trust_value_info)
        shared = {} if context.shared_graphs is None else context.shared_graphs
        working: WorkingGraph | None = shared.pop(promises, None)
        shared.clear()
        if working is None or model.functions or working.opaque != context.host_ops:
            working = working_graph(
                model,
                "rewrite",
                inline=inlining is not None and options.allows(inlining) and not options.keep_functions,
                host_ops=context.host_ops,
                control_nodes=context.control_rets,
                promises=promises,
            )
            if inlining and working.inlined_calls:
                context.rule_hits[inlining] += working.inlined_calls
        shared[promises] = working
        return working

    def _rewrite_called_functions(self) -> None:
        """Rewrite each function that is still called, and remove the others."""
        model = self._model
        rewritten: dict[ir.OperatorIdentifier, ir.Function] = {}
        pending = called_functions(model, model.graph.all_nodes())
        while pending:
            if (identifier := pending.pop()) not in rewritten:
                old = model.functions[identifier]
                graph = self._rewrite(function_graph(model, old, self._context.host_ops))
                for domain, version in graph.opset_imports.items():
                    if domain not in old.opset_imports:
                        model.opset_imports.setdefault(domain, version)
                rewritten[identifier] = ir.Function(*identifier, graph=graph, attributes=old.attributes.values())
                pending += called_functions(model, graph.all_nodes())
        for identifier in model.functions.keys() - rewritten.keys():
            del model.functions[identifier]
        model.functions.update(rewritten)

    def _rewrite(self, working: WorkingGraph) -> ir.Graph:
        calls = HostCalls(self._context.trusted_kernels, working.sizes)
        driver = Driver(Inference(working, declare=calls.declare_if_ready), self._rules, self._budget, self._options)
        for name, step in self._rule_set.steps.items():
            if self._options.allows(name) and (replacements := step(working.graph)):
                driver.rewriter.commit(None, replacements)
                driver.hits[name] = len(replacements)
        driver.run()
        self._context.rule_hits += driver.hits
        self._advice.update(driver.rewriter.advice.values())
        self.missing_operators.update(op for node, op in driver.wanted.items() if node.alive)
        self._context.near_misses += driver.near_misses()
        return to_ir(working, "all" if self._options.value_info else "needed")
