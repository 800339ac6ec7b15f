"""Metrics as totals that several runs add to, in a text file that other programs may have lines in."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import prometheus_client as prometheus
from prometheus_client.parser import text_string_to_metric_families

from fnopt import metrics

_LOCK_SECONDS = 60
_NAME_IN_LINE = re.compile(r"\s*(?:#\s*(?:HELP|TYPE)\s+)?([\w:]*)")
_SAMPLE_SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_count", "_sum"]}


class Totals:
    """The values of fnopt's metrics. prometheus-client can write them as it would a registry."""

    def __init__(self, families: Iterable[prometheus.Metric] = ()) -> None:
        """Samples that are not fnopt's are left out."""
        own = _own_families()
        self._values = {
            (sample.name, tuple(sorted(sample.labels.items()))): sample.value
            for family in families
            for sample in family.samples
            if sample.name in own
        }

    @classmethod
    def of_this_process(cls) -> Totals:
        return cls(family for metric in metrics.ALL.values() for family in metric.collector.collect())

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, other: Totals, sign: int = 1) -> Totals:
        """Add `other` to these totals, or subtract it if `sign` is -1. A gauge keeps the later value that was set."""
        families = _own_families()
        for key, value in other._values.items():
            own = self._values.get(key, 0)
            is_gauge = families[key[0]].type == "gauge"
            self._values[key] = ((value or own) if sign > 0 else own) if is_gauge else own + sign * value
        return self

    def collect(self) -> Iterable[prometheus.Metric]:
        families = _own_families()
        for (name, labels), value in self._values.items():
            families[name].add_sample(name, dict(labels), value)
        return {family.name: family for family in families.values()}.values()


class TotalsFile:
    """A metrics file that has been read, and can be written back. Use `locked` to get one."""

    def __init__(self, path: Path) -> None:
        """Read the file, and raise ValueError if it holds something other than metrics."""
        self._path = path
        try:
            text = path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n") if path.exists() else ""
            self.totals = Totals(text_string_to_metric_families(text))
        except (ValueError, IndexError):
            raise ValueError("it holds something else than metrics") from None
        # Other lines are kept as text. To parse and write them would rename counters, and drop comments and times.
        own = {*metrics.ALL, *_own_families()}
        lines = text.removesuffix("\n").split("\n") if text else []
        self._other_lines = "".join(f"{line}\n" for line in lines if _name_in(line) not in own).encode()

    def save(self) -> None:
        """Replace the file in one step."""
        totals: Any = self.totals
        draft = self._path.with_name(f".{self._path.name}.{os.urandom(8).hex()}.tmp")
        try:
            draft.write_bytes((prometheus.generate_latest(totals) if totals else b"") + self._other_lines)
            if self._path.exists():
                shutil.copymode(self._path, draft)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[TotalsFile]:
    """Lock a metrics file against other runs, and yield it. It need not exist yet."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    path = path.resolve()  # other programs read and write what a link points to
    with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
        yield TotalsFile(path)


def _own_families() -> dict[str, prometheus.Metric]:
    """Return an empty copy of each of fnopt's metric families, under the name of each sample that it can have."""
    families = (family for metric in metrics.ALL.values() for family in metric.collector.describe())
    return {family.name + suffix: family for family in families for suffix in _SAMPLE_SUFFIXES[family.type]}


def _name_in(line: str) -> str:
    """Return the name of the sample or family that a line is about, or "" for a comment."""
    match = _NAME_IN_LINE.match(line)
    return match[1] if match else ""
