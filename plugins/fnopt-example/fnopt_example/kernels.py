import numpy as np

import fnopt


@fnopt.host_kernel(
    "example",
    "Peaks",
    outputs=lambda x, most: fnopt.TensorSpec(np.int64, [None]),  # None: a size that depends on the data
    bounds=lambda most: {0: {0: most}},  # by output, then by axis
)
def peaks(x: np.ndarray, most: int) -> np.ndarray:
    """The places of the first `most` elements of a vector that are above both of their neighbours."""
    is_peak = (x[1:-1] > x[:-2]) & (x[1:-1] > x[2:])
    return np.flatnonzero(is_peak)[:most].astype(np.int64) + 1


@fnopt.hookimpl
def fnopt_host_kernels() -> list[fnopt.HostKernel]:
    return [peaks]
