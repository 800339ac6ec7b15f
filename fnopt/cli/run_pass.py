"""fnopt run-pass"""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

import fnopt
from fnopt.cli import options as shared
from fnopt.cli import parsing
from fnopt.cli.terminal import echo_json, reporting_errors
from fnopt.text import printable

_STANDARD_STREAM = "-"
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command("run-pass")
@click.argument("name")
@click.argument("model", default=_STANDARD_STREAM)
@click.option(
    "-o",
    "--output",
    "target",
    metavar="FILE",
    help="The file to write, as text if it ends in .onnxtxt.  [default: standard output]",
)
@click.option(
    "--text/--binary", "as_text", default=None, help="What goes to standard output.  [default: as MODEL is written]"
)
@click.option("--diff", is_flag=True, help="Print what the pass changed, rather than the model.")
@click.option("--cpus", type=int, default=0, metavar="N", help="Tell the pass of this many CPUs.")
@click.option("--gpus", type=int, default=0, metavar="N", help="Tell the pass of this many GPUs, which need not exist.")
@shared.jit_level
@shared.setting_options
@shared.giving_inputs
@shared.setting_the_budget
@click.option("--rule", "rules", multiple=True, callback=parsing.parse_names, help="Apply only this rule.")
@click.option("--control-ret", "control_rets", multiple=True, metavar="NODE", help="A node that must survive.")
@shared.json_switch
def command(
    name: str,
    model: str,
    target: str | None,
    as_text: bool | None,
    diff: bool,
    cpus: int,
    gpus: int,
    jit_level: int,
    options: dict[str, Any],
    rules: list[str],
    as_json: bool,
    **keywords: Any,
) -> None:
    """Run the pass NAME alone on MODEL, with no verification and no cache.

    MODEL is binary or ONNX text. It is read from standard input if it is - or left out.
    """
    from fnopt.jobs.pass_runner import changes, is_written_as_text

    prints_model = target == _STANDARD_STREAM or not (target or diff or as_json)
    if prints_model and (diff or as_json):
        raise click.UsageError("with --diff or --json, standard output has no room for the model")
    if as_text is not None and not prints_model:
        raise click.UsageError("--text and --binary are for standard output; a file is text if it ends in .onnxtxt")
    is_terminal = sys.stdout.isatty()
    with tempfile.TemporaryDirectory() as folder:
        with reporting_errors(as_json=as_json):
            source = sys.stdin.buffer.read() if model == _STANDARD_STREAM else model
            runner = fnopt.PassRunner().add_cpus(cpus).add_gpus(gpus).set_jit_level(jit_level)
            options |= {"only": rules} if rules else {}
            result = runner.result(name, source, options=options, **keywords)
            lines = changes(source, result.model) if diff else []
            if prints_model:
                as_text = is_written_as_text(source) if as_text is None else as_text
                if is_terminal and not as_text:
                    raise fnopt.UsageError("a binary model is not for a terminal: give -o FILE, --text or --diff")
                path = result.save(Path(folder, "model.onnxtxt" if as_text else "model.onnx"), external_data=False).path
            elif target:
                result.save(target)
        if as_json:
            echo_json(result.report.to_dict() | ({"diff": lines} if diff else {}))
        elif prints_model and is_terminal:
            click.echo("\n".join(map(printable, path.read_text(encoding="utf-8").splitlines())))
        elif prints_model:
            with path.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
        else:
            for line in lines:
                click.secho(printable(line), fg=_COLOURS.get(line[0]))
