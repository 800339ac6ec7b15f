"""What each fusion gains in ONNX Runtime, with its own optimizations on: python -m tests.benchmarks.fusions

It prints the CPU time of a layer without the fusion, on one thread, over that with it.
"""

import os
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

from fnopt.passes.standard.rules import RULES
from fnopt.rewrite.rule import Stage
from tests.support import operators, optimize_unverified, parse, sample_feed

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "root2": 2**0.5, "eps": 1e-5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "scale": 0.125}
LISTS = {"last": [-1], "start": [0], "middle": [32], "end": [64]}

HALF_GATE = "c = Add(b, one)  d = Mul(t, c)  u = Mul(d, half)"
CUBIC = "p = Pow(t, three)  q = Mul(p, cubic)  r = Add(t, q)  a = Mul(r, slope)"
SWISH = "k = Div(t, three)  a = Sigmoid(k)  u = Mul(t, a)"
RMS = "p = Pow({0}, two)  v = ReduceMean(p, last)  e = Add(v, eps)  r = Sqrt(e)  n = Div({0}, r)"


def convolutions(activation):
    for channels, side in ((16, 160), (64, 40), (256, 14)):
        text = f"""(float[1,{channels},{side},{side}] x) => (float[?,?,?,?] y) {{
            t = Conv<pads=[1,1,1,1]>(x, w)  {activation}  y = Conv(u, v) }}"""
        yield text, {"w": (channels, channels, 3, 3), "v": (channels, channels, 1, 1)}


def dense_layers(between):
    for length in (1, 32, 256):
        text = f"""(float[1,{length},384] x) => (float[?,?,?] y) {{
            z = MatMul(x, w)  t = Add(z, bias)  {between}  y = MatMul(u, w2) }}"""
        yield text, {"w": (384, 768), "w2": (768, 384), "bias": (768,), "g": (768,), "shift": (768,)}


def rotations():
    for length in (1, 32, 256):
        text = f"""(float[1,12,{length},64] x, float[1,1,{length},32] c, float[1,1,{length},32] s)
            => (float[?,?,?,?] y) {{ cos = Concat<axis=-1>(c, c)  sin = Concat<axis=-1>(s, s)
            low = Slice(x, start, middle, last)  high = Slice(x, middle, end, last)  n = Neg(high)
            t = Concat<axis=-1>(n, low)  a = Mul(x, cos)  b = Mul(t, sin)  y = Add(a, b) }}"""
        yield text, {}


def attentions():
    for length, keys in ((1, 256), (32, 32), (256, 256)):
        text = f"""(float[1,12,{length},64] q, float[1,12,{keys},64] k, float[1,12,{keys},64] v)
            => (float[?,?,?,?] y) {{ t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  z = Mul(s, scale)
            p = Softmax(z)  y = MatMul(p, v) }}"""
        yield text, {}


FUSIONS = [
    ("HardSwish", "from Clip", convolutions("a = Add(t, three) b = Clip(a, zero, six) c = Mul(t, b) u = Div(c, six)")),
    ("HardSwish", "from HardSigmoid", convolutions("a = HardSigmoid<alpha=0.16666667>(t)  u = Mul(t, a)")),
    ("Swish", "after Conv", convolutions(SWISH)),
    ("Swish", "after MatMul", dense_layers(SWISH)),
    ("Gelu", "with Erf", dense_layers(f"a = Div(t, root2)  b = Erf(a)  {HALF_GATE}")),
    ("Gelu", "with Tanh", dense_layers(f"{CUBIC}  b = Tanh(a)  {HALF_GATE}")),
    (
        "Gelu",
        "with Tanh, as in GPT-2",
        dense_layers(f"{CUBIC}  b = Tanh(a)  c = Add(b, one)  d = Mul(t, half)  u = Mul(d, c)"),
    ),
    (
        "LayerNormalization",
        "",
        dense_layers(f"m = ReduceMean(t, last)  d = Sub(t, m)  {RMS.format('d')}  s = Mul(n, g)  u = Add(s, shift)"),
    ),
    ("RMSNormalization", "", dense_layers(f"{RMS.format('t')}  u = Mul(n, g)")),
    ("RotaryEmbedding", "", rotations()),
    ("Attention", "", attentions()),
]


def speed_up(before, after, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [ort.InferenceSession(model.SerializeToString(), options) for model in (before, after)]

    def seconds(session):
        start = time.process_time()
        session.run(None, feed)
        return time.process_time() - start

    ratios, end = [], time.process_time() + 0.5
    while time.process_time() < end or len(ratios) < 20:
        ratios.append(seconds(sessions[0]) / seconds(sessions[1]))
    return np.median(ratios)


def main():
    constants = {name: np.float32(number) for name, number in NUMBERS.items()} | LISTS
    unfused = {"skip": [rule.name for rule in RULES if rule.stage == Stage.FUSE]}
    for op, form, layers in FUSIONS:
        ratios = []
        for text, weights in layers:
            model = parse(text, 24, **constants, **weights)
            before, after = (optimize_unverified(model, options=options).to_proto() for options in (unfused, {}))
            assert op in set(operators(after.graph)) - set(operators(before.graph))
            ratios.append(speed_up(before, after, sample_feed(model)))
        print(f"{op} {form}".ljust(28), *(f"{ratio:.2f}" for ratio in ratios), flush=True)
    ratios = []
    for (text, weights), (fused, _) in zip(
        *map(convolutions, ("a = Sigmoid(t) u = Mul(t, a)", "u = Swish(t)")), strict=True
    ):
        before, after = (parse(each, 24, **weights) for each in (text, fused))
        ratios.append(speed_up(before, after, sample_feed(before)))
    print("Swish for x * Sigmoid(x)".ljust(28), *(f"{ratio:.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
