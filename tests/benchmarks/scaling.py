"""Start-up, and how the time of optimizing grows with the graph.

python -m tests.benchmarks.scaling
"""

from __future__ import annotations

import gc
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fnopt
from tests.benchmarks.timing import samples_in_turn
from tests.model.files import write
from tests.passes.standard.test_driver import GRAPH_SHAPES
from tests.support import FNOPT, cli, parse


def best_times(jobs: list[Callable[[], object]], runs: int) -> list[float]:
    return list(map(min, samples_in_turn(jobs, runs, between=gc.collect)))


def main() -> None:
    commands = {
        "import pluggy, prometheus_client": [sys.executable, "-c", "import pluggy, prometheus_client"],
        "import fnopt": [sys.executable, "-c", "import fnopt"],
        "fnopt --help": [FNOPT, "--help"],
    }
    times = best_times([partial(subprocess.check_output, command, cwd="/") for command in commands.values()], 20)
    for name, seconds in zip(commands, times, strict=True):
        print(f"{name:34}{seconds * 1e3:6.0f} ms {seconds / times[0]:5.2f}x")
    for shape in GRAPH_SHAPES:
        models = [parse(shape(count)) for count in (1000, 10_000)]
        small, large = best_times([partial(fnopt.optimize, model, verify=False, cache=False) for model in models], 5)
        with tempfile.TemporaryDirectory() as scratch:
            paths = [write(Path(scratch, f"{index}.onnx"), model) for index, model in enumerate(models)]
            short, long = best_times([partial(cli, "optimize", path, "--no-verify", "--no-cache") for path in paths], 3)
        print(
            f"{shape.__name__:18}{len(models[0].graph.node):6} nodes and ten times that:",
            f"API {small:6.3f} s, {large / small:4.1f}x; command {short:6.3f} s, {long / short:4.1f}x",
        )


if __name__ == "__main__":
    main()
