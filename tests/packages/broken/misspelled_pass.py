import fnopt


@fnopt.hookimpl
def fnopt_passes():
    return None
