"""Time the compilation cache: a warm compile, a warm optimize, the cost of storing, and a cache with many entries.

    python -m tests.benchmarks.cache DIR [--models a,b] [--runs N]

DIR comes from build_corpus.py. The two sides of each ratio take turns, and the median of each counts.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

import fnopt
from tests.benchmarks.timing import let_threads_settle, medians, process
from tests.support import FNOPT, parse

START_UP = [sys.executable, "-c", "import click, fnopt; fnopt.global_registry().load_default()"]
"""What any job must do before it looks at a model."""


def optimizing(path, scratch, runs):
    out, cache = scratch / "out", fnopt.DiskCache(os.environ["FNOPT_CACHE_DIR"])
    command = [FNOPT, "optimize", path, "-o", out / "model.onnx"]

    def clean():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()

    def forget():
        cache.prune(0)
        clean()

    figures = {}
    for name, flags in (("storing, unverified", ["--no-verify"]), ("storing", [])):
        sides = process(*command, *flags, "--no-cache"), process(*command, *flags)
        plain, cold = medians(2 * runs + 1, *sides, between=forget)
        figures[name] = cold / plain
    copy = process("cp", *path.parent.glob(f"{path.name}*"), out)
    sides = process(*command), copy, process(*START_UP), process(FNOPT, "--help")
    warm, copying, start, helping = medians(2 * runs + 1, *sides, between=clean)
    return figures | {
        "warm s": warm,
        "warm / (start-up + cp)": warm / (start + copying),
        "warm / (--help + cp)": warm / (helping + copying),
    }


def compiling(path, runs):
    feed = dict(np.load(path.with_suffix(".0.npz")))
    fnopt.compile(path)
    os.sync()
    plain, warm = medians(2 * runs + 1, lambda: ort.InferenceSession(path), lambda: fnopt.compile(path))
    scripts = "import onnxruntime as ort; ort.InferenceSession({!r})", "import fnopt; fnopt.compile({!r})"
    whole = medians(runs, *(process(sys.executable, "-c", script.format(str(path))) for script in scripts))

    turns = [partial(session.run, None, feed) for session in (ort.InferenceSession(path), fnopt.compile(path))]
    before, after = medians(runs, *turns, calls=7, between=let_threads_settle)
    return {
        "compile s": warm,
        "sooner": plain / warm,
        "sooner, whole process": whole[0] / whole[1],
        "latency": after / before,
    }


def crowding(scratch):
    model, numbers = parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), iter(range(10**9))
    caches = [fnopt.DiskCache(scratch / f"{count}", capacity=count * 4096) for count in (100, 10_000)]

    def job(cache, number):
        return fnopt.optimize(model, verify=False, cache=cache, devices=[f"gpu:{number}"])

    def fill(cache):
        for _ in range(1000):
            cache.put(f"{next(numbers):032x}", lambda path: path.write_bytes(b"."))

    for cache in caches:  # until it is full, so that stores evict
        for _ in range(cache.capacity // 4096 // 1000 + 1):
            fill(cache)
    stores = medians(5, *(lambda cache=cache: [job(cache, next(numbers)) for _ in range(1000)] for cache in caches))
    hits = medians(5, *(lambda cache=cache: [job(cache, 0) for _ in range(1000)] for cache in caches))
    for name, (few, many) in (("store", stores), ("hit", hits)):
        print(f"a job with a {name}: {few:.3f} ms with 100 entries, {many:.3f} ms with 10,000")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FNOPT_CACHE_DIR"] = f"{folder}/cache"
        for name in args.models.split(",") if args.models else sorted(p.stem for p in args.folder.glob("*.onnx")):
            path = args.folder / f"{name}.onnx"
            rows.append(optimizing(path, Path(folder), args.runs) | compiling(path, args.runs))
            print(f"{name:12}", *(f"{key} {value:.3f};" for key, value in rows[-1].items()), flush=True)
        print(f"{'mean':12}", *(f"{key} {statistics.geometric_mean(row[key] for row in rows):.3f};" for key in rows[0]))
        crowding(Path(folder))


if __name__ == "__main__":
    main()
