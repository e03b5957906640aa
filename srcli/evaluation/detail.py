"""The detail score, which compares a prediction with a real image from another sensor.

It is the fall from bicubic in 1 - r**2, in dB, where r is the correlation of the high-pass filtered prediction and
reference. Unlike PSNR, it does not depend on the sensors' gains and offsets, or on slow changes between their dates.
"""

import math

import numpy as np
import torch
from scipy import fft, ndimage

from srcli.data.chips import LoadedChip
from srcli.data.lr_source import list_continuous_bands
from srcli.data.registration import MAX_SHIFT
from srcli.evaluation.protocol import average_ignoring_nan
from srcli.inference.masking import upsample_nearest
from srcli.raster.data import Array, RasterData
from srcli.raster.factory import open_raster
from srcli.resampling import upsample_bicubic

# In low-resolution pixels.
HIGH_PASS_SIGMA = 1.5
REGISTRATION_SIGMA = 0.5
BORDER_WIDTH = 6
NODATA_MARGIN = 2

MIN_SCORED_PIXELS = 64
"""In low-resolution pixels."""
MIN_UNEXPLAINED = 1e-10
"""Bounds the score of an exact prediction."""


def upsample_baseline(lr: RasterData, scale: int) -> Array:
    """Return `lr` upsampled by `scale` with the bicubic kernel, as floats with NaN for nodata."""
    baseline = upsample_bicubic(torch.from_numpy(lr.fill_nearest().astype(float))[None], scale)[0].numpy()
    # A band without any data stays 0, because NaN would leave no pixel that is valid in all bands.
    valid_mask = lr.full_mask | ~lr.full_mask.any((1, 2), keepdims=True)
    return np.where(upsample_nearest(valid_mask, scale), baseline, np.nan)


