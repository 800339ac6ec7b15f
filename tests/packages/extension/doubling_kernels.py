import os

import fnopt

if os.environ.get("BREAK_DOUBLING"):
    raise ImportError("the vendor library is missing")


@fnopt.host_kernel("local", "Twice")
def twice(x):
    return x * 2


@fnopt.hookimpl
def fnopt_host_kernels():
    return [twice]
