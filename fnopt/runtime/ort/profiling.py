"""Timing the nodes inside sessions of ONNX Runtime, under the names that the model has for them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fnopt.runtime.ort.sessions import Session, Sessions
from fnopt.runtime.profile import SESSION, Event
from fnopt.runtime.settings import SessionSettings

if TYPE_CHECKING:
    from fnopt.runtime.fragments import Fragment

_SUFFIX = "_kernel_time"


class ProfiledSessions(Sessions):
    """Opens sessions that record each node's time into files in `folder`."""

    def __init__(self, devices: Sequence[str], jit_level: int, settings: SessionSettings, folder: str) -> None:
        super().__init__(devices, jit_level, settings)
        self._folder = folder
        self._profiled: list[tuple[Session, dict[str, str]]] = []

    def open(self, fragment: Fragment, *, is_alone: bool) -> Session:
        session = super().open(fragment, is_alone=is_alone)
        self._profiled.append((session, fragment.labels))
        return session

    def adjust(self, options: Any) -> None:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(self._folder, f"session{len(self._profiled)}"))

    def events_within(self, runs: Sequence[Event]) -> Iterator[Event]:
        """End the recording, and yield the nodes of the latest runs of the sessions, which are among `runs`."""
        for number, (session, labels) in enumerate(self._profiled):
            records = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
            own = [event for event in runs if event.op == SESSION and event.session == number]
            spans = [record for record in records if record["name"] == "model_run"]
            nodes = sorted(
                (record for record in records if record["name"].endswith(_SUFFIX)), key=lambda each: each["ts"]
            )
            for event, span in zip(reversed(own), reversed(spans), strict=False):
                while nodes and nodes[-1]["ts"] >= span["ts"]:
                    record = nodes.pop()
                    name, start = (
                        _label(record["name"].removesuffix(_SUFFIX), labels),
                        (record["ts"] - span["ts"]) / 1e6,
                    )
                    size = int(record["args"].get("output_size", 0))
                    yield Event(name, record["args"]["op_name"], event.start + start, record["dur"] / 1e6, size, number)


def _label(name: str, labels: Mapping[str, str]) -> str:
    """The runtime names a node that it fuses or converts after one of the old nodes or tensors, with more around it."""
    for stem in (name, name.removeprefix("fused ")):
        for end in range(len(stem), 0, -1):
            if not stem[end : end + 1].isalnum() and stem[:end] in labels:
                return labels[stem[:end]]
    return name
