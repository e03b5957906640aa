"""Reads a real pair, resampling the high-resolution image onto the grid and into the units of the other."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from srcli.data.registration import MAX_DRIFT, MAX_SHIFT, Alignment, estimate_alignment
from srcli.data.warping import read_on_grid, to_float_with_nan
from srcli.errors import Parameter, SrcliError
from srcli.raster.data import Array, RasterData, saturate_cast
from srcli.raster.metadata import RasterMetadata
from srcli.raster.readers.base import RasterReader
from srcli.raster.windows import Window

ALIGNMENT_WINDOW_SIZE = 128
"""In low-resolution pixels. A larger window improves only the estimate of a drift."""


@dataclass(frozen=True)
class LrSource:
    """The low-resolution image of a real pair. Windows are on the reference grid: its own, upscaled by `scale`."""

    path: Path
    scale: int
    match_by_extent: bool
    """Whether georeferencing relates the two images. If not, they share their top-left corner."""
    alignment: Alignment | None = None

    def fit_alignment(self, hr_reader: RasterReader, lr_reader: RasterReader, window: Window) -> "LrSource | None":
        """Estimate the transform, gain and offset between the two images.

        Args:
            hr_reader: The high-resolution image.
            lr_reader: The low-resolution image.
            window: Where to compare them. Its center suffices unless the shift varies with position.

        Returns:
            A copy with `alignment` set, or None if the images share too few valid pixels in `window`.

        Raises:
            SrcliError: The images do not correlate, or their bands do not match.
        """
        lr_window = self.to_lr_window(window)
        top, left = (max(0, size - ALIGNMENT_WINDOW_SIZE) // 2 for size in (lr_window.height, lr_window.width))
        center_window = Window(
            lr_window.top + top, lr_window.left + left, lr_window.bottom - top, lr_window.right - left
        )
        # Sizes that `scale` does not fit exactly come from cropping or from resizing. Resizing leaves a drift of at
        # most `scale` pixels over the whole image, too little to measure in its center.
        hr_extent, lr_extent = hr_reader.metadata.window, lr_reader.metadata.window
        may_be_resized = not self.match_by_extent and hr_extent != lr_extent.scale(self.scale)
        for candidate in dict.fromkeys((lr_window if may_be_resized else center_window, lr_window)):
            planes = to_float_with_nan(lr_reader.read(candidate), list_continuous_bands(lr_reader.metadata))
            hr_window = candidate.scale(self.scale)
            reference = self._read_hr_bands(hr_reader, lr_reader.metadata, hr_window)
            alignment = estimate_alignment(planes, reference, self.scale, lr_reader.metadata.dtype.kind != "f")
            if alignment and (candidate == lr_window or not alignment.drift):
                center = hr_window.top + alignment.center[0], hr_window.left + alignment.center[1]
                return replace(self, alignment=replace(alignment, center=center))
        return None

    def read_pair(
        self, hr_reader: RasterReader, lr_reader: RasterReader, window: Window
    ) -> tuple[RasterData, RasterMetadata, RasterData]:
        """Read a window of both images, applying `alignment`.

        Args:
            hr_reader: The high-resolution image.
            lr_reader: The low-resolution image.
            window: The window to read.

        Returns:
            The reference pixels, their metadata, and the low-resolution pixels. Reference bands that are not continuous
                are replicated from the low-resolution image.
        """
        scale, metadata, bands = self.scale, lr_reader.metadata, list_continuous_bands(lr_reader.metadata)
        lr = lr_reader.read(self.to_lr_window(window)).select_bands(list(range(len(metadata.output_metadata.bands))))
        alignment, margin = self.alignment, 0
        if alignment and (alignment.drift or any(alignment.shift)):
            margin = (MAX_SHIFT + 2 + (MAX_DRIFT if alignment.drift else 0)) * scale
        padded = window.pad(margin)
        planes = self._read_hr_bands(hr_reader, metadata, padded)
        planes = alignment.apply(planes, (padded.top, padded.left)) if alignment else planes
        planes = planes[:, *window.relative_to(padded).slices]
        values, valid_mask = (array.repeat(scale, 1).repeat(scale, 2) for array in (lr.data, lr.full_mask))
        values[bands] = saturate_cast(np.nan_to_num(planes), metadata.dtype)
        valid_mask[bands] &= np.isfinite(planes)
        metadata = replace(
            metadata.output_metadata,
            bands=tuple(replace(band, native_grid=None) for band in metadata.output_metadata.bands),
        )
        return RasterData(values).invalidate(~valid_mask), metadata.crop_and_scale(self.to_lr_window(window), scale), lr

    def read_detail_reference(self, hr_reader: RasterReader, lr_metadata: RasterMetadata, window: Window) -> Array:
        """Read the high-resolution image for the detail score, which corrects a constant shift itself.

        Args:
            hr_reader: The high-resolution image.
            lr_metadata: The low-resolution image's metadata.
            window: The window to read.

        Returns:
            Floats for each continuous low-resolution band, averaged over each pixel, with NaN for nodata.
        """
        planes = self._read_hr_bands(hr_reader, lr_metadata, window, is_averaged=True)
        alignment = self.alignment
        return alignment.apply(planes, (window.top, window.left)) if alignment and alignment.drift else planes

    def to_lr_window(self, window: Window) -> Window:
        """Return `window` in low-resolution pixels."""
        return Window(*(edge // self.scale for edge in window))

    def _read_hr_bands(
        self, hr_reader: RasterReader, lr_metadata: RasterMetadata, window: Window, is_averaged: bool = False
    ) -> Array:
        bands = _match_bands(hr_reader.metadata, lr_metadata)
        if not self.match_by_extent:
            planes = np.full((len(bands), window.height, window.width), np.nan)
            hr_window = window.intersection(hr_reader.metadata.window)
            planes[:, *hr_window.relative_to(window).slices] = to_float_with_nan(hr_reader.read(hr_window), bands)
            return planes
        target = lr_metadata.crop_and_scale(lr_metadata.window, self.scale).crop_and_scale(window)
        return read_on_grid(hr_reader, bands, hr_reader.metadata, target, is_averaged)


def list_continuous_bands(metadata: RasterMetadata) -> list[int]:
    """Return the indexes of the output bands of `metadata` that are neither categorical nor alpha."""
    return [index for index, band in enumerate(metadata.output_metadata.bands) if band.is_continuous]


def _match_bands(hr_metadata: RasterMetadata, lr_metadata: RasterMetadata) -> list[int]:
    """Return the high-resolution band index for each continuous low-resolution band.

    Bands match by description or color interpretation if those are unique, and otherwise by position.
    """
    hr_bands, lr_bands = list_continuous_bands(hr_metadata), list_continuous_bands(lr_metadata)
    if not (hr_bands and lr_bands):
        raise SrcliError(
            "one has only categorical bands; pass ", Parameter("labels", False), " to treat them as continuous"
        )
    for attribute in ("description", "color_interp"):
        index_by_key = {getattr(hr_metadata.bands[index], attribute): index for index in hr_bands}
        keys = [getattr(lr_metadata.bands[index], attribute) for index in lr_bands]
        if len(index_by_key) == len(hr_bands) and len(set(keys)) == len(keys) and set(keys) <= set(index_by_key):
            return [index_by_key[name] for name in keys]
    if len(hr_bands) != len(lr_bands):
        raise SrcliError(
            f"they have {len(hr_bands)} and {len(lr_bands)} bands; select the shared ones with ", Parameter("bands")
        )
    return hr_bands
