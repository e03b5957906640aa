"""The training loop: schedule, validation, checkpoints, seeding, and recovery from divergence."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from srcli.data.batch_random import BatchRandom
from srcli.errors import Parameter, SrcliError
from srcli.models.card import ModelCard
from srcli.models.loading import build_network, save_network
from srcli.progress import Reporter
from srcli.runtime.distributed import Ranks
from srcli.storage import derive_seed
from srcli.training.checkpoint import RunDirectory
from srcli.training.config import LogRow, TrainConfig, TrainState, get_width
from srcli.training.datamodule import DataModule
from srcli.training.finetuning import find_pretrained_model, load_pretrained
from srcli.training.loggers import TrainLogger
from srcli.training.recipes import RECIPES
from srcli.training.step import TrainStep

ACCELERATOR_TYPES = ("cuda", "mps")
_GENERATOR_LOCK = threading.RLock()


@contextmanager
def fork_random_state(device: torch.device) -> Iterator[None]:
    """Restore the CPU's and `device`'s random generators on exit.

    The generators are global, so runs on other threads block until then; otherwise no seed would be reproducible.
    """
    devices = [device] if device.type in ACCELERATOR_TYPES else []
    with _GENERATOR_LOCK, torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        yield


def seed_generators(device: torch.device, *keys: object) -> None:
    """Seed the CPU's and `device`'s generators from `keys`. `torch.manual_seed` would also seed other devices."""
    seed = derive_seed(*keys)
    torch.default_generator.manual_seed(seed)
    if device.type in ACCELERATOR_TYPES:
        torch.get_device_module(device).manual_seed(seed)


LOSS_INTERVAL_STEPS = 10
CHECKPOINT_INTERVAL_SECONDS = 20
LOG_INTERVAL_SECONDS = 30
MAX_VALIDATIONS = 20
MIN_VALIDATION_INTERVAL_STEPS = 50
DIVERGED_LOSS_RATIO = 4
DIVERGED_PSNR_DROP = 6
MAX_RECOVERIES = 4
RECOVERY_LEARNING_RATE_FACTOR = 0.4
LAST_GOOD_PREFIX = "sound."


@dataclass(frozen=True)
class Hardware:
    """Where and in what precision a run computes."""

    device: torch.device
    precision: torch.dtype
    ranks: Ranks


class Trainer:
    """Trains one network, continuing from the run directory's checkpoint if there is one.

    Args:
        config: The run's configuration.
        directory: Where checkpoints, weights and logs are written.
        datamodule: The training and validation data.
        hardware: The device, precision and ranks.
        reporter: Receives messages.
    """

    def __init__(
        self,
        config: TrainConfig,
        directory: RunDirectory,
        datamodule: DataModule,
        hardware: Hardware,
        reporter: Reporter,
    ) -> None:
        self.config, self.state = config, TrainState()
        self.directory, self._datamodule, self._reporter = directory, datamodule, reporter
        self._device, self._ranks, self._recipe = hardware.device, hardware.ranks, RECIPES[config.recipe]
        self._logger: TrainLogger | None = None
        checkpoint = directory.read_checkpoint()
        seed_generators(self._device, config.seed)
        network = build_network(config.architecture, config.scale, config.settings)
        if config.start and not checkpoint:
            load_pretrained(network, find_pretrained_model(config.start, config.scale), reporter)
        network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        random = BatchRandom(len(self._ranks.shard_contiguous(range(config.batch))), self._device)
        weight_decay = self._recipe.get_weight_decay(get_width(config.settings))
        self._train_step = TrainStep(
            network, self._recipe, weight_decay, hardware.precision, datamodule, random, self._ranks
        )
        self._last_good_state = self._train_step.clone_state()
        if checkpoint:
            self.state, tensors = checkpoint
            self._last_good_state = {name: tensors[LAST_GOOD_PREFIX + name] for name in self._last_good_state}
            if self.state.validations:
                # The validation patches depend on the release and the device, so the stored PSNR may not be comparable.
                self._train_step.load_state_dict(self._last_good_state)
                self.state.best_psnr = datamodule.validate(self._train_step.ema_model).psnr
            self._train_step.load_state_dict(tensors)

    @property
    def progress(self) -> float:
        """The completed fraction of the run. It is 1 or more at the end."""
        return self.config.compute_progress(self.state.step, self.state.seconds)

    def run(self, should_stop: Callable[[], bool] = lambda: False) -> Generator[TrainState]:
        """Train, and yield the state after every step. When `should_stop` returns true, checkpoint and return.

        Raises:
            SrcliError: Training diverged more than MAX_RECOVERIES times.
        """
        state, config = self.state, self.config
        with ExitStack() as resources:
            resources.enter_context(closing(self._datamodule))
            if self._ranks.is_main_process:
                logger = TrainLogger(self.directory.path, f"{config.name} x{config.scale}", state.step + 1)
                self._logger = resources.enter_context(closing(logger))
            self._prepare_step()
            # A custom module may synchronize or branch on tensor values, which a CUDA graph cannot replay.
            can_capture = self._ranks.supports_cuda_graphs and not config.is_custom_module
            if self._device.type not in ("cpu", "mps") and can_capture:
                resources.enter_context(self._train_step.use_cuda_graph(self._reporter))
            checkpoint_seconds, start_time = state.seconds, time.monotonic() - state.seconds
            while self.progress < 1 and self._ranks.all_reduce_and(not should_stop()):
                self._run_step()
                state.seconds = self._ranks.all_reduce_max(time.monotonic() - start_time)
                self._monitor_step()
                if state.seconds - checkpoint_seconds > CHECKPOINT_INTERVAL_SECONDS:
                    checkpoint_seconds = state.seconds
                    self._save_checkpoint()
                yield state
            self._save_checkpoint()
            if self.progress >= 1 and self._ranks.is_main_process:
                save_network(self._train_step.ema_model, self._build_card(), self.directory.last_weights)

    @property
    def _learning_rate(self) -> float:
        peak = self.config.rate * RECOVERY_LEARNING_RATE_FACTOR**self.state.recoveries
        return peak * self._recipe.get_learning_rate_factor(self.state.step, self.progress)

    def _prepare_step(self) -> None:
        """Load and seed the step's data. It depends only on the step number, so a resumed run samples the same."""
        self._datamodule.prepare_step(self.state.step)
        seed_generators(self._device, self.config.seed, self.state.step, self._ranks.index)

    def _run_step(self) -> None:
        self._prepare_step()
        self._train_step.run(self._learning_rate, self._recipe.get_ema_weight(self.state.step))
        self.state.step += 1

    def _monitor_step(self) -> None:
        """Check for divergence, validate and log. Time affects only logging, so a run set by steps is reproducible."""
        state, is_validation_due = self.state, self._is_validation_due()
        is_log_due = state.seconds - (state.log[-1].seconds if state.log else 0) >= LOG_INTERVAL_SECONDS
        summed_step_count = (state.step - 1) % LOSS_INTERVAL_STEPS + 1
        if summed_step_count < LOSS_INTERVAL_STEPS and not (is_validation_due or is_log_due):
            return
        loss_sum = self._ranks.all_reduce_max(float(self._train_step.loss_sum.nan_to_num(math.inf, math.inf)))
        state.loss = loss_sum / summed_step_count
        if summed_step_count == LOSS_INTERVAL_STEPS or self.progress >= 1:
            if summed_step_count == LOSS_INTERVAL_STEPS:
                self._train_step.loss_sum.zero_()
            if not state.loss < DIVERGED_LOSS_RATIO * min(state.lowest_loss, 1):
                self._recover_from_divergence(f"the loss rose to {state.loss:.3g}")
                return
            state.lowest_loss = min(state.lowest_loss, state.loss)
        if is_validation_due and math.isfinite(state.loss):
            self._validate()
        elif is_log_due and math.isfinite(state.loss):
            self._append_log_row(math.nan, math.nan)

    def _is_validation_due(self) -> bool:
        config, state = self.config, self.state
        if self.progress >= 1 or config.val_every:
            return self.progress >= 1 or not state.step % (config.val_every or 1)
        if state.step % LOSS_INTERVAL_STEPS:
            return False
        step, seconds = next(((row.step, row.seconds) for row in reversed(state.validations)), (0, 0))
        validated_progress = config.compute_progress(step, seconds)
        is_new_stage = int(self.progress * MAX_VALIDATIONS) > int(validated_progress * MAX_VALIDATIONS)
        return is_new_stage and state.step - step >= MIN_VALIDATION_INTERVAL_STEPS

    def _validate(self) -> None:
        state, result = self.state, self._datamodule.validate(self._train_step.ema_model)
        if not self._ranks.all_reduce_and(result.psnr > state.best_psnr - DIVERGED_PSNR_DROP):
            self._recover_from_divergence(f"validation PSNR fell to {result.psnr:.1f} dB")
            return
        if result.psnr > state.best_psnr:
            state.best_psnr, self._last_good_state = result.psnr, self._train_step.clone_state()
            if self._ranks.is_main_process:
                save_network(self._train_step.ema_model, self._build_card(), self.directory.best_weights)
        self._append_log_row(result.psnr, result.bicubic_psnr, result.samples)

    def _append_log_row(self, psnr: float, bicubic_psnr: float, samples: Tensor | None = None) -> None:
        state = self.state
        state.log.append(LogRow(state.step, state.seconds, self._learning_rate, state.loss, psnr, bicubic_psnr))
        if self._logger:
            self._logger.write_logs(state, samples)

    def _recover_from_divergence(self, reason: str) -> None:
        """Roll back to the best validated state, and lower the learning rate."""
        state = self.state
        if state.recoveries == MAX_RECOVERIES or (self.progress >= 1 and not state.validations):
            raise SrcliError(f"training diverged: {reason} at step {state.step}; try a lower ", Parameter("rate"))
        state.recoveries += 1
        state.lowest_loss = math.inf
        self._train_step.load_state_dict(self._last_good_state | {"loss_sum": self._train_step.loss_sum})
        self._reporter.log_message(
            f"Diverged at step {state.step}: {reason}. Continuing from the best weights at a lower learning rate"
        )

    def _save_checkpoint(self) -> None:
        if self._ranks.is_main_process:
            last_good = {LAST_GOOD_PREFIX + name: tensor for name, tensor in self._last_good_state.items()}
            self.directory.write_checkpoint(self.state, self._train_step.state_dict() | last_good)

    def _build_card(self) -> ModelCard:
        config, network = self.config, self._train_step.ema_model
        card = ModelCard(
            config.name,
            config.architecture,
            config.scale,
            halo=0,
            settings=config.settings,
            parameters=sum(parameter.numel() for parameter in network.parameters()),
            degradation=config.degradation,
            training_data=config.training_data,
            terms=config.terms,
            recipe=f"{config.recipe}: {self.state.step:,} steps of "
            f"{config.batch} patches of {config.patch} at {config.rate:g}",
            command=config.command,
        )
        return self._datamodule.complete_card(card, network)
