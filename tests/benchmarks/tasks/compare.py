"""Make each task's model faster with each tool, then measure its speed and its quality on inputs that no tool saw.

    python compare.py DIR [--tools a,b] [--tasks a,b] [--json FILE]

DIR comes from build.py. The peers' models are kept there and reused; fnopt's are made anew.
Quality is agreement with the original: for classes, the mean overlap of the two softmax distributions; for features,
the mean cosine of the vectors. Padded positions do not count. A model holds if it reaches FLOOR.
Needs: onnx, onnxruntime, and for their rows fnopt, openvino and nncf.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from recipes import RECIPES

FLOOR = {"classes": 0.97, "features": 0.995}
FNOPT = {"fnopt": [], "fnopt-tune": ["--pass", "tune", "--inputs", "{samples}", "--ignore-padding"]}
FNOPT["fnopt-size"] = [*FNOPT["fnopt-tune"], "--option", "goal=size"]
FNOPT["fnopt-float32"] = [*FNOPT["fnopt-tune"], "--option", "precision=float32"]
TIMED_FEEDS, ROUNDS = 4, 3


def make(tool: str, task: Path) -> Path:
    """The folder with the tool's model, and with its cost in made.json."""
    home = task / "out" / tool
    if tool in RECIPES and (home / "made.json").exists():
        return home
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    if tool in RECIPES:
        command = [sys.executable, Path(__file__).absolute().with_name("recipes.py"), tool, task, home / "model.onnx"]
    else:
        flags = [word.format(samples=task / "samples") for word in FNOPT[tool]]
        command = ["fnopt", "optimize", task / "model.onnx", "-o", home / "model.onnx", "--no-cache", *flags]
    with tempfile.TemporaryDirectory() as scratch, (home / "log.txt").open("w") as log:
        start = time.perf_counter()
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).absolute().parent)}
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=scratch, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    size = sum(path.stat().st_size for path in home.glob("model.*")) / 1e6
    made = {"made": status == 0, "seconds": time.perf_counter() - start, "peak_mb": usage.ru_maxrss / 1024, "mb": size}
    (home / "made.json").write_text(json.dumps(made))
    return home


def runner(home: Path) -> Callable[[dict[str, Any]], Any]:
    """Gives the first output, with each runtime's default settings."""
    if (home / "model.xml").exists():
        import openvino as ov

        request = ov.compile_model(home / "model.xml", "CPU", {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
        return lambda feed: request.infer(feed)[0]
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    session = ort.InferenceSession(home / "model.onnx")
    return lambda feed: session.run(None, feed)[0]


def feeds_of(task: Path) -> list[dict[str, Any]]:
    import numpy as np

    return [dict(np.load(path)) for path in sorted(task.glob("test/*.npz"))]


def quality(task: Path, home: Path, kind: str) -> dict[str, float]:
    return agreement(runner(task), runner(home), feeds_of(task), kind)


def agreement(original: Any, candidate: Any, feeds: list[dict[str, Any]], kind: str) -> dict[str, float]:
    import numpy as np

    def rows(run: Any, feed: dict[str, Any]) -> Any:
        output, mask = run(feed), feed.get("attention_mask")
        padded = (
            mask is not None and output.ndim == 3 and mask.shape == output.shape[:2] and "decoder_input_ids" not in feed
        )
        return (output[mask == 1] if padded else output.reshape(-1, output.shape[-1])).astype(float)

    def softmax(x: Any) -> Any:
        powers = np.exp(x - x.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    scores, same = [], []
    for feed in feeds:
        a, b = rows(original, feed), rows(candidate, feed)
        cosine = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        scores += list(np.minimum(softmax(a), softmax(b)).sum(1) if kind == "classes" else cosine)
        same += list(a.argmax(1) == b.argmax(1))
    return {"quality": float(np.mean(scores)), "top1": float(np.mean(same))}


def latency(task: Path, home: Path) -> float:
    """Milliseconds a feed, in the best of the passes that fit in a second."""
    run, feeds, passes = runner(home), feeds_of(task)[:TIMED_FEEDS], []
    while len(passes) < 3 or sum(passes[1:]) < 1:
        start = time.perf_counter()
        for feed in feeds:
            run(feed)
        passes.append(time.perf_counter() - start)
    return min(passes) / len(feeds) * 1e3


def apart(function: Any, *args: Any) -> Any:
    """In a process of its own, so that no idle session's threads spin beside it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def judged(tool: str, task: Path) -> dict[str, Any]:
    home, kind = make(tool, task), json.loads((task / "task.json").read_text())["output"]
    row = {"task": task.name, "tool": tool} | json.loads((home / "made.json").read_text())
    if row["made"] and "quality" not in row:
        try:
            row |= apart(quality, task, home, kind)
        except Exception:
            row["made"] = False
        (home / "made.json").write_text(json.dumps(row))
    return row | {"holds": row["made"] and row["quality"] >= FLOOR[kind]}


def summary(table: list[dict[str, Any]]) -> dict[str, float]:
    """Geometric means of the speed-up over the original. A model that does not hold counts as the original."""
    tools = list(dict.fromkeys(row["tool"] for row in table))
    groups = {tool: [tool] for tool in tools[1:]}
    groups["best ONNX Runtime recipe on each task"] = [tool for tool in tools if tool.startswith("ort-")]
    groups["best recipe of either runtime"] = [tool for tool in tools if tool in RECIPES]
    ms = {(row["task"], row["tool"]): row["ms"] for row in table if row["holds"]}
    originals = {task: value for (task, tool), value in ms.items() if tool == "original"}
    return {
        name: geometric_mean(
            base / min(ms.get((task, tool), base) for tool in members) for task, base in originals.items()
        )
        for name, members in groups.items()
        if members
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tools", default=",".join([*RECIPES, *FNOPT]))
    parser.add_argument("--tasks")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--untimed", action="store_true", help="only make the models and judge their quality")
    args = parser.parse_args()
    folder, table = args.folder.absolute(), []
    for name in args.tasks.split(",") if args.tasks else sorted(p.parent.name for p in folder.glob("*/task.json")):
        task = folder / name
        rows = [judged(tool, task) for tool in dict.fromkeys(["original", *args.tools.split(",")])]
        for row in [row for row in rows if row["holds"]] * (0 if args.untimed else ROUNDS):
            row["ms"] = min(row.get("ms", float("inf")), apart(latency, task, task / "out" / row["tool"]))
        for row in rows:
            cost = f"{name:16}{row['tool']:18}{row['seconds']:6.1f} s{row['peak_mb']:6.0f} MB peak"
            if not row["made"]:
                print(cost, " fails", flush=True)
                continue
            speed = f"{row['ms']:8.1f} ms{rows[0]['ms'] / row['ms']:6.2f}x" if "ms" in row else ""
            print(
                f"{cost}{row['mb']:6.0f} MB{speed}  quality {row['quality']:.4f} {'holds' if row['holds'] else 'lost'}",
                flush=True,
            )
        table += rows
        if args.json:
            args.json.write_text(json.dumps(table, indent=1))
    if not args.untimed:
        for name, speed in summary(table).items():
            print(f"{name:40}{speed:6.2f}x")


if __name__ == "__main__":
    main()
