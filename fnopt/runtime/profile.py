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


@dataclass(frozen=True)
class Profile:
    outputs: list[Any]
    events: list[Event]

    def table(self, most: int | None = None) -> str:
        """Return a table with a row for each node, the slowest first."""
        groups = defaultdict(list)
        for event in self.events:
            groups[event.name, event.op].append(event)
        rows = [
            (*key, len(all_), sum(e.seconds for e in all_), sum(e.output_bytes for e in all_))
            for key, all_ in groups.items()
        ]
        rows.sort(key=lambda row: -row[3])
        shown = [(name, op, runs, f"{seconds * 1e3:.3f}", size) for name, op, runs, seconds, size in rows[:most]]
        return "\n".join(table([("Node", "operator", "runs", "ms", "output bytes"), *shown]))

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


def timed(subject: Node | int, work: Callable[[], Sequence[Any]], events: list[Event]) -> Sequence[Any]:
    start = time.perf_counter()
    results = work()
    seconds = time.perf_counter() - start
    name, op = (f"session {subject}", "ONNX Runtime") if isinstance(subject, int) else (subject.label, subject.op_type)
    events.append(Event(name, op, start, seconds, sum(map(_bytes_held, results))))
    return results


def _bytes_held(value: Any) -> int:
    return sum(map(_bytes_held, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
