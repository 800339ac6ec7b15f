"""Errors, warnings and progress, which go to standard error, and JSON, which does not."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import TextIO

import click

import fnopt
from fnopt.text import printable

_QUIET_SECONDS, _REDRAW_SECONDS = 0.5, 0.1


@contextlib.contextmanager
def reporting_errors(*, as_json: bool) -> Iterator[TextIO]:
    """Turns fnopt's errors and warnings into one line each, and errors into the exit status.

    It yields the real standard output, which is diverted meanwhile.
    """
    _escape_log_records()
    try:
        with warnings.catch_warnings(), _output_diverted() as output:
            warnings.showwarning = lambda text, *_, **__: click.echo(f"Warning: {printable(str(text))}", err=True)
            yield output
    except fnopt.Error as error:
        if as_json and isinstance(error, fnopt.VerificationError):
            echo_json({"verification": error.verification.to_dict()})
        failure = click.ClickException(printable(str(error)))
        failure.exit_code = 2 if isinstance(error, fnopt.UsageError | fnopt.UnknownPassError) else 1  # type: ignore[misc]
        raise failure from error


def _escape_log_records() -> None:
    """Escape control characters in log records, as libraries put a model's names into them."""
    import logging

    class Escaping(logging.Formatter):
        def formatMessage(self, record: logging.LogRecord) -> str:
            return printable(record.message)

    if logging.lastResort:
        logging.lastResort.setFormatter(Escaping())


def echo_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))


@contextlib.contextmanager
def _output_diverted() -> Iterator[TextIO]:
    """Send what Python or C code prints to standard error, so that it stays out of a report or a model."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as original:
        os.dup2(2, 1)
        try:
            yield original
        finally:
            sys.stdout.flush()
            os.dup2(original.fileno(), 1)


class Progress:
    """One line that shows the present step. It appears only on a terminal, and only once the work has taken a while."""

    def __init__(self, step: str, *, wanted: bool) -> None:
        self.step(step)
        self._done = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True) if wanted and sys.stderr.isatty() else None

    def __enter__(self) -> Progress:
        if self._painter:
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._painter:
            self._painter.join()

    def step(self, name: str, done: int = 0, total: int = 0) -> None:
        self._state = printable(name), done, total, "{n:,.0f} of {total:,.0f}"

    def writing(self, written: int, total: int) -> None:
        self._state = "Writing", written, total, "{n_fmt}B of {total_fmt}B"

    def _paint(self) -> None:
        if self._done.wait(_QUIET_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(desc=self._state[0], bar_format="{desc}: {elapsed}", leave=False, unit="B", unit_scale=True) as bar:
            while not self._done.wait(_REDRAW_SECONDS):
                bar.desc, done, total, amounts = self._state
                bar.n, bar.total = min(done, total), total or None
                bar.bar_format = "{l_bar}{bar}| " + amounts + ", {elapsed}" if total else "{desc}: {elapsed}"
                bar.refresh()
