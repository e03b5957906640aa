"""Degradations, which make synthetic low-resolution images. Every kernel is symmetric, so none shifts the image."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from rasterio.enums import ColorInterp
from torch import Tensor

from srcli.data import jpeg
from srcli.data.batch_random import BatchRandom
from srcli.data.orthorectification import simulate_product
from srcli.errors import UsageError
from srcli.inference.masking import restore_valid_mask
from srcli.inference.normalization import to_lossless_float
from srcli.matrix_filters import blur_gaussian
from srcli.raster.data import RasterData, saturate_cast
from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window
from srcli.resampling import compute_tap_offsets, evaluate_cubic_kernel, filter_and_decimate

FILTER_RADIUS = 2
"""The radius of every downsampling kernel, in low-resolution pixels."""

KERNEL_THRESHOLDS = {"box": 0.68, "bicubic": 0.4, "nearest": 0.13}
"""Cumulative probabilities of the kernels for three quarters of the `sensor` mix. The remainder is optical blur.

With the last quarter, RGB images get box 46%, blur 24%, bicubic 20% and nearest 10%. Single bands get nearest 35% and
box 21%.
"""
PRODUCT_PROBABILITIES = (0.12, 0.4, 0.55)
UPSAMPLED_PROBABILITIES = (0.04, 0.26, 0.16)
"""For RGB, a single band and a group of bands in the `sensor` mix: that the kernel is replaced by orthorectification,
and that the image was upsampled before."""
DECIMATED_TARGET_SIGMA = 0.22
"""In low-resolution pixels. The least-error estimate of a decimated image has a cusp at each sample, which appears as
a dot at x4. That of the slightly blurred image has none."""

PARAMETER_RANGES = {"mtf": (0.1, 0.6), "noise": (0, 50), "speckle": (0, 1), "quality": (1, 100)}


@dataclass(frozen=True)
class Degradation:
    """A downsampling kernel, followed by optional speckle, noise and JPEG compression."""

    kernel: str
    """`bicubic`, `box`, `nearest`, `blur`, `ortho`, or `sensor` for a random mix of all degradations."""
    mtf: float = 0.3
    """The modulation transfer function of `blur` and `ortho` at the low-resolution Nyquist frequency."""
    noise: float = 0
    """The standard deviation of additive noise, in 8-bit levels."""
    speckle: float = 0
    """The standard deviation of multiplicative noise."""
    quality: float = 0
    """The JPEG quality; 0 for no compression."""

    def __call__(
        self,
        hr: Tensor,
        scale: int,
        random: BatchRandom,
        is_single_band: Tensor | bool = False,
        is_band_group: Tensor | bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Degrade a batch of images.

        Args:
            hr: Images (N, C, H, W) in [0, 1].
            scale: The downsampling factor.
            random: The source of random numbers.
            is_single_band: For each image, whether it is a single band instead of RGB.
            is_band_group: For each image, whether it is a group of continuous bands instead of RGB.

        Returns:
            The unrounded low-resolution images, and their targets, which are `hr` unless `sensor` blurred it.
        """
        if self.kernel == "sensor":
            return _apply_random_sensor(hr, scale, random, is_single_band, is_band_group)
        if self.kernel == "ortho":
            lr = simulate_product(hr, scale, self.mtf, random, is_single_band)
        else:
            weights = _compute_filter_weights(self.kernel, scale, hr.new_full((1, 1), self.mtf))
            lr = filter_and_decimate(hr, weights, scale)
        if self.speckle:
            lr = lr * (1 + self.speckle * random.normal(1, *lr.shape[2:]))
        if self.noise:
            lr = lr + self.noise / 255 * random.normal(*lr.shape[1:])
        if self.quality:
            lr = jpeg.simulate_jpeg(lr, hr.new_full((1, 1, 1, 1), self.quality))
        return lr, hr


DEGRADATIONS = {
    "bicubic": Degradation("bicubic"),
    "box": Degradation("box"),
    "blur": Degradation("blur"),
    "ortho": Degradation("ortho"),
    "noise": Degradation("blur", noise=2),
    "jpeg": Degradation("bicubic", quality=75),
    "nearest": Degradation("nearest"),
    "sensor": Degradation("sensor"),
}


