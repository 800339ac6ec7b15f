"""fnopt cache"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import click

import fnopt
from fnopt.cli import options, tables
from fnopt.cli.terminal import echo_json, reporting_errors
from fnopt.text import printable


@click.group("cache")
def command() -> None:
    """Inspect or empty the compilation cache. Only files that it wrote are removed."""


@command.command()
@options.json_switch
def info(as_json: bool) -> None:
    """Show where the cache is, and how full."""
    with _local_cache(as_json) as cache:
        usage = cache.usage()
    if as_json:
        echo_json({"folder": str(cache.folder), **vars(usage), "capacity": cache.capacity})
    else:
        fullness = f"{tables.size(usage.bytes)} of {tables.size(cache.capacity)}"
        click.echo(printable(f"{cache.folder}: {_entries(usage.entries)}, {fullness}."))


@command.command()
@click.option("--size", metavar="SIZE", help="What may stay, as in 500MB.  [default: $FNOPT_CACHE_SIZE, or 8GiB]")
@options.json_switch
def prune(size: str | None, as_json: bool) -> None:
    """Remove the least recently used entries down to a size, and what killed processes left."""
    _remove(size, as_json)


@command.command()
@options.json_switch
def clear(as_json: bool) -> None:
    """Remove all entries."""
    _remove("0", as_json)


def _remove(size: str | None, as_json: bool) -> None:
    from fnopt.options import parse_size

    with _local_cache(as_json) as cache:
        removed = cache.prune(None if size is None else parse_size(size, "--size"))
    if as_json:
        echo_json({"removed": vars(removed)})
    else:
        click.echo(f"Removed {_entries(removed.entries)}, {tables.size(removed.bytes)}.")


@contextlib.contextmanager
def _local_cache(as_json: bool) -> Iterator[fnopt.DiskCache]:
    with reporting_errors(as_json=as_json):
        cache = fnopt.get_cache_factory()()
        if not isinstance(cache, fnopt.DiskCache):
            raise fnopt.UsageError(f"the cache is a {type(cache).__name__}, which has no folder for this to work on")
        try:
            yield cache
        except OSError as error:
            raise fnopt.Error(f"{cache.folder}: {error.strerror}") from error


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"
