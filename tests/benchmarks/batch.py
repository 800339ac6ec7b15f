"""Time a batch of small models, watch a process that optimizes many, and time the registry's own work.

    python -m tests.benchmarks.batch [--runs N]

The models are perceptrons, convolutional networks and attention blocks of 20 to 250 nodes, all different, and with
what exporters leave behind. Each timed batch starts with an empty cache, and verifies. Needs the three simplifiers.
"""

import argparse
import gc
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx

import fnopt
from fnopt.registry import registry_of
from tests.benchmarks.compare import SIMPLIFIERS, TOOLS
from tests.benchmarks.timing import medians, process
from tests.support import FNOPT, parse

BLOCKS = {
    "N,{w}": (
        "t{i} = Transpose(w{i})  m{i} = MatMul(v{i}, t{i})  a{i} = Add(m{i}, b{i})  d{i} = Identity(a{i})"
        "  v{j} = Tanh(d{i})",
        lambda w: {"w": (w, w), "b": (w,)},
    ),
    "N,{w},8,8": (
        "c{i} = Conv<pads = [1, 1, 1, 1]>(v{i}, w{i})  n{i} = BatchNormalization(c{i}, s{i}, b{i}, u{i}, r{i})"
        "  t{i} = Tanh(n{i})  a{i} = Add(t{i}, v{i})  v{j} = Relu(a{i})",
        lambda w: {"w": (w, w, 3, 3), "s": (w,), "b": (w,), "u": (w,), "r": (w,)},
    ),
    "N,6,{w}": (
        "q{i} = MatMul(v{i}, w{i})  k{i} = MatMul(v{i}, u{i})  t{i} = Transpose<perm = [0, 2, 1]>(k{i})"
        "  p{i} = MatMul(q{i}, t{i})  e{i} = Tanh(p{i})  f{i} = Softmax(e{i})  m{i} = MatMul(f{i}, v{i})"
        "  h{i} = Shape(v{i})  r{i} = Reshape(m{i}, h{i})  a{i} = Add(r{i}, v{i})"
        "  v{j} = LayerNormalization(a{i}, s{i})",
        lambda w: {"w": (w, w), "u": (w, w), "s": (w,)},
    ),
}


def small_model(seed):
    rng = random.Random(seed)
    (shape, (block, weights)), depth, width = rng.choice(list(BLOCKS.items())), rng.randint(4, 22), rng.randint(8, 48)
    kind, body = f"float[{shape.format(w=width)}]", " ".join(block.format(i=i, j=i + 1) for i in range(depth))
    tensors = {f"{name}{i}": dims for i in range(depth) for name, dims in weights(width).items()}
    model = parse(f"({kind} v0) => ({kind} v{depth}) {{ {body} }}", **tensors)
    model.graph.name = f"model{seed}"
    del model.opset_import[1:]
    return model


def batches(folder, runs):
    sources, out = folder / "models", folder / "out"
    sources.mkdir()
    for seed in range(200):
        onnx.save(small_model(seed), sources / f"{seed}.onnx")

    def clean():
        for path in (out, folder / "cache"):
            shutil.rmtree(path, ignore_errors=True)
        out.mkdir()
        os.sync()

    def loop(tool, count):
        start = time.perf_counter()
        for seed in range(count):
            words = {"{source}": f"{sources}/{seed}.onnx", "{target}": f"{out}/{seed}.onnx"}
            subprocess.run([words.get(word, word) for word in TOOLS[tool]], check=True, capture_output=True)
        return time.perf_counter() - start

    sides = [process(FNOPT, "optimize", sources, "-o", out, "--strict", "--jobs", jobs) for jobs in (1, 2)]
    one, two = medians(runs, *sides, between=clean)
    (again,) = medians(runs, sides[1])
    fastest = min(SIMPLIFIERS, key=lambda tool: loop(tool, 6))
    looping = loop(fastest, 200)
    print(
        f"200 models: {one:.2f} s with one job, {two:.2f} s with two ({one / two:.2f}x), {again:.2f} s from the cache"
    )
    print(f"a loop over {fastest}: {looping:.1f} s, {looping / one:.1f}x one job and {looping / two:.1f}x two")


def growth(folder):
    for seed in range(2000):
        onnx.save(small_model(seed), folder / "in.onnx")
        fnopt.optimize(folder / "in.onnx").save(folder / "out.onnx")
        if seed + 1 in (200, 1000, 2000):
            gc.collect()
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
            print(f"after {seed + 1} models: {resident / 1e6:.1f} MB, {len(os.listdir('/proc/self/fd'))} open files")


def overhead():
    class Idle:
        name = "idle"

        def run(self, model, context):
            pass

    idle, context = Idle(), fnopt.PassContext()
    calls = registry_of(idle).run, idle.run
    through, direct = (min(timeit.repeat(lambda c=call: c(None, context), number=100_000)) * 10 for call in calls)
    print(f"the registry and its metrics add {through - direct:.2f} us to a run")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FNOPT_CACHE_DIR"] = f"{folder}/cache"
        overhead()
        batches(Path(folder), args.runs)
        if sys.platform == "linux":
            growth(Path(folder))


if __name__ == "__main__":
    main()
