"""Holding a lossy result to its budget, on inputs that the pass has not seen."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.errors import CompileError, RunError
from fnopt.outcome import OutputQuality, Performance, Quality, Verification
from fnopt.verify import static_checks
from fnopt.verify.budget import speed
from fnopt.verify.budget.budget import Budget


def judge(budget: Budget, candidate: ir.Model, *, is_timed: bool = True) -> Verification:
    """Run both models whole on the samples that were kept back. The outcome is `within_budget` or `mismatch`."""
    if reason := static_checks.static_mismatch(candidate, budget.original.model):
        return Verification("mismatch", reason)
    samples, original = budget.kept_back, budget.original.open()
    expected = budget.original.outputs(samples, original)
    timed_samples, bytes_before = speed.affordable_samples(original, samples), original.bytes
    before = speed.latency(original, timed_samples) if is_timed else None
    del original  # two sessions at once would double the memory
    try:
        result = budget.original.open_candidate(candidate)
    except CompileError as error:
        return Verification("mismatch", f"the original loads, but the result does not: {error}", session="refused")
    try:
        quality = budget.quality_of(result.run, samples, expected)
    except RunError as error:
        return Verification("mismatch", str(error), session="loaded")
    verification = Verification("within_budget", describe(quality), len(samples), session="ran", quality=quality)
    if not quality.holds:
        verification.outcome, verification.tensor = "mismatch", quality.worst[0]
    elif before:
        after, bytes_after = speed.latency(result, timed_samples), result.bytes
        del result, expected
        before = speed.combined(before, speed.latency(budget.original.open(), timed_samples))
        verification.performance = Performance(bytes_before, bytes_after, before, after, speed.speedup(before, after))
    return verification


def describe(quality: Quality) -> str:
    """Describe the output of each kind that is nearest its floor, and say if the inputs are too few."""
    by_kind: dict[str, list[tuple[str, OutputQuality]]] = {}
    for name, output in sorted(quality.outputs.items(), key=lambda item: -item[1].share_used):
        by_kind.setdefault(output.kind, []).append((name, output))
    parts = []
    for kind, ((name, output), *others) in by_kind.items():
        subject = f"{name!r}, the worst of {len(others) + 1}," if others else repr(name)
        side = "with a floor" if output.mean >= output.floor else "below its floor"
        parts.append(f"{subject} scores {output.describe()} as {kind}, {side} of {output.floor:g}")
    reason = f"on {quality.inputs} input{'s' * (quality.inputs != 1)}, {'; '.join(parts)}"
    if quality.is_certain:
        return reason
    has_spread = all(output.spread is not None for output in quality.outputs.values())
    why = "the spread reaches across the floor" if has_spread else "one example gives no spread"
    return f"{reason}. These are too few inputs to tell, as {why}: give more"
