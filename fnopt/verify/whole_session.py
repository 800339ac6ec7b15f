"""A model as users deploy it: saved to a file, and opened by ONNX Runtime as one session with default settings."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import onnx
import onnx_ir as ir

from fnopt.errors import SaveError
from fnopt.graph.operators import RANDOM
from fnopt.limits import MOST_SESSION_BYTES
from fnopt.model.packing import pack
from fnopt.model.save import Packed, save, save_without_weights
from fnopt.model.walk import Parts
from fnopt.runtime.ort import messages
from fnopt.runtime.ort.sessions import Session, Sessions
from fnopt.verify.inputs.values import Feed
from fnopt.verify.monitor import Failure
from fnopt.verify.runs import Results


class WholeSession:
    """Saves a model to a temporary folder, and opens it, in a thread of its own."""

    def __init__(self, model: ir.Model, seeds: Mapping[str, int], *, only_load: bool = False) -> None:
        """`seeds` has the seed for each node that draws random numbers, by the name of its output.

        Raises OSError, here or when the model is first used, if the temporary folder cannot be written.
        """
        self._packed = with_seeds(pack(model), seeds) if seeds else pack(model)
        self._is_random, self._has_drawn = bool(seeds), False
        self._output_names = [value.name or "" for value in model.graph.outputs]
        self.why_not_run = (
            f"its weights are over {MOST_SESSION_BYTES // 10**6} MB"
            if only_load or sum(weight.nbytes for weight in self._packed.weights) > MOST_SESSION_BYTES
            else None
        )
        """Why the model is only loaded, with zeros in place of its weights."""
        self._folder = tempfile.TemporaryDirectory(prefix="fnopt-verify-", ignore_cleanup_errors=True)
        # Writing and loading need little of Python, so they take almost no time from the caller's own runs.
        self._opener = ThreadPoolExecutor(1)
        self._opening: Future[Session | Failure] | None = self._opener.submit(self._open)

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
        # Where the system allows it, the files go at once: the session has copied or mapped what it needs.
        with self._folder:
            path = self._saved(Path(self._folder.name, "model.onnx"))
            try:
                return Sessions(["cpu"], 2).open_file(path, leaves_weights_unread=self.why_not_run is not None)
            except Exception as error:
                return Failure(messages.why_not_loaded(error, path))

    def _saved(self, path: Path) -> Path:
        if self.why_not_run is None:
            try:
                # With external data the runtime maps the weights, and is stricter about what it must read early.
                return save(self._packed, path, external=True).path
            except SaveError as error:
                if not isinstance(error.__cause__, OSError):
                    raise error.__cause__ or error from None
                self.why_not_run = "the temporary folder has no room for it"
        save_without_weights(self._packed, path)
        return path

    def close(self) -> None:
        self._opener.shutdown()
        self._opening = None
        self._folder.cleanup()


def with_seeds(packed: Packed, seeds: Mapping[str, int]) -> Packed:
    proto = onnx.ModelProto.FromString(packed.wire)
    for node in (node for graph in Parts(proto).graphs for node in graph.node):
        is_open = node.op_type in RANDOM and all(attribute.name != "seed" for attribute in node.attribute)
        if is_open and (seed := seeds.get(node.output[0])):
            node.attribute.append(
                onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            )
    return dataclasses.replace(packed, wire=proto.SerializeToString())
