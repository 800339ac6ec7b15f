"""fnopt inspect"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import fnopt
from fnopt.cli import options
from fnopt.cli.tables import size
from fnopt.cli.terminal import echo_json, reporting_errors
from fnopt.text import table

if TYPE_CHECKING:
    from fnopt.jobs.inspection import ModelInfo, TensorInfo

_LONGEST_VALUE, _MOST_DEFAULTS = 100, 10


@click.command("inspect", cls=options.TakesSeveralShapes)
@click.argument("model", type=options.PATH)
@click.option(
    "--tensors",
    is_flag=False,
    flag_value="*",
    metavar="[PATTERN]",
    help="List the tensors with their derived shapes, or those whose name, node or operator matches.",
)
@options.fixing_shapes
@options.fixing_dims
@options.json_switch
def command(model: Path, tensors: str | None, as_json: bool, **keywords: Any) -> None:
    """Describe the ONNX model MODEL: its interface, operators, work and largest weights. No weight is read."""
    with reporting_errors(as_json=as_json):
        info = fnopt.inspect(model, tensors=tensors or False, **keywords)
    if as_json:
        echo_json(info.to_dict())
    else:
        click.echo("\n\n".join(filter(None, map("\n".join, _sections(info, tensors)))))


def _sections(info: ModelInfo, pattern: str | None) -> Iterator[Iterator[str]]:
    facts = {
        "Model": f"{info.source}, {size(info.source_bytes or 0)}",
        "Opsets": ", ".join(f"{domain} {version}" for domain, version in info.opsets.items()),
        "IR version": info.ir_version,
        "Nodes": f"{info.nodes:,}",
        "Weights": f"{info.parameters:,} numbers, {size(info.weight_bytes)}",
    }
    metadata = (
        (key, text[:_LONGEST_VALUE] + "..." * (len(text) > _LONGEST_VALUE)) for key, text in info.metadata.items()
    )
    yield table([*facts.items(), *metadata], left=2)
    for title, tensors in (
        ("Input", info.inputs),
        ("Input with a default", info.defaults[:_MOST_DEFAULTS]),
        ("Output", info.outputs),
    ):
        yield table([(title, "type", "shape"), *map(_row, tensors)] if tensors else [], left=3)
    yield _operators(info)
    weights = [(*_row(each), size(each.bytes or 0)) for each in info.weights]
    yield table([("Largest weights", "type", "shape", "size"), *weights] if weights else [], left=3)
    if info.tensors:
        yield table([("Tensor", "type", "shape", "operator"), *((*_row(t), t.op) for t in info.tensors)], left=4)
    elif pattern:
        yield iter([f"No tensor matches {pattern!r}."])


def _row(tensor: TensorInfo) -> tuple[str, str, str]:
    return tensor.name, tensor.type or "?", "?" if tensor.shape is None else f"[{', '.join(map(str, tensor.shape))}]"


def _operators(info: ModelInfo) -> Iterator[str]:
    rows = [(each.op, each.nodes, each.multiply_adds, each.bytes) for each in info.operators]
    work, traffic = ([row[column] for row in rows] for column in (2, 3))
    rows.append(("All", info.nodes, *(None if None in each else sum(filter(None, each)) for each in (work, traffic))))  # type: ignore[arg-type]
    cells = [(op, n, "?" if adds is None else adds, "?" if read is None else size(read)) for op, n, adds, read in rows]
    yield from table([("Operator", "nodes", "multiply-adds", "read and written"), *cells])
    if None in traffic and (
        dynamic := [dim for each in info.inputs for dim in each.shape or () if isinstance(dim, str)]
    ):
        flag = "--input-shape" if "?" in dynamic else " ".join(f"--dim {name}=N" for name in dict.fromkeys(dynamic))
        yield from table([[f"A ? depends on a dynamic size. Give the sizes with {flag}."]])
