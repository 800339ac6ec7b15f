"""Install the latest commit in new environments outside the checkout, as users will. It is no part of the test run.

python -m tests.installs PYTHON [PYTHON ...]    the wheel, the sdist and the git URL each run the main jobs
python -m tests.installs --lowest PYTHON        the tests pass with each dependency at its lower bound
"""

import argparse
import configparser
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODEL = "fnopt/testing/cases/conv-plus-scalar.onnxtxt"
API = "import fnopt; fnopt.compile(fnopt.optimize('small.onnx', strict=True).model)"


def run(*command, cwd):
    settings = {"ORT_DISABLE_TELEMETRY": "1", "FNOPT_CACHE_DIR": str(cwd / "cache")}
    subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | settings, check=True)


def environment(python, folder, *requirements):
    """The folder of its programs."""
    run(python, "-m", "venv", "env", cwd=folder)
    programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    run(programs / "python", "-m", "pip", "install", "--quiet", *requirements, cwd=folder)
    return programs


def check_forms(clone, pythons):
    run(sys.executable, "-m", "build", cwd=clone)
    for python in pythons:
        for form in (*clone.glob("dist/*"), f"git+{clone.as_uri()}"):
            with tempfile.TemporaryDirectory() as name:
                programs = environment(python, folder := Path(name), form)
                run(programs / "fnopt", "optimize", clone / MODEL, "-o", "small.onnx", "--strict", "-q", cwd=folder)
                run(programs / "fnopt", "verify", clone / MODEL, "small.onnx", "--strict", "-q", cwd=folder)
                run(programs / "fnopt", "run", "small.onnx", "-q", cwd=folder)
                run(programs / "python", "-c", API, cwd=folder)
            print(f"ok: {form} on {python}", flush=True)


def check_lowest(clone, python):
    """Without the plugins, whose optimizers have bounds of their own."""
    settings = configparser.ConfigParser()
    settings.read(clone / "setup.cfg", encoding="utf-8")
    declared = settings["options"]["install_requires"] + settings["options.extras_require"]["dask"]
    pins = [f"{name}=={version}" for name, version in re.findall(r"^(\S+)>=([\d.]+)", declared, re.MULTILINE)]
    programs = environment(python, clone.parent, "-e", f"{clone}[test]", "-e", clone / "plugins/fnopt-example", *pins)
    run(programs / "pytest", "-q", "tests", "plugins/fnopt-example", cwd=clone)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pythons", nargs="+")
    parser.add_argument("--lowest", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run("git", "clone", "--quiet", ROOT, "fnopt", cwd=Path(scratch))
        clone = Path(scratch, "fnopt")
        check_lowest(clone, args.pythons[0]) if args.lowest else check_forms(clone, args.pythons)
