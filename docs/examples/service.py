"""A service that compiles a model at start-up and serves it, with fnopt's metrics in its /metrics.

MODEL=model.onnx PROMETHEUS_MULTIPROC_DIR=$(mktemp -d) gunicorn --workers 4 --bind 127.0.0.1:8000 service:app
curl -d '{"x": [[1, 2, 3]]}' http://127.0.0.1:8000/run
"""

import functools
import gc
import json
import os
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np
from prometheus_client import REGISTRY, CollectorRegistry, make_wsgi_app, multiprocess

import fnopt

MOST_BYTES = 16 << 20


@functools.cache
def executable() -> fnopt.Executable:
    """This process's own. The cache lets one process optimize, and the others find its result."""
    return fnopt.compile(os.environ["MODEL"])


def release() -> None:
    executable.cache_clear()
    gc.collect()


# ONNX Runtime's threads do not survive a fork, and a child that inherits a session waits for them for ever when it
# exits. So no executable may exist during a fork, such as those of gunicorn's --preload: the child makes its own.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=release, after_in_child=executable)
executable()

# What any service does for prometheus-client. fnopt asks for nothing more.
registry = REGISTRY
if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
metrics = make_wsgi_app(registry)


def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    if environ["PATH_INFO"] == "/metrics":
        return list(metrics(environ, start_response))
    status, answer = "404 Not Found", dict[str, object](error="POST the inputs to /run")
    if (environ["REQUEST_METHOD"], environ["PATH_INFO"]) == ("POST", "/run"):
        try:
            results = executable().run(None, json.loads(environ["wsgi.input"].read(MOST_BYTES)))
            names = (output.name for output in executable().get_outputs())
            status, answer = (
                "200 OK",
                {name: np.asarray(each).tolist() for name, each in zip(names, results, strict=True)},
            )
        except (ValueError, fnopt.Error) as error:
            status, answer = "400 Bad Request", {"error": str(error)}
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
