"""Reading ONNX Runtime's error messages, whose wording is the only sign of what went wrong."""

from __future__ import annotations

import re

from fnopt.errors import summary


def cause_of(error: BaseException) -> str:
    """Return the error's message without the C++ signatures that ONNX Runtime puts first."""
    return summary(error).rpartition("Status Message: ")[2].rpartition("was false. ")[2][-300:]


def why_not_loaded(error: Exception, path: object) -> str:
    """Return why a model file did not load, without the file's path."""
    return cause_of(error).rpartition(f"{path} failed:")[2].strip()


def lacks_an_operator(error: Exception) -> bool:
    return bool(re.search("NOT_IMPLEMENTED|not a registered function/op|No Op registered", str(error)))


def why_refused(error: Exception) -> str:
    """Return why a session of one node did not open, as a sentence about that node."""
    text = " ".join(str(error).split())
    if lacks_an_operator(error):
        return "ONNX Runtime has no kernel for it with these types"
    return f"ONNX Runtime refuses it: {text[-200:]}"


def is_unsupported(error: Exception) -> bool:
    """Tell whether a run failed because a kernel lacks a feature. Some check their attributes only when they run."""
    return re.search("not.(implemented|supported)|unsupported", str(error), re.IGNORECASE) is not None


def names_custom_operator(message: str) -> bool:
    """Tell whether a model was refused for an operator of a domain that ONNX Runtime does not know."""
    return re.search(r"error: (?!ai\.onnx|com\.microsoft)[^:\s]+:\S+ is not a registered function", message) is not None


def names_wrong_type(message: str) -> bool:
    """Tell whether a model was refused because a value's declared type is not the one that its node gives."""
    return "Type Error" in message and "is invalid" not in message
