"""Supplies the trainer with batches and validation scores for guided sharpening."""

import math
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.data.batch_random import BatchRandom
from srcli.data.chips import SkipCallback, map_scenes
from srcli.data.datasets import Dataset
from srcli.data.splits import split_windows
from srcli.errors import Parameter, SrcliError, prefix_errors
from srcli.evaluation.metrics import compute_psnr
from srcli.models.architectures.base import Network
from srcli.models.card import ModelCard
from srcli.models.guided.sharpen import GUIDED_HALO
from srcli.raster.factory import open_raster
from srcli.training.config import TrainConfig
from srcli.training.datamodule import Batch, DataModule, ValidationResult
from srcli.training.guided_pairs import (
    BANDS_PER_PAIR,
    MARGIN,
    GuidedPair,
    PairGenerator,
    SceneWindow,
    read_scene_windows,
)
from srcli.training.losses import compute_guided_error, compute_guided_loss, crop_loss_border

CROP_JITTER = 10
"""LR pixels by which a pair is larger than a patch."""
POOL_SIZE, INITIAL_PAIR_COUNT, STEPS_PER_PAIR = 1024, 8, 3
"""Generating a pair takes half as long as a step, so pairs are reused from a pool. A pool of 256 lost 0.2 to 0.5 dB."""
MAX_SCENE_COUNT, WINDOW_COUNT = 400, 64
"""Totals that bound memory use. Every scene that is read contributes at least one window."""
MIN_VALIDATION_PAIRS, MAX_VALIDATION_PAIRS, PREVIEW_COUNT = 4, 96, 6


