"""The result of an exact verification as one session, which opens while the original runs."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

import onnx_ir as ir

from fnopt.errors import CompileError, SaveError
from fnopt.limits import MOST_SESSION_BYTES
from fnopt.runtime.ort import messages
from fnopt.runtime.ort.sessions import Session
from fnopt.verify.deploying import open_as_deployed, pack_with_seeds
from fnopt.verify.inputs.values import Feed
from fnopt.verify.monitor import Failure
from fnopt.verify.runs import Results


class WholeSession:
    """Saves a model to a temporary folder, and opens it, in a thread of its own."""

    def __init__(self, model: ir.Model, seeds: Mapping[str, int], *, only_load: bool = False) -> None:
        """Using the session raises OSError if the temporary folder cannot be written."""
        self._packed = pack_with_seeds(model, seeds)
        self._is_random, self._has_drawn = bool(seeds), False
        self._output_names = [value.name or "" for value in model.graph.outputs]
        self.why_not_run = (
            f"its weights are over {MOST_SESSION_BYTES // 10**6} MB"
            if only_load or sum(weight.nbytes for weight in self._packed.weights) > MOST_SESSION_BYTES
            else None
        )
        """Why the model is only loaded, with zeros in place of its weights."""
        # Writing and loading need little of Python, so they take almost no time from the caller's own runs.
        self._opener = ThreadPoolExecutor(1)
        self._opening: Future[Session | Failure] | None = self._opener.submit(copy_context().run, self._open)

    @property
    def refusal(self) -> str | None:
        """Why ONNX Runtime does not load the model."""
        return self._session.cause if isinstance(self._session, Failure) else None

    @property
    def can_run(self) -> bool:
        return self.refusal is None and self.why_not_run is None

    @property
    def has_custom_operator(self) -> bool:
        """Whether the refusal is of an operator from a domain that ONNX Runtime does not know."""
        return messages.names_custom_operator(self.refusal or "")

    def run(self, feed: Feed) -> Results:
        """Return the outputs. A random model returns none after its first run, as its draws have moved on."""
        if isinstance(self._session, Failure):
            return self._session
        is_comparable, self._has_drawn = not self._has_drawn, self._is_random
        try:
            outputs = self._session.run(None, {name: value for name, value in feed.items() if value is not None})
        except Exception as error:
            return Failure(f"as one session of ONNX Runtime the result fails: {messages.cause_of(error)}")
        return dict(zip(self._output_names, outputs, strict=True)) if is_comparable else {}

    @property
    def _session(self) -> Session | Failure:
        assert self._opening is not None
        return self._opening.result()

    def _open(self) -> Session | Failure:
        try:
            return open_as_deployed(self._packed, with_weights=self.why_not_run is None)
        except CompileError as error:
            return Failure(str(error))
        except SaveError as error:
            if not isinstance(error.__cause__, OSError):
                raise error.__cause__ or error from None
            self.why_not_run = "the temporary folder has no room for it"
            return self._open()

    def close(self) -> None:
        self._opener.shutdown()
        self._opening = None
