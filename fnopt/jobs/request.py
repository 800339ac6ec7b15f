"""What a caller asks for, checked. It imports no onnx, as the cache may have the answer."""

from __future__ import annotations

import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar

from fnopt.cache.code import UnknownIdentityError
from fnopt.cache.job_keys import JobKeys
from fnopt.context import PassContext, ignore_progress, names
from fnopt.edits.changes import Changes, Edits, InputShape
from fnopt.errors import UsageError, listing
from fnopt.options import as_keywords
from fnopt.registry import PassChoice, PassRegistry, global_registry, registry_of
from fnopt.runtime.host import HostKernel
from fnopt.runtime.host_plugins import gather_host_kernels
from fnopt.runtime.settings import LibraryPaths, SessionSettings
from fnopt.runtime.vendor import AUTO, DEFAULT_RUNTIME, Runtime
from fnopt.runtime.vendor_plugins import find_runtime, installed_runtimes
from fnopt.verify.budget.goals import Goals, QualitySpec
from fnopt.verify.budget.samples import Feeds, Samples

if TYPE_CHECKING:
    from fnopt.cache.interface import Cache
    from fnopt.model.load import ModelLike

_Keywords = ParamSpec("_Keywords")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Checks:
    """The settings of an exact verification."""

    feeds: Sequence[Mapping[str, Any]]
    rtol: float | None
    atol: float | None
    strict: bool
    nonempty: bool = False
    """The caller's promise that no dynamic dimension is ever zero."""
    trust_names: bool = False
    """The caller's promise that dimensions of one name always have one size."""

    def __post_init__(self) -> None:
        for name, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if tolerance is not None and not tolerance >= 0:
                raise UsageError(f"{name} must be zero or more, not {tolerance!r}")


