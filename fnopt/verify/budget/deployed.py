"""Running a whole model as its users will, whatever its size."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from fnopt.errors import RunError
from fnopt.graph.operators import RANDOM
from fnopt.model.packing import unpack
from fnopt.model.save import failing_to_write
from fnopt.runtime.executable import Executable
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.interpreter import PlanContext
from fnopt.runtime.ort import messages
from fnopt.runtime.ort.sessions import Session, Sessions
from fnopt.runtime.planner import plan
from fnopt.verify.budget.samples import Feed
from fnopt.verify.deploying import open_as_deployed, pack_with_seeds

RunsFeeds: TypeAlias = Callable[[Feed], dict[str, Any]]
"""Runs a model, and returns its outputs by name or raises RunError."""


class DeployedModel:
    """A model that was saved and then opened by ONNX Runtime with its optimizations on."""

    def __init__(self, model: ir.Model, host_kernels: Mapping[Operator, HostKernel] | None = None) -> None:
        """With `host_kernels`, it is opened as `fnopt.compile` does it. Raise CompileError if it does not load."""
        self._output_names = [value.name or "" for value in model.graph.outputs]
        self.latest_seconds = 0.0
        """How long the latest run took."""
        # Two models draw the same numbers if they are run on the same inputs in the same order.
        random = [node.outputs[0].name or "" for node in model.graph.all_nodes() if node.op_type in RANDOM]
        seeds = {name: 1 + zlib.crc32(name.encode()) % 1_000_000 for name in random}
        packed = pack_with_seeds(model, seeds)
        self.bytes = len(packed.wire) + sum(weight.nbytes for weight in packed.weights)
        self._session: Session
        if host_kernels is None:
            with failing_to_write(Path("the temporary folder")):
                self._session = open_as_deployed(packed)
        else:
            self._session = Executable(plan(PlanContext(unpack(packed), host_kernels, Sessions(["cpu"], 2))))

    def run(self, feed: Feed) -> dict[str, Any]:
        """Return the outputs by name, or raise RunError."""
        present, start = {name: value for name, value in feed.items() if value is not None}, time.perf_counter()
        try:
            outputs = self._session.run(None, present)
        except Exception as error:
            raise RunError(messages.cause_of(error)) from None
        self.latest_seconds = time.perf_counter() - start
        return dict(zip(self._output_names, outputs, strict=True))
