"""Give each model from build_fixed_batch.py a dynamic batch, and print the verdict.

python -m tests.benchmarks.fixed_batch DIR [NAME ...]
"""

import sys
import time
from pathlib import Path

import fnopt


def main():
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    for name in names or sorted(path.name.removesuffix(".0.npz") for path in folder.glob("*.0.npz")):
        path, start = folder / f"{name}.onnx", time.perf_counter()
        shapes = {each.name: ["batch", *each.shape[1:]] for each in fnopt.inspect(path).inputs}
        try:
            verification = fnopt.optimize(path, input_shapes=shapes, cache=False).report.verification
            verdict = f"{verification.outcome}: {verification.reason}"
        except fnopt.Error as error:
            verdict = f"refused: {error}"
        print(f"{name:20}{time.perf_counter() - start:6.1f} s  {verdict}", flush=True)


if __name__ == "__main__":
    main()
