"""Making passes of optimizers that were written without fnopt in mind."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from fnopt.context import Pass, PassContext
from fnopt.options import as_keywords, check_options

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

CacheKey: TypeAlias = str | Callable[[], str] | None
"""What results depend on beyond the model, the context and the code. With None they are not cached."""


def ir_pass(name: str, optimizer: Callable[..., Any], *, cache_key: CacheKey = None) -> Pass:
    """Make a pass of an `onnx_ir.passes` pass or its class, or of a function that edits or returns an IR model.

    A class or function gets the user's options as keywords.
    """
    return Adapter(name, optimizer, False, cache_key)


def proto_pass(name: str, optimizer: Callable[..., onnx.ModelProto | None], *, cache_key: CacheKey = None) -> Pass:
    """Make a pass of a function that edits or returns an `onnx.ModelProto`. The rest is as for `ir_pass`."""
    return Adapter(name, optimizer, True, cache_key)


@dataclass(frozen=True)
class Adapter:
    name: str
    __wrapped__: Callable[..., Any]
    takes_proto: bool
    key: CacheKey

    def cache_key(self) -> str | None:
        return self.key() if callable(self.key) else self.key

    def run(self, model: ir.Model, context: PassContext) -> ir.Model:
        from fnopt.passes import handover

        optimizer, options = self.__wrapped__, self._checked(context.options)
        if isinstance(optimizer, type):
            optimizer, options = optimizer(**options), {}
        call = handover.call_with_proto if self.takes_proto else handover.call_with_ir
        return handover.shielding_control_nodes(
            model, context.control_rets, lambda: call(lambda given: optimizer(given, **options), model)
        )

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if not given:
            return {}
        parameters = list(inspect.signature(self.__wrapped__).parameters.values())
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            return as_keywords(given)
        return check_options(
            given, [each.name for each in parameters[0 if isinstance(self.__wrapped__, type) else 1 :]]
        )
