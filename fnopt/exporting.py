"""Getting the metrics out of a process that has no /metrics of its own."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import socket
import socketserver
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
import prometheus_client as prometheus
from prometheus_client.exposition import basic_auth_handler

from fnopt import notices
from fnopt.errors import MetricsWarning, summary
from fnopt.paths import names_a_folder
from fnopt.totals import Totals, TotalsFile, locked

_PUSH_SECONDS = 5
_JOB = "fnopt"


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
    before = Totals.of_this_process()
    with contextlib.ExitStack() as cleanup:
        if port is not None:
            with _warning_on_failure(f"served on port {port}"):
                server, _ = prometheus.start_http_server(port, address)
                cleanup.callback(_stop, server)
        try:
            yield
        finally:
            counted = Totals.of_this_process().add(before, -1)
            if file is not None:
                with _warning_on_failure(f"written to {file}"):
                    _add_to_file(counted, file)
            if push_gateway is not None:
                with _warning_on_failure("pushed"):
                    _push(counted, push_gateway)


def _stop(server: socketserver.TCPServer) -> None:
    with contextlib.suppress(OSError):  # where this works, it wakes the server, which otherwise takes half a second
        server.socket.shutdown(socket.SHUT_RDWR)
    server.shutdown()
    server.server_close()


def _add_to_file(counted: Totals, path: str | os.PathLike[str]) -> None:
    if names_a_folder(path):
        raise IsADirectoryError("it names a folder, not a file")
    with locked(Path(path)) as file:
        file.totals.add(counted)
        file.save()


def _push(counted: Totals, url: str) -> None:
    """Add the counts to the totals in a local file, and push those, since each push replaces the one before.

    Each such file has a group of its own at the gateway: there is one for each host, user and state folder.
    """
    parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
    gateway = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    login: dict[str, Any] = {
        name: urllib.parse.unquote(getattr(parts, name) or "") if parts.username else None
        for name in ("username", "password")
    }
    options: dict[str, Any] = {"timeout": _PUSH_SECONDS, "handler": functools.partial(basic_auth_handler, **login)}
    folder = platformdirs.user_state_path("fnopt", appauthor=False, ensure_exists=True)
    host, user = socket.gethostname(), os.getuid() if hasattr(os, "getuid") else ""
    group = {"instance": host, "account": _digest(f"{user} {folder.resolve()}")}
    path = folder / f"pushed-{_digest(gateway)}-{_digest(host)}-{group['account']}.prom"
    # Version 0.1.0 kept one file for all hosts, and pushed it to a group that all the users of a host shared.
    shared, has_left_shared_group = folder / f"pushed-{_digest(gateway)}.prom", path.with_suffix(".moved")
    with locked(path) as file:
        file.totals.add(counted)
        file.save()
        if shared.exists() and _move_totals(shared, file):
            has_left_shared_group.unlink(missing_ok=True)
        totals: Any = file.totals
        prometheus.push_to_gateway(gateway, _JOB, totals, group, **options)
        if shared.exists() and not has_left_shared_group.exists():  # or its totals would be counted twice
            prometheus.delete_from_gateway(gateway, _JOB, {"instance": host}, **options)
            has_left_shared_group.touch()


def _move_totals(path: Path, target: TotalsFile) -> bool:
    """Move any totals in `path` to `target`. The empty file stays, and tells other hosts to delete their groups."""
    with locked(path) as file:
        if not file.totals:
            return False
        target.totals = file.totals.add(target.totals)
        target.save()
        file.totals = Totals()
        file.save()
    return True


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


@contextlib.contextmanager
def _warning_on_failure(failed_to_be: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notices.warn(MetricsWarning(f"the metrics could not be {failed_to_be}: {summary(error)}"))