def parse_degradation(text: str) -> Degradation:
    """Return the degradation that `text` names, such as `blur:mtf=0.2,noise=1`.

    Raises:
        UsageError: The name or a parameter is unknown, or a value is out of range.
    """
    kind, _, parameters = text.partition(":")
    if kind not in DEGRADATIONS:
        raise UsageError(f"there is no degradation {kind!r}; choose {', '.join(DEGRADATIONS)}")
    degradation = DEGRADATIONS[kind]
    allowed = [name for name in PARAMETER_RANGES if name != "mtf" or degradation.kernel in ("blur", "ortho")]
    if kind == "sensor" and parameters:
        raise UsageError("the sensor degradation is a fixed mix and takes no parameters")
    values = {}
    for name, _, value in (item.partition("=") for item in parameters.split(",") if item):
        if name not in allowed:
            raise UsageError(f"{kind} has no parameter {name!r}; it has {', '.join(allowed)}")
        low, high = PARAMETER_RANGES[name]
        try:
            values[name] = float(value)
        except ValueError:
            values[name] = math.nan
        if not low <= values[name] <= high:
            raise UsageError(f"{name} must be a number from {low} to {high}, not {value!r}")
    return replace(degradation, kernel=degradation.kernel, **values)


def _compute_filter_weights(kernel: str, scale: int, mtf: Tensor) -> Tensor:
    """Return one row of unnormalized `kernel` weights for each row of `mtf`."""
    offsets = compute_tap_offsets(scale, FILTER_RADIUS * scale, mtf).expand(len(mtf), -1)
    match kernel:
        case "bicubic":
            return evaluate_cubic_kernel(offsets / scale)
        case "box":
            return (offsets.abs() < scale / 2).to(mtf.dtype)
        case "nearest":
            # At an even scale no input pixel lies at the output pixel's center, so that value is interpolated.
            return evaluate_cubic_kernel(offsets)
    variance = -2 * mtf.log() * (scale / math.pi) ** 2
    return torch.exp(-offsets.square() / (2 * variance))


def _apply_random_sensor(
    hr: Tensor, scale: int, random: BatchRandom, is_single_band: Tensor | bool, is_band_group: Tensor | bool
) -> tuple[Tensor, Tensor]:
    """Apply the `sensor` mix. Continuous bands get more orthorectification, upsampling and decimation than RGB."""

    def draw_by_kind(rgb: float, single: float, group: float) -> Tensor:
        return random.bernoulli(rgb + (single - rgb) * is_single_band + (group - rgb) * is_band_group)

    hr, factors = _simulate_prior_upsampling(hr, draw_by_kind(*UPSAMPLED_PROBABILITIES), 2.5 * scale, random)
    mtf = random.uniform(0.15, 0.5, (1,)).to(hr.dtype)
    # A quarter of the images use the kernel that is slowest to learn: nearest for bands, and box for RGB.
    nearest_start, box_start = 0, KERNEL_THRESHOLDS["bicubic"]
    nearest_or_box = torch.where(draw_by_kind(0, 1, 0.5), nearest_start, box_start)
    selector = torch.where(random.bernoulli(0.25), nearest_or_box, random.uniform()).view(-1, 1)
    # If the low-resolution image is still oversampled, blur is indistinguishable from content, and a model that
    # learns to deblur it scores below bicubic. Those images get only the bicubic or nearest kernel.
    selector = torch.where(factors > 1.2 * scale, selector * KERNEL_THRESHOLDS["bicubic"], selector)
    weights = _compute_filter_weights("blur", scale, mtf)
    for kernel, threshold in KERNEL_THRESHOLDS.items():
        weights = torch.where(selector < threshold, _compute_filter_weights(kernel, scale, mtf), weights)
    is_native = (factors == 1)[..., None, None]
    is_product = draw_by_kind(*PRODUCT_PROBABILITIES) & is_native
    product = simulate_product(hr, scale, random.uniform(0.18, 0.42), random, is_single_band)
    product = product + random.log_uniform(0.1 / 255, 2 / 255) * random.normal(*product.shape[1:])
    lr = torch.where(is_product, product, filter_and_decimate(hr, weights, scale))
    is_decimated = (selector < KERNEL_THRESHOLDS["nearest"])[..., None, None] & ~is_product
    hr = torch.where(is_decimated & is_native, blur_gaussian(hr, DECIMATED_TARGET_SIGMA * scale), hr)

    shared_noise = random.normal(1, *lr.shape[2:])
    lr = lr * (1 + random.bernoulli(0.03) * random.uniform(0, 0.04) * shared_noise)
    lr = lr + random.bernoulli(0.15) * random.uniform(0, 4 / 255) * random.normal(*lr.shape[1:])
    return torch.where(draw_by_kind(0.14, 0.06, 0.06), jpeg.simulate_jpeg(lr, random.uniform(60, 95)), lr), hr


