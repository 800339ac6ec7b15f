"""A report as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from fnopt.text import printable, table

if TYPE_CHECKING:
    from fnopt import Report, Verification

_MOST_OPERATORS, _MOST_SHAPES = 12, 5

Row = Sequence[object]


def summary(report: Report) -> Iterator[str]:
    """Yield the summary's lines: the operators that changed most, the totals, the verdict and the notes."""
    before, after, saved = report.before.operators, report.after.operators, report.saved
    assert saved is not None
    changed = [op for op in before | after if before.get(op) != after.get(op)]
    changed.sort(key=lambda op: -abs(before.get(op, 0) - after.get(op, 0)))
    shown = changed[:_MOST_OPERATORS]
    rows: list[Row] = [("", "before", "after"), *((op, before.get(op, 0), after.get(op, 0)) for op in shown)]
    others = [sum(count for op, count in counts.items() if op not in shown) for counts in (before, after)]
    if shown and any(others):
        rows.append(("other operators", *others))
    rows.append(("Nodes", report.before.nodes, report.after.nodes))
    if report.before.opset != report.after.opset:
        rows.append(("Opset", report.before.opset, report.after.opset))
    rows.append(("Size", size(report.source_bytes or 0), size(saved.bytes)))
    yield from table([*rows, *_budget_rows(report.verification)])
    files = " and ".join(str(path) for path in (saved.path, saved.data_path) if path)
    origin = f"the pass {report.pass_name or 'none'}{', from the cache' * report.cached}"
    yield printable(f"Wrote {files} in {report.seconds:.2f} s, with {origin}.")
    yield verdict(report.verification)
    yield from cache_notes(report.cache_notes)
    for path in saved.superseded:
        yield printable(f"Note: {path} is superseded. Delete it if no other model reads it.")
    for note in report.notes:
        yield printable(f"Note: {note}")


def cache_notes(reasons: Iterable[str]) -> list[str]:
    """Return a line for each distinct reason why a job was not cached."""
    return [printable(f"Not cached: {reason.rstrip('.')}.") for reason in dict.fromkeys(reasons)]


def verdict(verification: Verification | None) -> str:
    if verification is None:
        return "Not verified, as that was turned off."
    heading = {"verified": "Verified", "within_budget": "Within budget"}.get(verification.outcome, "NOT VERIFIABLE")
    return printable(f"{heading}: {verification.reason}.")


def comparison(verification: Verification) -> Iterator[str]:
    """Yield the lines of `fnopt verify`."""
    yield from tensors(verification)
    if figures := verification.performance:
        sizes = ("Size", size(figures.bytes_before), size(figures.bytes_after))
        yield from table([("", "before", "after"), sizes, *_budget_rows(verification)])
    yield verdict(verification)


def tensors(verification: Verification) -> Iterator[str]:
    """Yield the table of `fnopt verify --tensors`, if there is one."""
    rows = [
        (
            each.name,
            each.op,
            *("-" if x is None else f"{x:.2g}" for x in (each.largest, each.relative)),
            "differs" * bool(each.problem),
        )
        for each in verification.tensors
    ]
    yield from (
        (*table([("Tensor", "operator", "largest difference", "relative", ""), *rows], left=2), "") if rows else ()
    )


def _budget_rows(verification: Verification | None) -> Iterator[Row]:
    if verification and (figures := verification.performance) and verification.quality:
        latencies = (figures.seconds_before, figures.seconds_after)
        yield "Latency", *(f"{each.median * 1e3:.2f} ± {each.spread * 1e3:.2f} ms" for each in latencies)
        yield "Speed-up", "1.00", f"{figures.speedup.median:.2f} ± {figures.speedup.spread:.2f}"
        yield "Quality", "1.0000", verification.quality.worst[1].describe()


def explanation(report: Report) -> Iterator[str]:
    """Yield the tables of `--explain`: the stages, the pass's details, the rules and the operators that are left."""
    if len(report.stages) > 1:
        stages = [(each.name, f"{each.seconds:.2f} s", each.nodes_before, each.nodes_after) for each in report.stages]
        yield from (*table([("Stage", "time", "nodes before", "after"), *stages]), "")
    for columns, rows in itertools.groupby(report.details, key=tuple):
        cells = [[f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows]
        yield from (*table([columns, *cells]), "")
    hits = sorted(report.rule_hits.items(), key=lambda hit: -hit[1])
    yield from table([("Rule", "fired"), *hits]) if hits else ["No rule fired."]
    yield ""
    for miss in report.near_misses:
        others = f" and {miss.count - 1:,} more" if miss.count > 1 else ""
        remedy = f" {miss.remedy} would allow it." if miss.remedy else ""
        yield printable(f"{miss.rule} left {miss.node!r}{others}, because {miss.reason}.{remedy}")
    yield from [""] if report.near_misses else []
    yield from table([("Operator", "left"), *report.after.operators.items()])
    yield ""


def shapes(by_input: Mapping[str, Sequence[int]]) -> str:
    shown = ", ".join(f"{name} {list(dims)}" for name, dims in itertools.islice(by_input.items(), _MOST_SHAPES))
    return printable(shown + f" and {len(by_input) - _MOST_SHAPES} more" * (len(by_input) > _MOST_SHAPES))


def size(count: int) -> str:
    unit, scale = next((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= s)
    return f"{count / scale:.1f} {unit}" if scale else f"{count} B"
