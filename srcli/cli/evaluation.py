"""The command line of `srcli check` and `srcli eval`."""

import srcli
from srcli.cli.commands import Arguments
from srcli.cli.console import Console, print_json, print_tables


def run_check(arguments: Arguments, console: Console) -> None:
    """Call `srcli.check` with `arguments`, and print the comparison on `console`."""
    record = srcli.check(**arguments, progress=console.show_progress)
    console.stop_bar()

    from srcli.evaluation.report import build_band_tables, build_check_table

    if console.as_json:
        print_json(record)
    else:
        print_tables(*build_band_tables(record), build_check_table(record))


def run_eval(arguments: Arguments, console: Console) -> None:
    """Call `srcli.evaluate` with `arguments`, and print the scores on `console`."""
    rows = srcli.evaluate(**arguments, progress=console.show_progress)
    console.stop_bar()

    from srcli.evaluation.guided import build_guided_table
    from srcli.evaluation.probav import build_probav_table
    from srcli.evaluation.tables import build_breakdown_tables, build_evaluation_table

    if console.as_json:
        print_json(rows)
    elif "cpsnr" in rows[0]:
        print_tables(build_probav_table(rows))
    elif "ratio" in rows[0]:
        print_tables(build_guided_table(rows))
    else:
        print_tables(build_evaluation_table(rows), *build_breakdown_tables(rows))
