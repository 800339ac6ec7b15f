"""fnopt optimize, for many models."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, TextIO

from tqdm import tqdm

import fnopt
from fnopt.cli import tables
from fnopt.errors import summary
from fnopt.text import printable


def optimize_all(
    sources: Sequence[str],
    folder: str | None,
    dask: str | None,
    lines: TextIO | None,
    shows_bar: bool,
    **keywords: Any,
) -> list[fnopt.BatchItem]:
    """Run a batch. A line for each model and a summary go to `lines`, and failures to standard error."""
    if folder is None or (folder.lower().endswith(".onnx") and not os.path.isdir(folder)):
        raise fnopt.UsageError("for several models, give -o FOLDER; for one, write: fnopt optimize SOURCE -o TARGET")
    start = time.perf_counter()
    with _cluster(dask) as executor, tqdm(unit="model", leave=False, disable=None if shows_bar else True) as bar:

        def show(item: fnopt.BatchItem, total: int) -> None:
            verification = item.report and item.report.verification
            is_notable = item.error or (verification and not verification.is_conclusive_pass)
            if stream := sys.stderr if item.error or (is_notable and not lines) else lines:
                bar.clear()
                print(printable(_line(item)), file=stream, flush=True)
            bar.total = total
            bar.update()
            bar.refresh()

        items = fnopt.optimize_many(sources, folder, executor=executor, progress=show, **keywords)
    if lines:
        notes = tables.cache_notes(note for item in items if item.report for note in item.report.cache_notes)
        print(*notes, _summary(items, time.perf_counter() - start), sep="\n", file=lines, flush=True)
    return items


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError as error:
        raise fnopt.UsageError('--dask needs Dask: install fnopt with its extra "dask"') from error
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise fnopt.Error(f"the Dask scheduler cannot be reached: {summary(error)}") from error
    with client:
        yield client.get_executor()


def _line(item: fnopt.BatchItem) -> str:
    if (report := item.report) is None:
        return f"FAILED {item.source}: {str(item.error).removeprefix(f'{os.fspath(item.source.absolute())}: ')}"
    parts = [f"{report.before.nodes:,} -> {report.after.nodes:,} nodes", f"{report.seconds:.2f} s"]
    parts += ["cached"] * report.cached + ["NOT OPTIMIZED"] * bool(report.pass_error)
    if verification := report.verification:
        parts.append("verified" if verification.outcome == "verified" else tables.verdict(verification))
    return f"{item.source}: {', '.join(parts)}"


def _summary(items: Sequence[fnopt.BatchItem], seconds: float) -> str:
    reports = [item.report for item in items if item.report]
    counts = {
        "from the cache": sum(report.cached for report in reports),
        "not optimized": sum(bool(report.pass_error) for report in reports),
        "not verifiable": sum(bool(r.verification and r.verification.outcome == "not_verifiable") for r in reports),
        "failed": len(items) - len(reports),
    }
    before, after = sum(report.before.nodes for report in reports), sum(report.after.nodes for report in reports)
    details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    return (
        f"Wrote {len(reports):,} of {len(items):,} models in {seconds:.1f} s: {before:,} -> {after:,} nodes{details}."
    )
