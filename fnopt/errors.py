"""Every error that a user can cause."""

from collections.abc import Iterable

_MOST_NAMES_LISTED = 30


class Error(Exception):
    """The base of fnopt's errors. Its message is one line that names the cause."""


class UsageError(Error, ValueError):
    """An argument or option is wrong."""


class ModelError(Error):
    """A model cannot be read, or is not valid ONNX."""


class SaveError(Error):
    """A model could not be written. The target is as it was."""


class PassError(Error):
    """The pass failed, or broke its contract."""


class PluginError(Error):
    """A plugin package cannot supply the pass that it advertises."""


class UnknownPassError(PluginError):
    """No installed package has a pass of this name."""


class AmbiguousPassError(PluginError):
    """Several installed packages claim this pass name."""


class PassAlreadyRegisteredError(Error):
    """The registry's one slot is taken."""


class PassSkippedWarning(UserWarning):
    """The pass failed, and `on_error="keep"` went on without it."""


def listing(names: Iterable[object]) -> str:
    """Names for a message: quoted, so that odd characters show, and cut short where there are many."""
    quoted = [repr(name) for name in names]
    hidden = len(quoted) - _MOST_NAMES_LISTED
    return (", ".join(quoted[:_MOST_NAMES_LISTED]) or "none") + (f" and {hidden} more" if hidden > 0 else "")


def summary(error: BaseException) -> str:
    """Another library's exception, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())
