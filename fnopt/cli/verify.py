"""fnopt verify"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import fnopt
from fnopt.cli import options, tables
from fnopt.cli.terminal import Progress, echo_json, reporting_errors


@click.command("verify", cls=options.TakesSeveralShapes)
@click.argument("original", type=options.PATH)
@click.argument("candidate", type=options.PATH)
@options.editing
@click.option("--opset", type=int, help="Accepted as in optimize. The two models may have any opsets.")
@options.verifying
@click.option("--tensors", is_flag=True, help="List the difference at every tensor that both models compute.")
@click.option("--nonempty", is_flag=True, help="Promise that no dynamic dimension of an input is ever zero.")
@click.option("--trust-names", is_flag=True, help="Promise that dimensions of one name always have one size.")
@options.exporting_metrics
@options.printing
def command(original: Path, candidate: Path, opset: int | None, as_json: bool, quiet: bool, **keywords: Any) -> None:
    """Check that the model CANDIDATE has the interface of ORIGINAL, and its results, or with --quality nearly so.

    The flags that edit a model apply to ORIGINAL first, as they did when CANDIDATE was made.
    """
    with reporting_errors(as_json=as_json) as output, options.metrics_export(keywords):
        try:
            with Progress("Verifying", wanted=not quiet):
                verification = fnopt.verify_models(original, candidate, **keywords)
        except fnopt.VerificationError as error:
            output.writelines(f"{line}\n" for line in tables.tensors(error.verification) if not as_json)
            raise
    if as_json:
        echo_json({"verification": verification.to_dict()})
    elif not quiet:
        click.echo("\n".join(tables.comparison(verification)))
    elif not verification.is_conclusive_pass:
        click.echo(tables.verdict(verification), err=True)
