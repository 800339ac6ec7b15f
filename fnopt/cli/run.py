"""fnopt run"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import fnopt
from fnopt.cli import options, tables
from fnopt.cli.terminal import Progress, echo_json, reporting_errors
from fnopt.text import table

_MOST_PROFILE_ROWS = 25


@click.command("run")
@click.argument("model", type=options.PATH)
@click.option(
    "-i",
    "--inputs",
    multiple=True,
    metavar="[NAME=]FILE",
    help="An .npz file of inputs, or an .npy file for one.  [default: generated]",
)
@click.option("-o", "--output", type=options.FILE_TO_WRITE, metavar="FILE.npz", help="Save the outputs.")
@options.fixing_shapes
@options.targeting
@options.choosing_the_pass
@click.option("--threads", type=int, metavar="N", help="How many threads compute at once.  [default: one a core]")
@click.option("--runtime", default="onnxruntime", metavar="NAME", help="An installed runtime, or auto for the fastest.")
@options.loading_operators
@options.verify_switch
@options.cache_switch
@click.option("--placement", is_flag=True, help="List the nodes that the runtime does not run, and why.")
@click.option("--profile", is_flag=True, help="List the slowest operators and nodes.")
@click.option("--trace", type=options.FILE_TO_WRITE, metavar="FILE.json", help="Save the profile as a Chrome trace.")
@options.exporting_metrics
@options.printing
def command(
    model: Path,
    inputs: Sequence[str],
    output: Path | None,
    passes: Sequence[str],
    placement: bool,
    profile: bool,
    trace: Path | None,
    as_json: bool,
    quiet: bool,
    **keywords: Any,
) -> None:
    """Compile the ONNX model MODEL, and run it once."""
    from fnopt.jobs import run_files

    with reporting_errors(as_json=as_json), options.metrics_export(keywords), Progress("Compiling", wanted=not quiet):
        options.choose_pass(passes)
        for path in filter(None, (output, trace)):
            if path.exists() and model.exists() and path.samefile(model):
                raise fnopt.UsageError(f"{path} is the model, and would be replaced")
        given, by_node = _read_inputs(inputs), profile or trace is not None
        executable = fnopt.compile(model, feeds=given, **keywords)
        feed = run_files.accepted_feed(executable, realistic=by_node) if given is None else given
        timed = executable.profile_nodes(feed) if by_node else executable.profile(feed)
        seconds = timed.seconds
        arrays = run_files.named_arrays(executable, timed.outputs)
        if output:
            run_files.save_arrays(output, arrays)
        if trace:
            run_files.save_atomically(trace, timed.save_trace)
    outputs = [{"name": name, "dtype": array.dtype.name, "shape": list(array.shape)} for name, array in arrays.items()]
    if as_json:
        report = {"outputs": outputs, "seconds": seconds, "inputs": "given" if inputs else "generated"}
        report |= {"placement": list(map(dataclasses.asdict, executable.placement))}
        report |= {"cache_notes": executable.report.cache_notes}
        report |= {"profile": list(map(dataclasses.asdict, timed.events))} if profile else {}
        echo_json(report)
    elif not quiet:
        runtime, trials = executable.report.runtime, executable.report.runtime_trials
        elsewhere = [(p.node, p.op, p.where, p.reason) for p in executable.placement if p.where != runtime]
        rows = [("Node", "operator", "runs in", "because"), *elsewhere]
        sections = ["\n".join(table(rows))] if placement and elsewhere else []
        timings = [(t.name, t.precision or "-", t.problem or f"{(t.seconds or 0) * 1e3:.3f} ms") for t in trials]
        sections += ["\n".join(table([("Runtime", "precision", "time"), *timings], left=3))] if trials else []
        sections += [timed.operator_table(_MOST_PROFILE_ROWS), timed.table(_MOST_PROFILE_ROWS)] if profile else []
        sections.append("\n".join(table([("Output", "type", "shape"), *(tuple(each.values()) for each in outputs)])))
        places = ", ".join(
            f"{count:,} in {where}" for where, count in Counter(p.where for p in executable.placement).items()
        )
        click.echo("\n\n".join(sections))
        for line in tables.cache_notes(executable.report.cache_notes):
            click.echo(line)
        origin = "the given inputs" if inputs else "generated inputs"
        origin += (
            f", at {tables.shapes(shapes)}" if by_node and (shapes := run_files.shapes_of(executable, feed)) else ""
        )
        click.echo(f"Ran in {seconds * 1e3:.2f} ms on {origin}. Nodes: {places or 'none'}.")


def _read_inputs(arguments: Sequence[str]) -> dict[str, Any] | None:
    from fnopt.runtime.archives import read_arrays

    feed: dict[str, Any] = {}
    for argument in arguments:
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        arrays = read_arrays(Path(path))
        for key, array in arrays.items() if isinstance(arrays, dict) else [("", arrays)]:
            if feed.setdefault(key or name, array) is not array:
                raise fnopt.UsageError(f"the input {key or name!r} is given twice; write NAME=FILE.npy for each input")
    return feed if arguments else None