def _simulate_prior_upsampling(
    hr: Tensor, is_selected: Tensor, max_factor: float, random: BatchRandom
) -> tuple[Tensor, Tensor]:
    """Blur and requantize the images that `is_selected` marks, as if they had been upsampled by up to `max_factor`.

    Returns the images, which also become the targets, and each one's factor.
    """
    factors = torch.where(is_selected, random.log_uniform(1.3, max_factor), 1).view(-1, 1)
    blurred = filter_and_decimate(
        hr, evaluate_cubic_kernel(compute_tap_offsets(1, math.ceil(2 * max_factor), hr) / factors), 1
    )
    value_range = blurred.amax((1, 2, 3), keepdim=True) - blurred.amin((1, 2, 3), keepdim=True)
    step = (value_range / random.log_uniform(12, 2000)).clamp(min=1e-6)
    return torch.where(is_selected, (blurred / step).round() * step, hr), factors


def get_divisible_window(metadata: RasterMetadata, scale: int) -> Window:
    """Return the largest top-left window of the raster `metadata` whose height and width `scale` divides."""
    return Window(0, 0, metadata.height // scale * scale, metadata.width // scale * scale)


def degrade_raster(
    hr: RasterData, metadata: RasterMetadata, scale: int, degradation: Degradation, seed: int
) -> RasterData:
    """Simulate what a lower-resolution sensor would have stored for a raster of any dtype.

    Args:
        hr: The pixels.
        metadata: Their metadata.
        scale: The downsampling factor.
        degradation: The degradation of continuous bands. Categorical bands are decimated.
        seed: Seeds a random degradation.

    Returns:
        Pixels of the same dtype. Each is valid only if all the high-resolution pixels that it covers are.
    """
    hr = hr.crop(get_divisible_window(metadata, scale))
    filled, random = hr.fill_nearest(), BatchRandom.from_seed(seed)
    decimated = _decimate_raster(hr, scale)
    lr = decimated.data.copy()
    for bands in map(list, metadata.band_groups):
        values = filled[bands]
        if metadata.bands[bands[0]].color_interp == ColorInterp.alpha and values.min() == values.max():
            continue
        low, high = (0, 255) if values.dtype == np.uint8 else (float(values.min()), float(values.max()))
        images = to_lossless_float(values)[None]
        degraded, _ = degradation((images - low) / (high - low or 1), scale, random)
        lr[bands] = saturate_cast((degraded[0] * (high - low) + low).numpy(), values.dtype)
    return restore_valid_mask(lr, decimated, metadata)


def _decimate_raster(hr: RasterData, scale: int) -> RasterData:
    """Take one pixel from each `scale` x `scale` block of `hr`: an invalid one if any, else the central one."""
    center = slice(scale // 2, None, scale)
    values = hr.data[:, center, center].copy()
    if hr.valid_mask is None:
        return RasterData(values)
    valid_mask = np.ones(values.shape, bool)
    for row, column in np.ndindex(scale, scale):
        invalid = ~hr.valid_mask[:, row::scale, column::scale]
        np.copyto(values, hr.data[:, row::scale, column::scale], where=invalid)
        valid_mask &= ~invalid
    return RasterData(values, valid_mask)
