"""The options that several commands have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

import fnopt
from fnopt.cli import parsing
from fnopt.paths import names_a_folder
from fnopt.text import printable

_Command = TypeVar("_Command", bound=Callable[..., Any])

PATH = click.Path(readable=False, path_type=Path)
"""A path that click does not check, so that fnopt's own errors describe every bad file alike."""
SPELLED_PATH = click.Path(readable=False)
"""A path as a string, which keeps its final slash."""


class _FileToWrite(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if names_a_folder(value):
            self.fail(f"{printable(str(value))} names a folder: give the name of a file", param, ctx)
        return super().convert(value, param, ctx)


FILE_TO_WRITE = _FileToWrite(readable=False, path_type=Path)


def _all_of(*decorators: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


fixing_shapes = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="NAME:SHAPE",
    callback=parsing.parse_shapes,
    help="Set an input's shape, as in x:1,3,224,224 or x=1x3x224x224. A name, as in x:batch,3, makes a size dynamic.",
)

fixing_dims = click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=SIZE",
    callback=parsing.parse_sizes,
    help="Fix a named dimension in every input that has it.",
)

editing = _all_of(
    fixing_shapes,
    fixing_dims,
    click.option(
        "--outputs",
        multiple=True,
        metavar="NAMES",
        callback=lambda context, option, texts: parsing.parse_names(context, option, texts) or None,
        help="Make these tensors the outputs.",
    ),
    click.option(
        "--start-at",
        multiple=True,
        metavar="NAMES",
        callback=parsing.parse_names,
        help="Make these tensors the inputs.",
    ),
    click.option(
        "--set-input",
        "set_inputs",
        multiple=True,
        metavar="NAME=VALUE",
        callback=parsing.parse_values,
        help="Make an input a constant: a number, a list or an .npy file.",
    ),
    click.option("--drop-unused-inputs", is_flag=True, help="Remove the inputs that nothing reads."),
    click.option(
        "--rename",
        multiple=True,
        metavar="OLD=NEW",
        callback=parsing.parse_renaming,
        help="Rename an input or an output.",
    ),
    click.option("--freeze-defaults", is_flag=True, help="Make constants of the inputs that have a default."),
)


class TakesSeveralShapes(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Lets several shapes follow one --input-shape, as other optimizers do."""
        words: list[str] = []
        for word in args:
            is_another = words[-2:-1] == ["--input-shape"] and parsing.is_named_shape(word)
            words += ["--input-shape", word] if is_another else [word]
        return super().parse_args(ctx, words)


setting_options = click.option(
    "--option",
    "options",
    multiple=True,
    metavar="[PASS.]KEY=VALUE",
    callback=parsing.parse_options,
    help="Set an option of the pass. In a sequence, name the pass.",
)

choosing_the_pass = _all_of(
    click.option(
        "--pass",
        "passes",
        multiple=True,
        metavar="NAMES",
        help="The pass to run, or several to run in turn, as in standard,mine.  [default: $FNOPT_PASS, or standard]",
    ),
    setting_options,
)

jit_level = click.option(
    "--jit-level", type=click.IntRange(0, 2), default=2, help="0 interprets; 1 and 2 use ONNX Runtime.  [default: 2]"
)

targeting = _all_of(
    click.option(
        "--device",
        "devices",
        multiple=True,
        default=["cpu"],
        metavar="KIND[:N]",
        help="Where the model runs.  [default: cpu]",
    ),
    jit_level,
)

giving_inputs = click.option(
    "--inputs",
    "feeds",
    multiple=True,
    type=PATH,
    metavar="PATH",
    help="Real inputs, in an .npz or .npy file or a folder of them.  [default: generated]",
)

setting_the_budget = _all_of(
    click.option(
        "--quality",
        multiple=True,
        metavar="[OUTPUT=]KIND[:FLOOR]",
        help="What a lossy result must keep: classes, features, values, ignore or auto.",
    ),
    click.option("--ignore-padding", is_flag=True, help="Promise that results at masked positions are never read."),
)

loading_operators = click.option(
    "--custom-ops",
    multiple=True,
    type=PATH,
    metavar="LIBRARY",
    help="Load a library of custom operators into ONNX Runtime.",
)

verifying = _all_of(
    giving_inputs,
    loading_operators,
    setting_the_budget,
    click.option("--rtol", type=float, help="The relative tolerance.  [default: by type, 1e-4 for float32]"),
    click.option("--atol", type=float, help="The absolute tolerance.  [default: rtol times the output's scale]"),
    click.option("--strict", is_flag=True, help="Fail if the result cannot be verified."),
)

verify_switch = click.option(
    "--verify/--no-verify", default=True, help="Check that the pass keeps the results.  [default: verify]"
)

cache_switch = click.option("--cache/--no-cache", default=True, help="Use the compilation cache.  [default: cache]")

exporting_metrics = _all_of(
    click.option(
        "--metrics-port",
        metavar="[ADDRESS:]PORT",
        callback=parsing.parse_endpoint,
        help="Serve the metrics while it runs, on loopback unless an address is given.",
    ),
    click.option(
        "--metrics-file", type=SPELLED_PATH, metavar="FILE.prom", help="Add the metrics to the totals in this file."
    ),
    click.option("--push-gateway", metavar="URL", help="Push this user's totals on this machine to a Pushgateway."),
)

json_switch = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")

printing = _all_of(json_switch, click.option("-q", "--quiet", is_flag=True, help="Print only errors and warnings."))


def metrics_export(keywords: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Remove the options of `exporting_metrics` from `keywords`, and return the export that they ask for."""
    endpoint, file, gateway = (keywords.pop(name) for name in ("metrics_port", "metrics_file", "push_gateway"))
    if not (endpoint or file or gateway):
        return contextlib.nullcontext()
    return fnopt.export_metrics(**endpoint, file=file, push_gateway=gateway)


def choose_pass(names: Sequence[str]) -> None:
    if names:
        fnopt.global_registry().load(",".join(names))
