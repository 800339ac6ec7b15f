"""Comparing a candidate with its reference, and coming to a verdict."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from fnopt.errors import CompileError, listing
from fnopt.graph.from_ir import Promises
from fnopt.outcome import Verification
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.ort.messages import names_wrong_type
from fnopt.verify import static_checks, wording
from fnopt.verify.inputs.ordinary import TOO_LARGE
from fnopt.verify.judge import Judge, MismatchError
from fnopt.verify.pair import Pair
from fnopt.verify.search import Search
from fnopt.verify.tolerance import Tolerance
from fnopt.verify.whole_session import WholeSession

_GIVE_INPUTS = "give real inputs with --inputs FILE.npz, or feeds="

Source = Callable[[], ir.Model] | None
"""A function that returns the model as it was before the user's edits, if the reference is not that model."""


def compare(
    reference: ir.Model,
    candidate: ir.Model,
    feeds: Sequence[Mapping[str, Any]] | None,
    tolerance: Tolerance,
    host_kernels: Mapping[Operator, HostKernel],
    promises: Promises,
    source: Source = None,
) -> Verification:
    """Compare two models on `feeds`, or without any, on generated inputs that keep the caller's `promises`."""
    if reason := static_checks.static_mismatch(candidate, reference):
        return Verification("mismatch", reason)
    try:
        pair = Pair(reference, candidate, host_kernels, is_bitwise=tolerance.rtol is not None and tolerance.rtol < 1e-5)
    except CompileError as error:
        return Verification("not_verifiable", str(error))
    try:
        with (
            contextlib.closing(WholeSession(candidate, pair.candidate.context.seeds)) as whole,
            contextlib.closing(Judge(pair, tolerance, whole)) as judge,
            np.errstate(all="ignore"),
        ):
            search = Search(pair, judge, promises)
            search.run(feeds)
            # This comes last, as a difference in the results says more about the cause.
            if load_failure := _load_failure(whole, lambda: reference, source):
                return Verification("mismatch", load_failure, judge.compared, session="refused")
            return _verdict(judge, search, whole, kind="given" if feeds else "generated")
    except MismatchError as error:
        return error.verification
    except OSError as error:
        return _without_temporary_folder(error)


def check_loading(candidate: ir.Model, source: Source) -> Verification:
    """Verify a model that no pass has rewritten. Only the user's edits, or saving, could have broken it."""
    try:
        with contextlib.closing(WholeSession(candidate, {}, only_load=True)) as whole:
            if load_failure := _load_failure(whole, source):
                return Verification("mismatch", load_failure, session="refused")
            if reason := _wrong_type(whole):
                return Verification("not_verifiable", reason, session="refused")
            session: Literal["refused", "loaded"] = "refused" if whole.refusal else "loaded"
            return Verification("verified", "nothing was rewritten", session=session)
    except OSError as error:
        return _without_temporary_folder(error)


def _load_failure(whole: WholeSession, *originals: Source) -> str | None:
    """Return the reason for a mismatch if ONNX Runtime refuses the result, although it loads one of the originals."""
    # A custom operator needs a host kernel or a library. If it has no kernel, the verdict reports that instead.
    if whole.refusal is None or whole.has_custom_operator:
        return None
    for original in filter(None, originals):
        with contextlib.closing(WholeSession(original(), {}, only_load=True)) as other:
            if other.refusal is None:
                return f"ONNX Runtime loads the original, but not the result: {whole.refusal}"
    return None


def _wrong_type(whole: WholeSession) -> str | None:
    if names_wrong_type(whole.refusal or ""):
        return f"ONNX Runtime loads neither model, for a wrongly declared type: {whole.refusal}"
    return None


def _without_temporary_folder(error: OSError) -> Verification:
    return Verification("not_verifiable", f"the temporary folder cannot be written: {error.strerror}")


def _verdict(judge: Judge, search: Search, whole: WholeSession, kind: str) -> Verification:
    count, unreached = judge.compared, search.branches.unreached_nodes()
    inputs = f"{count} {kind} input{'s' * (count != 1)}"
    verification = Verification("not_verifiable", "", count, nodes_unreached=unreached if count else 0)
    verification.session = "refused" if whole.refusal else "ran" if judge.ran_as_session else "loaded"
    if reason := _why_unverified(judge, search, whole, kind, inputs):
        verification.reason = reason
        return verification
    sentences = [f"the results agree on {inputs}"]
    if explained := judge.explained[False] or judge.explained[True]:
        worst = max(explained, key=lambda each: (each.difference.is_of_shape, each.difference.relative))
        sentences = [wording.explained_by_rounding(worst, inputs, is_extreme=not judge.explained[False])]
        figures = (each.relative if np.isfinite(each.relative) else None for each in (worst.difference, worst.noise))
        verification.output_difference, verification.rounding_difference = figures
    if unreached:
        sentences.append(
            f"No input reached {unreached:,} of its nodes, which are dead, unchanged, or were run and compared directly"
        )
    sentences.append(_session_sentence(judge, whole))
    verification.outcome, verification.reason = "verified", ". ".join(sentences)
    return verification


def _why_unverified(judge: Judge, search: Search, whole: WholeSession, kind: str, inputs: str) -> str | None:
    """Return why the result cannot be called verified, although no difference was seen."""
    if not judge.compared:
        return f"the original runs on no {kind} input: {search.refusal or TOO_LARGE}; {_GIVE_INPUTS}"
    if judge.missing:
        return f"nothing implements {listing(judge.missing)}, though the rest agrees on {inputs}; give a host kernel"
    if reason := _wrong_type(whole):
        return reason
    if judge.too_noisy:
        return (
            f"rounding alone changes {judge.too_noisy!r} too much to judge the rewriting by; "
            "keep more of the tensors' names, or use a pass that keeps rounding as it is"
        )
    if not search.finite_share and kind == "generated":
        return f"the outputs are empty or not finite on each of {inputs}; {_GIVE_INPUTS}"
    if parts := search.unchecked_bodies:
        others = f", nor {len(parts) - 1} more such parts" if len(parts) > 1 else ""
        return f"no input reached {parts[0].describe()}, where the models differ{others}; {_GIVE_INPUTS}"
    if boundaries := search.out_of_reach:
        return (
            f"only one of the models may change its behaviour where the dimension {boundaries[0].name!r} passes "
            f"{int(boundaries[0].value):,}, which is too large to generate; {_GIVE_INPUTS}"
        )
    return None


def _session_sentence(judge: Judge, whole: WholeSession) -> str:
    if whole.refusal:
        why = "lacks one of its operators" if whole.has_custom_operator else "loads neither model whole"
        return f"The result ran only one node at a time, because ONNX Runtime {why}"
    if judge.ran_as_session:
        return "The result also ran as one session of ONNX Runtime"
    why = whole.why_not_run or "the original does not run that way either"
    return f"ONNX Runtime loads the result, which was not run as one session because {why}"
