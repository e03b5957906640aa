"""Generates reduced-resolution training pairs for guided sharpening, with real or simulated guides."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.data.reduced_resolution import SensorModel, sample_band_windows
from srcli.inference.sharpening import to_tensors
from srcli.models.guided.calibration import CalibrationSample, calibrate_bands
from srcli.models.guided.features import NetworkInput, build_network_input, to_subpixels
from srcli.models.guided.operators import (
    ResamplingGrid,
    resample_from_subpixels,
    resample_to_half_pixels,
    upsample_cubic,
)
from srcli.models.guided.regression import GuideDetail, combine_planes
from srcli.raster.metadata import RasterMetadata
from srcli.raster.sampling import WindowReader, sample_windows
from srcli.training.guided_simulation import SceneSimulator

WINDOW_SIZE = 1024
BANDS_PER_PAIR = 4
MARGIN = 3
"""LR pixels cropped from each side of a pair, where the regression lacks context."""
MAX_GUIDE_COUNT = 12
REAL_GUIDE_PROBABILITY = 0.75
"""Probability that a pair at the data's dominant ratio has real guides. At other ratios it is a fifth of this."""
RATIO_PROBABILITIES = {2: 0.62, 3: 0.04, 4: 0.31, 6: 0.03}
"""The data's dominant ratio exchanges its probability with ratio 2."""
CROP_COUNTS = (1, 2, 3, 3)
"""Choices for the number of crops that calibrate a pair. With fewer, the network learns to ignore the calibration."""
MAX_ATTEMPTS = 50


class SceneWindow(NamedTuple):
    """Bands on their native grid, and any higher-resolution guides resampled to half their pixel size."""

    bands: Tensor
    valid_mask: Tensor
    guides: Tensor | None = None
    ratio: float = 2
    """Pixel size of the bands divided by that of the guides in the original scene."""

    @property
    def height(self) -> int:
        """Number of rows of the bands."""
        return len(self.valid_mask)

    def slice_rows(self, start: int, stop: int) -> Self:
        """Return the rows of the bands from `start` up to `stop`, with their guides."""
        guides = None if self.guides is None else self.guides[:, 2 * start : 2 * stop]
        return type(self)(self.bands[:, start:stop], self.valid_mask[start:stop], guides, self.ratio)


class GuidedPair(NamedTuple):
    """Tensors (BANDS_PER_PAIR, channels, height, width) on the LR grid.

    All but `inputs` are divided by the closed-form estimate's RMSE, because gains are scored per band.
    """

    inputs: Tensor
    target: Tensor
    """What `compute_guided_error` needs to evaluate the network's output."""
    reference: Tensor
    """The 2 x 2 subpixels of the reference, minus its mean."""
    bicubic_error: Tensor


def read_scene_windows(metadata: RasterMetadata, read: WindowReader, window_count: int) -> Iterator[SceneWindow]:
    """Sample the training windows of one scene.

    Args:
        metadata: The scene's metadata.
        read: Reads a window of the scene.
        window_count: The maximum number of windows for each group of bands.

    Yields:
        Windows of each guided group with its guides, then windows of the highest-resolution bands without guides.
    """
    for window in sample_band_windows(metadata, read, WINDOW_SIZE, window_count):
        if guided := [window.band_set.bands.index(band) for band in window.band_set.guided_bands]:
            guides = window.grid.apply(resample_to_half_pixels, window.guides[:MAX_GUIDE_COUNT])
            yield SceneWindow(window.bands[guided], window.valid_mask[guided].all(0), guides, window.grid.rows.step)
    hr_bands = [index for index, band in enumerate(metadata.bands) if band.is_continuous and not band.native_grid]
    if len(hr_bands) > 1:
        for _, raster in sample_windows(read, metadata.window, WINDOW_SIZE, window_count):
            raster = raster.select_bands(hr_bands[:: math.ceil(len(hr_bands) / MAX_GUIDE_COUNT)])
            yield SceneWindow(to_tensors(raster)[0].float(), torch.from_numpy(raster.full_mask.all(0)))


def find_dominant_ratio(windows: Sequence[SceneWindow]) -> int:
    """Return the training ratio nearest to the ratio of the largest area of `windows` that has guides."""
    areas: Counter[float] = Counter()
    for window in windows:
        areas[window.ratio] += 0 if window.guides is None else window.valid_mask.numel()
    dominant = max(areas, key=areas.__getitem__, default=2)
    return min(RATIO_PROBABILITIES, key=lambda ratio: abs(ratio - dominant))


