"""Data modules for single-image networks: synthetic pairs made by a degradation, and real pairs."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from srcli.data.batch_random import BatchRandom
from srcli.data.chips import Chip, SkipCallback
from srcli.data.degradations import FILTER_RADIUS, parse_degradation
from srcli.inference.normalization import NormalizedBands
from srcli.models.architectures.base import Network
from srcli.models.card import ModelCard
from srcli.models.probing import measure_network_halo
from srcli.raster.windows import Window
from srcli.resampling import upsample_bicubic
from srcli.training.augmentation import crop_border, make_pairs
from srcli.training.config import TrainConfig
from srcli.training.datamodule import Batch, DataModule, ValidationResult, concatenate_batches
from srcli.training.recipes import RECIPES
from srcli.training.sampler import Patches, PatchSampler
from srcli.training.validation import ValidationSet, load_validation_patches


class _PatchDataModule(DataModule):
    margin = 0
    """The low-resolution pixels that making a pair crops from each side of a patch."""

    def __init__(
        self,
        config: TrainConfig,
        training: Sequence[Chip],
        validation: Sequence[Chip],
        device: torch.device,
        on_skip: SkipCallback,
    ) -> None:
        self._config, self._recipe, self._device = config, RECIPES[config.recipe], device
        self._validation_patches = load_validation_patches(validation, config.scale, self.margin, device, on_skip)
        self._sampler = PatchSampler(training, device, config.seed, self._recipe.is_fast, on_skip)

    @abstractmethod
    def _build_batch(self, patches: Patches, random: BatchRandom, augment: bool) -> Batch: ...

    def prepare_step(self, step: int) -> None:
        config = self._config
        self._sampler.load_pool(step * config.batch * (config.patch * config.scale) ** 2)

    def sample_batch(self, random: BatchRandom) -> Batch:
        patches = self._sampler.sample((self._config.patch + 2 * self.margin) * self._config.scale, random)
        return self._build_batch(patches, random, self._recipe.is_fast)

    def compute_loss(self, result: Tensor, batch: Batch) -> Tensor:
        return self._recipe.loss(batch.denormalize(result), batch)

    def validate(self, network: Network) -> ValidationResult:
        return self._validation.evaluate(network)

    def complete_card(self, card: ModelCard, network: Network) -> ModelCard:
        return replace(card, halo=measure_network_halo(network, self._validation.most_detailed.inputs))

    def close(self) -> None:
        self._sampler.close()

    @cached_property
    def _validation(self) -> ValidationSet:
        # A sensor model is also validated on the continuous bands and synthetic content that it is trained for.
        augment_modes = (False, True) if self._config.degradation == "sensor" else (False,)
        patches, count = self._validation_patches, len(self._validation_patches.hr)
        batches = [self._build_batch(patches, BatchRandom.from_seed(0, count), augment) for augment in augment_modes]
        return ValidationSet(concatenate_batches(batches, self._device))


class SyntheticPairDataModule(_PatchDataModule):
    """Degrades and augments each high-resolution patch as it is sampled."""

    margin = FILTER_RADIUS

    def _build_batch(self, patches: Patches, random: BatchRandom, augment: bool) -> Batch:
        scale, degradation = self._config.scale, parse_degradation(self._config.degradation)
        lr, hr, is_rgb = make_pairs(patches, scale, degradation, random, augment)
        return normalize_pairs(lr, hr, crop_border(patches.valid, FILTER_RADIUS * scale), is_rgb)


class RealPairDataModule(_PatchDataModule):
    """Samples real pairs. They are only flipped and rotated, since each band's own blur and noise are to be learned."""

    def _build_batch(self, patches: Patches, random: BatchRandom, augment: bool) -> Batch:
        assert patches.lr is not None
        return normalize_pairs(patches.lr, patches.hr, patches.valid, patches.is_rgb)


def normalize_pairs(lr: Tensor, hr: Tensor, valid: Tensor, is_rgb: Tensor) -> Batch:
    """Return a batch whose inputs are as `upscale` gives them: 8-bit RGB as is, other bands locally normalized.

    Args:
        lr: The low-resolution images (N, 3, h, w).
        hr: The targets (N, 3, H, W).
        valid: The mask of valid target pixels.
        is_rgb: Which pairs are 8-bit RGB, shaped (N, 1, 1, 1).
    """
    scale, normalized = hr.shape[-1] // lr.shape[-1], NormalizedBands.from_values(lr, Window(0, 0, *lr.shape[2:]))
    inputs = torch.where(is_rgb, lr, normalized.images).contiguous(memory_format=torch.channels_last)
    contrast = torch.where(is_rgb, 1, upsample_bicubic(normalized.contrast, scale))
    offset = upsample_bicubic(lr, scale).addcmul(upsample_bicubic(inputs, scale), contrast, value=-1)
    return Batch(inputs, hr, valid, contrast, offset, is_rgb)
