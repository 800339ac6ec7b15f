"""What each kind of entry depends on. Whatever is left out here is a stale hit, and so a wrong result."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence

from fnopt import plugins
from fnopt.cache.code import UnknownIdentityError, code_digest
from fnopt.cache.hashing import cpu, key_of, key_of_part, own_key
from fnopt.cache.held_code import HeldCode
from fnopt.context import PassContext
from fnopt.model.sources import SourceFile
from fnopt.runtime.host import HostKernel
from fnopt.runtime.host_plugins import host_kernels_of
from fnopt.runtime.settings import SessionSettings
from fnopt.stage import PassStage


class JobKeys:
    """The keys of one job's entries. A key is None if something that it must cover cannot be identified."""

    def __init__(
        self,
        stages: Sequence[PassStage],
        context: PassContext,
        keywords: Mapping[str, object],
        checks: Mapping[str, object] | None,
        host_kernels: Iterable[HostKernel],
        budget: object,
        settings: SessionSettings,
    ) -> None:
        """Raise UnknownIdentityError if nothing can be cached.

        `checks` has the settings of the verification, and `budget` the samples and goals of a lossy job.
        """
        self._given_checks, self._host_kernels = checks, host_kernels
        level = settings.sess_options and int(settings.sess_options.graph_optimization_level)
        self._sessions = level, [SourceFile(path).digest() for path in settings.custom_ops]
        """What the settings change in a session's graph. Threads and the like are applied each time that it opens."""
        self.why_no_verdict: str | None = None
        """Why the verdict has no key, once `verdict` has returned None."""
        entry_points = [*plugins.extensions(), *(stage.entry_point for stage in stages if stage.entry_point)]
        pass_keys = [(stage.name, stage.lossy, own_key(stage.held)) for stage in stages]
        held = [HeldCode(stage.held) for stage in stages]
        self._modules = (
            {each.module for each in entry_points}.union(*(each.modules for each in held)),
            set[str]().union(*(each.data_modules for each in held)),
        )
        self._code_digest = code_digest(*self._modules)
        self._settings = key_of(
            (pass_keys, [each.identity() for each in held]),
            [(each.name, each.value) for each in entry_points],
            key_of_part("the keywords", keywords),
            key_of_part("the options", sorted(context.options.items())),
            (context.devices, context.jit_level, context.control_rets, context.host_ops),
            self._kernels(context.trusted_kernels.values()),
            # What a lossy pass measures, and so what it chooses, depends on the CPU and on every host kernel.
            budget and (key_of_part("the samples or the quality", budget), cpu(), self._kernels(host_kernels)),
            budget and self._sessions,
            self._code_digest,
        )

    def graph(self, model_digest: str) -> str:
        return key_of("graph", model_digest, self._settings)

    def verdict(self, graph: str, checksum: str) -> str | None:
        """Return the key of a verdict. It covers the result's checksum, as a pass may not give one graph each time."""
        return self._checks and key_of("verdict", graph, checksum, self._checks)

    def executable(self, graph: str) -> str | None:
        is_known = self._given_checks is None or self._checks
        return key_of("executable", graph, self._checks, cpu(), self._sessions) if is_known else None

    def runtime_check(self, graph: str, checksum: str) -> str | None:
        """Return the key of the check of a plugin's runtime, which `graph` already names."""
        return self._checks and key_of("runtime check", graph, checksum, self._checks, cpu())

    def choice(self, graph: str, *circumstances: object) -> str | None:
        """Return the key of the runtime that has proved fastest, on this CPU with this many cores."""
        executable = self.executable(graph)
        return executable and key_of("choice", executable, circumstances, os.cpu_count())

    def sessions(self, graph: str, checksum: str) -> str:
        """Return the prefix of the keys of a graph's sessions. `graph` already covers the devices and JIT level."""
        return key_of("sessions", graph, checksum, cpu(), self._sessions)

    def require_current(self) -> None:
        """Raise UnknownIdentityError unless the code is as it was. A pass may have imported some of it as it ran."""
        if code_digest(*self._modules) != self._code_digest:
            raise UnknownIdentityError("the job has changed where its modules are found, such as by adding to sys.path")

    @functools.cached_property
    def _checks(self) -> str | None:
        if self._given_checks is None:
            return None
        try:
            given = key_of_part("the feeds or tolerances", self._given_checks)
            return key_of(given, self._kernels(self._host_kernels), self._sessions[1])
        except UnknownIdentityError as error:
            self.why_no_verdict = str(error)
            return None

    def _kernels(self, kernels: Iterable[HostKernel]) -> list[object]:
        """Identify host kernels. An extension's are covered by its code, and the caller's need a `cache_key`."""
        installed = {id(kernel) for each in plugins.extensions() for kernel in host_kernels_of(each)}
        return [
            (kernel.domain, kernel.op_type, kernel.cache_key())
            if id(kernel) in installed
            else (kernel.domain, kernel.op_type, own_key(kernel), *_code(kernel))
            for kernel in kernels
        ]


def _code(kernel: HostKernel) -> tuple[object, str]:
    held = HeldCode(kernel)
    return held.identity(), code_digest(held.modules, held.data_modules)
