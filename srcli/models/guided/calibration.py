"""Estimates a scene's blur, misregistration and regression coefficients once, from sample windows.

A residual is 1 - R squared of the regression of a band's high-frequency detail on the guides'.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from srcli.models.guided.operators import ResamplingGrid, blur_hr, blur_lr, downsample
from srcli.models.guided.regression import MID_FREQUENCY_SIGMA, apply_ramp, combine_planes, compute_unsharp_mask

MAX_COMPONENTS = 6
"""More guides are reduced to this many principal components."""
WHITENING = 0.35
"""0 keeps the components' variances, and 1 equalizes them. Half or twice this value changes gains by 0.01 dB."""
BLOCK_SIZE, MIN_BLOCK_SIZE = 16, 5
"""In LR pixels. Each block has its own regression, so a cloud affects only the blocks that it covers."""
MTF_RANGE = (0.15, 0.92)
"""The search range. Sentinel-2, Landsat 8, IKONOS, GeoEye-1 and Gaofen-2 give 0.28 to 0.59."""
DECIMATED_MTF, BOX_MTF_MARGIN = 0.95, 0.03
"""A band that is sharper than a box filter by this margin was decimated by nearest neighbor. The guides' own detail
biases its estimate to as low as 0.71, which would oversharpen it."""
DEFAULT_MTF, CONSERVATIVE_MTF = 0.38, 0.55
"""The MTF assumed before estimation, and the one that an uncertain estimate rises to. A low MTF oversharpens."""
MAX_SHIFT, MIN_SHIFT = 10, 0.02
"""In LR pixels: the range of shifts that are corrected. Every tile needs the shift as additional halo."""
SHIFT_SEARCH_RADIUS = 1.5
"""In LR pixels. Shifts are tried within this of 0, and near the peak of the cross-correlation if that is farther."""
MIN_OFFSET = 0.4
"""In HR pixels. A band closer than this to its group shows no color fringe, and gets no offset."""
MAX_OFFSET_RESIDUAL = 0.5
"""A band with a larger first-quartile residual gets no offset, because its estimate would track clouds."""
SHIFT_QUANTILE = 0.2
"""A shift is applied only if this quantile of the blocks' estimates, and its complement, have the same sign."""
SCATTER_FLOOR, RESIDUAL_FLOOR = 0.03, 0.05
"""Floors that keep a block or band that fits by chance from dominating a weighted mean."""
RESIDUAL_TOLERANCE = 0.15
"""Bands whose residual is within this of the smallest are candidates for the group's MTF."""
LOG_MTF_TOLERANCE = 0.25
"""The group's MTF is the mean over the bands whose log MTF is within this of the sharpest candidate's."""
MTF_UNCERTAINTY_RANGE, SHARPNESS_UNCERTAINTY_RANGE = (0.15, 0.5), (0.3, 0.7)
"""Residuals over which the MTF moves to `CONSERVATIVE_MTF`, and over which a band's sharpness fades to 0."""
MIN_SHARPNESS = -0.7
"""Matching a softer band would remove the guide detail that it is being sharpened for."""
GRADIENT_SIGMA, GRADIENT_WEIGHT = 0.2, 0.3
"""Blur (LR pixels) and scale of a single guide's gradients. Half or twice either value costs at most 0.03 dB."""
MIN_R_SQUARED = 0.06
"""Of the best tenth of blocks, above chance. Cirrus and thermal bands measure below 0; other bands, 0.25 or more."""
MIN_HIGH_FREQUENCY_RATIO = 0.66
"""Relative to the guides. Landsat's upsampled thermal bands measure 0.6; native bands of five sensors, 0.81 or more."""
DARK_QUANTILE = 0.005
"""The quantile of a band that stands for zero reflectance, as in dark object subtraction."""
SIBLING_RIDGE = 0.01
"""Ridge penalty of the regression of a band on the others of its group, as a fraction of their power."""
MAX_NORMALIZED_VALUE = 1e6
"""Keeps squares and their products within the range of float32."""

Shift = tuple[float, float]
"""(y, x) in HR pixels, positive down and to the right."""


class CalibrationSample(NamedTuple):
    """One window of a group of LR bands, with its HR guides."""

    grid: ResamplingGrid
    lr: Tensor
    guides: Tensor
    usable_mask: Tensor | None = None
    """1 at the LR pixels around which the guides are valid, and 0 elsewhere."""


