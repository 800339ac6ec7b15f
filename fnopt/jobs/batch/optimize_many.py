"""Optimizing many models, on any executor."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import queue
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from fnopt import metrics, notices
from fnopt.cache.factory import CacheFactory, default_cache, get_cache_factory
from fnopt.context import Pass
from fnopt.errors import Error, UsageError, WorkerError, summary
from fnopt.jobs.batch.targets import targets_of
from fnopt.jobs.batch.workers import Workers
from fnopt.jobs.report import Report
from fnopt.jobs.request import Request
from fnopt.model.save import failing_to_write

PathLike: TypeAlias = str | os.PathLike[str]

_MOST_DEFAULT_JOBS = 8


@dataclass(frozen=True)
class BatchItem:
    """One model of a batch. It has a report if it was written, and else an error."""

    source: Path
    target: Path
    report: Report | None = None
    error: Error | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields in the types that JSON has."""
        outcome = {"report": self.report and self.report.to_dict(), "error": self.error and str(self.error)}
        return {"source": str(self.source), "target": str(self.target), **outcome}


def optimize_many(
    sources: PathLike | Iterable[PathLike],
    folder: PathLike,
    *,
    jobs: int | None = None,
    executor: Executor | None = None,
    external_data: bool | None = None,
    progress: Callable[[BatchItem, int], None] = lambda item, total: None,
    **keywords: Any,
) -> list[BatchItem]:
    """Optimize model files, and those in folders, into `folder`. A model that fails costs only its own item.

    The work is done by `jobs` new processes, or by `executor`. `progress` is given each item as it is done, and the
    number of all. The other keywords are those of `optimize`.
    """
    if jobs is not None and (executor is not None or jobs < 1):
        raise UsageError("give a number of jobs that is at least 1, or an executor, and not both")
    targets = targets_of(map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources), Path(folder))
    job = _Job.of(keywords, external_data)
    count = min(jobs or min(_usable_cpus(), _MOST_DEFAULT_JOBS), len(targets))
    items, warned = {}, set()
    with (
        contextlib.nullcontext(executor) if executor else Workers(count) as workers,
        contextlib.closing(_outcomes(job, targets, workers)) as outcomes,
    ):
        for source, outcome in outcomes:
            metrics.replay(outcome.events)
            metrics.BATCH_MODELS.add(1, "error" if outcome.error else "success")
            for warning in outcome.warnings:
                if str(warning) not in warned:
                    warned.add(str(warning))
                    notices.warn(warning, stacklevel=2)
            items[source] = BatchItem(source, targets[source], outcome.report, outcome.error)
            progress(items[source], len(targets))
    return [items[source] for source in targets]


@dataclass
class _Outcome:
    report: Report | None = None
    error: Error | None = None
    events: Sequence[metrics.Event] = ()
    """The worker's measurements. Only the caller adds them to the metrics, so each counts once."""
    warnings: Sequence[Warning] = ()


@dataclass(frozen=True)
class _Job:
    """All that a worker needs. It has neither the caller's registry nor its cache factory."""

    passes: Sequence[str | Pass]
    cache_factory: CacheFactory | None
    keywords: Mapping[str, Any]
    external_data: bool | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A unique token, which stops Dask from merging equal tasks."""

    @classmethod
    def of(cls, given: Mapping[str, Any], external_data: bool | None) -> _Job:
        # An iterator would be used up by the first model.
        keywords: dict[str, Any] = {
            key: list(value) if isinstance(value, Iterator) else value for key, value in given.items()
        }
        request, factory = Request(**keywords), None
        keywords["feeds"] = request.samples.as_feeds()  # with absolute paths, as a worker may be in another folder
        keywords = {key: value for key, value in keywords.items() if key not in ("registry", "passes")}
        if keywords.get("cache", True) is True:
            if get_cache_factory() is not default_cache:
                factory = get_cache_factory()
            elif os.environ.get("FNOPT_CACHE_DIR"):  # which a worker on another machine has not heard of
                keywords["cache"] = default_cache()
        return cls(request.registry.sequence.choices, factory, keywords, external_data)

    def run(self, source: Path, target: Path) -> _Outcome:
        from fnopt.jobs.optimize import optimize

        with metrics.journaled() as events, notices.collected() as warnings:
            outcome = _Outcome(events=events, warnings=warnings)
            try:
                keywords = {**self.keywords, **({"cache": self.cache_factory()} if self.cache_factory else {})}
                result = optimize(source, passes=self.passes, **keywords)
                with failing_to_write(target):
                    target.parent.mkdir(parents=True, exist_ok=True)
                result.save(target, external_data=self.external_data)
                outcome.report = result.report
            except Error as error:
                outcome.error = error.with_traceback(None)
            except Exception as error:
                outcome.error = Error(summary(error))
        return outcome


def _outcomes(
    job: _Job, targets: Mapping[Path, Path], executor: Executor
) -> Generator[tuple[Path, _Outcome], None, None]:
    """Yield each model's outcome as it finishes. Models that a worker's death has failed are retried singly."""

    def submit(where: Executor, source: Path, job: _Job) -> Future[_Outcome]:
        try:
            return where.submit(job.run, source.absolute(), targets[source].absolute())
        except Exception as error:  # it is broken, shut down, or has lost its cluster
            failed: Future[_Outcome] = Future()
            failed.set_exception(error)
            return failed

    futures: dict[Future[_Outcome], Path] = {}
    finished: queue.SimpleQueue[Future[_Outcome]] = queue.SimpleQueue()
    lost: dict[Path, BaseException] = {}
    try:
        futures.update((submit(executor, source, job), source) for source in targets)
        for future in futures:
            future.add_done_callback(finished.put)  # as_completed would wait for ever for one that was cancelled
        for future in (finished.get() for _ in futures):
            if future.cancelled() or (error := future.exception()) is None or isinstance(executor, Workers):
                yield futures[future], _outcome_of(future)
            else:
                lost[futures[future]] = error
        is_given_up = any(future.cancelled() for future in futures)
    finally:
        for future in futures:
            future.cancel()
    with Workers(1) as spare:
        for source, cause in lost.items():
            if is_given_up:
                yield source, _failure(cause)
                continue
            where = spare if isinstance(cause, BrokenExecutor) else executor
            future = submit(where, source, dataclasses.replace(job, token=uuid.uuid4().hex))
            yield source, _outcome_of(future)
            is_given_up = future.cancelled()


def _outcome_of(future: Future[_Outcome]) -> _Outcome:
    try:
        error = future.exception()
    except CancelledError:
        error = WorkerError(
            "the executor cancelled it, as happens when the connection to a cluster's scheduler is lost"
        )
    return _failure(error) if error else future.result()


def _failure(error: BaseException) -> _Outcome:
    return _Outcome(error=error if isinstance(error, Error) else WorkerError(summary(error)))


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
