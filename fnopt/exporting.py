"""Getting the metrics out of a process that has no /metrics of its own."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import socket
import socketserver
import urllib.parse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import prometheus_client as prometheus
from prometheus_client.exposition import basic_auth_handler
from prometheus_client.parser import text_string_to_metric_families

from fnopt import metrics, notices
from fnopt.errors import MetricsWarning, summary

_PUSH_SECONDS, _LOCK_SECONDS = 5, 60


@contextlib.contextmanager
def export_metrics(
    *,
    port: int | None = None,
    address: str = "127.0.0.1",
    file: str | os.PathLike[str] | None = None,
    push_gateway: str | None = None,
) -> Iterator[None]:
    """Serve the metrics during the block. After it, add what it counted to a file, or to a Pushgateway's totals.

    A failure is a MetricsWarning, and never an error.
    """
    before = _Samples.of_this_process()
    with contextlib.ExitStack() as cleanup:
        if port is not None:
            with _forgiving(f"served on port {port}"):
                server, _ = prometheus.start_http_server(port, address)
                cleanup.callback(_stop, server)
        try:
            yield
        finally:
            counted = _Samples.of_this_process().add(before, -1)
            if file is not None:
                with _forgiving(f"written to {file}"), _adding(counted, Path(file)):
                    pass
            if push_gateway is not None:
                with _forgiving("pushed"):
                    _push(counted, push_gateway)


def _stop(server: socketserver.TCPServer) -> None:
    with contextlib.suppress(OSError):  # where this works, it wakes the server, which otherwise takes half a second
        server.socket.shutdown(socket.SHUT_RDWR)
    server.shutdown()
    server.server_close()


@dataclass
class _Samples:
    """Metrics that can be added up, and that prometheus-client can write as it would a registry."""

    families: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The help and the type, by name."""
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = field(default_factory=dict)
    """By family, sample name and labels."""

    @classmethod
    def of(cls, families: Iterable[prometheus.Metric]) -> _Samples:
        samples = cls()
        for family in families:
            samples.families[family.name] = family.documentation, family.type
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    samples.values[family.name, sample.name, tuple(sorted(sample.labels.items()))] = sample.value
        return samples

    @classmethod
    def of_this_process(cls) -> _Samples:
        return cls.of(family for metric in metrics.ALL.values() for family in metric.collector.collect())

    def add(self, other: _Samples, sign: int = 1) -> _Samples:
        """A gauge is not added up: it keeps the later value that was set."""
        self.families |= other.families
        for key, value in other.values.items():
            own = self.values.get(key, 0)
            is_gauge = other.families[key[0]][1] == "gauge"
            self.values[key] = ((value or own) if sign > 0 else own) if is_gauge else own + sign * value
        return self

    def collect(self) -> Iterable[prometheus.Metric]:
        families = {name: prometheus.Metric(name, *description) for name, description in self.families.items()}
        for (family, name, labels), value in self.values.items():
            families[family].add_sample(name, dict(labels), value)
        return families.values()


@contextlib.contextmanager
def _adding(counted: _Samples, path: Path) -> Iterator[Any]:
    """Yields the new totals, while no other run can change them. A file that holds anything else is left alone."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
        try:
            earlier = _Samples.of(text_string_to_metric_families(path.read_text("utf-8-sig") if path.exists() else ""))
        except (ValueError, IndexError):
            raise ValueError("it holds something else than metrics") from None
        totals: Any = earlier.add(counted)
        prometheus.write_to_textfile(str(path), totals)
        yield totals


def _push(counted: _Samples, url: str) -> None:
    """A push replaces the one before, so this machine keeps its totals. After a failure, the next push catches up."""
    parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
    gateway = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    login = {
        name: urllib.parse.unquote(getattr(parts, name) or "") if parts.username else None
        for name in ("username", "password")
    }
    folder = platformdirs.user_state_path("fnopt", appauthor=False, ensure_exists=True)
    with _adding(counted, folder / f"pushed-{hashlib.sha256(gateway.encode()).hexdigest()[:16]}.prom") as totals:
        handler = functools.partial(basic_auth_handler, **login)  # type: ignore[arg-type]
        prometheus.push_to_gateway(gateway, "fnopt", totals, {"instance": socket.gethostname()}, _PUSH_SECONDS, handler)


@contextlib.contextmanager
def _forgiving(failed_to_be: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notices.warn(MetricsWarning(f"the metrics could not be {failed_to_be}: {summary(error)}"))
