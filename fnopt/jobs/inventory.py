"""Listing the installed plugins, and checking that they load."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.metadata import EntryPoint
from typing import Literal

from fnopt import plugins
from fnopt.errors import PluginError
from fnopt.registry import default_pass_name, global_registry
from fnopt.runtime.host_plugins import host_kernels_of


@dataclass
class Plugin:
    kind: Literal["pass", "extension"]
    name: str
    package: str
    version: str
    active: bool
    """For a pass, whether it is the chosen one. For an extension, whether it is not switched off."""
    provides: list[str] = field(default_factory=list)
    """An extension's rules, host kernels and caches."""
    error: str | None = None


def installed_plugins() -> list[Plugin]:
    """Return the passes and then the extensions. Each is loaded to see if it works, unless it is switched off."""
    chosen = [name.strip() for name in (global_registry().pass_name or default_pass_name()).split(",")]
    active = plugins.extensions()
    return [
        *(_examined("pass", each, each.name in chosen) for each in plugins.installed(plugins.PASS_GROUP)),
        *(_examined("extension", each, each in active) for each in plugins.installed(plugins.EXTENSION_GROUP)),
    ]


def _examined(kind: Literal["pass", "extension"], entry_point: EntryPoint, active: bool) -> Plugin:
    version = entry_point.dist.version if entry_point.dist else ""
    plugin = Plugin(kind, entry_point.name, plugins.package_of(entry_point), version, active)
    try:
        if kind == "pass":
            plugins.load_pass(plugins.find_pass(entry_point.name))
        elif active:
            plugin.provides = _provided_by(entry_point)
    except PluginError as error:
        plugin.error = str(error)
    return plugin


def _provided_by(extension: EntryPoint) -> list[str]:
    found = [f"kernel {kernel.domain or 'ai.onnx'}.{kernel.op_type}" for kernel in host_kernels_of(extension)]
    if plugins.offers(extension, "fnopt_rules"):
        from fnopt.rewrite.guards import rules_of  # needs onnx

        found += (f"rule {rule.name}" for rule in rules_of(extension))
    return found + ["cache"] * bool(plugins.hooks_of(extension).fnopt_cache_factory.get_hookimpls())
