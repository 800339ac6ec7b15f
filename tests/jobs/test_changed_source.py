"""A source that is truncated while a job reads it gives an error that names it, whenever that happens."""

import itertools
import os
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.model.load import load
from fnopt.model.sources import SourceFile
from fnopt.model.weights import borrow_array
from fnopt.registry import registry_of
from tests.model.files import write
from tests.support import parse

# One weight is scaled, one is transposed, and one is read only inside a branch.
MODEL = parse(
    """(float[1,256] x) => (float[1,256] y) <float c = {2}> {
        a = MatMul(x, scaled)  b = Mul(a, c)  t = Transpose(turned)  d = MatMul(b, t)
        s = ReduceSum<keepdims=0>(x)  k = Greater(s, c)
        y = If<then_branch = t () => (float[1,256] p) { p = MatMul(d, inner) },
               else_branch = e () => (float[1,256] q) { m = MatMul(d, inner)  q = Neg(m) }>(k)
    }""",
    **dict.fromkeys(("scaled", "turned", "inner"), (256, 256)),
)
FEED = {"x": np.ones((1, 256), np.float32)}
JOBS = {
    "optimize": lambda path: fnopt.optimize(path, feeds=FEED, on_error="keep").save("out.onnx"),
    "optimize uncached": lambda path: fnopt.optimize(path, feeds=FEED, cache=False).save("out.onnx"),
    "compile": lambda path: fnopt.compile(path, verify=False),
    "compile uncached": lambda path: fnopt.compile(path, verify=False, cache=False),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def errors_of_each_moment(job, victim, monkeypatch, cache):
    """Run `job` again and again. Each time `victim` is truncated one check later, just after it was found unchanged."""
    check, remaining = SourceFile._check, [0]

    def check_and_truncate(file, opened):
        check(file, opened)
        if file.path.name == victim:
            remaining[0] -= 1
            if remaining[0] == 0:
                os.truncate(victim, 100)

    monkeypatch.setattr(SourceFile, "_check", check_and_truncate)
    for moment in itertools.count(1, 2):  # the checks come in pairs, before and after a read
        cache.prune(0)
        for name in os.listdir():
            os.remove(name)
        path, remaining[0] = write(Path("m.onnx"), MODEL, external=victim != "m.onnx"), moment
        try:
            with warnings.catch_warnings(action="error"):
                job(path)
        except fnopt.Error as error:
            assert set(os.listdir()) <= {"m.onnx", "m.onnx.data"}
            yield error
        else:
            assert remaining[0] > 0, "the job did not notice"
            return


@pytest.mark.parametrize(("job", "victim"), [*zip(JOBS, itertools.cycle(["m.onnx", "m.onnx.data"]))])
def test_the_error_names_the_file_and_blames_nothing_else(job, victim, monkeypatch, fnopt_cache):
    errors = list(errors_of_each_moment(JOBS[job], victim, monkeypatch, fnopt_cache))
    assert len(errors) > 5
    for error in errors:
        assert type(error) in (fnopt.ModelError, fnopt.SaveError)
        assert re.search(rf"{victim} has changed since the model was loaded$", str(error))


def test_a_verification_of_two_files_names_the_one_that_changed(tmp_path, monkeypatch, fnopt_cache):
    plain = parse("(float[1,256] x) => (float[1,256] y) { y = MatMul(x, scaled) }", scaled=(256, 256))

    def verify(path):
        fnopt.verify_models(plain, write(path, plain), feeds=FEED)

    errors = list(errors_of_each_moment(verify, "m.onnx", monkeypatch, fnopt_cache))
    assert len(errors) > 1
    assert all(isinstance(error, fnopt.ModelError) and "m.onnx has changed" in str(error) for error in errors)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("swallows", [True, False])
def test_a_pass_that_meets_the_change_is_not_blamed(tmp_path, cache, swallows):
    def truncate_and_read(model):
        os.truncate("m.onnx", 100)
        try:
            model.graph.initializers["inner"].const_value.numpy()
        except fnopt.ModelError:
            if not swallows:
                raise RuntimeError("no weights") from None

    registry = registry_of(fnopt.ir_pass("reader", truncate_and_read, cache_key=""))
    with pytest.raises(fnopt.ModelError, match=r"m\.onnx has changed"):
        fnopt.optimize(write(tmp_path / "m.onnx", MODEL), registry=registry, cache=cache, on_error="keep")


def test_a_weight_in_hand_outlives_its_file_and_later_reads(tmp_path):
    arrays = {name: np.full((1024, 1024), value, np.float32) for value, name in enumerate("abc")}
    model = parse("() => (float[1024,1024] y) { y = Sum(a, b, c) }", **arrays)
    onnx.save(model, "m.onnx")
    a, b, c = (value.const_value for value in load("m.onnx").to_model().graph.initializers.values())
    row = borrow_array(a)[-1]
    borrow_array(b)
    whole = borrow_array(c)  # in the memory that b had
    os.truncate("m.onnx", 0)
    assert (row.max(), whole.min(), whole.max()) == (0, 2, 2)
