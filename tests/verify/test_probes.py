"""Faults that only an input at the edge of what a model accepts can show."""

import numpy as np
import onnx
import pytest

from tests.passes.standard.test_loading import greedy_search
from tests.support import cli, parse
from tests.verify.support import verdict_on_change

f32, rng = np.float32, np.random.default_rng(0)
CONSTANTS = {
    "table": rng.standard_normal((1000, 16), f32),
    "gain": rng.standard_normal(16, f32),
    "zero": 0,
    "one": 1,
    "pad": 917,
    "f0": f32(0),
    "six": f32(60),
    "end": [2**62],
    **{f"n{n}": [n] for n in (0, 1, 2, 3, 12, 300)},
    "range": f32(17),
    "rows": [-1, 16],
}
X = "(float[B,S,16] x) => (float[] y)"
IDS = "(int64[B,S] ids) => (float[] y)"
PAIR = "(float[B,16] x, float[B,16] z) => (float[] y)"
POSITIONS = "(float[B,S,16] x, int64[B,S] position_ids) => (float[] y)"
CACHED = "(float[B,S] x, float[B,P] past, float[B,T] mask) => (float[] y)"
TOTAL = "all = Concat<axis=1>(past, x)  shape = Shape(all)  n = Gather(shape, one)  counted = Range(zero, n, one)"
COUNT = "shape = Shape(x)  n = Gather(shape, one)  counted = Range(zero, n, one)"
MASKED = "e = Gather(table, ids)  p = Equal(ids, {})  u = Unsqueeze(p, n2)  y = @"

FAULTS = {
    "positions from 0": (POSITIONS, f"{COUNT}  p = Gather(table, @)  y = Add(x, p)", "position_ids", "counted"),
    "padding id 0": (IDS, MASKED.format("zero"), "Where(u, f0, e)", "Identity(e)"),
    "a rare padding id": (IDS, MASKED.format("pad"), "Where(u, f0, e)", "Identity(e)"),
    "sequence cut at 12": (X, "y = Slice(x, n0, @, n1)", "end", "n12"),
    "sequence cut at 300": (X, "y = Slice(x, n0, @, n1)", "end", "n300"),
    "batch cut at 3": (X, "y = Slice(x, n0, @, n0)", "end", "n3"),
    "tiny values": (X, "y = LayerNormalization<epsilon=@>(x, gain)", "1e-12", "1e-5"),
    "large values": (X, "y = @", "Relu(x)", "Clip(x, f0, six)"),
    "a long cache": (CACHED, f"{TOTAL}  m = Gather<axis=1>(mask, counted)  y = Slice(m, n0, @, n1)", "end", "n300"),
    "a quiet passage": (
        X,
        "a = Abs(x)  l = Log(a)  top = ReduceMax(l)  low = Sub(top, range)  y = @",
        "Max(l, low)",
        "Identity(l)",
    ),
    "size 1": (X, "u = Unsqueeze(x, n0)  y = @", "Squeeze(u, n0)", "Squeeze(u)"),
    "size 0": (X, "k = Concat<axis=0>(n0, rows)  y = @", "Identity(x)", "Reshape(x, k)"),
    "unequal sizes of one name": (PAIR, "s = Add(x, z)  k = Shape(@)  y = Reshape<allowzero=1>(s, k)", "s", "x"),
}


def verdict(fault, **keywords):
    header, body, right, wrong = FAULTS[fault]
    return verdict_on_change(f"{header} {{ {body} }}", right, wrong, constants=CONSTANTS, **keywords)


@pytest.mark.parametrize("fault", FAULTS)
def test_generated_inputs_show_the_fault(fault):
    assert verdict(fault).outcome == "mismatch"


@pytest.mark.parametrize(("fault", "promise"), [("size 0", "nonempty"), ("unequal sizes of one name", "trust_names")])
def test_generated_inputs_keep_the_users_promises(fault, promise):
    assert verdict(fault, **{promise: True}).outcome == "verified"


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,C,H,W] x, float[C,M,K,K] w) => (float[] y) { y = ConvTranspose(x, w) }",
        "(float[N,C,H,W] x, float[M,C,K,L] w) => (float[] y) { y = Conv(x, w) }",
        "(uint8[N,K] x, uint8[K,M] w) => (int32[] y) { y = MatMulInteger(x, w) }",
        "(float[N,3] x) => (float[] y) { g = com.microsoft.SampleOp(x)  y = Neg(g) }",
    ],
)
def test_no_probe_makes_the_runtime_crash_or_read_stale_memory(text, tmp_path):
    onnx.save(parse(text), path := tmp_path / "model.onnx")
    assert cli("verify", path, path, "--strict", timeout=60).returncode == 0


def test_an_input_that_is_unsafe_for_the_result_alone_is_no_mismatch():
    text = "(float[N,3] x) => (float[N,3] y) { y = @ }"
    assert verdict_on_change(text, "Gelu(x)", "com.microsoft.Gelu(x)", opset=20).outcome == "verified"


def test_a_search_operator_is_verified_whole(tmp_path):
    onnx.save(greedy_search(), path := tmp_path / "model.onnx")
    assert cli("optimize", path, "-o", tmp_path / "out.onnx", "--strict").returncode == 0
