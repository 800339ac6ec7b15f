"""fnopt's Prometheus metrics, all in prometheus-client's default registry. docs/metrics.md describes them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from prometheus_client import Counter, Gauge, Histogram

Event: TypeAlias = tuple[str, float, tuple[str, ...]]
"""A metric's name, an amount and the labels' values."""

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_MOST_SERIES = 500
"""The limit for each metric. Plugins choose the names of rules and operators, and might make very many."""

_journal: ContextVar[list[Event] | None] = ContextVar("journal", default=None)
_is_in_pass = ContextVar("is_in_pass", default=False)
ALL: dict[str, Metric] = {}


class Metric:
    def __init__(self, collector: Counter | Gauge | Histogram, name: str, known: Iterable[Sequence[str]]) -> None:
        """The series that are `known` start at zero, so that rate() sees their first increase."""
        self.collector, self._name, self._lock = collector, name, threading.Lock()
        self._series: dict[tuple[str, ...], Callable[[float], None]] = {}
        ALL[name] = self
        for labels in known:
            self.start(*labels)

    def add(self, amount: float, *labels: str) -> None:
        """Raise a counter, observe a value for a histogram, or set a gauge."""
        if _is_in_pass.get() and self in _NOT_COUNTED_IN_PASSES:
            return
        if (journal := _journal.get()) is not None:
            journal.append((self._name, amount, labels))
        else:
            (self._series.get(labels) or self.start(*labels))(amount)

    def start(self, *labels: str) -> Callable[[float], None]:
        with self._lock:
            if labels not in self._series and len(self._series) >= _MOST_SERIES:
                labels = ("other",) * len(labels)
            series: Any = self.collector.labels(*labels) if labels else self.collector
            method = {Counter: "inc", Gauge: "set", Histogram: "observe"}[type(self.collector)]
            return self._series.setdefault(labels, getattr(series, method))


def _counter(name: str, meaning: str, *labels: str, known: Iterable[str] = ()) -> Metric:
    return Metric(Counter(name, meaning, labels), name, zip(known))


def _histogram(
    name: str, meaning: str, *labels: str, known: Iterable[str] = (), buckets: Sequence[float] = _SECONDS
) -> Metric:
    return Metric(Histogram(name, meaning, labels, buckets=buckets), name, zip(known))


_ENTRY_KINDS = ("graph", "verdict", "session", "executable")

PASS_SECONDS = _counter("fnopt_pass_seconds_total", "Time spent in the pass, failed runs included.", "pass_name")
PASS_RUNS = _counter("fnopt_pass_runs_total", "Runs of the pass. A cache hit is none.", "pass_name", "outcome")
PASS_DURATION = _histogram("fnopt_pass_duration_seconds", "How long a run of the pass took.", "pass_name")
PASS_FALLBACKS = _counter("fnopt_pass_fallbacks_total", "Models left unoptimized as the pass failed.", "pass_name")
NODES_BEFORE = _counter("fnopt_nodes_before_total", "Nodes in the models that the pass was run on.", "pass_name")
NODES_AFTER = _counter("fnopt_nodes_after_total", "Nodes that the pass left of them.", "pass_name")
RULE_HITS = _counter("fnopt_rule_hits_total", "Rewrites, by the rule that made them.", "pass_name", "rule")
VERIFICATIONS = _counter(
    "fnopt_verifications_total",
    "Verifications of a model against its original. A cached verdict is none.",
    "outcome",
    known=("verified", "within_budget", "mismatch", "not_verifiable"),
)
QUALITY = _histogram(
    "fnopt_quality_score",
    "The lowest mean score of each kind in a result that was judged by a budget.",
    "kind",
    buckets=(0.5, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999, 1),
)
SPEEDUP = _histogram(
    "fnopt_speedup_ratio",
    "How many times as fast as its original a result within its budget ran.",
    buckets=(0.8, 1, 1.25, 1.5, 2, 3, 4, 8),
)
CACHE_HITS = _counter("fnopt_cache_hits_total", "Lookups that found a whole entry.", "kind", known=_ENTRY_KINDS)
CACHE_MISSES = _counter("fnopt_cache_misses_total", "Lookups that found none.", "kind", known=_ENTRY_KINDS)
CACHE_ERRORS = _counter("fnopt_cache_errors_total", "Damaged entries, and failures to read or write the cache.")
CACHE_EVICTIONS = _counter("fnopt_cache_evictions_total", "Entries removed to keep the cache within its size.")
CACHE_READ_BYTES = _counter("fnopt_cache_read_bytes_total", "The size of the entries that were hit.")
CACHE_WRITTEN_BYTES = _counter("fnopt_cache_written_bytes_total", "The size of the entries that were stored.")
CACHE_SIZE = Metric(
    Gauge("fnopt_cache_size_bytes", "The size of the cache after the latest store.", multiprocess_mode="mostrecent"),
    "fnopt_cache_size_bytes",
    (),
)
COMPILE_DURATION = _histogram(
    "fnopt_compile_duration_seconds",
    "How long compile took, with the pass.",
    "outcome",
    known=("cached", "built", "error"),
)
HOST_KERNEL_CALLS = _counter("fnopt_host_kernel_calls_total", "Calls of host kernels.", "operator")
HOST_KERNEL_SECONDS = _counter("fnopt_host_kernel_seconds_total", "Time spent in host kernels.", "operator")
BATCH_MODELS = _counter(
    "fnopt_batch_models_total", "Models that a batch has finished.", "outcome", known=("success", "error")
)
_NOT_COUNTED_IN_PASSES = (VERIFICATIONS, COMPILE_DURATION, HOST_KERNEL_CALLS, HOST_KERNEL_SECONDS)
"""A pass may compile, run and verify hundreds of trial models, which would drown the user's own."""


@contextlib.contextmanager
def inside_pass() -> Iterator[None]:
    token = _is_in_pass.set(True)
    try:
        yield
    finally:
        _is_in_pass.reset(token)


def start_pass(name: str) -> None:
    for metric in (PASS_SECONDS, PASS_DURATION, PASS_FALLBACKS, NODES_BEFORE, NODES_AFTER):
        metric.start(name)
    for outcome in ("success", "error"):
        PASS_RUNS.start(name, outcome)


@contextlib.contextmanager
def journaled() -> Iterator[list[Event]]:
    """Collect the block's measurements in a list instead of the metrics, for a worker to send to its caller."""
    events: list[Event] = []
    token = _journal.set(events)
    try:
        yield events
    finally:
        _journal.reset(token)


def replay(events: Iterable[Event]) -> None:
    for name, amount, labels in events:
        ALL[name].add(amount, *labels)
