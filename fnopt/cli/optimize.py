"""fnopt optimize"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import fnopt
from fnopt.cli import options as shared
from fnopt.cli import parsing, tables
from fnopt.cli.terminal import Progress, echo_json, reporting_errors
from fnopt.model.save import failing_to_write
from fnopt.paths import names_a_folder


@click.command("optimize", cls=shared.TakesSeveralShapes)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "-o",
    "--output",
    "target",
    type=shared.SPELLED_PATH,
    help="The file or folder to write to.  [default: NAME.opt.onnx, beside SOURCE]",
)
@shared.editing
@click.option("--opset", type=int, help="First raise or lower the model to this opset.")
@click.option("--exact-opset", is_flag=True, help="Go to --opset even where ONNX Runtime cannot run the result.")
@shared.choosing_the_pass
@shared.targeting
@click.option("--skip", multiple=True, metavar="RULE", callback=parsing.parse_names, help="Do not apply this rule.")
@click.option("--keep-functions", is_flag=True, help="Optimize local functions in place rather than inline them.")
@shared.verify_switch
@shared.verifying
@shared.cache_switch
@click.option(
    "--on-error",
    type=click.Choice(["raise", "keep"]),
    default="raise",
    help="With keep, write the model unoptimized if the pass fails or its result is wrong.",
)
@click.option(
    "--external-data/--inline",
    default=None,
    help="Put the weights in a data file, or in the model file.  [default: as in SOURCE]",
)
@click.option("--explain", is_flag=True, help="List the rules that fired, what they left and why, and the operators.")
@click.option(
    "-j", "--jobs", type=click.IntRange(1), metavar="N", help="Processes for a batch.  [default: one a CPU, up to 8]"
)
@click.option("--dask", metavar="ADDRESS", help="Run a batch on the Dask cluster with this scheduler.")
@shared.exporting_metrics
@shared.printing
def command(
    sources: tuple[str, ...],
    target: str | None,
    passes: Sequence[str],
    options: dict[str, Any],
    skip: list[str],
    keep_functions: bool,
    external_data: bool | None,
    explain: bool,
    jobs: int | None,
    dask: str | None,
    as_json: bool,
    quiet: bool,
    **keywords: Any,
) -> None:
    """Optimize the ONNX model SOURCE. Several models, or a folder of them, make a batch."""
    options |= {key: value for key, value in (("skip", skip), ("keep_functions", keep_functions)) if value}
    is_batch = len(sources) > 1 or Path(sources[0]).is_dir() or dask is not None
    with reporting_errors(as_json=as_json) as output, shared.metrics_export(keywords):
        shared.choose_pass(passes)
        keywords["options"] = options
        if is_batch:
            from fnopt.cli.batch import optimize_all

            lines = None if quiet or as_json else output
            items = optimize_all(
                sources, target, dask, lines, not quiet, jobs=jobs, external_data=external_data, **keywords
            )
        else:
            with Progress("Optimizing", wanted=not quiet) as progress:
                path = _target_path(Path(sources[0]), target)
                result = fnopt.optimize(sources[0], progress=progress.step, **keywords)
                with failing_to_write(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                result.save(path, external_data=external_data, progress=progress.writing)
    if is_batch:
        if as_json:
            echo_json({"models": [item.to_dict() for item in items]})
        raise SystemExit(int(any(item.error for item in items)))
    if as_json:
        echo_json(result.report.to_dict())
    elif not quiet:
        click.echo("\n".join([*(tables.explanation(result.report) if explain else ()), *tables.summary(result.report)]))
    elif result.report.verification and not result.report.verification.is_conclusive_pass:
        click.echo(tables.verdict(result.report.verification), err=True)


def _target_path(source: Path, given: str | None) -> Path:
    """Return the file to write, and check it before any work. A new folder must be spelled with a final slash."""
    if given is None:
        return source.parent / f"{source.stem}.opt.onnx"
    target = Path(given)
    if target.is_dir() or names_a_folder(given):
        if target.exists() and not target.is_dir():
            raise fnopt.SaveError(f"{given}: it exists, and is not a folder")
        target /= source.name
        if source.is_file() and target.resolve().exists() and target.resolve().samefile(source):
            raise fnopt.UsageError(f"this would replace {source}; to do that, give -o the file's own name")
    elif not target.parent.is_dir():
        raise fnopt.SaveError(f"{target}: the folder {target.parent} does not exist")
    return target