class PairGenerator:
    """Generates one training pair deterministically from a seed.

    Args:
        windows: The windows to crop from.
        size: Height and width of the pair in LR pixels.
        seed: Seed of all random choices.
    """

    def __init__(self, windows: Sequence[SceneWindow], size: int, seed: str) -> None:
        self._windows, self._size = windows, size + 2 * MARGIN
        self._random = random.Random(seed)
        self._dominant_ratio = dominant = find_dominant_ratio(windows)
        max_size = max((min(window.valid_mask.shape) for window in windows), default=0)
        weights = RATIO_PROBABILITIES | {2: RATIO_PROBABILITIES[dominant], dominant: RATIO_PROBABILITIES[2]}
        self._ratios = {ratio: weight for ratio, weight in weights.items() if ratio * self._size <= max_size}

    def generate_pair(self) -> GuidedPair | None:
        """Return the pair, or None if every attempt found nodata or bands that no guide explains."""
        attempts = (self._try_generate_pair() for _ in range(MAX_ATTEMPTS if self._ratios else 0))
        return next(filter(None, attempts), None)

    def _try_generate_pair(self) -> GuidedPair | None:
        rng = self._random
        ratio = rng.choices(list(self._ratios), list(self._ratios.values()))[0]
        has_guides = rng.random() < REAL_GUIDE_PROBABILITY / (1 if ratio == self._dominant_ratio else 5)
        candidates = [window for window in self._windows if min(window.valid_mask.shape) >= ratio * self._size]
        if not (candidates := [window for window in candidates if (window.guides is not None) == has_guides]):
            return None
        window = rng.choices(candidates, [window.valid_mask.numel() ** 0.7 for window in candidates])[0]
        # As in a real scene, the calibration also covers areas outside the pair.
        crops = [self._sample_crop(window, ratio * self._size) for _ in range(rng.choice(CROP_COUNTS))]
        if not all(crop.valid_mask.all() for crop in crops):
            return None
        simulator = SceneSimulator(rng, ratio)
        bands = torch.stack([crop.bands for crop in crops])
        real_guides = [crop.guides for crop in crops if crop.guides is not None]
        references, lr, guides = simulator.simulate_scene(bands, torch.stack(real_guides) if real_guides else None)
        grid = ResamplingGrid.from_planes(references, ratio)
        samples = [CalibrationSample(grid, *pair) for pair in zip(lr, guides, strict=True)]
        if not (calibration := calibrate_bands(samples, estimate_shift=False)):
            return None
        guided = [band for band, is_guided in enumerate(calibration.is_guided) if is_guided]
        calibration = calibration.select_bands(guided)
        reference, lr = (calibration.band_normalization.normalize(planes[0, guided]) for planes in (references, lr))
        reference, lr = simulator.add_water(grid, reference, lr)
        components, usable_mask = simulator.corrupt_guides(grid, calibration.compute_components(grid, guides[0]))
        grid = grid.with_calibration(calibration.mtf, 0, 0)
        selected = (rng.sample(range(len(guided)), len(guided)) * BANDS_PER_PAIR)[:BANDS_PER_PAIR]
        calibration = calibration.select_bands(selected)
        guide_detail = GuideDetail.from_guides(grid, components, usable_mask)
        sibling_prediction = combine_planes(calibration.sibling_coefficients, lr)
        network_input = build_network_input(grid, lr[selected], sibling_prediction, guide_detail, calibration)
        return _build_pair(grid, reference[selected], lr[selected], network_input)

    def _sample_crop(self, window: SceneWindow, size: int) -> SceneWindow:
        rng, shape = self._random, window.valid_mask.shape
        # Downsampling gives oversampled imagery detail up to its Nyquist frequency.
        reduction = rng.choice([reduction for reduction in (1, 1.25, 1.5, 2, 2) if reduction * size <= min(shape)])
        span = size if window.guides is not None else int(size * reduction)
        top, left = (rng.randint(0, length - span) for length in shape)
        quarter_turns, is_transposed = rng.randrange(4), rng.random() < 0.5

        def crop_planes(planes: Tensor, factor: int = 1) -> Tensor:
            square = planes[..., factor * top : factor * (top + span), factor * left : factor * (left + span)]
            return (square.mT if is_transposed else square).rot90(quarter_turns, (-2, -1))

        bands, guides = crop_planes(window.bands), None if window.guides is None else crop_planes(window.guides, 2)
        if span > size:
            bands = SensorModel(0.5).downsample(ResamplingGrid.from_planes(bands, reduction), bands)[:, :size, :size]
        return SceneWindow(bands, crop_planes(window.valid_mask), guides)


def _build_pair(grid: ResamplingGrid, reference: Tensor, lr: Tensor, network_input: NetworkInput) -> GuidedPair:
    hr = torch.cat([(reference - network_input.estimate)[:, None], network_input.injected_details], 1)
    half_pixels = grid.apply(resample_to_half_pixels, hr)
    # Above ratio 2, the gains also act on frequencies that half pixels cannot hold. One sample of each stands for them.
    remainder = hr - grid.apply(resample_from_subpixels, half_pixels)
    indexes = ((torch.arange(half_pixels.shape[-1]) + 0.5) * grid.rows.step / 2).long()
    terms = F.pixel_unshuffle(torch.stack([half_pixels, remainder[..., indexes, :][..., indexes]], 2), 2)
    baselines = reference.mean((1, 2), keepdim=True), grid.apply(upsample_cubic, lr)
    inputs, scale, terms, *differences = (
        planes[..., MARGIN:-MARGIN, MARGIN:-MARGIN]
        for planes in (*network_input[:2], terms, *(to_subpixels(grid, reference - baseline) for baseline in baselines))
    )
    # The floor limits the weight of a band that the regression reproduces almost exactly.
    rmse = (2 * terms[:, 0].square() + 0.01 * scale.square()).mean((1, 2, 3), keepdim=True).sqrt()
    return GuidedPair(inputs, *(planes / rmse for planes in (torch.cat([scale, terms.flatten(1, 2)], 1), *differences)))
