"""Worker processes that can die one at a time. In an ordinary pool, one death fails every task."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import loky

from fnopt.errors import WorkerError
from fnopt.process import own_the_process, unwinding_on_termination

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Workers(Executor):
    """A thread for each process hands it its tasks, and replaces it if it dies."""

    def __init__(self, count: int, *, seconds_per_task: float | None = None) -> None:
        self._threads, self._seconds = ThreadPoolExecutor(count), seconds_per_task
        self._all = [_Worker() for _ in range(count)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._all:
            self._idle.put(worker)

    def submit(
        self, fn: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Future[_Result]:
        return self._threads.submit(self._call, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """With `cancel_futures`, running tasks are stopped too, in a way that lets them remove their drafts."""
        self._threads.shutdown(wait=False, cancel_futures=cancel_futures)
        for worker in self._all if cancel_futures else ():
            worker.interrupt()
        self._threads.shutdown()
        for worker in self._all:
            worker.stop()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=kind is not None)

    def _call(self, *task: Any) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(task, self._seconds)
        finally:
            self._idle.put(worker)


class _Worker:
    """loky, unlike multiprocessing, neither forks a program's threads nor runs its main script again."""

    def __init__(self) -> None:
        self._pool: Any = None
        self._process_id: int | None = None
        self._is_interrupted = False

    def call(self, task: tuple[Any, ...], seconds: float | None) -> Any:
        try:
            if self._pool is None:
                self._pool = loky.ProcessPoolExecutor(1, initializer=_settle_in)
                self._process_id = self._pool.submit(os.getpid).result()
            if self._is_interrupted:
                raise WorkerError("it was interrupted")
            return self._pool.submit(_run, *task).result(seconds)
        except BrokenExecutor as error:
            self.stop()
            cause = re.search(r"exit codes of the workers are \{(.+)\}", str(error))
            raise WorkerError(f"its process died{f', with {cause[1]}' if cause else ''}") from error
        except TimeoutError:
            self.stop()
            raise WorkerError(f"it was stopped after {seconds:g} s") from None

    def interrupt(self) -> None:
        self._is_interrupted = True
        if process_id := self._process_id:
            with contextlib.suppress(OSError):
                os.kill(process_id, signal.SIGTERM)

    def stop(self) -> None:
        pool, self._pool, self._process_id = self._pool, None, None
        if pool is not None:
            pool.shutdown(kill_workers=True)


def _settle_in() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle
    own_the_process()


def _run(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with unwinding_on_termination():
        return function(*arguments, **keywords)
