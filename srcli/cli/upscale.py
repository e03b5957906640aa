"""The command line of `srcli upscale`."""

from pathlib import Path

import srcli
from srcli.cli.commands import Arguments
from srcli.cli.console import Console, print_error, print_json, print_line, print_message
from srcli.cli.stdio import StandardStreams
from srcli.formatting import format_quantity
from srcli.progress import Progress, Record
from srcli.runtime.distributed import is_main_process

STREAM_HELP = "Use '-' as INPUT or --files-from to read stdin, and as --output to write the image to stdout."


def run_upscale(arguments: Arguments, console: Console) -> None:
    """Call `srcli.upscale` with `arguments`, and print each output on `console` as it is finished."""
    console.quiet |= not is_main_process()
    estimates: list[Record] = []

    def show_progress(progress: Progress) -> None:
        if progress.error:
            print_error(progress.error)
        elif record := progress.record:
            show_output(record)
        else:
            console.show_progress(progress)

    def show_output(record: Record) -> None:
        if is_estimate := "estimated_bytes" in record:
            estimates.append(record)
        if console.as_json:
            print_json(record)
        elif is_estimate:
            shape = "{width} x {height}, {bands} x {dtype}".format(**record)
            print_line(f"{record['output']}  {shape}, about {format_quantity(record['estimated_bytes'], 'B')}")
        elif streams.writes_image:
            streams.write_image(Path(record["output"]))
        else:
            print_line(record["output"])

    inputs, output, files_from = arguments.pop("input", []), arguments.pop("output", None), arguments.get("files_from")
    with StandardStreams(inputs, output, files_from, console.as_json) as streams:
        arguments["files_from"] = streams.files_from
        try:
            srcli.upscale(streams.inputs, streams.output, **arguments, distributed=True, progress=show_progress)
        finally:
            if estimates:
                _print_disk_usage(estimates)


def _print_disk_usage(estimates: list[Record]) -> None:
    from srcli.raster.writers.output import get_free_bytes

    required = format_quantity(sum(record["estimated_bytes"] for record in estimates), "B")
    free = format_quantity(get_free_bytes(Path(estimates[0]["output"])), "B")
    print_message(f"{len(estimates)} to write, needing about {required} of disk; {free} are free")
