"""The progress bar. It is a separate module so that rich is imported only when stderr is a terminal."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from srcli.formatting import format_quantity


class RateColumn(ProgressColumn):
    """Shows the throughput of a task, such as `1.2 Mpx/s`."""

    def render(self, task: Task) -> Text:
        """Return the throughput of `task`, or empty text if it has no unit or no measurement yet."""
        unit = task.fields["unit"]
        return Text(f"{format_quantity(task.speed, unit)}/s" if task.speed and unit else "")


def start_bar(task: str, total: float | None, unit: str) -> Progress:
    """Start and return a bar on stderr, labeled `task`, that counts up to `total` of `unit`."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        RateColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        refresh_per_second=4,
        # If a piped stdout were redirected, results would go to the bar's stream instead of the pipe.
        redirect_stdout=sys.stdout.isatty(),
    )
    progress.add_task(task, total=total, unit=unit)
    progress.start()
    return progress
