import os

import pytest
from hypothesis import HealthCheck, settings

# ONNX Runtime reports usage to its vendor unless this is set before it is imported. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("FNOPT_PASS", None)

pytest.register_assert_rewrite("tests.support")

_UNHURRIED = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=300, derandomize=True, database=None, **_UNHURRIED)
settings.register_profile("long", max_examples=20_000, **_UNHURRIED)
settings.load_profile("quick")
