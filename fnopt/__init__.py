"""Optimize ONNX models through one pluggable, timed pass."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported when it is first used, so that printing help, or loading the
# pytest plugin into another project's test run, pays for none of them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
