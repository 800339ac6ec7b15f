"""The main job: the graph and then the verdict, each from the cache or made anew. A hit imports no onnx."""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import TYPE_CHECKING

from fnopt.cache import graphs
from fnopt.cache.code import UnknownIdentityError
from fnopt.cache.content import Content
from fnopt.cache.entries import Draft
from fnopt.cache.job_keys import JobKeys
from fnopt.cache.store import Store
from fnopt.errors import PassError, UsageError, VerificationError
from fnopt.jobs.report import Report
from fnopt.jobs.request import Request, with_keywords_of
from fnopt.jobs.result import Result
from fnopt.model.memory import collection_paused
from fnopt.model.sources import SourceFile, watching
from fnopt.outcome import Verification

if TYPE_CHECKING:
    import onnx_ir as ir

    from fnopt.jobs.job import Job
    from fnopt.model.load import Loaded, ModelLike
    from fnopt.model.save import Packed


@with_keywords_of(Request)
def optimize(model: ModelLike, request: Request) -> Result:
    """Run the registered pass on a path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`, which is never changed.

    docs/api.md describes the keywords.
    """
    if request.chooses_runtime:
        raise UsageError("only compile can choose a runtime; name the one that will run the saved model")
    return optimization(model, request).result()


def optimization(model: ModelLike, request: Request) -> Optimization:
    start, notes = time.perf_counter(), list[str]()
    try:
        with collection_paused():
            if store := Store.of(request.cache, notes):
                keys = request.job_keys()
                if content := Content.of(model):
                    return CachedOptimization(model, request, start, notes, store, keys, content)
                notes.append("the model's files could not be read to make a key")
    except UnknownIdentityError as error:
        notes.append(str(error))
    return Optimization(model, request, start, notes)


class Optimization:
    def __init__(self, model: ModelLike, request: Request, start: float, cache_notes: list[str]) -> None:
        self._model, self._request, self._start = model, request, start
        self.cache_notes = cache_notes
        """The list that the report gets, so that compiling can still add to it."""

    @property
    def files(self) -> list[SourceFile]:
        """The files of the source model."""
        return self._loaded.files

    def result(self) -> Result:
        try:
            with watching(self.files), self._request.settings.lending_operators():
                result = self._verified()
        except (PassError, VerificationError) as error:
            if not self._request.keeps_going or self._request.registry.pass_name is None:
                raise
            with watching(self.files), self._request.settings.lending_operators():
                result = Result(*self.job.go_on_without_the_pass(error), self._loaded)
            if isinstance(self, CachedOptimization):
                self.store.note("a model on which the pass has failed is never stored")
        result.report.seconds, result.report.cache_notes = time.perf_counter() - self._start, self.cache_notes
        return result

    def _verified(self) -> Result:
        model, report = self.job.transform()
        report.verification = self.job.verify(model, report)
        return Result(model, report, self._loaded)

    @functools.cached_property
    def job(self) -> Job:
        from fnopt.jobs.job import Job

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
        self,
        model: ModelLike,
        request: Request,
        start: float,
        cache_notes: list[str],
        store: Store,
        keys: JobKeys,
        content: Content,
    ) -> None:
        super().__init__(model, request, start, cache_notes)
        store.sources, store.digests.learns = content.files, request.will_run
        self.store, self.keys, self.content, self.key = store, keys, content, keys.graph(content.digest(store.digests))
        self.checksum: str | None = None
        """The checksum of the graph's entry, once that is stored and verified."""
        self._fresh: tuple[ir.Model, Report] | None = None
        self._packed: Packed | None = None

    def report_in(self, plain: dict[str, object]) -> Report:
        source = self.content
        size = sum(file.size for file in source.files) if source.file else None
        return dataclasses.replace(Report.from_entry(plain, source.label, size), cache_notes=self.cache_notes)

    @property
    def files(self) -> list[SourceFile]:
        """The files of the source model. Loading can find more data files than the key covers."""
        return self.content.files + (self._loaded.files if self._fresh else [])

    def _load(self) -> Loaded:
        return self.content.loaded

    def _verified(self) -> Result:
        entry = self.store.find_or_make("graph", self.key, self._make_graph)
        if entry is None:
            assert self._fresh is not None
            model, report = self._fresh
            with watching(self._loaded.files):
                report.verification = self.job.verify(model, report)
            return Result(model, report, self._loaded)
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

        with watching(self._loaded.files):  # or those who wait for this key would be told that the pass fails
            model, report = self._fresh = self.job.transform()
        if not self.may_store():
            return None
        with self.store.tolerating_failure(), collection_paused():
            self._packed = pack(model)
            return graphs.draft_of(self._packed, self.content, report.to_entry())
        return None

    def _reading_from(self, stored: Packed, model: ir.Model) -> ir.Model:
        """Make the model read its changed weights from the entry, so that they are not computed again."""
        from fnopt.model.packing import redirect_weights

        assert self._packed is not None
        pairs = zip(self._packed.weights, stored.weights, strict=True)
        redirect_weights(model, {id(old.data): new.data for old, new in pairs})
        return model

    def _verdict(self, result: Result, checksum: str) -> Verification | None:
        made: list[Verification | None] = []

        def verify() -> Draft | None:
            try:
                with watching(self.files):
                    made.append(verification := self.job.verify(result.read_only_model(), result.report))
            except VerificationError as error:
                if error.verification.outcome == "mismatch":
                    self.store.delete(self.key)
                raise
            return Draft(verification.to_dict()) if verification and self.may_store() else None

        if self._request.settings.sess_options is not None and self._has_unknown_operators(result):
            self.store.note("the verdict has no key: the custom operators in sess_options cannot be identified")
            verify()
        elif key := self.keys.verdict(self.key, checksum):
            entry = self.store.find_or_make("verdict", key, verify)
            if entry and not made:
                return dataclasses.replace(Verification.from_dict(entry.facts), seconds=0, cached=True)
        else:
            self.store.note(f"the verdict has no key: {self.keys.why_no_verdict}")
            verify()
        return made[0]

    def _has_unknown_operators(self, result: Result) -> bool:
        domains = {op.rpartition(".")[0] for op in result.report.before.operators}
        return not domains <= {"", "ai.onnx.ml", "com.microsoft"}

    def may_store(self) -> bool:
        """Return True if the key still covers all that the job has used. If not, tell the report why."""
        try:
            self.keys.require_current()
        except UnknownIdentityError as error:
            self.store.note(str(error))
            return False
        if not (is_covered := self.content.is_what_was_loaded()):
            self.store.note("the key cannot cover the external data of ONNX text, sparse tensors or training info")
        return is_covered
