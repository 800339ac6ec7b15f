"""fnopt plugins"""

from __future__ import annotations

import dataclasses

import click

import fnopt
from fnopt.cli import options
from fnopt.cli.terminal import echo_json, reporting_errors
from fnopt.text import printable, table


@click.command("plugins")
@options.json_switch
def command(as_json: bool) -> None:
    """List the installed passes and extensions, and say what is wrong with any that is broken."""
    with reporting_errors(as_json=as_json):
        plugins = fnopt.installed_plugins()
    if as_json:
        echo_json({"plugins": list(map(dataclasses.asdict, plugins))})
        return
    for kind in ("pass", "extension"):
        rows = [(each.name, each.package, each.version, _state(each)) for each in plugins if each.kind == kind]
        if rows:
            click.echo("\n" * (kind == "extension"), nl=False)
            click.echo("\n".join(table([(kind.title(), "package", "version", ""), *rows], left=4)))
    if errors := dict.fromkeys(each.error for each in plugins if each.error):
        click.echo("\n".join(["", *(f"Error: {printable(error)}" for error in errors)]))


def _state(plugin: fnopt.Plugin) -> str:
    if plugin.kind == "pass":
        words = ["chosen"] if plugin.active else []
    else:
        words = plugin.provides if plugin.active else ["skipped"]
    return ", ".join([*words, "BROKEN"] if plugin.error else words)
