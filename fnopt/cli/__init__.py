"""The `fnopt` command: a module for each subcommand, which only parses and prints."""

import io
import sys

import click

from fnopt.cli import cache, compare, inspect, optimize, plugins, run, run_pass, verify
from fnopt.process import own_the_process, unwinding_on_termination


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fnopt", prog_name="fnopt")
def main() -> None:
    """Optimize ONNX models."""


for module in (inspect, optimize, run, verify, run_pass, compare, plugins, cache):
    main.add_command(module.command)


def console_script() -> None:
    own_the_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    with unwinding_on_termination():
        main(prog_name="fnopt")
