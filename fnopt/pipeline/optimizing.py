"""The main job: the graph and then the verdict, each from the cache or made anew. A hit imports no onnx."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from typing import TYPE_CHECKING

from fnopt.cache import graphs
from fnopt.cache.code import UnknownIdentityError
from fnopt.cache.content import Content
from fnopt.cache.entries import Draft
from fnopt.cache.store import Store
from fnopt.errors import PassError, VerificationError
from fnopt.model.memory import collection_paused
from fnopt.outcome import Verification
from fnopt.pipeline.keying import Keys
from fnopt.pipeline.report import Report
from fnopt.pipeline.request import Request, with_keywords_of
from fnopt.pipeline.result import Result

if TYPE_CHECKING:
    import onnx_ir as ir

    from fnopt.model.load import Loaded, ModelLike
    from fnopt.model.save import Packed
    from fnopt.pipeline.job import Job


@with_keywords_of(Request)
def optimize(model: ModelLike, request: Request) -> Result:
    """Run the registered pass on a path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`, which is never changed.

    docs/api.md describes the keywords.
    """
    return optimization(model, request).result()


def optimization(model: ModelLike, request: Request) -> Optimization:
    start = time.perf_counter()
    with contextlib.suppress(UnknownIdentityError), collection_paused():
        if store := Store.of(request.cache):
            keys = Keys(request)
            if content := Content.of(model):
                return CachedOptimization(model, request, start, store, keys, content)
    return Optimization(model, request, start)


class Optimization:
    def __init__(self, model: ModelLike, request: Request, start: float) -> None:
        self._model, self._request, self._start = model, request, start

    def result(self) -> Result:
        try:
            result = self._verified()
        except (PassError, VerificationError) as error:
            if not self._request.keeps_going or self._request.registry.pass_name is None:
                raise
            result = Result(*self._job.go_on_without_the_pass(error), self._loaded)
        result.report.seconds = time.perf_counter() - self._start
        return result

    def _verified(self) -> Result:
        model, report = self._job.transform()
        report.verification = self._job.verify(model, report)
        return Result(model, report, self._loaded)

    @functools.cached_property
    def _job(self) -> Job:
        from fnopt.pipeline.job import Job

        return Job(self._loaded, self._request)

    @functools.cached_property
    def _loaded(self) -> Loaded:
        with collection_paused():
            return self._load()

    def _load(self) -> Loaded:
        from fnopt.model.load import load

        return load(self._model)


class CachedOptimization(Optimization):
    def __init__(
        self, model: ModelLike, request: Request, start: float, store: Store, keys: Keys, content: Content
    ) -> None:
        super().__init__(model, request, start)
        self.store, self.keys, self.content, self.key = store, keys, content, keys.graph(content)
        self.checksum: str | None = None
        """That of the graph's entry, once it has one and has passed."""
        self._fresh: tuple[ir.Model, Report] | None = None
        self._packed: Packed | None = None

    def report_in(self, plain: dict[str, object]) -> Report:
        source = self.content
        size = sum(file.size for file in (source.file, *source.data_files)) if source.file else None
        return Report.from_entry(plain, source.label, size)

    def _load(self) -> Loaded:
        return self.content.loaded

    def _verified(self) -> Result:
        entry = self.store.find_or_make("graph", self.key, self._make_graph)
        if entry is None:
            assert self._fresh is not None
            model, report = self._fresh
            report.verification = self._job.verify(model, report)
            return Result(model, report, self.content)
        packed = graphs.model_in(entry, self.content)
        if self._fresh is None:
            result = Result(packed, self.report_in(entry.facts["report"]), self.content)
        else:
            result = Result(packed, self._fresh[1], self.content, self._reading_from(packed, self._fresh[0]))
        if self._request.checks:
            result.report.verification = self._verdict(result, entry.checksum)
        self.checksum = entry.checksum
        return result

    def _make_graph(self) -> Draft | None:
        from fnopt.model.packing import pack

        model, report = self._fresh = self._job.transform()
        if not self.may_store():
            return None
        with self.store.forgiving(), collection_paused():
            self._packed = pack(model)
            return graphs.draft_of(self._packed, self.content, report.to_entry())
        return None

    def _reading_from(self, stored: Packed, model: ir.Model) -> ir.Model:
        """The weights that changed have been computed for the entry, and need not be again."""
        from fnopt.model.packing import redirect_weights

        assert self._packed is not None
        pairs = zip(self._packed.weights, stored.weights, strict=True)
        redirect_weights(model, {id(old.data): new.data for old, new in pairs})
        return model

    def _verdict(self, result: Result, checksum: str) -> Verification | None:
        made: list[Verification | None] = []

        def verify() -> Draft | None:
            try:
                made.append(verification := self._job.verify(result.glimpse(), result.report))
            except VerificationError as error:
                if error.verification.outcome == "mismatch":
                    self.store.delete(self.key)
                raise
            return Draft(verification.to_dict()) if verification and self.may_store() else None

        if key := self.keys.verdict(self.key, checksum):
            entry = self.store.find_or_make("verdict", key, verify)
            if entry and not made:
                return dataclasses.replace(Verification(**entry.facts), seconds=0, cached=True)
        else:
            verify()
        return made[0]

    def may_store(self) -> bool:
        return self.keys.is_current() and self.content.is_what_was_loaded()
