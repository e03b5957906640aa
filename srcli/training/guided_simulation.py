"""Simulates what a multiresolution sensor delivers: LR bands and their guides, with the artifacts of real products.

Tensors are (crops, planes, height, width) unless stated. All crops of one scene share their sensor.
"""

import random

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.data.batch_random import BatchRandom
from srcli.data.orthorectification import (
    DetectorGeometry,
    blur_optically,
    draw_heading,
    resample_to_map,
    sample_detectors,
)
from srcli.data.reduced_resolution import SensorModel
from srcli.models.guided.operators import ResamplingGrid, blur_lr, upsample_cubic
from srcli.models.guided.regression import combine_planes


class SceneSimulator:
    """Draws one sensor and its artifacts.

    Args:
        rng: The source of all random choices.
        ratio: The size of an LR pixel in HR pixels.
    """

    def __init__(self, rng: random.Random, ratio: int) -> None:
        self._random, self._ratio = rng, ratio
        self._generator = torch.Generator().manual_seed(rng.getrandbits(63))
        self._sensor = self._sample_sensor()

    def simulate_scene(self, bands: Tensor, real_guides: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Degrade the crops of a scene.

        Args:
            bands: Bands on their native grid, which becomes the HR grid.
            real_guides: Their guides at half their pixel size. If None, guides are derived from `bands`.

        Returns:
            The HR references, the LR bands, and the HR guides.
        """
        rng, observed = self._random, None
        if real_guides is not None:
            bands, guides = self._select_real_guides(bands, real_guides)
        elif self._sample_bernoulli(0.88):
            if self._sample_bernoulli(0.7 if self._ratio > 2 else 0.1):
                bands, observed = self._add_moving_objects(bands)
            guides = self._simulate_pan(bands)
        else:
            # The last band is usually near infrared, which visible bands explain least.
            target = bands.shape[1] - 1 if self._sample_bernoulli(0.6) else rng.randrange(bands.shape[1])
            bands, guides = bands[:, [target]], bands[:, [band for band in range(bands.shape[1]) if band != target]]
        is_pan = guides.shape[1] == 1
        # At ratio 2, more resampled pairs cost Landsat 8 over 0.3 dB at reduced resolution.
        pan_probability = 0.25 if self._ratio > 2 else 0.1
        if observed is not None or self._sample_bernoulli(pan_probability if is_pan else 0.4):
            lr = self._orthorectify(bands if observed is None else observed, is_pan)
        else:
            # No calibration is exact, so some pairs keep a small misregistration.
            sigma = 0.04 * self._ratio * self._sample_bernoulli(0.15)
            grid = self._shift_randomly(ResamplingGrid.from_planes(bands, self._ratio), sigma)
            lr = self._sensor.downsample(grid, bands)
        count = bands.shape[1]
        kept = rng.sample(range(count), rng.randint(1, min(3, count)) if self._sample_bernoulli(0.25) else count)
        return bands[:, kept], self._add_noise(lr[:, kept], probability=0.25, max_level=0.1), guides

    def add_water(self, grid: ResamplingGrid, reference: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        """Sometimes flatten areas of one crop's normalized bands, so that only their guides have texture there.

        Args:
            grid: The crop's grid.
            reference: The bands (C, H, W) on the HR grid.
            lr: The bands on the LR grid.

        Returns:
            The new `reference` and `lr`.
        """
        if not self._sample_bernoulli(0.04):
            return reference, lr
        land = grid.apply(upsample_cubic, self._sample_field(grid, 5).mul(4).clamp(0, 1)).clamp(0, 1)
        reference = reference.amin((1, 2), keepdim=True).lerp(reference, land)
        noise = self._random.choice([0.003, 0.03, 0.1]) * self._sample_normal(*lr.shape)
        return reference, self._sensor.downsample(grid, reference) + noise

    def corrupt_guides(self, grid: ResamplingGrid, guides: Tensor) -> tuple[Tensor, Tensor | None]:
        """Sometimes put nodata, clouds or displaced content into random areas of one crop's guides.

        Args:
            grid: The crop's grid.
            guides: Its components (C, H, W).

        Returns:
            The guides, and their usable mask or None.
        """
        if not self._sample_bernoulli(0.1):
            return guides, None
        rng = self._random
        intact = (self._sample_field(grid, 4) + rng.uniform(-1.5, 0.5)).mul(3).clamp(0, 1)
        if self._sample_bernoulli(0.3):
            return guides, intact.round()
        if self._sample_bernoulli(0.3):
            field = self._sample_field(ResamplingGrid.from_planes(guides, 1), rng.choice([1, 2, 4]))
            clouds = field + rng.uniform(-1, 0.5)
            contrast = guides.std((1, 2), keepdim=True) * self._sample_normal(len(guides), 1, 1).sign()
            corrupted = guides + clouds.relu() * contrast * rng.uniform(0.5, 4)
        else:
            max_shift = rng.choice([4, guides.shape[1] // 2])
            corrupted = guides.roll([rng.randint(-max_shift, max_shift) for _ in grid], (1, 2)) * rng.uniform(0.7, 2)
        return corrupted.lerp(guides, grid.apply(upsample_cubic, intact)), None

    def _select_real_guides(self, bands: Tensor, guides: Tensor) -> tuple[Tensor, Tensor]:
        """Return the references, and `guides` downsampled to their grid: all, a subset, or a pan band made of them."""
        rng, count = self._random, guides.shape[1]
        sensor = self._sensor if self._sample_bernoulli(0.93) else self._sample_sensor()
        guides = sensor.downsample(ResamplingGrid.from_planes(guides, 2), guides)
        if count > 1 and self._sample_bernoulli(0.2):
            return torch.cat([bands, guides], 1), self._simulate_pan(guides)
        if self._sample_bernoulli(0.75):
            return bands, guides
        # The first three are usually the visible bands, which are weak guides for infrared ones.
        if self._sample_bernoulli(0.7):
            return bands, guides[:, :3]
        return bands, guides[:, rng.sample(range(count), rng.randint(1, count))]

    def _simulate_pan(self, bands: Tensor) -> Tensor:
        """Return a random linear combination of `bands` with its own sharpness, misregistration and noise."""
        weights = torch.rand(1, bands.shape[1], generator=self._generator) + 0.1
        weights[:, 3:] *= self._random.choice([0, 0.5, 1, 1.5])
        pan = torch.stack([combine_planes(weights, planes) for planes in bands])
        grid = ResamplingGrid.from_planes(pan, 1)
        pan = pan.lerp(grid.apply(blur_lr, pan, 0.8), self._random.triangular(-0.5, 0.9, 0.2))
        pan = self._shift_randomly(grid, 0.1).apply(upsample_cubic, pan)
        return self._add_noise(pan, probability=0.6, max_level=0.3)

    def _add_moving_objects(self, bands: Tensor) -> tuple[Tensor, Tensor]:
        """Add small high-contrast objects. Return `bands` as the guide sees them, and after half of them moved."""
        rng, ratio, reference, observed = self._random, self._ratio, bands.clone(), bands.clone()
        for crop, contrast in enumerate(bands.std((2, 3), keepdim=True)):
            for _ in range(rng.choice([0, 4, 10, 24])):
                height, width = (rng.randint(1, round(1.5 * ratio)) for _ in range(2))
                top, left = (rng.randint(2 * ratio, size - 4 * ratio) for size in bands.shape[2:])
                color = contrast * (1 + rng.choice([0.05, 0.1, 0.4]) * self._sample_normal(*contrast.shape))
                color *= rng.lognormvariate(0.4, 0.6) * (1 if self._sample_bernoulli(0.8) else -0.4)
                reference[crop, :, top : top + height, left : left + width] += color
                if self._sample_bernoulli(0.5):
                    top, left = (position + rng.randint(-2 * ratio, 2 * ratio) for position in (top, left))
                observed[crop, :, top : top + height, left : left + width] += color
        return reference, observed

    def _orthorectify(self, hr: Tensor, is_pan: bool) -> Tensor:
        """Return the LR product of `hr`: sampled on a rotated detector grid for each band, and resampled to the map.

        A pansharpened sensor gets stronger artifacts: off-nadir pixel sizes, parallax and MTF compensation.
        """
        rng, batch_random = self._random, BatchRandom(1, hr.device, self._generator)
        (crop_count, band_count), size = hr.shape[:2], hr.shape[-1] // self._ratio
        spacing = rng.uniform(0.95, 1.25) if is_pan else rng.uniform(0.98, 1.03)
        origins = batch_random.uniform(-0.5, 0.5, (1 if is_pan and self._sample_bernoulli(0.5) else band_count, 1, 2))
        geometry = DetectorGeometry.from_heading(
            draw_heading(batch_random), torch.full((2,), 1 / spacing), origins.expand(1, band_count, crop_count, 2)
        )
        blurred = blur_optically(hr, self._ratio, rng.uniform(0.2, 0.55) ** spacing**2, batch_random)
        blurred = self._add_parallax(blurred, rng.uniform(0, 0.25 if is_pan else 0.06)).transpose(0, 1)[None]
        shared_geometry = DetectorGeometry(*(part[:, :, :1] for part in geometry))
        samples = sample_detectors(blurred, self._ratio, shared_geometry, torch.zeros(1, 1, 1, 2))[:, :, :, 0]
        if is_pan and self._sample_bernoulli(0.35):
            samples += rng.uniform(0, 0.8) * ResamplingGrid.from_planes(samples, 1).extract_detail(samples, 0.7)
        return resample_to_map(samples, geometry, (size, size), batch_random)[0].transpose(0, 1)

    def _add_parallax(self, hr: Tensor, sigma: float) -> Tensor:
        """Warp `hr` by a smooth random field of `sigma` LR pixels, which differs somewhat between bands."""
        cells, planes = self._random.choice([2, 4, 8, 14]), hr.flatten(0, 1)[:, None]
        common, separate = (self._sample_normal(len(hr), count, 2, cells, cells) for count in (1, hr.shape[1]))
        field = (common + self._random.uniform(0, 0.6) * separate).flatten(0, 1) * (
            2 * sigma * self._ratio / hr.shape[-1]
        )
        points = F.affine_grid(torch.eye(2, 3)[None], [1, 1, *hr.shape[2:]], align_corners=False)
        points = points + F.interpolate(field, hr.shape[2:], mode="bilinear").permute(0, 2, 3, 1)
        return F.grid_sample(planes, points, "bilinear", "reflection", align_corners=False).view(hr.shape)

    def _sample_sensor(self) -> SensorModel:
        if self._sample_bernoulli(0.3):
            return SensorModel(has_prefilter=self._sample_bernoulli(0.85))
        return SensorModel(round(self._random.triangular(0.18, 0.5, 0.28), 2))

    def _shift_randomly(self, grid: ResamplingGrid, sigma: float) -> ResamplingGrid:
        return grid.with_calibration(0, *(round(self._random.gauss(0, sigma), 1) for _ in grid))

    def _add_noise(self, planes: Tensor, probability: float, max_level: float) -> Tensor:
        """Add Gaussian noise with `probability`. `max_level` is relative to the planes' high-frequency detail."""
        amplitude = ResamplingGrid.from_planes(planes, 1).extract_detail(planes).abs().mean((0, 2, 3), keepdim=True)
        level = max_level * self._random.random() * self._sample_bernoulli(probability)
        return planes + 3 * level * amplitude * self._sample_normal(*planes.shape)

    def _sample_field(self, grid: ResamplingGrid, sigma: float) -> Tensor:
        """Return a random field of unit variance on the LR pixels of `grid`, with correlation length `sigma`."""
        field = grid.apply(blur_lr, self._sample_normal(*(axis.lr_size for axis in grid)), sigma)
        return field / field.std()

    def _sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _sample_bernoulli(self, probability: float) -> bool:
        return self._random.random() < probability
