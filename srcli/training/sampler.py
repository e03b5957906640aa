"""Holds training images on the device in 16 bits, one pool at a time, and samples random patches from them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srcli.data.batch_random import BatchRandom
from srcli.data.chips import Chip, LoadedChip, SkipCallback, map_chips
from srcli.errors import SrcliError
from srcli.inference.band_groups import group_bands
from srcli.inference.normalization import to_lossless_float
from srcli.raster.data import Array
from srcli.raster.windows import Window
from srcli.resampling import mirror_indexes

MAX_ENCODED_VALUE = 255 * 128


class EncodedBands(NamedTuple):
    """One to three bands of a chip that `upscale` would pass to a network together."""

    hr: Array
    """(1 to 3, H, W), up to MAX_ENCODED_VALUE. Nodata holds the bitwise complement of its nearest valid value."""
    lr: Array | None
    """The low-resolution image of a real pair."""
    is_rgb: bool

    def crop(self, window: Window) -> "EncodedBands":
        """Return the part within `window`, which is padded to whole low-resolution pixels for a real pair."""
        if self.lr is None:
            return self._replace(hr=self.hr[:, *window.slices])
        scale = self.hr.shape[1] // self.lr.shape[1]
        lr_window = Window(
            window.top // scale, window.left // scale, -(-window.bottom // scale), -(-window.right // scale)
        )
        return self._replace(hr=self.hr[:, *lr_window.scale(scale).slices], lr=self.lr[:, *lr_window.slices])


def encode_chip(chip: LoadedChip) -> list[EncodedBands]:
    """Return the band groups of `chip`. 8-bit RGB keeps its levels; other bands are scaled from minimum to maximum."""
    chip = chip.select_highest_resolution()
    hr, groups = chip.hr, []
    images = [image.fill_nearest() for image in (hr, chip.lr) if image]
    for bands, is_rgb in _group_chip_bands(chip):
        valid = np.asarray(hr.full_mask[bands].all(0))
        if not valid.any():
            continue
        if is_rgb:
            scaled = [image[bands].astype(np.int16) * (MAX_ENCODED_VALUE // 255) for image in images]
        else:
            extrema = [reduce(image[bands], (1, 2), keepdims=True) for image in images for reduce in (np.min, np.max)]
            low, high = np.min(extrema, 0).astype(float), np.max(extrema, 0).astype(float)
            if (low == high).any():
                continue
            scaled = [
                np.rint((image[bands] - low) * (MAX_ENCODED_VALUE / (high - low))).astype(np.int16) for image in images
            ]
        np.invert(scaled[0], out=scaled[0], where=~valid)
        rows, columns = np.flatnonzero(valid.any(1)).tolist(), np.flatnonzero(valid.any(0)).tolist()
        group = EncodedBands(scaled[0], scaled[1] if scaled[1:] else None, is_rgb)
        groups.append(group.crop(Window(rows[0], columns[0], rows[-1] + 1, columns[-1] + 1)))
    return groups


def _group_chip_bands(chip: LoadedChip) -> list[tuple[list[int], bool]]:
    """Return each group's band indexes and whether it is RGB. A band that inference would regress is its own group."""
    metadata, inputs = chip.metadata, chip.lr or chip.hr
    continuous = [band for group in metadata.band_groups for band in group if metadata.bands[band].is_continuous]
    grouping = group_bands(
        replace(metadata, bands=tuple(metadata.bands[band] for band in continuous)),
        3,
        lambda: [(to_lossless_float(inputs.fill_nearest()[continuous]), inputs.full_mask[continuous])],
    )
    single_bands = [([continuous[band]], False) for regressed in grouping.regressed for band in regressed.bands]
    return [([continuous[band] for band in group.bands], group.is_rgb) for group in grouping.groups] + single_bands


def get_channel_planes(band_count: Tensor | int, channels: Tensor) -> Tensor:
    """Return which plane of a group of `band_count` bands feeds each of the network's three `channels`."""
    return channels * (band_count - 1) // 2


def decode_patches(values: Tensor, band_count: Tensor) -> tuple[Tensor, Tensor]:
    """Return encoded `values` (N, 3, H, W) as floats in [0, 1], and their validity mask.

    Where `band_count` is 2, the middle channel is the mean of the other two.
    """
    first, middle, last = (values.maximum(~values) / MAX_ENCODED_VALUE).split(1, 1)
    return torch.cat([first, torch.where(band_count == 2, (first + last) / 2, middle), last], 1), values[:, :1] >= 0


CPU_POOL_SIZE, MAX_GPU_POOL_SIZE = 1 << 28, 1 << 32
"""In values of two bytes."""
GPU_EPOCHS_PER_POOL = 16
"""A GPU samples one epoch in a second or two, and decoding the next pool takes far longer."""


class Patches(NamedTuple):
    """A batch of patches, before degradation."""

    hr: Tensor
    """(N, 3, H, W) in [0, 1], with nodata filled from its neighbors."""
    valid: Tensor
    lr: Tensor | None
    """The low-resolution image of a real pair."""
    band_count: Tensor
    """(N, 1, 1, 1): the number of distinct bands in each patch."""
    is_rgb: Tensor


