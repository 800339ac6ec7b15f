"""Run all the benchmarks, one after the other, and draw the chart. It takes over an hour on two cores.

    python -m tests.benchmarks CORPUS OTHERS [--only a,b] [-o FOLDER]

CORPUS comes from build_corpus.py, and OTHERS from build_others.py. Each benchmark's output goes to a file in FOLDER.
Needs: tests/requirements.txt, and matplotlib.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path


def benchmarks(corpus, others, out):
    tools = "fnopt,fnopt-unchecked,onnxsim,onnxslim,onnxscript,ort-basic"
    return {
        "others": ["compare", others, "--runs", 3, "--tools", tools],
        "cache": ["cache", corpus],
        "seeing": ["seeing", corpus],
        "batch": ["batch"],
        "compare": ["compare", corpus, "--runs", 3, "--json", out / "compare.json"],
        "chart": ["chart", out / "compare.json", out / "benchmarks.svg"],
        "sweep": ["sweep"],
        "scaling": ["scaling"],
        "running": ["running", corpus],
        "latency": ["latency", corpus],
        "latency-opset23": ["latency", corpus, "--opset", 23],
        "faults": ["faults", corpus],
        "traps": ["faults", corpus, "--traps"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("others", type=Path)
    parser.add_argument("--only")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    known, failed = benchmarks(args.corpus, args.others, args.output), False
    for name in args.only.split(",") if args.only else known:
        module, *arguments = known[name]
        command, start = [sys.executable, "-u", "-m", f"{__package__}.{module}", *map(str, arguments)], time.monotonic()
        with (args.output / f"{name}.txt").open("w") as log:
            status = subprocess.run(command, stdout=log, check=False).returncode
        print(f"{log.name}: {'FAILED' if status else 'done'} in {time.monotonic() - start:.0f} s", flush=True)
        failed |= bool(status)
    sys.exit(failed)


if __name__ == "__main__":
    main()