class GuidedDataModule(DataModule):
    """Keeps a pool of generated pairs on the device, and samples patches from it.

    Args:
        config: The run's configuration.
        training: The training scenes.
        validation: The validation scenes, or None to hold out part of `training`.
        device: The device for batches.
        on_skip: Called for each scene that cannot be used.

    Raises:
        SrcliError: The scenes have too little valid area to generate pairs from.
    """

    def __init__(
        self,
        config: TrainConfig,
        training: Dataset,
        validation: Dataset | None,
        device: torch.device,
        on_skip: SkipCallback,
    ) -> None:
        self._config, self._size = config, config.patch + CROP_JITTER
        self._min_window_size = 2 * (self._size + 2 * MARGIN)
        excluded_paths = {path.resolve() for path in validation.images.values()} if validation else set()
        images = {name: path for name, path in training.images.items() if path.resolve() not in excluded_paths}
        self._windows = _read_dataset_windows(replace(training, images=images), on_skip)
        if validation:
            held_out = _read_dataset_windows(validation, on_skip)
        else:
            self._windows, held_out = split_windows(self._windows, self._min_window_size)
        pair_count = 4 * (sum(window.valid_mask.numel() for window in held_out) // (2 * self._size) ** 2)
        pair_count = min(max(pair_count, MIN_VALIDATION_PAIRS), MAX_VALIDATION_PAIRS)
        pairs = [self._generate_pair(held_out, f"held {index}") for index in range(pair_count)]
        self._validation_pairs = GuidedPair(*(torch.cat(parts).to(device) for parts in zip(*pairs, strict=True)))
        self._channel_counts = [part.shape[1] for part in self._validation_pairs[:2]]
        shape = (POOL_SIZE, BANDS_PER_PAIR, self._size, self._size, sum(self._channel_counts))
        self._pool = torch.zeros(shape, dtype=torch.half, device=device)
        self._sample_count, self._generated_count = torch.zeros((), device=device), 0

    def prepare_step(self, step: int) -> None:
        """Fill the pool with the latest pairs for `step`. A pair depends only on the seed and its sequence number."""
        required_count = INITIAL_PAIR_COUNT + min(step, POOL_SIZE) + step // STEPS_PER_PAIR
        for number in range(max(self._generated_count, required_count - POOL_SIZE), required_count):
            pair = self._generate_pair(self._windows, f"{self._config.seed} {number}")
            self._pool[number % POOL_SIZE] = torch.cat(pair[:2], 1).clamp(-6e4, 6e4).permute(0, 2, 3, 1)
            self._sample_count.fill_(min(required_count, POOL_SIZE) * BANDS_PER_PAIR)
        self._generated_count = required_count

    def sample_batch(self, random: BatchRandom) -> Batch:
        """Return single-band patches from the pool, chosen by `random`."""
        indexes = (random.uniform(shape=(1, 1)) * self._sample_count).long()
        offsets = torch.arange(self._config.patch, device=random.device)
        top, left = (random.uniform(0, CROP_JITTER + 1, (1, 1)).long() for _ in range(2))
        patches = self._pool.flatten(0, 1)[indexes, top + offsets[:, None], left + offsets].float().permute(0, 3, 1, 2)
        inputs, target = patches.split(self._channel_counts, 1)
        return Batch(inputs.contiguous(memory_format=torch.channels_last), target)

    def compute_loss(self, result: Tensor, batch: Batch) -> Tensor:
        """Return the mean over `batch` of the RMSE of `result`, relative to that of the closed-form estimate."""
        return compute_guided_loss(result, batch)

    @torch.no_grad()
    def validate(self, network: Network) -> ValidationResult:
        """Return the PSNR of `network` on the validation pairs, each scaled to the range of its reference."""
        pairs = self._validation_pairs
        minimum = pairs.reference.amin((1, 2, 3), keepdim=True)
        value_range = (pairs.reference.amax((1, 2, 3), keepdim=True) - minimum).clamp(min=1e-6)
        output = torch.cat([network(batch) for batch in pairs.inputs.split(32)])
        error = compute_guided_error(output, pairs.target)[:, 0]
        errors = [each / value_range for each in (pairs.bicubic_error, error)]
        bicubic_psnr, psnr = (float(compute_psnr(crop_loss_border(each), mse_floor=1e-9).mean()) for each in errors)
        reference = (pairs.reference - minimum) / value_range
        images = [*(reference - each for each in errors), reference]
        rows = torch.cat([F.pixel_shuffle(image[::BANDS_PER_PAIR][:PREVIEW_COUNT], 2) for image in images], 3)
        return ValidationResult(psnr, bicubic_psnr, torch.cat(list(rows), 1).clamp(0, 1).expand(3, -1, -1))

    def complete_card(self, card: ModelCard, network: Network) -> ModelCard:
        """Return `card` marked as taking guides, with a halo that is the same for every `network`."""
        return replace(card, halo=GUIDED_HALO, takes_guides=True)

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def _generate_pair(self, windows: list[SceneWindow], seed: str) -> GuidedPair:
        if pair := PairGenerator(windows, self._size, seed).generate_pair():
            return pair
        size = self._min_window_size
        raise SrcliError(
            f"too little imagery for training and validation: guided needs areas of {size} x {size} pixels with at "
            "least two correlated bands and no nodata; add scenes, name validation scenes with ",
            Parameter("val"),
            ", or lower ",
            Parameter("patch"),
        )


def _read_dataset_windows(dataset: Dataset, on_skip: SkipCallback) -> list[SceneWindow]:
    names = list(dataset.images)[:: max(1, math.ceil(len(dataset.images) / MAX_SCENE_COUNT))]

    def read_windows(name: str) -> list[SceneWindow]:
        window_count = min(9, max(1, WINDOW_COUNT // len(names)))
        with prefix_errors(dataset.images[name]), open_raster(dataset.images[name], dataset.read_options) as reader:
            if windows := list(read_scene_windows(reader.metadata, reader.read, window_count)):
                return windows
            raise SrcliError("guided training needs at least two continuous bands, so that one can guide the other")

    return list(chain.from_iterable(map_scenes(read_windows, names, on_skip)))
