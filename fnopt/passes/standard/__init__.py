"""The built-in pass. It reaches the registry through its entry point, like any other."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fnopt.hookspecs import hookimpl

if TYPE_CHECKING:
    import onnx_ir as ir

    from fnopt.context import PassContext


class StandardPass:
    name = "standard"
    shares_working_graph = True

    def run(self, model: ir.Model, context: PassContext) -> None:
        # Imported here, as a job that finds its result in the cache loads the pass and never runs it.
        from fnopt.passes.standard.rule_set import advice, standard_rules
        from fnopt.rewrite.engine import apply_rules

        missing_operators = apply_rules(model, context, standard_rules())
        context.notes += advice(model, missing_operators)

    def rule_names(self) -> list[str]:
        from fnopt.passes.standard.rule_set import standard_rules

        return standard_rules().names

    def cache_key(self) -> str:
        """Return an empty key: the result depends only on fnopt's and the extensions' code, which every key covers."""
        return ""


@hookimpl
def fnopt_pass() -> StandardPass:
    return StandardPass()
