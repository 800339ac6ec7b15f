"""The rules that extensions add to the standard pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import EntryPoint

from fnopt import plugins
from fnopt.errors import PluginError, listing, summary
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.kernels.signature import is_operator
from fnopt.passes.standard.rules import RULES
from fnopt.rewrite.application import STEPS
from fnopt.rewrite.rewriter import NAMING_HINT, OpsetTooOldError, Rewriter
from fnopt.rewrite.rule import Replacement, Rule


def all_rules() -> list[Rule]:
    """The built-in ones are tried first."""
    rules = {rule.name: rule for rule in RULES}
    for extension in plugins.extensions():
        for rule in rules_of(extension):
            if rule.name in STEPS or rules.setdefault(rule.name, rule) is not rule:
                raise plugins.broken(extension, PluginError(f"another rule is called {rule.name!r} too: rename it"))
    return list(rules.values())


@functools.cache
def rules_of(extension: EntryPoint) -> list[Rule]:
    offered = plugins.offers(extension, "fnopt_rules")
    with plugins.blaming(extension):
        return guarded(offered, extension)


def guarded(rules: Iterable[Rule], extension: EntryPoint | None = None) -> list[Rule]:
    """Other people's rules, with the checks that say what is wrong with one."""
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
