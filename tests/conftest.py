import gc
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# ONNX Runtime reports usage to its vendor unless this is set before it is imported. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("FNOPT_PASS", None)
# Hundreds of child processes would each compile all of fnopt again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

pytest.register_assert_rewrite("tests.support")

_UNHURRIED = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=300, derandomize=True, database=None, **_UNHURRIED)
settings.register_profile("long", max_examples=20_000, **_UNHURRIED)
settings.load_profile("quick")


def pytest_collection_finish():
    """Keep the cycle collector from walking all the imported modules again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def private_temporary_folder(tmp_path_factory, monkeypatch):
    """A mismatch leaves its inputs there."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.getbasetemp()))


@pytest.fixture(autouse=True)
def private_cache(fnopt_cache):
    """Each test starts with an empty one."""


@pytest.fixture(autouse=True)
def without_the_example(monkeypatch):
    """It is installed for its own tests, and would add to the standard pass."""
    monkeypatch.setenv("FNOPT_SKIP_EXTENSIONS", "example-rules example-kernels remote-cache openvino")


@pytest.fixture(scope="session")
def plugin_site(tmp_path_factory):
    """A folder into which pip has installed the packages of tests/packages."""
    root = tmp_path_factory.mktemp("plugins")
    sources = shutil.copytree(Path(__file__).parent / "packages", root / "sources")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", root / "site", *sources.iterdir()], check=True)
    return root / "site"
