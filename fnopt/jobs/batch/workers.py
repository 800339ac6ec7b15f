"""Worker processes that can die one at a time, each costing at most the task that it was running.

In the pools of the standard library and loky, one death fails every task. Pebble's pool breaks when a worker dies while
all are idle, and on its own it must fork the program's threads or run the calling script again.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from subprocess import PIPE
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from fnopt.errors import Error, UsageError, WorkerError, summary
from fnopt.process import own_the_process, unwinding_on_termination

_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Workers(Executor):
    """A pool of processes. A thread for each one hands it its tasks, and replaces it if it dies."""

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
        with ThreadPoolExecutor(len(self._all)) as together:
            list(together.map(_Worker.stop, self._all))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=kind is not None)

    def _call(self, *task: Any) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(task, self._seconds)
        finally:
            self._idle.put(worker)


class _Worker:
    """A new interpreter on a pair of pipes. multiprocessing would fork a program's threads, or run its script again."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_interrupted = False

    def call(self, task: tuple[Any, ...], seconds: float | None) -> Any:
        try:
            message = cloudpickle.dumps(task)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(f"an argument cannot be sent to a worker process: {error}") from error
        if self._process and self._process.poll() is not None:  # it died while idle, which is not this task's fault
            self.stop()
        # In a session of its own, Ctrl-C does not reach it: that is for the parent to handle.
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-c", _SERVE, *sys.path], stdin=PIPE, stdout=PIPE, start_new_session=True
        )
        assert process.stdin and process.stdout
        if self._is_interrupted:
            raise WorkerError("it was interrupted")
        limit, start = threading.Timer(seconds or 0, process.kill), time.monotonic()
        if seconds:
            limit.start()
        try:
            process.stdin.write(message)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.stop()
            if seconds and time.monotonic() - start >= seconds:
                raise WorkerError(f"it was stopped after {seconds:g} s") from None
            cause = signal.Signals(-status).name if status < 0 else f"the exit status {status}"
            raise WorkerError(f"its process died, with {cause}") from None
        finally:
            limit.cancel()
        if failure is not None:
            raise failure
        return result

    def interrupt(self) -> None:
        self._is_interrupted = True
        if process := self._process:
            process.terminate()

    def stop(self) -> int:
        """Close the worker's input, which ends it, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError), process.stdout:
            process.stdin.close()
        return process.wait()


def serve() -> None:
    """Run tasks in a worker until its input ends. The pipes are moved, so that a pass's printing cannot reach them."""
    own_the_process()
    with open(os.dup(0), "rb") as tasks, open(os.dup(1), "wb") as results, unwinding_on_termination():
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        while tasks.peek(1):
            function, arguments, keywords = pickle.load(tasks)
            try:
                reply = None, function(*arguments, **keywords)
            except Exception as error:
                reply = error if isinstance(error, Error) else Error(summary(error)), None  # type: ignore[assignment]
            results.write(cloudpickle.dumps(reply))
            results.flush()
            gc.collect(0)  # this task's graphs: whatever outlives it, such as a module, is not looked at again
