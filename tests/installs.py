"""Install the latest commit in new environments outside the checkout, as users will. It is no part of the test run.

python -m tests.installs PYTHON [PYTHON ...]    the wheel, the sdist and the git URL each run the main jobs
python -m tests.installs --tests PYTHON         all the tests pass against the wheels of fnopt and its plugins
python -m tests.installs --lowest PYTHON        likewise, with each dependency at its lower bound
"""

import argparse
import configparser
import os
import re
import shutil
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


def lower_bounds(clone):
    """A pin for each dependency that users get, of fnopt and of its plugins."""
    declared = ""
    for path in (clone / "setup.cfg", *clone.glob("plugins/*/setup.cfg")):
        settings = configparser.ConfigParser()
        settings.read(path, encoding="utf-8")
        declared += f"\n{settings['options']['install_requires']}"
        declared += settings.get("options.extras_require", "dask", fallback="")
    return [f"{name}=={version}" for name, version in re.findall(r"^(\S+)>=([\d.]+)", declared, re.MULTILINE)]


def check_tests(clone, python, pins):
    editable = re.findall(r"^-e (.+)", (clone / "tests/requirements.txt").read_text("utf-8"), re.MULTILINE)
    programs = environment(python, clone.parent, *(f"{clone}/{package}" for package in editable), *pins)
    shutil.rmtree(clone / "fnopt")  # or the tests would import it from there
    run(programs / "pytest", "-q", "-n", 2, cwd=clone)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pythons", nargs="+")
    parser.add_argument("--tests", action="store_true")
    parser.add_argument("--lowest", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run("git", "clone", "--quiet", ROOT, "fnopt", cwd=Path(scratch))
        clone = Path(scratch, "fnopt")
        if args.tests or args.lowest:
            check_tests(clone, args.pythons[0], lower_bounds(clone) if args.lowest else [])
        else:
            check_forms(clone, args.pythons)
