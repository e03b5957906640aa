"""Terminal output. Results go to stdout and everything else to stderr, with a progress bar only on a terminal."""

import json
import logging
import math
import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from srcli.errors import Message, Parameter, SrcliError
from srcli.formatting import escape_control_characters
from srcli.progress import Progress

if TYPE_CHECKING:
    from rich.progress import Progress as ProgressBar

    from srcli.evaluation.tables import Table

NOTE_WIDTH = 100
PACKAGE_LOGGER = logging.getLogger("srcli")


def print_line(line: str = "") -> None:
    """Write `line` to stdout. A pipe receives the exact bytes of a path, and a terminal an escaped form."""
    if sys.stdout.isatty():
        print(escape_control_characters(line), flush=True)
    else:
        sys.stdout.buffer.write(os.fsencode(line) + b"\n")
        sys.stdout.buffer.flush()


def print_json(value: object) -> None:
    """Write `value` to stdout as one line of JSON, with NaN and infinity as null."""
    print_line(json.dumps(_replace_nonfinite(value)))


def print_columns(columns: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> None:
    """Write aligned columns to stdout, never truncated to the terminal's width.

    Args:
        columns: The headings.
        rows: The cells.
        text_column_count: How many leading columns are left-aligned. The others are right-aligned.
    """
    lines = [list(map(escape_control_characters, row)) for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        cells = [
            cell.ljust(width) if index < text_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ]
        print_line("  ".join(cells).rstrip())


def print_tables(*tables: "Table") -> None:
    """Write each of `tables` to stdout, with its title and notes."""
    for index, table in enumerate(tables):
        if index:
            print_line()
        print_line(escape_control_characters(table.title))
        print_line()
        print_columns(table.columns, table.rows)
        for note in map(_format_message, table.notes):
            for line in ("", *textwrap.wrap(note, NOTE_WIDTH, break_on_hyphens=False, break_long_words=False)):
                print_line(line)


def print_message(message: str) -> None:
    """Write `message` to stderr, with the parameters that it names spelled as flags."""
    print(_format_message(message), file=sys.stderr, flush=True)


def print_error(error: SrcliError | str) -> None:
    """Write `error` to stderr after the program's name."""
    print_message("srcli: " + (error if isinstance(error, str) else error.message))


def _format_message(message: str) -> str:
    return escape_control_characters(Message(message).render(Parameter.format_flags))


def _replace_nonfinite(value: Any) -> object:
    if isinstance(value, dict):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_nonfinite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Console(logging.Handler):
    """The output of one command: a progress bar, with messages and log records above it.

    Attributes:
        as_json: Print results as JSON.
        quiet: Show no messages and no progress bar.
        verbose: Show the log records.
    """

    def __init__(self, *, as_json: bool, quiet: bool, verbose: bool) -> None:
        super().__init__()
        self.as_json, self.quiet, self.verbose = as_json, quiet, verbose
        self._reported_errors: set[str] = set()
        self._bar: ProgressBar | None = None
        self._previous_level = PACKAGE_LOGGER.level

    def __enter__(self) -> Self:
        if self.verbose:
            PACKAGE_LOGGER.addHandler(self)
            PACKAGE_LOGGER.setLevel(logging.INFO)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_bar()
        PACKAGE_LOGGER.removeHandler(self)
        PACKAGE_LOGGER.setLevel(self._previous_level)

    def emit(self, record: logging.LogRecord) -> None:
        """Show the log `record`, with credentials redacted."""
        print_message(record.getMessage())

    def show_progress(self, progress: Progress) -> None:
        """Show the error or message of `progress`, or else update the progress bar. A repeated error is shown once."""
        if error := progress.error:
            if str(error) not in self._reported_errors:
                self._reported_errors.add(str(error))
                print_error("skipped " + error.message)
        elif progress.message:
            self.show_message(progress.message)
        elif not (self.quiet or progress.record) and sys.stderr.isatty():
            self._update_bar(progress)

    def show_message(self, message: str) -> None:
        """Write `message` to stderr, unless `quiet` is set."""
        if not self.quiet:
            print_message(message)

    def show_result(self, record: object, path: str) -> None:
        """Remove the progress bar, then print `record` if `as_json` is set, and otherwise `path`."""
        self.stop_bar()
        if self.as_json:
            print_json(record)
        else:
            print_line(path)

    def stop_bar(self) -> None:
        """Remove the progress bar, if one is shown."""
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _update_bar(self, progress: Progress) -> None:
        description = escape_control_characters(progress.task)
        if not self._bar or not progress.done:
            from srcli.cli.progress_bar import start_bar

            self.stop_bar()
            self._bar = start_bar(description, progress.total, progress.unit)
        self._bar.update(self._bar.task_ids[0], description=description, completed=progress.done)
