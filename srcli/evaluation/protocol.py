"""Scoring protocols: which pixels, bands and data range a PSNR or SSIM is computed on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from srcli.errors import FatalError
from srcli.evaluation import metrics
from srcli.inference.masking import upsample_nearest
from srcli.iterables import average_by_key
from srcli.raster.data import Array, RasterData
from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window

MIN_FRAME_WIDTH = 4
FRAME_TOLERANCE = 3
"""The largest mean difference of a frame's row or column from its color, in 8-bit levels. Allows JPEG ringing."""


def find_frame_interior(values: Array) -> Window | None:
    """Return the window inside the constant frame of the image `values`, or None if it has no frame.

    Some datasets pad each 8-bit patch with a frame that every method restores exactly. A frame has one color, and about
    the same width on all four sides.
    """
    color = values[:, :1, :1]
    if values.dtype != np.uint8 or np.abs(values[:, :MIN_FRAME_WIDTH] - color.astype(int)).mean() > FRAME_TOLERANCE:
        return None
    distances = np.abs(values - color.astype(np.int16)).mean(0)
    rows, columns = (np.flatnonzero(distances.mean(axis) > FRAME_TOLERANCE) for axis in (1, 0))
    if not (rows.size and columns.size):
        return None
    interior = Window(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
    widths = sorted((interior.top, interior.left, values.shape[1] - interior.bottom, values.shape[2] - interior.right))
    # If a patch extends past its scene, the frame is wider on one or two sides.
    return interior if widths[0] >= MIN_FRAME_WIDTH and widths[1] - widths[0] <= 1 else None


PROTOCOLS = {"luma": "BT.601 luma", "rgb": "all of RGB", "bands": "the mean of each band's own PSNR"}
METRICS = ("psnr", "ssim", "sam", "ergas")


@dataclass(frozen=True)
class Score:
    """The metrics of one prediction, or their means over several."""

    psnr: float
    ssim: float
    sam: float
    """The spectral angle in degrees. Like `ergas`, NaN for a single band."""
    ergas: float
    bands: dict[int, float] = field(default_factory=dict)
    """The PSNR of each nonconstant band, by band number from 1."""


class ReferenceImage:
    """The ground truth that predictions are scored against. A border of `scale` pixels is excluded."""

    def __init__(
        self,
        hr: RasterData,
        lr: RasterData,
        metadata: RasterMetadata,
        scale: int,
        protocol: str,
        data_range: float | None = None,
        window: Window | None = None,
    ) -> None:
        """Select the pixels and bands to score.

        Args:
            hr: The ground truth.
            lr: The model's input. Only pixels that are valid in both `hr` and `lr` count.
            metadata: The metadata of `hr`.
            scale: The upscaling factor.
            protocol: A key of `PROTOCOLS`, for 8-bit RGB and grayscale. Other images always use `bands`.
            data_range: The peak value for the `bands` protocol; by default each band's range in `hr`.
            window: The part of `hr` to score; by default all of it.
        """
        self._scale, covered = scale, lr.window.scale(scale)
        self._scored_window = covered.intersection(window or covered).pad(-scale)
        self.bands = [band for band in _list_scored_bands(metadata) if lr.full_mask[band].any()]
        self.protocol = protocol if is_8bit_rgb_or_gray(metadata) else "bands"
        self._valid_mask, self._nonconstant_bands = None, []
        if not self.bands or not self._scored_window.area:
            return
        if lr.valid_mask is not None or hr.valid_mask is not None:
            valid_mask = upsample_nearest(lr.full_mask[self.bands], scale) & hr.crop(covered).full_mask[self.bands]
            self._valid_mask = torch.from_numpy(valid_mask[:, *self._scored_window.slices]).all(0)
            if not self._valid_mask.any():
                return
        self._values = self._crop_to_tensor(hr.data)
        samples = self._values.flatten(1) if self._valid_mask is None else self._values[:, self._valid_mask]
        low, high = samples.aminmax(dim=1)
        self._nonconstant_bands = (high > low).nonzero().flatten().tolist()
        self._minimum, self._range = torch.zeros(()), torch.full((), 255.0)
        if self.protocol == "bands" and data_range:
            self._range = torch.full((), data_range, dtype=low.dtype)
        elif self.protocol == "bands":
            self._minimum, self._range = low[:, None, None], torch.where(high > low, high - low, 1)[:, None, None]
        self._normalized = self._normalize_values(self._values)

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to score. True for a constant image, whose 100 dB would dominate a mean."""
        return not self._nonconstant_bands

    def compute_score(self, prediction: Array) -> Score:
        """Return the metrics of `prediction` (bands, height, width), which is on the grid of `hr`.

        Raises:
            FatalError: `prediction` is not finite at a scored pixel.
        """
        values, valid_mask = self._crop_to_tensor(prediction), self._valid_mask
        if not values.isfinite().all():
            raise FatalError("has NaN or infinite values where the reference is valid")
        normalized, is_multiband = self._normalize_values(values), len(self.bands) > 1
        band_psnr = metrics.compute_psnr(((values - self._values) / self._range)[:, None], valid_mask).tolist()
        by_band = {self.bands[index] + 1: band_psnr[index] for index in self._nonconstant_bands}
        # A pooled MSE would be dominated by a nearly constant band, whose data range is tiny.
        psnr = (
            fmean(by_band.values())
            if self.protocol == "bands"
            else float(metrics.compute_psnr(normalized - self._normalized, valid_mask))
        )
        return Score(
            psnr,
            metrics.compute_ssim(normalized, self._normalized, valid_mask),
            metrics.compute_sam(values, self._values, valid_mask) if is_multiband else math.nan,
            metrics.compute_ergas(values, self._values, self._scale, valid_mask) if is_multiband else math.nan,
            by_band,
        )

    def _crop_to_tensor(self, values: Array) -> Tensor:
        cropped = torch.from_numpy(values[(self.bands, *self._scored_window.slices)])
        cropped = cropped.float() if values.dtype == np.uint8 else cropped.double()
        return cropped if self._valid_mask is None else torch.where(self._valid_mask, cropped, 0)

    def _normalize_values(self, values: Tensor) -> Tensor:
        if self.protocol == "luma":
            return metrics.rgb_to_luma(values.expand(3, -1, -1)) / 255
        scaled = (values - self._minimum) / self._range
        return scaled[self._nonconstant_bands] if self.protocol == "bands" else scaled


def is_8bit_rgb_or_gray(metadata: RasterMetadata) -> bool:
    """Return whether the `luma` and `rgb` protocols apply to an image with `metadata`."""
    bands = _list_scored_bands(metadata)
    return metadata.dtype == np.uint8 and (len(bands) == 1 or tuple(bands) == metadata.rgb_indexes)


def _list_scored_bands(metadata: RasterMetadata) -> list[int]:
    return [band for group in metadata.band_groups for band in group if metadata.bands[band].is_continuous]


def average_scores(scores: Sequence[Score]) -> Score:
    """Return the mean of each metric over `scores`, ignoring NaN."""
    by_band = average_by_key(item for score in scores for item in score.bands.items())
    means = {name: average_ignoring_nan(getattr(score, name) for score in scores) for name in METRICS}
    return Score(**means, bands=dict(sorted(by_band.items())))


def average_ignoring_nan(values: Iterable[float]) -> float:
    """Return the mean of those `values` that are not NaN, or NaN if all are."""
    finite_values = [value for value in values if not math.isnan(value)]
    return fmean(finite_values) if finite_values else math.nan