class PatchSampler:
    """Samples patches from chips that are split into pools. The next pool is decoded in the background.

    Every pool is copied into the same tensors, so that a captured CUDA graph continues to sample from them.

    Args:
        chips: The training chips.
        device: Where the pools are held.
        seed: Determines which chips share a pool.
        weight_by_area: Whether to sample uniformly over pixels instead of over band groups.
        on_skip: Called with the error of each unreadable chip.
    """

    def __init__(
        self, chips: Sequence[Chip], device: torch.device, seed: int, weight_by_area: bool, on_skip: SkipCallback
    ) -> None:
        self._weight_by_area, self._on_skip = weight_by_area, on_skip
        self._pair_scale = chips[0].lr_source.scale if chips[0].lr_source else None
        self._pools = _partition_chips(chips, _get_pool_capacity(device), seed)
        self._epochs_per_pool = 1 if device.type == "cpu" else GPU_EPOCHS_PER_POOL
        self._loader = ThreadPoolExecutor(1)
        self._loaded_index: int | None = None
        self._prefetched: dict[int, Future[list[EncodedBands]]] = {}
        max_value_count = max(map(_count_values, self._pools))
        max_group_count = max(sum(chip.band_count for chip in pool) for pool in self._pools)
        self._values = torch.empty(max_value_count, dtype=torch.int16, device=device)
        self._layouts = torch.zeros(max_group_count, 5, dtype=torch.int64, device=device)
        self._cumulative_weights = torch.ones(max_group_count, device=device)

    def load_pool(self, sampled_pixel_count: int) -> None:
        """Load the pool for a run that has sampled `sampled_pixel_count` pixels. An epoch is a pool's pixel count.

        Raises:
            SrcliError: The pool has no usable chip.
        """
        if len(self._pools) == 1 and self._loaded_index is not None:
            return
        boundaries = self._pool_boundaries
        pool_index = int(np.searchsorted(boundaries, sampled_pixel_count % boundaries[-1], side="right"))
        if pool_index != self._loaded_index:
            self._upload_pool((self._prefetched.get(pool_index) or self._decode_pool(pool_index)).result())
            next_index = (pool_index + 1) % len(self._pools)
            self._prefetched = {next_index: self._decode_pool(next_index)} if next_index != pool_index else {}
            self._loaded_index = pool_index

    def sample(self, patch_size: int, random: BatchRandom) -> Patches:
        """Return patches of `patch_size` pixels, flipped and rotated by `random`. Smaller images are mirror-padded."""
        group_indexes = torch.searchsorted(self._cumulative_weights, random.uniform(shape=()), right=True)
        start, bands, height, width, is_rgb = self._layouts[group_indexes].view(-1, 5, 1, 1, 1).unbind(1)
        positions, stride = torch.arange(patch_size, device=random.device), self._pair_scale or 1

        def sample_axis(size: Tensor) -> Tensor:
            first = (random.uniform() * ((size - patch_size) // stride + 1).clamp(min=1)).long() * stride
            return mirror_indexes(first + torch.where(random.bernoulli(0.5), positions, positions.flip(0)), size)

        rows, columns, keeps_axes = sample_axis(height), sample_axis(width), random.bernoulli(0.5)
        channels = get_channel_planes(bands, torch.arange(3, device=random.device)[:, None, None])

        def gather(first: Tensor, factor: int) -> tuple[Tensor, Tensor]:
            offsets = (rows[..., ::factor] // factor * (width // factor)).mT + columns[..., ::factor] // factor
            planes = first + channels * (height * width // factor**2)
            return decode_patches(self._values[planes + torch.where(keeps_axes, offsets, offsets.mT)], bands)

        lr = gather(start + bands * height * width, stride)[0] if self._pair_scale else None
        return Patches(*gather(start, 1), lr, bands, is_rgb.bool())

    def close(self) -> None:
        """Cancel background decoding."""
        self._loader.shutdown(cancel_futures=True)

    @cached_property
    def _pool_boundaries(self) -> Array:
        return self._epochs_per_pool * np.cumsum([sum(chip.window.area for chip in pool) for pool in self._pools])

    def _decode_pool(self, pool_index: int) -> Future[list[EncodedBands]]:
        decoded = partial(map_chips, encode_chip, self._pools[pool_index], self._on_skip)
        return self._loader.submit(lambda: [group for groups in decoded() for group in groups])

    def _upload_pool(self, groups: list[EncodedBands]) -> None:
        if not groups:
            raise SrcliError("no training chip is usable: each is unreadable, constant or all nodata")
        start, layouts, weights = 0, [], []
        for group in groups:
            layouts.append((start, *group.hr.shape, group.is_rgb))
            weights.append(np.count_nonzero(group.hr >= 0) / (1 if self._weight_by_area else group.hr.size))
            for image in (image for image in (group.hr, group.lr) if image is not None):
                self._values[start : start + image.size] = torch.from_numpy(image.ravel())
                start += image.size
        cumulative_weights = torch.tensor(weights).double().cumsum(0)
        self._layouts[: len(groups)] = torch.tensor(layouts)
        self._cumulative_weights.fill_(1)[: len(groups)] = (cumulative_weights / cumulative_weights[-1]).float()


def _get_pool_capacity(device: torch.device) -> int:
    """Return a pool's value count: a quarter of a GPU's total memory. Free memory would make runs irreproducible."""
    if device.type != "cuda":
        return CPU_POOL_SIZE
    return min(MAX_GPU_POOL_SIZE, torch.cuda.get_device_properties(device).total_memory // 8)


def _count_values(chips: Sequence[Chip]) -> int:
    """Return an upper bound on the number of values that `chips` encode to."""
    return sum(
        chip.band_count * (chip.window.area + (chip.window.area // chip.lr_source.scale**2 if chip.lr_source else 0))
        for chip in chips
    )


def _partition_chips(chips: Sequence[Chip], capacity: int, seed: int) -> list[list[Chip]]:
    """Shuffle `chips` by `seed` into pools of about equal size, each within about `capacity` values."""
    shuffled = Random(seed).sample(list(chips), len(chips))
    pool_count = min(len(chips), -(-_count_values(chips) // capacity))
    return [
        sorted(shuffled[index::pool_count], key=lambda chip: (chip.path, chip.window)) for index in range(pool_count)
    ]
