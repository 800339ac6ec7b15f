import numpy as np
import onnx_ir as ir

from tests.support import parse

_RNG = np.random.default_rng(0)
CLASSIFIER = parse(
    "(float[N,16] x) => (float[N,10] y) { y = MatMul(x, w) }", w=_RNG.normal(0, 1, (16, 10)).astype(np.float32)
)


def feeds(count, batch=4):
    rng = np.random.default_rng(1)
    return [{"x": rng.normal(0, 1, (batch, 16)).astype(np.float32)} for _ in range(count)]


def save_feeds(folder, count):
    folder.mkdir()
    for index, feed in enumerate(feeds(count)):
        np.savez(folder / f"{index}.npz", **feed)
    return folder


class Round:
    """Rounds the weights to multiples of `step`."""

    name, lossy = "round", True

    def __init__(self, step):
        self.step = step

    def run(self, model, context):
        for value in model.graph.initializers.values():
            value.const_value = ir.tensor(np.round(value.const_value.numpy() / self.step) * self.step, name=value.name)
        score = context.quality.score(model).worst[1].mean if context.quality else "none"
        context.details.append({"samples": len(context.samples), "score": score})

    def cache_key(self):
        return self.step
