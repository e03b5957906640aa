"""The command line of `srcli models` and `srcli export`."""

from itertools import groupby
from operator import itemgetter

import srcli
from srcli.cli.commands import Arguments
from srcli.cli.console import Console, print_columns, print_json, print_line
from srcli.formatting import format_quantity
from srcli.models.card import SCALES
from srcli.progress import Record

COLUMNS = ("Model", "Status", "Scales", "Network", "Trained for", "Parameters")


def run_models(arguments: Arguments, console: Console) -> None:
    """Call `srcli.list_models` with `arguments`, and print one row per model on `console`."""
    records = srcli.list_models(**arguments)
    if console.as_json:
        print_json(records)
        return
    rows = [_format_row(list(group)) for _, group in groupby(records, itemgetter("name"))]
    print_columns(COLUMNS, rows, text_column_count=len(COLUMNS))
    print_line()
    print_line("Trainable networks ship no weights: `srcli train --model NAME` trains them.")


def run_export(arguments: Arguments, console: Console) -> None:
    """Call `srcli.export` with `arguments`, and print the ONNX file on `console`."""
    record = srcli.export(**arguments)
    console.show_result(record, record["output"])


def _format_row(records: list[Record]) -> tuple[str, ...]:
    """Return the table row for the `records` of one model at each of its scales."""
    first = records[0]
    if not first["ready"]:
        return first["name"], "trainable", " ".join(f"x{scale}" for scale in SCALES), first["architecture"], "", ""
    scales = "any" if first["takes_guides"] else " ".join(f"x{record['scale']}" for record in records)
    sizes = " / ".join(format_quantity(record["parameters"], "") for record in records if record["parameters"])
    status = "default" if first["default"] else "ready"
    return first["name"], status, scales, first["architecture"], first["degradation"], sizes
