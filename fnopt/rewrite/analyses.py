"""Answers that rules would otherwise compute again and again, remembered for as long as they hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar, cast

from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.rewriter import Rewriter

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")


class _Answers(dict[Hashable, tuple[object, object]]):
    """For each call, the state of its arguments at the time, and its answer."""


def analysis(
    function: Callable[Concatenate[Rewriter, _Arguments], _Answer],
) -> Callable[Concatenate[Rewriter, _Arguments], _Answer]:
    """Cache `function(rewriter, *arguments)` until one of the values or nodes among the arguments changes.

    It may read a value's type, shape and data, and those of a node's inputs. It must build no nodes.
    """

    @functools.wraps(function)
    def cached(rewriter: Rewriter, /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Answer:
        answers, key = rewriter.state(_Answers), (function, arguments, *keywords.items())
        state = [_state_of(argument) for argument in (*arguments, *keywords.values())]
        if (known := answers.get(key)) is None or known[0] != state:
            known = answers[key] = state, function(rewriter, *arguments, **keywords)
        return cast(_Answer, known[1])

    return cached


def _state_of(argument: object) -> object:
    if isinstance(argument, Node):
        return argument.revision
    return (argument.dtype, argument.shape, argument.items) if isinstance(argument, Value) else None
