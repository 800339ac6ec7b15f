"""The interpreter against onnx.reference, and what a compiled executable adds to ONNX Runtime.

    python -m tests.benchmarks.running DIR [--models a,b]

DIR comes from build_corpus.py. Times are the best of several runs on each model's first feed. Memory is the most that
NumPy holds during a run beyond what it held before, which leaves the weights out.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator

import fnopt
from tests.benchmarks.timing import best_time, let_threads_settle, medians


def peak_memory(job: Callable[[], object]) -> float:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def reference_of(path: Path) -> ReferenceEvaluator:
    model = onnx.load(path)
    try:
        return ReferenceEvaluator(model)
    except RuntimeError:  # it lacks some operators at old opsets
        return ReferenceEvaluator(onnx.version_converter.convert_version(model, 19))


def interpreters(folder: Path, names: list[str]) -> None:
    speeds, memories = [], []
    for name in names:
        path, feed = folder / f"{name}.onnx", dict(np.load(folder / f"{name}.0.npz"))
        (expected,) = ort.InferenceSession(path).run(None, feed)[:1]
        figures = []
        for build in (reference_of, fnopt.InterpreterExecutable):
            job = partial(build(path).run, None, feed)
            figures.append((best_time(job), peak_memory(job)))
        error = np.abs(job()[0] - expected).max() / np.abs(expected).max()
        (slow, much), (fast, little) = figures
        speeds.append(slow / fast)
        memories.append(little / much)
        print(
            f"{name:14}{slow:7.3f} ->{fast:7.3f} s {speeds[-1]:5.1f}x{much / 1e6:8.1f} ->{little / 1e6:6.1f} MB",
            f"{memories[-1]:5.3f}  off ONNX Runtime by {error:.0e}",
            flush=True,
        )
        del job
    print(f"speed: mean {statistics.geometric_mean(speeds):.1f}x, worst {min(speeds):.2f}x")
    print(f"memory: worst {max(memories):.3f}")


def overhead() -> None:
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    )
    feed = {"x": np.ones(2, np.float32)}
    runners = ort.InferenceSession(model.SerializeToString()), fnopt.compile(model, cache=False)
    plain, compiled = medians(10, *(partial(each.run, None, feed) for each in runners), calls=5000)
    print(f"one node: ONNX Runtime {plain * 1e6:.2f} us, fnopt.compile {compiled * 1e6:.2f} us")


def split_in_the_middle(folder: Path) -> None:
    """A kernel that copies its input, before the fourth of minilm's six layers."""
    model = onnx.load(folder / "minilm.onnx")
    whole = fnopt.compile(model, verify=False, cache=False)
    index, last = next(
        (i, n) for i, n in enumerate(model.graph.node) if n.name == "/encoder/layer.2/output/LayerNorm/Add_1"
    )
    model.graph.node.insert(index + 1, onnx.helper.make_node("Copy", ["middle"], last.output, domain="local"))
    last.output[0] = "middle"
    model.opset_import.add(domain="local", version=1)
    split = fnopt.compile(model, host_kernels=[fnopt.host_kernel("local", "Copy")(np.copy)], verify=False, cache=False)
    for path in sorted(folder.glob("minilm.?.npz")):
        turns = [partial(each.run, None, dict(np.load(path))) for each in (whole, split)]
        before, after = medians(10, *turns, calls=50, between=let_threads_settle)
        print(f"{path.stem}: whole {before * 1e3:.2f} ms, split {after * 1e3:.2f} ms, {after / before:.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models")
    args = parser.parse_args()
    overhead()
    split_in_the_middle(args.folder)
    interpreters(
        args.folder, args.models.split(",") if args.models else sorted(p.stem for p in args.folder.glob("*.onnx"))
    )


if __name__ == "__main__":
    main()
