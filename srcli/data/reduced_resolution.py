"""Samples multi-resolution scenes for Wald's protocol, in which the low-resolution bands are the ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from srcli.data.degradations import parse_degradation
from srcli.errors import UsageError
from srcli.inference.band_sets import LrBandSet
from srcli.inference.sharpening import Sharpener, to_tensors
from srcli.models.guided.operators import ResamplingGrid, decimate, downsample, downsample_box
from srcli.models.guided.sharpen import compute_usable_mask
from srcli.raster.metadata import RasterMetadata
from srcli.raster.sampling import WindowReader, sample_windows
from srcli.raster.windows import Window

DSEN2 = "dsen2"


@dataclass(frozen=True)
class SensorModel:
    """Downsamples with a Gaussian point spread function that has `mtf` at Nyquist, or without `mtf` by block means."""

    mtf: float | None = None
    has_prefilter: bool = False
    """Whether to blur before the block mean with a sigma of 1 / ratio pixels, as Lanaras et al. do for DSen2."""

    @classmethod
    def from_string(cls, text: str) -> "SensorModel":
        """Return the sensor model that `text` names: `blur`, `blur:mtf=X`, `box` or `dsen2`.

        Raises:
            UsageError: `text` is none of these.
        """
        if text in ("box", DSEN2):
            return cls(has_prefilter=text == DSEN2)
        if text.partition(":")[0] == "blur" and "," not in text and text.partition("=")[0] in ("blur", "blur:mtf"):
            return cls(min(parse_degradation(text).mtf, 0.99))
        raise UsageError(f"guided sharpening has no degradation {text!r}; choose blur, blur:mtf=0.2, box or {DSEN2}")

    def downsample(self, grid: ResamplingGrid, hr: Tensor) -> Tensor:
        """Return `hr` (..., height, width) downsampled onto the low-resolution pixels of `grid`."""
        if self.mtf:
            return grid.with_calibration(self.mtf, grid.rows.shift, grid.columns.shift).apply(downsample, hr)
        return grid.apply(downsample_box, hr, self.has_prefilter / grid.rows.step)


class BandWindow(NamedTuple):
    """A window of one set of low-resolution bands, with their guides."""

    band_set: LrBandSet
    bands: Tensor
    """The bands on their native grid."""
    valid_mask: Tensor
    """Where both a band and its guides are valid."""
    guides: Tensor
    grid: ResamplingGrid
    """The mapping between bands and guides, including their calibrated shift."""


def sample_band_windows(
    metadata: RasterMetadata, read: WindowReader, window_size: int, window_count: int
) -> Iterator[BandWindow]:
    """Sample windows of each set of low-resolution bands that has guides.

    Args:
        metadata: The scene's metadata.
        read: Reads a window of the scene.
        window_size: The height and width of a window, in high-resolution pixels.
        window_count: The maximum number of windows for each set.

    Yields:
        The windows. Guides that are themselves low-resolution are sharpened first.
    """
    sharpener = Sharpener(metadata, read, None)
    band_sets = [band_set for band_set in sharpener.band_sets if band_set.guide_bands]
    for window, raster in sample_windows(read, metadata.window, window_size, window_count) if band_sets else ():
        values, _ = to_tensors(raster)
        valid_mask = torch.from_numpy(raster.full_mask.copy())
        has_lr_guides = any(
            metadata.bands[guide].native_grid for band_set in band_sets for guide in band_set.guide_bands
        )
        sharpened = sharpener.sharpen_tiled(read, window) if has_lr_guides else values
        for band_set in band_sets:
            yield _extract_band_window(band_set, window, values, valid_mask, sharpened)


def _extract_band_window(
    band_set: LrBandSet, window: Window, values: Tensor, valid_mask: Tensor, sharpened: Tensor
) -> BandWindow:
    nominal_grid = band_set.build_grid(window)
    grid = nominal_grid.with_calibration(nominal_grid.rows.mtf, *band_set.shift)
    bands, lr_mask = (nominal_grid.apply(decimate, planes[band_set.bands]) for planes in (values, valid_mask))
    lr_mask = lr_mask & compute_usable_mask(grid, valid_mask[band_set.guide_bands]).bool()
    return BandWindow(band_set, bands.float(), lr_mask, sharpened[band_set.guide_bands].float(), grid)
