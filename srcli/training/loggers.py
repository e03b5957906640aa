"""A run's logs: log.csv, loss and validation curves, sample crops, and TensorBoard events."""

import csv
import io
import math
from dataclasses import asdict, fields
from importlib.util import find_spec
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from srcli.evaluation.charts import Chart, Series, render_charts
from srcli.storage import write_atomically, write_text
from srcli.training.config import LogRow, TrainState


def draw_curves(runs: dict[str, TrainState]) -> str:
    """Return an SVG chart of `runs`, keyed by label. Runs with the same validation data share one bicubic line."""
    losses = [Series(name, [(row.step, row.loss) for row in run.log]) for name, run in runs.items()]
    validated = {name: run.validations for name, run in runs.items() if run.validations}
    scores = [Series(name, [(row.step, row.psnr) for row in rows]) for name, rows in validated.items()]
    steps = [row.step for rows in validated.values() for row in rows]
    baselines = {round(rows[-1].bicubic_psnr, 3): name for name, rows in validated.items()}
    for psnr, name in baselines.items():
        label = "bicubic" if len(baselines) == 1 else f"bicubic, on the pairs of {name}"
        scores.append(Series(label, [(min(steps), psnr), (max(steps), psnr)]))
    charts = Chart("Step", "Training loss", losses), Chart("Step", "Validation PSNR, network alone (dB)", scores)
    return render_charts(*(chart for chart in charts if chart.series))


TENSORBOARD_TAGS = {
    "loss": "training/loss",
    "rate": "training/rate",
    "psnr": "validation/psnr_network_alone",
    "bicubic_psnr": "validation/psnr_bicubic",
}


class TrainLogger:
    """Writes a run's logs, and TensorBoard events if TensorBoard is installed.

    Args:
        directory: The run directory.
        title: The run's label in curves.svg.
        first_step: The first step to be logged.
    """

    def __init__(self, directory: Path, title: str, first_step: int) -> None:
        self._directory, self._title, self._summary_writer = directory, title, None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            # Discard the events that a killed run logged after its last checkpoint.
            self._summary_writer = SummaryWriter(str(directory / "tensorboard"), purge_step=first_step)

    def write_logs(self, state: TrainState, samples: Tensor | None = None) -> None:
        """Write the logs after a row was appended to `state.log`, with the preview image `samples` if given."""
        text, row = io.StringIO(), state.log[-1]
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(column.name for column in fields(LogRow))
        writer.writerows([f"{value:.7g}" for value in asdict(row).values()] for row in state.log)
        write_text(self._directory / "log.csv", text.getvalue())
        write_text(self._directory / "curves.svg", draw_curves({self._title: state}))
        image = None if samples is None else (samples.cpu().clamp(0, 1) * 255).round().to(torch.uint8)
        if image is not None:
            with write_atomically(self._directory / "samples" / f"{row.step:07}.png") as temporary_path:
                Image.fromarray(image.permute(1, 2, 0).numpy()).save(temporary_path, "PNG")
        if self._summary_writer:
            for name, tag in TENSORBOARD_TAGS.items():
                if not math.isnan(value := getattr(row, name)):
                    self._summary_writer.add_scalar(tag, value, row.step)
            if image is not None:
                self._summary_writer.add_image("validation/samples", image, row.step)
            self._summary_writer.flush()

    def close(self) -> None:
        """Flush and close the TensorBoard writer."""
        if self._summary_writer:
            self._summary_writer.close()
