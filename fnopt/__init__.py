"""Optimize ONNX models through one pluggable, timed pass."""

import sys
import time

import lazy_loader

_IMPORTED_AT, _IMPORTED_EARLIER = time.time_ns(), frozenset(sys.modules)
"""Code that is newer on disk may not be the code that runs, so the cache does not vouch for it."""

# The public names are in __init__.pyi. Each is imported when it is first used, so that printing help, or loading the
# pytest plugin into another project's test run, pays for none of them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
