"""Parsing the shapes, sizes and options that people type."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

_DIM = r"(?:-1|\d+|\?|[A-Za-z_]\w*)"
_BETWEEN_DIMS = r"(?:\s*,\s*|(?<=[\d?])[xX\u00d7*])"
_DIMS = rf"{_DIM}(?:{_BETWEEN_DIMS}{_DIM})*"
_SHAPE = rf"(?:\[\s*(?:{_DIMS})?\s*\]|\(\s*(?:{_DIMS},?)?\s*\)|{_DIMS})"
_NAMED_SHAPE = rf"(.+?)\s*(?:[:=]\s*|(?=\[))({_SHAPE})(?:[\s;,]+|\Z)"
_BARE_SHAPE = rf"(?=.*\d){_SHAPE}"

Shape = list[int | str | None]


def parse_shapes(_context: click.Context, _option: click.Parameter, texts: Iterable[str]) -> dict[str, Shape]:
    """Parse `x:1,3,224,224`, `x=1x3x224x224`, `input:0:[1,3]`, several of those, or a shape with no name."""
    shapes: dict[str, Shape] = {}
    for text in map(str.strip, texts):
        found = [("", text)] if re.fullmatch(_BARE_SHAPE, text) else _named_shapes(text)
        if not found:
            raise click.BadParameter(f"{text!r} is not a shape: write NAME:1,3,224,224 or NAME=1x3x224x224")
        for name, shape in found:
            dims = [_dim(dim) for dim in re.findall(r"-1|\d+|\?|(?<![\d?])[A-Za-z_]\w*", shape)]
            if shapes.setdefault(name, dims) != dims:
                raise click.BadParameter(f"{name!r} is given two shapes")
    return shapes


def is_named_shape(text: str) -> bool:
    return not text.startswith("-") and bool(_named_shapes(text))


def parse_sizes(context: click.Context, option: click.Parameter, texts: Iterable[str]) -> dict[str, int]:
    """Parse `batch=1` or `batch:1`, alone or with commas between."""
    sizes = {}
    for text in texts:
        for entry in re.split(r"(?<=\d)[,;]\s*(?=[^,;]*[:=])", text.strip()):
            if not (match := re.fullmatch(r"(.+?)\s*[:=]\s*(\d+)", entry)):
                raise click.BadParameter(f"{entry!r} is not NAME=SIZE")
            sizes[match[1]] = int(match[2])
    return sizes


def parse_options(_context: click.Context, _option: click.Parameter, texts: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE`. A value that is JSON, such as `3` or `[1, 2]`, is read as that, and any other as a string."""
    options = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{text!r} is not KEY=VALUE")
        try:
            options[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            options[key] = value
    return options


def parse_values(context: click.Context, option: click.Parameter, texts: Iterable[str]) -> dict[str, Any]:
    """Parse `NAME=VALUE`, where the value is an .npy file, JSON, numbers with commas between, or else a string."""
    values = parse_options(context, option, texts)
    for name, text in values.items():
        if isinstance(text, str) and text.lower().endswith((".npy", ".npz")):
            values[name] = Path(text)
        elif isinstance(text, str):
            with contextlib.suppress(ValueError):  # JSON lacks such numbers as .5 and inf.
                numbers = [int(each) if each.strip(" +-").isdecimal() else float(each) for each in text.split(",")]
                values[name] = numbers if "," in text else numbers[0]
    return values


def parse_renaming(_context: click.Context, _option: click.Parameter, texts: Iterable[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for text in texts:
        old, _, new = text.rpartition("=")
        if not (old and new):
            raise click.BadParameter(f"{text!r} is not OLD=NEW")
        if names.setdefault(old, new) != new:
            raise click.BadParameter(f"{old!r} is given two new names")
    return names


def parse_names(_context: click.Context, _option: click.Parameter, texts: Iterable[str]) -> list[str]:
    """Parse names with commas between. A comma within a name is written `\\,`."""
    return [name.strip().replace("\\,", ",") for text in texts for name in re.split(r"(?<!\\),", text)]


def parse_endpoint(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, Any]:
    """Parse `9400`, `0.0.0.0:9400` or `[::1]:9400` into the keywords of `export_metrics`."""
    if text is None:
        return {}
    address, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise click.BadParameter(f"{text!r} is not PORT or ADDRESS:PORT")
    return {"port": int(port)} | ({"address": address.strip("[]")} if address else {})


def _named_shapes(text: str) -> list[tuple[str, str]]:
    matches = list(re.finditer(_NAMED_SHAPE, text))
    return [(match[1], match[2]) for match in matches] if matches and matches[-1].end() == len(text) else []


def _dim(text: str) -> int | str | None:
    return None if text in ("-1", "?", "None") else int(text) if text.isdecimal() else text
