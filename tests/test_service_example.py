"""The example service survives the forks of a server that loads it first."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.model.files import write

FORKING = """
import io, json, os, signal, sys, time, psutil, service

def request():
    body = io.BytesIO(json.dumps({"x": [[0.5] * 64]}).encode())
    environ = {"PATH_INFO": "/run", "REQUEST_METHOD": "POST", "wsgi.input": body}
    return json.loads(service.app(environ, lambda *_: None)[0])["y"]

expected = request()
others = [thread.id for thread in psutil.Process().threads() if thread.id != os.getpid()]
while any(psutil.Process(thread).status() == psutil.STATUS_RUNNING for thread in others):
    time.sleep(0.05)  # the hang needs ONNX Runtime's threads to have gone to sleep
if not (child := os.fork()):
    signal.alarm(20)
    sys.exit(request() != expected)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), request() == expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and looks at threads")
def test_a_child_that_is_forked_after_a_run_serves_and_exits(tmp_path):
    environment = os.environ | {"MODEL": str(write(tmp_path / "m.onnx"))}
    examples = Path(__file__).parents[1] / "docs/examples"
    assert subprocess.check_output([sys.executable, "-Bc", FORKING], cwd=examples, env=environment) == b"0 True\n"
