"""The `srcli` command. Each subcommand parses its options, calls one public function, and prints the result."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

import srcli
from srcli.cli.commands import Arguments, build_command
from srcli.cli.console import Console, print_error, print_line
from srcli.cli.evaluation import run_check, run_eval
from srcli.cli.models import run_export, run_models
from srcli.cli.training import run_curves, run_prepare, run_train
from srcli.cli.upscale import STREAM_HELP, run_upscale
from srcli.errors import SrcliError, format_os_error

COMMANDS: dict[str, tuple[Callable[..., Any], Callable[[Arguments, Console], None]]] = {
    "upscale": (srcli.upscale, run_upscale),
    "check": (srcli.check, run_check),
    "models": (srcli.list_models, run_models),
    "export": (srcli.export, run_export),
    "prepare": (srcli.prepare, run_prepare),
    "train": (srcli.train, run_train),
    "curves": (srcli.curves, run_curves),
    "eval": (srcli.evaluate, run_eval),
}
"""For each command, the function that declares its options and the handler that calls that function."""


def build_app(arguments: Sequence[str]) -> typer.Typer:
    """Return the application for the command line `arguments`. Only a command that they name gets its options."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_declare_global_options)
    for name, (function, handler) in COMMANDS.items():
        command = build_command(function, handler) if name in arguments else lambda: None
        summary = (function.__doc__ or "").partition("\n")[0]
        app.command(name, help=summary, epilog=STREAM_HELP if name == "upscale" else None)(command)
    return app


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print_line(f"srcli {srcli.__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Super-resolution for aerial and satellite imagery."""


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    # Importing torch creates a million long-lived objects. Scanning them repeatedly would take 0.3 s.
    gc.set_threshold(200_000)
    # Schedulers end a job with SIGTERM, which must leave it resumable, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        build_app(sys.argv[1:])(prog_name="srcli")
    except SrcliError as error:
        print_error(error)
        sys.exit(error.exit_status)
    except OSError as error:
        print_error(format_os_error(error))
        sys.exit(1)


def run_program() -> None:
    """Run `main` as the whole process, and skip the interpreter's teardown, which takes 0.3 s with torch loaded."""
    status = 1

    def exit_process() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    # Handlers run in reverse order, so this one follows those that libraries register while the command runs.
    atexit.register(exit_process)
    try:
        main()
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        raise
