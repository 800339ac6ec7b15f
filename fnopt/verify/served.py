"""Checking what a plugin's runtime computes against the original, as ONNX Runtime runs that."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from fnopt.errors import CompileError, RunError
from fnopt.outcome import Verification
from fnopt.runtime.host import HostKernel, Operator
from fnopt.verify.budget.budget import Budget
from fnopt.verify.budget.deployed import DeployedModel, RunsFeeds
from fnopt.verify.budget.samples import Feed
from fnopt.verify.budget.verdict import describe
from fnopt.verify.inputs.ordinary import sample_feeds
from fnopt.verify.tolerance import Tolerance

_LOOSENING = 10
"""Two runtimes round differently in every node, where a pass changes only some. bfloat16 is still well outside."""
_MOST_GROUPS, _WANTED_GENERATED = 8, 3


def by_budget(budget: Budget, run: RunsFeeds) -> Verification:
    try:
        quality = budget.quality_of(run, budget.kept_back, budget.original.outputs(budget.kept_back))
    except RunError as error:
        return Verification("mismatch", str(error))
    reason = describe(quality)
    return Verification("within_budget" if quality.holds else "mismatch", reason, quality.inputs, quality=quality)


def by_tolerance(
    original: ir.Model,
    run: RunsFeeds,
    feeds: Sequence[Feed],
    rtol: float | None,
    atol: float | None,
    host_kernels: Mapping[Operator, HostKernel],
) -> Verification:
    """Compare on all of `feeds`, and on a few generated inputs that the original accepts."""
    try:
        reference = DeployedModel(original, host_kernels)
    except CompileError as error:
        return Verification("not_verifiable", f"nothing else runs the original: {error}")
    generated = itertools.chain.from_iterable(itertools.islice(sample_feeds(original), _MOST_GROUPS))
    tolerance, count = Tolerance(rtol, atol, _LOOSENING), 0
    for feed in itertools.chain(feeds, generated):
        try:
            expected = reference.run(feed)
        except RunError:
            continue
        if failure := _failure(run, feed, expected, tolerance):
            return failure
        if (count := count + 1) >= len(feeds) + _WANTED_GENERATED:
            break
    if not count:
        return Verification("not_verifiable", "the original runs on no generated input; give some with feeds=")
    return Verification("verified", f"the results agree on {count} input{'s' * (count > 1)}", count)


def _failure(run: RunsFeeds, feed: Feed, expected: Mapping[str, object], tolerance: Tolerance) -> Verification | None:
    try:
        actual = run(feed)
        for name, wanted in expected.items():
            if found := tolerance.difference(actual[name], wanted):
                if tolerance.difference(run(feed)[name], actual[name]):
                    return Verification("not_verifiable", f"the output {name!r} is random")
                return Verification("mismatch", f"the output {name!r} differs: {found.description}", tensor=name)
    except RunError as error:
        return Verification("mismatch", f"it fails where the original runs: {error}")
    return None