def estimate_shift(baseline: Array, reference: Array, scale: int, max_shift: float) -> Array:
    """Estimate a subpixel translation from the peak of the band-pass filtered cross-correlation.

    Args:
        baseline: The upsampled low-resolution image: floats (bands, height, width), with NaN for nodata.
        reference: The high-resolution image on the same grid, with any number of bands.
        scale: The upscaling factor of `baseline`.
        max_shift: The search radius, in low-resolution pixels.

    Returns:
        The (row, column) shift that moves `baseline` onto `reference`, in their pixels.
    """
    sigma, shape = REGISTRATION_SIGMA * scale, baseline.shape[1:]

    def compute_spectrum(image: Array) -> Array:
        plane = _fill_and_center(image).mean(0)
        high_pass = np.where(np.isfinite(image).all(0), plane - ndimage.gaussian_filter(plane, 3 * sigma), 0)
        return np.asarray(fft.rfft2(ndimage.gaussian_filter(high_pass, sigma)))

    correlation = fft.irfft2(compute_spectrum(reference) * compute_spectrum(baseline).conj(), shape)
    radius = min(math.ceil(max_shift * scale), min(shape) // 2 - 1)
    offsets = np.arange(-radius - 1, radius + 2)
    surface = correlation[np.ix_(offsets, offsets)]
    row, column = np.add(np.unravel_index(surface[1:-1, 1:-1].argmax(), (2 * radius + 1,) * 2), 1)
    sections = surface[row - 1 : row + 2, column], surface[row, column - 1 : column + 2]
    # The vertex of a parabola through the peak and its two neighbors.
    fractions = [(before - after) / (2 * (before - 2 * peak + after) or math.inf) for before, peak, after in sections]
    return np.asarray(offsets[[row, column]] + np.clip(fractions, -1, 1))


class DetailReference:
    """The high-frequency detail of a reference image, registered with an upsampled low-resolution image.

    Attributes:
        shift: The (row, column) shift of the reference relative to the baseline, in high-resolution pixels.
        correlations: The r of the baseline's bands (rows) with the reference's (columns). It is 0 for a constant band,
            and if fewer than `MIN_SCORED_PIXELS` pixels are valid in both images.
    """

    def __init__(self, baseline: Array, reference: Array, scale: int, shift: Array) -> None:
        """Filter the reference, and select the pixels to score.

        Args:
            baseline: The bicubic prediction: floats (bands, height, width), with NaN for nodata.
            reference: The high-resolution image on the same grid, likewise.
            scale: The upscaling factor.
            shift: The result of `estimate_shift`. All predictions share it, so none gains by its own registration.
        """
        self.shift, self._sigma = shift, HIGH_PASS_SIGMA * scale
        self._baseline_mask = np.isfinite(baseline)
        valid_mask = self._baseline_mask.all(0) & np.isfinite(reference).all(0)
        margin, border = NODATA_MARGIN * scale + math.ceil(np.abs(shift).max()), BORDER_WIDTH * scale
        self._scored_mask = np.zeros_like(valid_mask)
        interior = np.s_[border:-border, border:-border]
        self._scored_mask[interior] = ndimage.minimum_filter(valid_mask, 2 * margin + 1, mode="constant")[interior]
        if self._scored_mask.sum() < MIN_SCORED_PIXELS * scale**2:
            self._scored_mask[:] = False
        self._reference_detail = self._extract_detail(reference, np.zeros(2))
        self._baseline_detail = self._extract_detail(baseline, shift)
        self.correlations = self._baseline_detail @ self._reference_detail.T

    def compute_gains(self, prediction: Array) -> Array:
        """Return the detail score in dB of each band of `prediction`, or NaN for a band that cannot be scored.

        The bands of `prediction`, the baseline and the reference must correspond.
        """
        detail = self._extract_detail(np.where(self._baseline_mask, prediction, np.nan), self.shift)
        correlations = np.array(
            [np.vecdot(planes, self._reference_detail) for planes in (self._baseline_detail, detail)]
        )
        baseline_unexplained, unexplained = np.maximum(1 - correlations**2, MIN_UNEXPLAINED)
        return np.where(correlations[0] != 0, 10 * np.log10(baseline_unexplained / unexplained), np.nan)

    def _extract_detail(self, image: Array, shift: Array) -> Array:
        """Return the scored pixels of each band, shifted and high-pass filtered, with zero mean and unit norm."""
        details = np.zeros((len(image), self._scored_mask.sum()))
        if not details.size:
            return details
        shape = image.shape[1:]
        rows, columns = fft.fftfreq(shape[0])[:, None], fft.rfftfreq(shape[1])
        response = 1 - np.exp(-2 * (np.pi * self._sigma) ** 2 * (rows**2 + columns**2))
        response = response * np.exp(-2j * np.pi * rows * shift[0]) * np.exp(-2j * np.pi * columns * shift[1])
        for detail, plane in zip(details, _fill_and_center(image), strict=True):
            detail[:] = fft.irfft2(fft.rfft2(plane) * response, shape)[self._scored_mask]
            detail -= detail.mean()
            detail /= np.linalg.norm(detail) or 1
        return details


class PairDetailScorer:
    """Computes the detail score of predictions for one chip of a real pair."""

    def __init__(self, loaded: LoadedChip) -> None:
        """Read the reference of the chip `loaded`, and register it with a bicubic prediction."""
        chip, source, lr = loaded.chip, loaded.chip.lr_source, loaded.lr
        assert source and lr
        self._bands = list_continuous_bands(loaded.metadata)
        with (
            open_raster(chip.path, chip.read_options) as hr_reader,
            open_raster(source.path, chip.read_options) as other,
        ):
            planes = source.read_detail_reference(hr_reader, other.metadata, chip.window)
        baseline = upsample_baseline(lr.select_bands(self._bands), source.scale)
        shift = estimate_shift(baseline, planes, source.scale, MAX_SHIFT + 1)
        self._reference = DetailReference(baseline, planes, source.scale, shift)

    def compute_gain(self, prediction: Array) -> float:
        """Return the mean detail score over the bands of `prediction`, or NaN if the chip is too small."""
        return average_ignoring_nan(self._reference.compute_gains(prediction[self._bands]).tolist())


def _fill_and_center(image: Array) -> Array:
    """Return `image` with NaN replaced by the nearest value, less its first pixel so that a constant band is 0."""
    filled = RasterData(image, np.isfinite(image)).fill_nearest()
    return np.asarray(filled - filled[:, :1, :1])
