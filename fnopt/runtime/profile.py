"""Where the time of one run went."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fnopt.text import table

if TYPE_CHECKING:
    from fnopt.graph.nodes import Node

SESSION = "ONNX Runtime"
"""The operator of an event that is a whole session."""

recording: ContextVar[list[Event] | None] = ContextVar("recording", default=None)
"""The list to which every step, in subgraphs too, adds its time during a profiled run."""


@dataclass(frozen=True)
class Event:
    """One execution of a node, or of a session of ONNX Runtime. A control-flow node's time includes its body's."""

    name: str
    op: str
    start: float
    seconds: float
    output_bytes: int
    session: int | None = None
    """For a node inside a session of ONNX Runtime, or for that session itself, its number."""


@dataclass(frozen=True)
class Profile:
    outputs: list[Any]
    events: list[Event]
    seconds: float
    """The time of the whole run."""

    def table(self, most: int | None = None) -> str:
        """Return a table with a row for each node, the slowest first."""
        rows = self._sums(lambda event: (event.name, event.op))[:most]
        shown = [(*key, runs, f"{seconds * 1e3:.3f}", size) for key, runs, seconds, size in rows]
        return "\n".join(table([("Node", "operator", "runs", "ms", "output bytes"), *shown]))

    def operator_table(self, most: int | None = None) -> str:
        """Return a table with a row for each operator, the slowest first."""
        rows = self._sums(lambda event: (event.op,))[:most]
        shown = [
            (*key, runs, f"{seconds * 1e3:.3f}", f"{seconds / self.seconds:.1%}") for key, runs, seconds, _ in rows
        ]
        return "\n".join(table([("Operator", "runs", "ms", "of the run"), *shown]))

    def _sums(self, key_of: Callable[[Event], tuple[str, ...]]) -> list[tuple[tuple[str, ...], int, float, int]]:
        """Add up the runs, the time and the bytes. A session counts only if the times of its nodes are not known."""
        opened = {event.session for event in self.events if event.op != SESSION}
        groups = defaultdict(list)
        for event in self.events:
            if event.op != SESSION or event.session not in opened:
                groups[key_of(event)].append(event)
        rows = [
            (key, len(all_), sum(e.seconds for e in all_), sum(e.output_bytes for e in all_))
            for key, all_ in groups.items()
        ]
        return sorted(rows, key=lambda row: -row[2])

    def chrome_trace(self) -> dict[str, Any]:
        """Return the events in the Trace Event format, which chrome://tracing and Perfetto open."""
        origin = min((event.start for event in self.events), default=0)
        events = [
            {"name": event.name, "cat": event.op, "ph": "X", "pid": 0, "tid": 0}
            | {
                "ts": (event.start - origin) * 1e6,
                "dur": event.seconds * 1e6,
                "args": {"output_bytes": event.output_bytes},
            }
            for event in self.events
        ]
        return {"traceEvents": events}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.chrome_trace()), encoding="utf-8")


def timed(subject: Node | int | str, work: Callable[[], Sequence[Any]], events: list[Event]) -> Sequence[Any]:
    start = time.perf_counter()
    results = work()
    seconds = time.perf_counter() - start
    if isinstance(subject, int):
        events.append(Event(f"session {subject}", SESSION, start, seconds, sum(map(_bytes_held, results)), subject))
    else:
        name, op = (subject, subject.split()[-1]) if isinstance(subject, str) else (subject.label, subject.op_type)
        events.append(Event(name, op, start, seconds, sum(map(_bytes_held, results))))
    return results


def _bytes_held(value: Any) -> int:
    return sum(map(_bytes_held, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
