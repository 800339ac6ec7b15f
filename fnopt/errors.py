"""Every error that a user can cause."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fnopt.outcome import Verification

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
    """A plugin package cannot supply what it advertises."""


class UnknownPassError(PluginError):
    """No installed package has a pass of this name."""


class AmbiguousPassError(PluginError):
    """Several installed packages claim this pass name."""


class PassAlreadyRegisteredError(Error):
    """The registry's one slot is taken."""


class InputError(UsageError):
    """The arguments of a run do not fit the model."""


class CompileError(Error):
    """A model cannot be made to run: a device is absent, or nothing implements an operator."""


class RunError(Error):
    """A node failed during a run. The executable can go on being used."""


class WorkerError(Error):
    """The process that was working on a model died, or ran out of time."""


class VerificationError(Error):
    """The results were seen to change, or with `strict`, could not be compared."""

    def __init__(self, message: str, verification: Verification) -> None:
        super().__init__(message)
        self.verification = verification

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.verification)


class PassSkippedWarning(UserWarning):
    """The pass failed, and `on_error="keep"` went on without it."""


class UnverifiedWarning(UserWarning):
    """`fnopt.simplify` could not compare its result with the original."""


class ProviderWarning(UserWarning):
    """An execution provider could not start, and the next in the list has taken its place."""


class CacheWarning(UserWarning):
    """The cache is full, read-only or out of reach, and the job went on without it."""


class MetricsWarning(UserWarning):
    """The metrics could not be served, written or pushed."""


def listing(names: Iterable[object]) -> str:
    """Join names for a message. They are quoted, so that odd characters show, and a long list is cut short."""
    quoted = [repr(name) for name in names]
    hidden = len(quoted) - _MOST_NAMES_LISTED
    return (", ".join(quoted[:_MOST_NAMES_LISTED]) or "none") + (f" and {hidden} more" if hidden > 0 else "")


def summary(error: BaseException) -> str:
    """Describe an exception on one line, with its type unless it is an fnopt.Error."""
    return " ".join((str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}").split())
