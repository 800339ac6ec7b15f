"""Latency in ONNX Runtime, with its own optimizations on, of each model before and after fnopt.

    python -m tests.benchmarks.latency DIR [--models a,b] [--opset N] [--seconds S]

DIR comes from build_corpus.py. The two sessions take turns, and the ratio is that of their median times.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

import fnopt
from tests.benchmarks.timing import medians


def session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # The idle session's threads would spin on the cores that the other needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options)


def median_times(sessions: list[ort.InferenceSession], feed: dict[str, np.ndarray], seconds: float) -> list[float]:
    jobs = [partial(each.run, None, feed) for each in sessions]
    return medians(max(6, int(seconds / sum(medians(2, *jobs)))), *jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    for name in args.models.split(",") if args.models else sorted(p.stem for p in args.folder.glob("*.onnx")):
        source = args.folder / f"{name}.onnx"
        with tempfile.TemporaryDirectory() as scratch:
            saved = fnopt.optimize(source, opset=args.opset, verify=False, cache=False).save(Path(scratch, "out.onnx"))
            sessions = [session(source), session(saved.path)]
            cells = []
            for path in sorted(args.folder.glob(f"{name}.?.npz")):
                before, after = median_times(sessions, dict(np.load(path)), args.seconds)
                cells.append(f"{before * 1e3:8.2f} ->{after * 1e3:8.2f} ms {before / after:5.2f}x")
            print(f"{name:18}", *cells, flush=True)
            del sessions


if __name__ == "__main__":
    main()
