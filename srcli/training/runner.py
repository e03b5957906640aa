"""Runs training: reports progress, checkpoints on a signal, and restores the process's state afterwards."""

import math
import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from types import FrameType

import torch

from srcli.errors import Parameter, SrcliError
from srcli.progress import Record, Reporter
from srcli.runtime.devices import get_precision_name
from srcli.training.config import TrainOptions
from srcli.training.setup import resume_run, start_run
from srcli.training.trainer import Hardware, Trainer, fork_random_state


def run_training(
    options: TrainOptions, command: str, output: Path | None, resume: bool, hardware: Hardware, reporter: Reporter
) -> Record:
    """Train a model to the end of its schedule.

    Args:
        options: The options that the user gave.
        command: The command line to record in the model card.
        output: The run directory, or None for runs/NAME-xSCALE.
        resume: Whether to continue the run in that directory.
        hardware: The device, precision and ranks.
        reporter: Receives progress and messages.

    Returns:
        The record that `srcli train --json` prints.

    Raises:
        SrcliError: The options or data are unusable, or training diverged.
        KeyboardInterrupt: SIGINT or SIGTERM arrived. A checkpoint has been saved.
    """
    is_main_process, device = hardware.ranks.is_main_process, hardware.device
    with fork_random_state(device), torch.enable_grad(), _use_device(device):
        reporter.start_task("Reading the images", None, "")
        trainer = (resume_run if resume else start_run)(options, command, output, hardware, reporter)
        config, state, directory = trainer.config, trainer.state, trainer.directory
        with directory.acquire_lock() if is_main_process else nullcontext(), _defer_signals() as was_signaled:
            if is_main_process:
                directory.write_config(config)
            pairs = "real pairs" if config.coarse else f"{config.degradation} degradation"
            reporter.log_message(
                f"Training {config.name} x{config.scale} on {device} in {get_precision_name(hardware.precision)}: "
                f"{config.recipe} recipe, {pairs}, {config.batch} patches of {config.patch}. "
                "Validation scores the network alone."
            )
            _train_with_progress(trainer, was_signaled, reporter)
            if trainer.progress < 1:
                model_flags = ["--model", config.architecture] * config.is_custom_module
                resume_command = shlex.join(["srcli", "train", "--resume", "-o", str(directory.path), *model_flags])
                reporter.log_message(f"Stopped. Continue with: {resume_command}")
                raise KeyboardInterrupt
    return {
        "output": str(directory.path),
        "weights": str(directory.best_weights),
        "model": config.name,
        "scale": config.scale,
        "steps": state.step,
        "seconds": state.seconds,
        "psnr": state.best_psnr,
        "bicubic_psnr": state.validations[-1].bicubic_psnr,
        "scored": "network",
        "alignment": config.alignment,
        "rank": hardware.ranks.index,
    }


def _train_with_progress(trainer: Trainer, should_stop: Callable[[], bool], reporter: Reporter) -> None:
    logged_count, score = len(trainer.state.log), ""
    reporter.start_task("Starting", 1, "")
    with closing(trainer.run(should_stop)) as states:
        for state in states:
            status = f"step {state.step}" + (f"  loss {state.loss:.4f}" if state.loss > 0 else "")
            for row in state.log[logged_count:]:
                is_validated = not math.isnan(row.psnr)
                if is_validated:
                    score = f"  PSNR {row.psnr:.2f} dB ({row.psnr - row.bicubic_psnr:+.2f} on bicubic)"
                reporter.log_message(f"{min(1, trainer.progress):4.0%}  {status}{score * is_validated}")
            reporter.update(status + score, trainer.progress)
            logged_count = len(state.log)


@contextmanager
def _use_device(device: torch.device) -> Iterator[None]:
    """Make `device` current, as graph capture and NCCL require, and explain out-of-memory errors."""
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    except torch.OutOfMemoryError as error:
        raise SrcliError(
            f"{device} ran out of memory; lower ", Parameter("batch"), " or ", Parameter("patch")
        ) from error


@contextmanager
def _defer_signals() -> Iterator[Callable[[], bool]]:
    """Delay SIGINT and SIGTERM until the block ends, and yield a function that says whether one has arrived.

    The current step finishes, so its checkpoint is exact. A second SIGINT interrupts at once. A second SIGTERM does
    not, because a rank receives one from Slurm and another from torchrun.
    """
    received: dict[int, FrameType | None] = {}

    def record_signal(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received[number] = frame

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): signal.signal(number, record_signal) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in received.items():
            if callable(handler := handlers[number]):
                handler(number, frame)
