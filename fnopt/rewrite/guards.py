"""Checks around rules that were written outside fnopt, so that a mistake in one gets a clear error."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import EntryPoint

from fnopt import plugins
from fnopt.errors import PluginError, listing, summary
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.kernels.signature import is_operator
from fnopt.rewrite.rewriter import NAMING_HINT, OpsetTooOldError, Rewriter
from fnopt.rewrite.rule import Replacement, Rule


@functools.cache
def rules_of(extension: EntryPoint) -> list[Rule]:
    """Return the guarded rules that an extension offers."""
    offered = plugins.offers(extension, "fnopt_rules")
    with plugins.blaming(extension):
        return guarded(offered, extension)


def guarded(rules: Iterable[Rule], extension: EntryPoint | None = None) -> list[Rule]:
    """Check each rule's declaration, and wrap it so that an exception or a wrong result names the rule."""
    checked = []
    for rule in rules:
        if not isinstance(rule, Rule):
            raise PluginError(f"{rule!r} is no rule: decorate it with @fnopt.rules.rule and its operators")
        if unknown := [op for op in rule.ops if not is_operator(op)]:
            raise PluginError(
                f"the rule {rule.name!r} is for {listing(unknown)}, which is no known operator; {NAMING_HINT}"
            )
        checked.append(dataclasses.replace(rule, apply=functools.partial(_apply, rule, extension)))
    return checked


def _apply(rule: Rule, extension: EntryPoint | None, node: Node, rewriter: Rewriter) -> Replacement:
    try:
        result = rule.apply(node, rewriter)
        parts = [*result, *result.values()] if isinstance(result, Mapping) else result
        if result is not None and not all(
            isinstance(part, Value) and part is not ABSENT
            for part in (parts if isinstance(parts, Sequence) else [parts])
        ):
            raise TypeError(f"it returned {result!r}, where a Value or None is wanted")
    except OpsetTooOldError:
        raise
    except Exception as error:
        failure = PluginError(f"the rule {rule.name!r} failed on {node.describe()}: {summary(error)}")
        raise (plugins.broken(extension, failure) if extension else failure) from error
    return result