class BandNormalization(NamedTuple):
    """Each band's median and typical detail amplitude, shaped (bands, 1, 1)."""

    offset: Tensor
    scale: Tensor

    def normalize(self, planes: Tensor) -> Tensor:
        """Return `planes` (bands, [tiles,] height, width) minus the offset, divided by the scale, as float32."""
        values = (planes.flatten(1, -2) - self.offset).div_(self.scale).float()
        return values.clamp_(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE).view(planes.shape)


_PER_BAND_FIELDS = ("is_guided", "coefficients", "sharpness", "sibling_coefficients", "residuals", "dark_levels")


class Calibration(NamedTuple):
    """The estimates for one group of bands that share a native grid."""

    mtf: float
    shift: Shift
    """The group's misregistration relative to the guides."""
    offsets: list[Shift]
    """Each band's additional misregistration."""
    is_guided: Tensor
    """For each band, whether the guides explain its detail."""
    band_normalization: BandNormalization
    guide_normalization: BandNormalization
    basis: Tensor
    """Maps the guides to uncorrelated components in order of decreasing variance."""
    coefficients: Tensor
    """Regression coefficients over the whole scene, shaped (bands, components)."""
    sharpness: Tensor
    """For each band, the unsharp mask amount that matches the guides to it; negative for a softer band."""
    sibling_coefficients: Tensor
    """Shaped (bands, guided bands): the regression of each band on the other guided bands, whose aliasing differs."""
    residuals: Tensor
    """Shaped (bands, 3): the residual of the guides' high and mid frequencies, and that of the other bands."""
    dark_levels: Tensor
    """Shaped (bands, 2): the `DARK_QUANTILE` of each normalized band, and of its prediction from the guides."""

    @property
    def guide_coefficients(self) -> Tensor:
        """`coefficients` without those of a single guide's gradients."""
        return self.coefficients[:, : len(self.basis)]

    def compute_components(self, grid: ResamplingGrid, guides: Tensor) -> Tensor:
        """Return the regressors for the `guides` (guides, [tiles,] height, width) on the HR pixels of `grid`."""
        return _append_gradients(grid, combine_planes(self.basis, self.guide_normalization.normalize(guides)))

    def repeat_bands(self, count: int) -> Self:
        """Return the calibration in which each band occurs `count` times in a row."""
        return self._replace(
            offsets=[offset for offset in self.offsets for _ in range(count)],
            band_normalization=BandNormalization(*(t.repeat_interleave(count, 0) for t in self.band_normalization)),
            **{name: getattr(self, name).repeat_interleave(count, 0) for name in _PER_BAND_FIELDS},
        )

    def select_bands(self, bands: list[int] | slice) -> Self:
        """Return the calibration of the `bands` with these indexes."""
        return self._replace(
            offsets=self.offsets[bands] if isinstance(bands, slice) else [self.offsets[band] for band in bands],
            band_normalization=BandNormalization(*(part[bands] for part in self.band_normalization)),
            **{name: getattr(self, name)[bands] for name in _PER_BAND_FIELDS},
        )

    def to(self, device: torch.device) -> Self:
        """Return a copy whose tensors are on `device`."""
        return self._replace(
            band_normalization=BandNormalization(*(part.to(device) for part in self.band_normalization)),
            guide_normalization=BandNormalization(*(part.to(device) for part in self.guide_normalization)),
            **{name: getattr(self, name).to(device) for name in ("basis", *_PER_BAND_FIELDS)},
        )


