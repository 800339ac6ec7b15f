"""The `fnopt` command: a module for each subcommand, which only parses and prints."""

import click

from fnopt.cli import optimize, run, verify
from fnopt.cli.process import own_the_process


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fnopt", prog_name="fnopt")
def main() -> None:
    """Optimize ONNX models."""


main.add_command(optimize.command)
main.add_command(run.command)
main.add_command(verify.command)


def console_script() -> None:
    with own_the_process():
        main(prog_name="fnopt")
