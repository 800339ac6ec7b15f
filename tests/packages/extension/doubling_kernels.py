import os

import fnopt
from fnopt.rules import rule

if os.environ.get("BREAK_DOUBLING"):
    raise ImportError("the vendor library is missing")


@fnopt.host_kernel("local", "Twice")
def twice(x):
    return x * 2


@rule("Asinh")
def cancel_sinh(node, rewriter):
    inner = node.inputs[0].made_by("Sinh")
    return inner.inputs[0]  # fails where there is none


@fnopt.hookimpl
def fnopt_rules():
    return [cancel_sinh]


@fnopt.hookimpl
def fnopt_host_kernels():
    return [twice]
