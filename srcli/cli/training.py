"""The command line of `srcli prepare`, `srcli train` and `srcli curves`."""

import shlex
import sys

import srcli
from srcli.cli.commands import Arguments
from srcli.cli.console import Console
from srcli.runtime.allocator import keep_freed_memory


def run_prepare(arguments: Arguments, console: Console) -> None:
    """Call `srcli.prepare` with `arguments`, and print the output directory on `console`."""
    record = srcli.prepare(**arguments, progress=console.show_progress)
    scales = ", ".join(f"x{scale}" for scale in record["scales"])
    counts = f"{record['training_images']} training and {record['validation_images']} validation images"
    console.show_message(f"{counts} at {scales}")
    console.show_result(record, record["output"])


def run_train(arguments: Arguments, console: Console) -> None:
    """Call `srcli.train` with `arguments`, and print the weights file on the `console` of rank 0."""
    keep_freed_memory()
    command = shlex.join(["srcli", *sys.argv[1:]])
    record = srcli.train(**arguments, distributed=True, command=command, progress=console.show_progress)
    if record["rank"] == 0:
        console.show_result(record, record["weights"])


def run_curves(arguments: Arguments, console: Console) -> None:
    """Call `srcli.curves` with `arguments`, and print the SVG file on `console`."""
    record = srcli.curves(**arguments)
    console.show_result(record, record["output"])
