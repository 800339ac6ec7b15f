"""fnopt compare"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import click

import fnopt
from fnopt.cli import options as shared
from fnopt.cli import parsing, tables
from fnopt.cli.terminal import Progress, echo_json, reporting_errors
from fnopt.text import printable, table


@click.command("compare")
@click.argument("model", type=shared.PATH)
@click.option(
    "--pass",
    "passes",
    multiple=True,
    metavar="NAMES",
    callback=parsing.parse_names,
    help="The passes to try. A+B is a sequence.  [default: all that are installed]",
)
@click.option(
    "--option",
    "options",
    multiple=True,
    metavar="PASS.KEY=VALUE",
    callback=parsing.parse_options,
    help="Set an option of one pass.",
)
@shared.fixing_shapes
@shared.giving_inputs
@shared.setting_the_budget
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="Stop a pass that takes longer."
)
@shared.json_switch
def command(model: Path, passes: list[str], options: dict[str, Any], as_json: bool, **keywords: Any) -> None:
    """Run several passes on MODEL, and tabulate how each did. No model is written."""
    by_pass: dict[str, dict[str, Any]] = {}
    for name, value in options.items():
        pass_name, _, key = name.rpartition(".")
        if not pass_name:
            raise click.BadParameter(f"say which pass {key!r} is for, as in standard.{key}", param_hint="--option")
        by_pass.setdefault(pass_name, {})[key] = value
    with reporting_errors(as_json=as_json), Progress("Reading", wanted=True) as progress:
        trials = fnopt.compare_passes(model, passes, options=by_pass, progress=progress.step, **keywords)
    if as_json:
        echo_json({"passes": list(map(dataclasses.asdict, trials))})
        return
    rows = [
        (
            trial.pass_name,
            "-" if trial.seconds is None else f"{trial.seconds:.2f} s",
            "-" if trial.nodes is None else trial.nodes,
            "-" if trial.bytes is None else tables.size(trial.bytes),
            "-" if trial.latency is None else f"{trial.latency * 1e3:.3f} ms",
            "-" if trial.speedup is None else f"{trial.speedup:.2f}x",
            "-" if trial.quality is None else f"{trial.quality:.4f}",
            trial.verdict.replace("_", " "),
        )
        for trial in trials
    ]
    heading = ("Pass", "time", "nodes", "size", "latency", "speed-up", "quality", "verdict")
    click.echo("\n".join(table([heading, *rows])))
    if shapes := next((trial.shapes for trial in trials if trial.shapes), None):
        advice = "" if keywords["feeds"] else " Give your own with --input-shape or --inputs."
        click.echo(f"Latency was measured at {tables.shapes(shapes)}.{advice}")
    for trial in trials:
        if trial.reason and (trial.verdict != "verified" or trial.latency is None):
            click.echo(printable(f"{trial.pass_name}: {trial.reason}"))
