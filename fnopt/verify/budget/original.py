"""The model that candidates are compared with, and its outputs on the user's samples."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any

import onnx_ir as ir

from fnopt.errors import CompileError, InputError, RunError
from fnopt.model.walk import uses_operator
from fnopt.runtime.host import HostKernel, Operator
from fnopt.verify.budget.deployed import DeployedModel
from fnopt.verify.budget.samples import Samples

_MOST_STORED_BYTES = 4 << 30


class Original:
    def __init__(self, model: ir.Model, host_kernels: Mapping[Operator, HostKernel]) -> None:
        self.model, self._host_kernels = model, host_kernels
        self._needs_host = uses_operator(model, host_kernels)
        self._stored: dict[int, tuple[Samples, IO[bytes] | None]] = {}

    def open(self) -> DeployedModel:
        """Open the original. If ONNX Runtime cannot load it whole, it and all candidates run as `compile` does it."""
        if not self._needs_host:
            with contextlib.suppress(CompileError):
                return DeployedModel(self.model)
        self._needs_host = True
        try:
            return self.open_candidate(self.model)
        except CompileError as error:
            raise CompileError(f"quality cannot be measured, as the original does not run: {error}") from error

    def open_candidate(self, model: ir.Model) -> DeployedModel:
        return DeployedModel(model, self._host_kernels if self._needs_host else None)

    def outputs(self, samples: Samples, session: DeployedModel | None = None) -> Iterator[dict[str, Any]]:
        """Return the outputs on each sample, from a temporary file that the first call writes.

        So the original's session can be closed before a candidate's is opened, unless the outputs do not fit.
        """
        if id(samples) not in self._stored:
            self._stored[id(samples)] = samples, self._file_of(outputs_of_original(session or self.open(), samples))
        if (file := self._stored[id(samples)][1]) is None:
            return outputs_of_original(self.open(), samples)
        file.seek(0)
        return (pickle.load(file) for _ in range(len(samples)))

    def _file_of(self, outputs: Iterator[dict[str, Any]]) -> IO[bytes] | None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile())
            for each in outputs:
                if file.tell() > _MOST_STORED_BYTES:
                    return None
                pickle.dump(each, file, pickle.HIGHEST_PROTOCOL)
                file.flush()
            weakref.finalize(self, cleanup.pop_all().close)
            return file
        return None


def outputs_of_original(original: DeployedModel, samples: Samples) -> Iterator[dict[str, Any]]:
    for label, feed in zip(samples.labels, samples, strict=True):
        try:
            yield original.run(feed)
        except RunError as error:
            raise InputError(f"{label}: the original fails on it: {error}") from error
