"""Time `fnopt inspect`, and what declaring every shape adds to an unverified `fnopt optimize`.

    python -m tests.benchmarks.seeing DIR [NAME ...]

DIR comes from build_corpus.py. Each time is the median of five whole processes, which take turns.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.timing import medians, process
from tests.support import FNOPT


def main(folder, *names):
    ratios = []
    for path in [Path(folder, f"{name}.onnx") for name in names] or sorted(Path(folder).glob("*.onnx")):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "out")
            job = [FNOPT, "optimize", path, "-o", f"{out}/", "--no-verify", "--no-cache"]
            sides = process(FNOPT, "inspect", path), process(*job), process(*job, "--option", "value_info=false")
            inspecting, declared, bare = medians(5, *sides, between=lambda out=out: shutil.rmtree(out, True))
        ratios.append(declared / bare)
        print(
            f"{path.stem:14}inspect {inspecting:5.2f} s, shapes add {ratios[-1] - 1:+6.1%} to {bare:.2f} s", flush=True
        )
    print(f"In the mean, shapes add {statistics.geometric_mean(ratios) - 1:+.1%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