class Request:
    """The keywords of `optimize` and `compile`, which docs/api.md describes."""

    def __init__(
        self,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        runtime: str | Runtime = DEFAULT_RUNTIME,
        threads: int | None = None,
        custom_ops: LibraryPaths = (),
        input_shapes: Mapping[str, InputShape] | None = None,
        dims: Mapping[str, int] | None = None,
        outputs: Sequence[str] | None = None,
        start_at: Sequence[str] = (),
        set_inputs: Mapping[str, Any] | None = None,
        drop_unused_inputs: bool = False,
        rename: Mapping[str, str] | None = None,
        freeze_defaults: bool = False,
        opset: int | None = None,
        exact_opset: bool = False,
        passes: PassChoice | None = None,
        options: Mapping[str, Any] | None = None,
        devices: Sequence[str] = ("cpu",),
        jit_level: int = 2,
        control_rets: Sequence[str] = (),
        host_kernels: Iterable[HostKernel | type[HostKernel]] = (),
        trust_host_kernels: bool | None = None,
        verify: bool = True,
        feeds: Feeds | None = None,
        quality: QualitySpec | None = None,
        ignore_padding: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        strict: bool = False,
        cache: bool | Cache = True,
        on_error: Literal["raise", "keep"] = "raise",
        registry: PassRegistry | None = None,
        progress: Callable[[str, int, int], None] = ignore_progress,
    ) -> None:
        if on_error not in ("raise", "keep"):
            raise UsageError(f"on_error must be 'raise' or 'keep', not {on_error!r}")
        if strict and not verify:
            raise UsageError("strict demands a verification, which is turned off")
        if passes is not None and registry is not None:
            raise UsageError("give passes or a registry, and not both")
        self.registry = (registry or global_registry()) if passes is None else registry_of(passes)
        self.registry.load_default()
        self.kernels, self.trust_host_kernels = gather_host_kernels(host_kernels), trust_host_kernels
        self.settings = SessionSettings.of(sess_options, providers, provider_options, threads, custom_ops)
        if self.settings.providers:
            from fnopt.runtime.ort.providers import ON_THE_CPU, device_name

            if names(devices) != ["cpu"]:
                raise UsageError("give providers or devices, and not both")
            devices = [*(device_name(name) for name, _ in self.settings.providers if name not in ON_THE_CPU), "cpu"]
        self.runtime, self.chooses_runtime = find_runtime(runtime), runtime == AUTO
        """The plugin's runtime, or None for ONNX Runtime."""
        if runtime != DEFAULT_RUNTIME and not jit_level:
            raise UsageError("jit_level=0 interprets the model, and so takes no runtime")
        self._context = PassContext(devices, jit_level, options or {}, names(control_rets), frozenset(self.kernels))
        edits = Edits(
            input_shapes=input_shapes,
            dims=dims,
            outputs=outputs,
            start_at=start_at,
            set_inputs=set_inputs,
            drop_unused_inputs=drop_unused_inputs,
            rename=rename,
            freeze_defaults=freeze_defaults,
        )
        self.changes = Changes.of(edits, opset, exact_opset=exact_opset)
        promises = self._switches_that_are_on()
        self.samples, self.goals, self.progress = Samples.of(feeds), Goals.parse(quality, ignore_padding), progress
        self.has_budget = self.registry.sequence.lossy and bool(self.samples)
        """True if the result is judged by a quality budget, and False if it must be the same as the original's."""
        checks = Checks(
            [] if self.has_budget else list(self.samples),
            rtol,
            atol,
            strict,
            "nonempty" in promises,
            "trust_names" in promises,
        )
        self.checks = checks if verify else None
        self.cache, self.keeps_going = cache, on_error == "keep"
        self.will_run = False
        """True if the job goes on to make an executable of the result."""

    def _switches_that_are_on(self) -> set[str]:
        """Return the options that are true for any stage. What one stage may assume, the verifier must assume too."""
        options = self._context.options
        by_stage = map(as_keywords, self.registry.sequence.split_options(options) or [dict(options)])
        return {key for each in by_stage for key, value in each.items() if isinstance(value, int) and value}

    def job_keys(self) -> JobKeys:
        """Raise UnknownIdentityError if nothing of this request can be cached."""
        checks = vars(self.checks) if self.checks else None
        budget = (self.samples.identity(), self.goals.identity()) if self.has_budget else None
        keywords = vars(self.changes) | {"quality": bool(self.goals.by_output)}  # the report notes an unused quality
        if self.runtime:
            if self.runtime not in installed_runtimes().values():
                raise UnknownIdentityError(f"the runtime {self.runtime.name!r} is not from an installed extension")
            keywords["runtime"] = self.runtime.name, self.runtime.cache_key()
        stages, kernels = self.registry.sequence.stages, self.kernels.values()
        return JobKeys(stages, self.context(), keywords, checks, kernels, budget, self.settings)

    def context(self) -> PassContext:
        """Return a new context, as each run of the pass may edit its own. The job adds the samples and the budget."""
        given, trusted = self._context, self.kernels if self.trust_host_kernels else {}
        settings = given.devices, given.jit_level, given.options, given.control_rets, given.host_ops, trusted
        keeps_opset, runtime = self.changes.opset is not None, self.runtime or DEFAULT_RUNTIME
        return PassContext(*settings, progress=self.progress, keeps_opset=keeps_opset, runtime=runtime)

    def with_runtime(self, runtime: Runtime | None) -> Request:
        other = copy.copy(self)
        other.runtime, other.chooses_runtime = runtime, False
        return other


def with_keywords_of(
    request: Callable[_Keywords, Request],
) -> Callable[[Callable[[ModelLike, Request], _Result]], Callable[Concatenate[ModelLike, _Keywords], _Result]]:
    """Let a function of a model and a Request be called with that Request's keywords, and show them in help()."""

    def decorate(job: Callable[[ModelLike, Request], _Result]) -> Callable[Concatenate[ModelLike, _Keywords], _Result]:
        def call(model: ModelLike, *arguments: _Keywords.args, **keywords: _Keywords.kwargs) -> _Result:
            if unknown := [name for name in keywords if name not in known]:
                close = difflib.get_close_matches(unknown[0], known, cutoff=0.5)
                hint = f"did you mean {listing(close)}?" if close else f"it takes {', '.join(known)}"
                raise UsageError(f"{job.__name__} has no keyword {unknown[0]!r}; {hint}")
            return job(model, request(*arguments, **keywords))

        own, known = inspect.signature(job), inspect.signature(request).parameters
        parameters = [own.parameters["model"], *known.values()]
        functools.update_wrapper(call, job)
        vars(call)["__signature__"] = own.replace(parameters=parameters)
        return call  # type: ignore[return-value]  # Concatenate cannot say that `model` may be a keyword

    return decorate
