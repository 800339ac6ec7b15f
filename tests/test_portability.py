"""Each fast path that needs Linux has a portable one beside it."""

import subprocess
import sys

from tests.model.files import write
from tests.support import assert_same_results, parse

WITHOUT_LINUX = """
import builtins, io, mmap, os, sys, time

def refusing_proc(path, *arguments, opener=io.open, **keywords):
    if str(path).startswith("/proc/"):
        raise FileNotFoundError(path)
    return opener(path, *arguments, **keywords)

def no_links(*arguments, **keywords):
    raise PermissionError

import numpy as np, onnxruntime, fnopt, fnopt.cache.store, fnopt.cache.file_watch
fnopt.cache.file_watch._process_start()  # psutil has a way for each system, and on Linux that is /proc
builtins.open = io.open = refusing_proc
os.link, fnopt.cache.store._CAN_RENAME_OPEN_FILES = no_links, False
for module, names in ((os, "copy_file_range sched_getaffinity"), (mmap, "MADV_DONTNEED"), (time, "CLOCK_BOOTTIME")):
    for name in names.split():
        vars(module).pop(name, None)

feed = {"x": np.ones((1, 8), np.float32)}
for is_warm in (False, True):
    result, executable = fnopt.optimize("m.onnx"), fnopt.compile("m.onnx")
    assert result.report.cached == is_warm
    (expected,) = onnxruntime.InferenceSession(result.save("o.onnx").path).run(None, feed)
    np.testing.assert_allclose(executable.run(None, feed)[0], expected, rtol=1e-4)
assert executable.report.cached and fnopt.optimize_many("m.onnx", "out")[0].report
"""


def test_the_main_jobs_without_what_only_linux_has(tmp_path):
    text = "(float[1,8] x) => (float[1,8] y) { t = Transpose(w)  a = MatMul(x, t)  r = Tanh(a)  y = MatMul(r, v) }"
    model = parse(text, w=(1 << 16, 8), v=(1 << 16, 8))
    write(tmp_path / "m.onnx", model, external=True)
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", WITHOUT_LINUX], cwd=tmp_path, check=True)
    assert_same_results(tmp_path / "o.onnx", model)
