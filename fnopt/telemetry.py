"""Importing ONNX Runtime without the usage reports that it sends to its vendor by default."""

import functools
import os
from typing import Any


@functools.cache
def import_onnxruntime() -> Any:
    """Return the module `onnxruntime`. Its telemetry is off, unless the user has set ORT_DISABLE_TELEMETRY to 0."""
    is_off = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"  # It is read during the import.
    import onnxruntime

    if is_off:
        onnxruntime.disable_telemetry_events()  # This stops what it can if the program imported the module first.
    return onnxruntime
