import ctypes
import sys
from types import SimpleNamespace

import fnopt


def crash(model, context):
    if context.options.get("only") in (None, model.graph.name):
        ctypes.string_at(0)


class Plugin:
    def __init__(self, offer):
        self.fnopt_pass = offer


exiting = Plugin(fnopt.hookimpl(lambda: sys.exit("no licence")))
undecorated = Plugin(lambda: None)
no_pass = Plugin(fnopt.hookimpl(lambda: crash))
no_model = Plugin(fnopt.hookimpl(lambda: SimpleNamespace(name="no-model", run=lambda model, context: True)))
crashing = Plugin(fnopt.hookimpl(lambda: SimpleNamespace(name="crashing", run=crash)))
