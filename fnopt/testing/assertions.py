"""Assertions that compare a model before and after a pass, in ONNX text."""

from __future__ import annotations

import difflib
import re
from typing import Any

import onnx_ir as ir

import fnopt
from fnopt.graph.listing import model_lines
from fnopt.model import textual
from fnopt.model.load import load
from fnopt.model.memory import collection_paused
from fnopt.rules import Rule, RulePass
from fnopt.verify.budget.samples import Feeds

_OPSET = 18


def assert_becomes(
    subject: str | fnopt.Pass | Rule,
    before: str,
    after: str,
    *,
    runner: fnopt.PassRunner | None = None,
    verify: bool = True,
    feeds: Feeds | None = None,
    **keywords: Any,
) -> ir.Model:
    """Assert that a pass, or one rule, turns `before` into `after`, and that the results stay the same.

    The names of inner values and the order of independent nodes do not count. `keywords` are `PassRunner.run`'s.
    """
    __tracebackhide__ = True
    a_pass = RulePass(subject.name, subject) if isinstance(subject, Rule) else subject
    source = model_text(before)
    result = (runner or fnopt.PassRunner()).run(a_pass, source, **keywords)
    if after.lstrip().startswith("{"):  # only the body: the rest is as before
        after = before[: _body_start(before)] + after
    with collection_paused():
        wanted = load(model_text(after)).to_model()
        expected, actual = (model_lines(model, canonical=True) for model in (wanted, result))
    if actual != expected:
        difference = difflib.unified_diff(expected, actual, "expected", "actual", n=20, lineterm="")
        raise AssertionError("\n".join(["the pass gave another graph:", *difference]))
    if verify:
        assert_same_results(source, result, feeds)
    return result


def assert_unchanged(subject: str | fnopt.Pass | Rule, model: str, **keywords: Any) -> None:
    """Assert that a pass or rule leaves the model as it is. It takes the keywords of `assert_becomes`."""
    __tracebackhide__ = True
    keywords.setdefault("verify", False)
    assert_becomes(subject, model, model, **keywords)


def assert_same_results(source: bytes | ir.Model, result: ir.Model, feeds: Feeds | None = None) -> None:
    __tracebackhide__ = True
    try:
        fnopt.verify_models(source, result, feeds=feeds, strict=True)
    except fnopt.VerificationError as error:
        raise AssertionError(f"{error.verification.outcome}: {error.verification.reason}") from None


def model_text(text: str) -> bytes:
    """Complete ONNX text that lacks its header or graph name. Each other domain that it uses gets version 1."""
    if textual.is_text(text.encode()):
        return text.encode()
    domains = sorted(set(re.findall(r"=\s*([A-Za-z_][\w.]*)\.\w+\s*[<(]", text)))
    opsets = ", ".join([f'"" : {_OPSET}', *(f'"{domain}" : 1' for domain in domains)])
    return f"<ir_version: 10, opset_import: [{opsets}]> {'main' * text.lstrip().startswith('(')} {text}".encode()


def _body_start(text: str) -> int:
    """Return the position of the brace that opens the graph's body. One after `=` opens an initializer's data."""
    found = re.search(r"[)>]\s*\{", text)
    return found.end() - 1 if found else 0
