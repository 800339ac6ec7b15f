"""Running one pass alone, for its author's tests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from fnopt.context import PassContext
from fnopt.errors import UsageError
from fnopt.graph.listing import model_lines, unified_diff
from fnopt.jobs.optimize import optimize
from fnopt.model import textual
from fnopt.model.load import ModelLike, load
from fnopt.registry import PassChoice

if TYPE_CHECKING:
    import onnx_ir as ir

    from fnopt.jobs.result import Result
    from fnopt.verify.budget.goals import QualitySpec
    from fnopt.verify.budget.samples import Feeds

_MOST_DEVICES = 100_000


class _Keywords(TypedDict, total=False):
    """The keywords of `optimize` that a pass can notice."""

    options: Mapping[str, Any] | None
    control_rets: Sequence[str]
    feeds: Feeds | None
    quality: QualitySpec | None
    ignore_padding: bool


class PassRunner:
    """Runs a pass on devices that need not exist, with no verification, no cache and no global registry."""

    def __init__(self) -> None:
        self._counts = {"cpu": 0, "gpu": 0}
        self._jit_level = 2

    def add_cpus(self, count: int) -> Self:
        return self._add("cpu", count)

    def add_gpus(self, count: int) -> Self:
        return self._add("gpu", count)

    def set_jit_level(self, level: int) -> Self:
        self._jit_level = PassContext(jit_level=level).jit_level
        return self

    @property
    def devices(self) -> tuple[str, ...]:
        """The devices that the pass is told of. With none added, they are `optimize`'s default."""
        added = tuple(f"{kind}:{index}" for kind, count in self._counts.items() for index in range(count))
        return added or ("cpu",)

    def run(self, name: PassChoice, model: ModelLike, **keywords: Unpack[_Keywords]) -> ir.Model:
        """Run an installed pass, a pass object or several of them, and return the new model. `model` is not changed."""
        return self.result(name, model, **keywords).model

    def result(self, name: PassChoice, model: ModelLike, **keywords: Unpack[_Keywords]) -> Result:
        """Like `run`, but return a result, which has the report and can be saved."""
        return optimize(
            model, passes=name, devices=self.devices, jit_level=self._jit_level, verify=False, cache=False, **keywords
        )

    def _add(self, kind: str, count: int) -> Self:
        if not (isinstance(count, int) and 0 <= count <= _MOST_DEVICES):
            raise UsageError(f"the number of {kind.upper()}s must be from 0 to {_MOST_DEVICES:,}, not {count!r}")
        self._counts[kind] += count
        return self


def changes(source: ModelLike, result: ir.Model) -> list[str]:
    """Return a unified diff of the two models, which is empty if nothing has changed."""
    return list(unified_diff(model_lines(load(source).to_model()), model_lines(result)))


def is_written_as_text(source: str | bytes) -> bool:
    if isinstance(source, bytes):
        return textual.is_text(source)
    with open(source, "rb") as file:
        return textual.is_text(file.read(1 << 20))
