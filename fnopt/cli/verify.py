"""fnopt verify"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import fnopt
from fnopt.cli import options, tables
from fnopt.cli.terminal import Progress, echo_json, reporting_errors


@click.command("verify")
@click.argument("original", type=options.PATH)
@click.argument("candidate", type=options.PATH)
@options.verifying
@click.option("--nonempty", is_flag=True, help="Promise that no dynamic dimension of an input is ever zero.")
@click.option("--trust-names", is_flag=True, help="Promise that dimensions of one name always have one size.")
@options.exporting_metrics
@options.printing
def command(original: Path, candidate: Path, as_json: bool, quiet: bool, **keywords: Any) -> None:
    """Check that the model CANDIDATE has the interface of ORIGINAL, and its results, or with --quality nearly so."""
    with reporting_errors(as_json=as_json), options.metrics_export(keywords), Progress("Verifying", wanted=not quiet):
        verification = fnopt.verify_models(original, candidate, **keywords)
    if as_json:
        echo_json({"verification": verification.to_dict()})
    elif not quiet:
        click.echo("\n".join(tables.comparison(verification)))
    elif not verification.is_conclusive_pass:
        click.echo(tables.verdict(verification), err=True)
