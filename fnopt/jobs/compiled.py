"""The executable that `compile` returns."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fnopt.jobs.report import Report
from fnopt.jobs.request import Request
from fnopt.runtime.executable import Executable
from fnopt.runtime.plan import Plan
from fnopt.runtime.profile import Profile
from fnopt.runtime.vendor import DEFAULT_RUNTIME

if TYPE_CHECKING:
    import onnx_ir as ir


class CompiledExecutable(Executable):
    def __init__(self, plan: Plan, report: Report, get_model: Callable[[], ir.Model], request: Request) -> None:
        super().__init__(plan)
        self._get_model, self._context, self._kernels = get_model, request.context(), request.kernels
        self._settings = request.settings
        self.report = report
        """What the pass did."""

    @functools.cached_property
    def model(self) -> ir.Model:
        """The optimized model."""
        return self._get_model()

    def profile_nodes(self, input_feed: Mapping[str, Any]) -> Profile:
        """Like `profile`, but also time each node inside ONNX Runtime. This opens the sessions anew, and runs twice."""
        if not self._context.jit_level or self.report.runtime != DEFAULT_RUNTIME:
            return self.profile(input_feed)
        from fnopt.runtime.interpreter import PlanContext
        from fnopt.runtime.ort.profiling import ProfiledSessions
        from fnopt.runtime.planner import plan

        with tempfile.TemporaryDirectory(prefix="fnopt-profile-") as folder:
            sessions = ProfiledSessions(self._context.devices, self._context.jit_level, self._settings, folder)
            executable = Executable(plan(PlanContext(self.model, self._kernels, sessions, self.report.control_rets)))
            executable.run(None, input_feed)  # A session's first run is slow.
            profile = executable.profile(input_feed)
            profile.events.extend(sorted(sessions.events_within(profile.events), key=lambda event: event.start))
        return profile
