"""ONNX Runtime looks in the working folder for external data that it was not given. It must find none."""

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.runtime.ort.sessions import Sessions
from tests.support import assert_close, metric, parse, run

# ONNX Runtime folds the Cast, which leaves a large initializer in the branch.
BRANCHES = """(bool c, float[2,64] x) => (float[2,64] y) {
    y = If<then_branch = t () => (float[2,64] a) { v = Cast<to=1>(half)  a = MatMul(x, v) },
           else_branch = e () => (float[2,64] b) { b = MatMul(x, full) }>(c)
}"""


@pytest.fixture(autouse=True)
def decoys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("weights", "weight0", "weight1"):
        (tmp_path / name).write_bytes(bytes(1 << 20))


@pytest.mark.parametrize("cache", [True, False])
def test_a_branch_keeps_its_own_weights(cache):
    model = parse(BRANCHES, half=np.random.default_rng(0).normal(size=(64, 64)).astype(np.float16), full=(64, 64))
    before = metric("fnopt_cache_hits_total", kind="executable")
    for executable in [fnopt.compile(model, cache=cache) for _ in range(2)]:
        for condition in (True, False):
            feed = {"c": np.array(condition), "x": np.ones((2, 64), np.float32)}
            assert_close(executable.run(None, feed), run(model, feed))
    assert metric("fnopt_cache_hits_total", kind="executable") == before + cache


def test_a_session_fails_rather_than_read_a_file_that_it_was_not_given():
    model = parse("(float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=(64, 64))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights")
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(Exception, match="weights"):
        Sessions(["cpu"], 0).reopen(model.SerializeToString(), memoryview(b""), is_alone=True)