def calibrate_bands(samples: Sequence[CalibrationSample], estimate_shift: bool = True) -> Calibration | None:
    """Estimate how a group of bands relates to its guides.

    Args:
        samples: Windows of one scene, in the file's units.
        estimate_shift: Whether to estimate misregistration. If false, all shifts are 0.

    Returns:
        The calibration, or None if the samples are too small, the shift exceeds `MAX_SHIFT`, or no band is explained.
    """
    if min((min(sample.lr.shape[1:]) for sample in samples), default=0) < MIN_BLOCK_SIZE + 2:
        return None
    bands = _estimate_normalization([(sample.grid, sample.lr) for sample in samples])
    guides = _estimate_normalization([(s.grid, s.grid.apply(downsample, s.guides)) for s in samples])
    samples = [s._replace(lr=bands.normalize(s.lr), guides=guides.normalize(s.guides)) for s in samples]
    basis = _compute_principal_components(_DetailBlocks(samples).compute_guide_detail(DEFAULT_MTF, (0, 0)))
    samples = [sample._replace(guides=combine_planes(basis, sample.guides)) for sample in samples]
    blocks = _DetailBlocks(samples)
    if not len(blocks.bands):
        return None

    zero_shifts = [(0.0, 0.0)] * (1 + len(bands.offset))
    shift, *offsets = _estimate_shifts(blocks, samples[0].grid) if estimate_shift else zero_shifts
    if any(abs(distance) > MAX_SHIFT * axis.step for distance, axis in zip(shift, samples[0].grid, strict=True)):
        return None
    if is_single_guide := len(basis) == 1:
        blocks = _DetailBlocks([s._replace(guides=_append_gradients(s.grid, s.guides)) for s in samples])
    mtf, sharpness = _estimate_blur(blocks, shift, is_single_guide, samples[0].grid.rows.step)
    lr_bands, lr_guides = [sample.lr for sample in samples], blocks.downsample_guides(mtf, shift)
    guide_detail = blocks.extract_detail(lr_guides)
    x, y = (part.transpose(0, 1).flatten(1) for part in (guide_detail, blocks.bands))
    coefficients, residual = _solve_least_squares(x, y).T.contiguous(), blocks.compute_residual(guide_detail)
    r_squared = (1 - residual).quantile(0.9, 0) - 4 * len(x) / blocks.bands.shape[2]
    predicted_ratio = blocks.compute_high_frequency_ratio([combine_planes(coefficients, lr) for lr in lr_guides])
    is_native = blocks.compute_high_frequency_ratio(lr_bands) > MIN_HIGH_FREQUENCY_RATIO * predicted_ratio
    if not (is_guided := (r_squared > MIN_R_SQUARED) & is_native).any():
        return None
    # The gradients' coefficients model the band's offset, which its own grid now corrects.
    coefficients[[any(offset) for offset in offsets], len(basis) :] = 0

    sibling_coefficients, sibling_residual = _regress_on_siblings(y, is_guided)
    mid_residual = blocks.compute_residual(
        *(blocks.extract_detail(p, MID_FREQUENCY_SIGMA) for p in (lr_guides, lr_bands))
    )
    residuals = torch.stack([residual.median(0).values, mid_residual.median(0).values, sibling_residual], 1)
    band_pixels, guide_pixels = (torch.cat([lr.flatten(1) for lr in planes], 1) for planes in (lr_bands, lr_guides))
    pixels = torch.stack([band_pixels, coefficients[:, : len(basis)] @ guide_pixels[: len(basis)]], 1)
    dark_levels = pixels.kthvalue(math.ceil(DARK_QUANTILE * pixels.shape[2]), 2).values
    statistics = coefficients, sharpness, sibling_coefficients, residuals, dark_levels
    return Calibration(mtf, shift, offsets, is_guided, bands, guides, basis, *statistics)


