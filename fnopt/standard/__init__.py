"""The built-in pass. It reaches the registry through its entry point, like any other."""

from fnopt.hookspecs import hookimpl
from fnopt.standard.standard_pass import StandardPass


@hookimpl
def fnopt_pass() -> StandardPass:
    return StandardPass()
