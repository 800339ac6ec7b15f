import numpy as np

import fnopt
from fnopt.passes.tune import choices, search
from tests.support import parse

RNG = np.random.default_rng(0)


def weights(*shape, fan_in=None):
    return (RNG.standard_normal(shape) / np.sqrt(fan_in or shape[0])).astype(np.float32)


def normal_feeds(*shape, count=12, seed=1, **others):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal(shape, np.float32), **others} for _ in range(count)]


def perceptron(width=128):
    text = f"""(float[N,{width}] x) => (float[N,{width}] y) {{
        n = LayerNormalization(x, gain, shift)  p = MatMul(n, a)  h = Add(p, bias)  r = Relu(h)  y = MatMul(r, b) }}"""
    uneven = np.geomspace(0.1, 10, width, dtype=np.float32)
    a = weights(width, width) / uneven[:, None]
    return parse(text, gain=uneven, shift=uneven * 3, a=a, bias=weights(width), b=weights(width, width))


def residual_block(channels=16):
    text = f"""(float[N,3,H,W] x) => (float[N,?,?,?] y) {{
        s = Conv<pads=[1,1,1,1]>(x, stem)  r = Relu(s)  m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        c = Conv<pads=[1,1,1,1]>(m, a, bias)  d = Relu(c)  e = Conv<pads=[1,1,1,1], group={channels}>(d, depthwise)
        j = Add(m, e)  k = Relu(j)  y = Conv(k, head) }}"""
    shapes = {"stem": (channels, 3, 3, 3), "a": (channels, channels, 3, 3), "depthwise": (channels, 1, 3, 3)}
    kernels = {name: weights(*shape, fan_in=np.prod(shape[1:])) for name, shape in shapes.items()}
    return parse(text, **kernels, head=weights(32, channels, 1, 1), bias=weights(channels))


def prefer(monkeypatch, *names):
    """Stand in for the clock, so that the forms with these names are the quickest, in that order."""
    ranks = {name: rank for rank, name in enumerate(names)}
    monkeypatch.setattr(
        choices.Chooser, "_time", lambda self, form: 1 + ranks.get(form.name, 50 + 50 * form.computes_in_integers)
    )
    monkeypatch.setattr(search.Search, "_is_faster", lambda self, model: True)


def tune(model, feeds, quality="features", **keywords):
    return fnopt.optimize(model, passes="tune", feeds=feeds, quality=quality, cache=False, **keywords)


def forms(result):
    return [row["form"] for row in result.report.details]


def cosine(actual, expected):
    actual, expected = np.ravel(actual).astype(float), np.ravel(expected).astype(float)
    return actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected)