class _DetailBlocks:
    """The samples' detail on the LR grid, weighted to equalize contrast and shaped (blocks, planes, pixels)."""

    def __init__(self, samples: Sequence[CalibrationSample]) -> None:
        self._samples = samples
        self._block_size = min(BLOCK_SIZE, *(size - 2 for sample in samples for size in sample.lr.shape[1:]))
        self._weights = [self._compute_weight(sample) for sample in samples]
        masks = [s.lr.new_ones(1, 1) if s.usable_mask is None else s.usable_mask for s in samples]
        usable = self._split_into_blocks([mask.expand_as(s.lr[:1]) for mask, s in zip(masks, samples, strict=True)])
        self._is_usable = usable.mean((1, 2)) > 0.5
        self.bands = self.extract_detail([sample.lr for sample in samples])

    def compute_guide_detail(self, mtf: float, shift: Sequence[float]) -> Tensor:
        """Return the guides' detail as a sensor with this `mtf` and `shift` would measure it."""
        return self.extract_detail(self.downsample_guides(mtf, shift))

    def compute_guide_residual(self, mtf: float, shift: Sequence[float]) -> Tensor:
        """Return the residuals (blocks, bands) for a sensor with this `mtf` and `shift`."""
        return self.compute_residual(self.compute_guide_detail(mtf, shift))

    def compute_edge_detail(self, mtf: float, shift: Shift) -> Tensor:
        """Return the detail of the guides' unsharp mask, for a sensor with this `mtf` and `shift`."""
        pairs = [(sample.grid.with_calibration(mtf, *shift), sample.guides) for sample in self._samples]
        return self.extract_detail([grid.apply(downsample, compute_unsharp_mask(grid, hr)) for grid, hr in pairs])

    def compute_residual(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Return the adjusted residuals (blocks, bands) of regressing the blocks `y`, by default `bands`, on `x`."""
        y = self.bands if y is None else y
        error, total = ((part.square().sum(2) + 1e-4) for part in (y - _solve_least_squares(x, y).mT @ x, y))
        # Neighboring pixels of detail are correlated, so the effective sample size is about half the pixel count.
        return (error / total / max(0.1, 1 - 2 * x.shape[1] / x.shape[2])).clamp(max=1)

    def compute_high_frequency_ratio(self, planes: list[Tensor]) -> Tensor:
        """Return the ratio of high- to mid-frequency amplitude for each band of the samples' LR `planes`."""
        high, mid = self.extract_detail(planes), self.extract_detail(planes, MID_FREQUENCY_SIGMA)
        return (high.square().sum((0, 2)) / (mid.square().sum((0, 2)) + 1e-12)).sqrt()

    def find_correlation_peak(self) -> Tensor:
        """Return the lag (y, x), in whole LR pixels, of the strongest cross-correlation of bands and guides."""
        size = max(length for sample in self._samples for length in sample.lr.shape[1:]) * 3 // 2
        spectrum = torch.zeros(())
        for sample, guides, weight in zip(
            self._samples, self.downsample_guides(DEFAULT_MTF, (0, 0)), self._weights, strict=True
        ):
            x, y = (
                torch.fft.rfft2(sample.grid.extract_detail(lr, 1) * weight, (size, size)) for lr in (guides, sample.lr)
            )
            spectrum = spectrum + x[:, None] * y.conj()
        strength = torch.fft.irfft2(spectrum, (size, size)).square().sum((0, 1))
        return (torch.tensor(divmod(int(strength.argmax()), size)) + size // 2) % size - size // 2

    def downsample_guides(self, mtf: float, shift: Sequence[float]) -> list[Tensor]:
        """Return each sample's guides as a sensor with this `mtf` and `shift` would measure them."""
        return [s.grid.with_calibration(mtf, *shift).apply(downsample, s.guides) for s in self._samples]

    def extract_detail(self, planes: list[Tensor], *sigma: float) -> Tensor:
        """Return the blocks of the samples' LR `planes`, high-pass filtered with the default or the given `sigma`."""
        items = zip(self._samples, planes, self._weights, strict=True)
        details = [sample.grid.extract_detail(lr, *sigma) * weight for sample, lr, weight in items]
        return self._split_into_blocks(details)[self._is_usable]

    def _split_into_blocks(self, planes: list[Tensor]) -> Tensor:
        size = self._block_size
        blocks = (lr[:, 1:-1, 1:-1].unfold(1, size, size).unfold(2, size, size) for lr in planes)
        return torch.cat([block.flatten(3).flatten(1, 2).transpose(0, 1) for block in blocks])

    @staticmethod
    def _compute_weight(sample: CalibrationSample) -> Tensor:
        grid = sample.grid
        detail = grid.extract_detail(torch.cat([sample.lr, grid.apply(downsample, sample.guides)]))
        weight = (grid.apply(blur_lr, detail.square().mean(0), MID_FREQUENCY_SIGMA) + 0.1) ** -0.4
        return weight if sample.usable_mask is None else weight * sample.usable_mask


def _estimate_normalization(windows: list[tuple[ResamplingGrid, Tensor]]) -> BandNormalization:
    """Use the median and a winsorized mean of absolute detail, which are robust to hot pixels."""
    median = torch.cat([lr.flatten(1) for _, lr in windows], 1).median(1).values.float()[:, None, None]
    details = [grid.extract_detail((lr - median).float()).abs().flatten(1).double() for grid, lr in windows]
    amplitudes = torch.cat(details, 1)
    ceiling = amplitudes.kthvalue(math.ceil(0.995 * amplitudes.shape[1]), 1, keepdim=True).values
    scale = 1.5 * torch.where(ceiling > 0, amplitudes.minimum(ceiling), amplitudes).mean(1).float()[:, None, None]
    return BandNormalization(median, torch.where(scale > 0, scale, 1))


def _append_gradients(grid: ResamplingGrid, components: Tensor) -> Tensor:
    """Append the y and x gradients if `components` (C, ..., H, W) has one channel.

    Regression on the gradients models a subpixel shift, such as cloud parallax between bands.
    """
    if len(components) > 1:
        return components
    blurred = grid.apply(blur_hr, components, GRADIENT_SIGMA)
    gradients = torch.gradient(blurred, spacing=[1 / axis.step for axis in grid], dim=(-2, -1))
    return torch.cat([components, *(GRADIENT_WEIGHT * gradient for gradient in gradients)])


def _compute_principal_components(blocks: Tensor) -> Tensor:
    x = blocks.transpose(0, 1).flatten(1).double()
    powers, axes = (part.flip(-1)[..., :MAX_COMPONENTS] for part in torch.linalg.eigh(x @ x.T / max(1, x.shape[1])))
    powers = powers.clamp(min=1e-3)
    return (axes * (powers / powers[0]) ** (-WHITENING / 2) / powers[0].sqrt()).T.float().contiguous()


def _solve_least_squares(x: Tensor, y: Tensor) -> Tensor:
    gram = (x @ x.mT).double()
    gram.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-4).add_(1e-6)
    return torch.linalg.solve(gram, (x @ y.mT).double()).float()


def _regress_on_siblings(detail: Tensor, is_guided: Tensor) -> tuple[Tensor, Tensor]:
    """Regress each guided band of `detail` (bands, pixels) on the others. Return coefficients and residuals."""
    siblings = detail[is_guided].double()
    gram = siblings @ siblings.T
    # Each row of the precision matrix gives one leave-one-out regression.
    precision = torch.linalg.inv(gram + (SIBLING_RIDGE * gram.diagonal() + 1e-6).diag())
    coefficients = detail.new_zeros(len(detail), len(siblings))
    coefficients[is_guided] = (torch.eye(len(siblings)) - precision / precision.diagonal()[:, None]).float()
    error = detail - coefficients @ detail[is_guided]
    return coefficients, error.square().sum(1) / (detail.square().sum(1) + 1e-6)


def _estimate_shifts(blocks: _DetailBlocks, grid: ResamplingGrid) -> list[Shift]:
    """Return the group's shift, followed by each band's offset from it."""
    ratios = torch.tensor([axis.step for axis in grid], dtype=torch.float64)

    def compute_residuals(lr_shift: Tensor) -> Tensor:
        return blocks.compute_guide_residual(DEFAULT_MTF, (lr_shift * ratios).tolist())

    def compute_cost(lr_shift: Tensor) -> float:
        block_residuals = compute_residuals(lr_shift).mean(1)
        return float(block_residuals.sort().values[: 4 + len(block_residuals) // 6].mean())

    # Detail changes sign within one pixel, and a regression fits either sign, so a descent would stop at local minima.
    steps = sorted(torch.arange(-SHIFT_SEARCH_RADIUS, SHIFT_SEARCH_RADIUS + 0.5, 0.5).tolist(), key=abs)
    candidates = torch.tensor(list(product(steps, steps)))
    if (peak := blocks.find_correlation_peak()).abs().max() > 1:
        candidates = torch.cat([candidates, peak + candidates[candidates.abs().amax(1) < 1]])
    shift = min(candidates, key=compute_cost)
    quantiles = torch.zeros(3, 1 + blocks.bands.shape[1], 2)
    for step, (axis, direction) in product((0.25, 0.12), enumerate(torch.eye(2))):
        residuals = [compute_residuals(shift + sign * step * direction) for sign in (-1, 0, 1)]
        quantiles[..., axis] = shift[axis] + _compute_shift_quantiles(residuals, step)
        shift[axis] = quantiles[1, 0, axis]
    shift = _select_significant_shift(quantiles[:, 0])
    offsets = _select_significant_shift(quantiles[:, 1:] - shift) * ratios
    offsets *= offsets.norm(dim=1, keepdim=True) >= MIN_OFFSET
    offsets *= compute_residuals(shift).quantile(0.25, 0)[:, None] < MAX_OFFSET_RESIDUAL
    return [(round(y, 2) or 0.0, round(x, 2) or 0.0) for y, x in [(shift * ratios).tolist(), *offsets.tolist()]]


def _compute_shift_quantiles(residuals: list[Tensor], step: float) -> Tensor:
    """Return low, median and high quantiles over blocks of the remaining shift, for the group and then each band.

    `residuals` are those at -`step`, 0 and `step`. Parallax displaces a high cloud differently in each band, and yet a
    cloud can fit better than the surface does. Blocks are therefore weighted by the agreement of their bands.
    """
    before, center, after = residuals
    curvature = (before + after - 2 * center).clamp(min=1e-6)
    band_shifts = step * _compute_parabola_vertex(before, center, after, 2)
    precision = curvature / (center + 0.01) / step**2
    total = precision.sum(1, keepdim=True)
    group_shifts = (band_shifts * precision).sum(1, keepdim=True) / total
    scatter = (((band_shifts - group_shifts).square() * precision).sum(1, keepdim=True) + SCATTER_FLOOR) / total
    weights = (scatter * (center.mean(1, keepdim=True) + RESIDUAL_FLOOR)).double() ** -2
    shifts, levels = torch.cat([group_shifts, band_shifts], 1), (SHIFT_QUANTILE, 0.5, 1 - SHIFT_QUANTILE)
    return torch.from_numpy(np.quantile(shifts, levels, 0, method="inverted_cdf", weights=weights[:, 0].numpy()))


def _select_significant_shift(shift_quantiles: Tensor) -> Tensor:
    """Return the median of `shift_quantiles`, or 0 where the outer two do not exclude the georeferenced position."""
    low, median, high = shift_quantiles
    return median * ((low > MIN_SHIFT) | (high < -MIN_SHIFT))


def _estimate_blur(blocks: _DetailBlocks, shift: Shift, is_single_guide: bool, ratio: float) -> tuple[float, Tensor]:
    """Return the group's MTF and each band's sharpness. Poor fits underestimate the MTF, which would oversharpen."""
    candidates = torch.linspace(math.log(MTF_RANGE[0]), math.log(MTF_RANGE[1]), 10)
    residuals = [blocks.compute_guide_residual(math.exp(log_mtf), shift) for log_mtf in candidates.tolist()]
    log_mtfs, residual = _locate_minimum(candidates, residuals)
    sharpest = log_mtfs[residual < residual.min() + RESIDUAL_TOLERANCE].max()
    weights = ((log_mtfs - sharpest).abs() < LOG_MTF_TOLERANCE) / (residual + RESIDUAL_FLOOR) ** 2
    estimate = math.exp((log_mtfs * weights).sum() / weights.sum())
    if estimate > 1 / (ratio * math.sin(math.pi / 2 / ratio)) + BOX_MTF_MARGIN:
        estimate = DECIMATED_MTF
    uncertainty = float(apply_ramp(residual.min(), *MTF_UNCERTAINTY_RANGE))
    mtf = round(estimate + uncertainty * max(0, CONSERVATIVE_MTF - estimate), 2)
    # A conservative MTF lowers the estimated sharpness. That improves results with several guides, but not with one.
    assumed_mtf = round(estimate, 2) if is_single_guide else mtf
    guides, edges = blocks.compute_guide_detail(assumed_mtf, shift), blocks.compute_edge_detail(assumed_mtf, shift)
    amounts = torch.linspace(-1, 1, 7)
    sharpness, residual = _locate_minimum(amounts, [blocks.compute_residual(guides + a * edges) for a in amounts])
    return mtf, (sharpness * (1 - apply_ramp(residual, *SHARPNESS_UNCERTAINTY_RANGE))).clamp(min=MIN_SHARPNESS)


def _locate_minimum(candidates: Tensor, residuals: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each band's optimum, interpolated between evenly spaced `candidates`, and its first-quartile residual."""
    costs = (torch.stack(residuals) + 0.01).log()
    means, bands = costs.mean(1), torch.arange(costs.shape[2])
    index = means.argmin(0).clamp(1, len(candidates) - 2)
    vertex = _compute_parabola_vertex(means[index - 1, bands], means[index, bands], means[index + 1, bands])
    return candidates[index] + (candidates[1] - candidates[0]) * vertex, costs[index, :, bands].quantile(0.25, 1).exp()


def _compute_parabola_vertex(before: Tensor, center: Tensor, after: Tensor, max_distance: float = 1) -> Tensor:
    """Return the position of the minimum of the parabola through values at -1, 0 and 1."""
    return ((before - after) / (2 * (before + after - 2 * center).clamp(min=1e-9))).clamp(-max_distance, max_distance)
