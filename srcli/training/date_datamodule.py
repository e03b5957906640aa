"""The data module of the multi-date network: simulated dates, and real ones of which one is held out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import override

import torch
from torch import Tensor

from srcli.data.batch_random import BatchRandom
from srcli.data.chips import Chip, SkipCallback
from srcli.inference.normalization import NormalizedBands
from srcli.models.architectures.base import Network
from srcli.models.card import ModelCard
from srcli.models.multi_date.alignment import (
    AlignedDates,
    ReferenceImage,
    compute_carriers,
    compute_composite,
)
from srcli.models.multi_date.network import DateChunk, FusionInputs
from srcli.raster.windows import Window
from srcli.resampling import upsample_bicubic
from srcli.training.augmentation import add_cloud, add_farmland, crop_border, mix_bands
from srcli.training.config import TrainConfig
from srcli.training.datamodule import Batch, DataModule, ValidationResult, concatenate_batches
from srcli.training.date_losses import compute_date_loss, hold_out_date, measure_date_errors
from srcli.training.date_simulation import DATE_COUNT, MARGIN, DatePatches, simulate_dates
from srcli.training.real_dates import RealDateSampler
from srcli.training.sampler import Patches, PatchSampler
from srcli.training.validation import PREVIEW_COUNT, VALIDATION_PATCH_SIZE, load_validation_patches, tile_previews

HALO, MAX_VALIDATION_PATCHES = 8, 16


def build_date_batch(patches: DatePatches, is_composite: Tensor, scale: int) -> Batch:
    """Return the network's inputs as `upscale` would build them, with bicubic upsampling as the target.

    Args:
        patches: The dates, including MARGIN.
        is_composite: (B, 1, 1, 1), true where the reference is their composite and not date 0.
        scale: The network's scale.
    """
    flow = crop_border(patches.flow, MARGIN) + MARGIN
    aligned = AlignedDates.from_dates(patches.values, patches.valid_mask, flow)
    composite = compute_composite(aligned.sample_centers(), aligned.valid_mask)
    values = torch.where(is_composite, composite, crop_border(patches.values[:, 0], MARGIN))
    normalized = NormalizedBands.from_values(values, Window(0, 0, *values.shape[2:]))
    reference = ReferenceImage(values, normalized.images, normalized.contrast, is_composite)
    chunk = reference.build_chunk(aligned, compute_carriers(patches.grids, flow), patches.grids.is_detected, True)
    inputs = normalized.images.contiguous(memory_format=torch.channels_last)
    bicubic, contrast = upsample_bicubic(values, scale), upsample_bicubic(normalized.contrast, scale)
    offset = bicubic.addcmul(upsample_bicubic(inputs, scale), contrast, value=-1)
    dates = reference.build_inputs(chunk, patches.grids.is_detected, [chunk])
    return Batch(inputs, bicubic, None, contrast, offset, dates=dates)


def simulate_date_batch(patches: Patches, scale: int, date_count: int, random: BatchRandom) -> Batch:
    """Return a batch of up to `date_count` dates, simulated by `random` at 1 / `scale` of `patches` with MARGIN."""
    is_single_band = (patches.band_count == 1) | random.bernoulli(0.3)
    is_composite = random.bernoulli(0.1 * (date_count > 2))
    hr = mix_bands(patches.hr, is_single_band, patches.is_rgb & random.bernoulli(0.5), random)
    hr = add_farmland(add_cloud(hr, random.bernoulli(0.05), random), random.bernoulli(0.3), random)
    dates, target = simulate_dates(hr, scale, date_count, is_single_band, is_composite, random)
    counts = random.uniform(0.2, 1.6 * date_count).maximum(2.5 * is_composite)[..., None]
    is_kept = torch.arange(date_count, device=random.device).view(-1, 1, 1, 1) < counts
    batch = build_date_batch(dates._replace(valid_mask=dates.valid_mask * is_kept), is_composite, scale)
    target, valid = (crop_border(images, MARGIN * scale) for images in (target, patches.valid))
    return batch._replace(target=target, valid=valid.expand_as(target))


def build_held_out_batch(patches: DatePatches, scale: int) -> Batch:
    """Return a batch at `scale` whose target is date 1 of the real `patches`, which include MARGIN."""
    batch = build_date_batch(patches, torch.zeros_like(patches.values[:, 0, :1, :1, :1], dtype=torch.bool), scale)
    batch = hold_out_date(batch, crop_border(patches.values[:, 0], MARGIN), patches.grids.beats[:, 1])
    return batch._replace(valid=torch.ones_like(batch.target, dtype=torch.bool))


def _join_batches(real: Batch, simulated: Batch) -> Batch:
    """Return one batch whose first patches are those of `real`."""
    assert real.dates and simulated.dates
    (real_chunk,), (simulated_chunk,) = real.dates.chunks, simulated.dates.chunks
    chunk = DateChunk._make(map(torch.cat, zip(real_chunk, simulated_chunk, strict=True)))
    dates = FusionInputs(torch.cat([real.dates.reference_features, simulated.dates.reference_features]), [chunk])
    return concatenate_batches([real, simulated])._replace(dates=dates, held_out=real.held_out)


class MultiDateDataModule(DataModule):
    """Simulates dates from each patch. With real time series, half of a batch predicts a held-out date instead."""

    def __init__(
        self,
        config: TrainConfig,
        chips: tuple[Sequence[Chip], Sequence[Chip]],
        date_windows: Sequence[list[Tensor]],
        device: torch.device,
        on_skip: SkipCallback,
    ) -> None:
        """Load the data.

        Args:
            config: The run's configuration.
            chips: The images to simulate dates from, for training and for validation.
            date_windows: From `load_date_windows`, if any. Every tenth is kept for validation.
            device: The training device.
            on_skip: Called with the error of each unreadable chip.
        """
        self._config, self._sampler = config, PatchSampler(chips[0], device, config.seed, True, on_skip)
        training_windows = [window for index, window in enumerate(date_windows) if index % 10] or date_windows
        self._real = RealDateSampler(training_windows, device) if date_windows else None
        cpu, count = torch.device("cpu"), MAX_VALIDATION_PATCHES
        if date_windows:
            sampler = RealDateSampler(date_windows[::10], cpu)
            self._validation = self._sample_real(sampler, VALIDATION_PATCH_SIZE, BatchRandom.from_seed(0, count))
        else:
            patches = load_validation_patches(chips[1], config.scale, MARGIN, cpu, on_skip)
            patches = Patches._make(part if part is None else part[:count] for part in patches)
            self._validation = simulate_date_batch(
                patches, config.scale, DATE_COUNT, BatchRandom.from_seed(0, len(patches.hr))
            )

    @override
    def prepare_step(self, step: int) -> None:
        config = self._config
        self._sampler.load_pool(step * config.batch * (config.patch * config.scale) ** 2)

    @override
    def sample_batch(self, random: BatchRandom) -> Batch:
        size, real_count = self._config.patch, -(-random.batch_size // 2) if self._real else 0
        batches = [self._sample_real(self._real, size, replace(random, batch_size=real_count))] if self._real else []
        if (random := replace(random, batch_size=random.batch_size - real_count)).batch_size:
            patches = self._sampler.sample((size + 2 * MARGIN) * self._config.scale, random)
            batches.append(simulate_date_batch(patches, self._config.scale, DATE_COUNT, random))
        return _join_batches(*batches) if len(batches) > 1 else batches[0]

    @override
    def compute_loss(self, result: Tensor, batch: Batch) -> Tensor:
        return compute_date_loss(batch.denormalize(result), batch)

    @override
    @torch.no_grad()
    def validate(self, network: Network) -> ValidationResult:
        batch, device = self._validation, next(network.parameters()).device
        assert batch.dates
        chunks = (DateChunk._make(part.to(device) for part in chunk) for chunk in batch.dates.chunks)
        output = network(batch.inputs.to(device), FusionInputs(batch.dates.reference_features.to(device), chunks))
        columns = batch.upsample_bicubic(), batch.denormalize(output.cpu()), batch.target
        bicubic_psnr, psnr = (-20 * float(measure_date_errors(images, batch).log10().mean()) for images in columns[:2])
        return ValidationResult(psnr, bicubic_psnr, tile_previews([column[:PREVIEW_COUNT] for column in columns]))

    @override
    def complete_card(self, card: ModelCard, network: Network) -> ModelCard:
        return replace(card, halo=HALO)

    @override
    def close(self) -> None:
        self._sampler.close()

    def _sample_real(self, sampler: RealDateSampler, size: int, random: BatchRandom) -> Batch:
        return build_held_out_batch(sampler.sample(size + 2 * MARGIN, random), self._config.scale)
