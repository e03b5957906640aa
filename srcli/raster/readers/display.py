"""Applies the steps that an image viewer would: orientation, palette, inversion, bit depth and premultiplied alpha."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from rasterio.enums import ColorInterp

from srcli.raster.data import Array, RasterData, saturate_cast
from srcli.raster.detection.categorical import has_categorical_colors, has_categorical_values
from srcli.raster.exif import transpose_exif
from srcli.raster.metadata import RGB, Band, RasterMetadata
from srcli.raster.readers.base import RasterReader, ReadOptions
from srcli.raster.sampling import RasterSample
from srcli.raster.windows import Window

# EXIF orientations. The upright image is the stored one transposed, and then flipped.
TRANSPOSED, FLIPPED_Y, FLIPPED_X = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)
MAX_RAMP_STEP = 16
"""A color table is a ramp if 90% of its consecutive entries differ by at most this in every channel."""


@dataclass(frozen=True)
class DisplayTransform:
    """How stored values become displayed ones.

    Attributes:
        orientation: The EXIF orientation.
        white: The stored value of white, if the values have fewer bits than their type.
        is_inverted: Whether 0 is white.
        is_premultiplied: Whether colors are premultiplied by alpha.
    """

    orientation: int = 1
    white: int | None = None
    is_inverted: bool = False
    is_premultiplied: bool = False


class DisplayReader(RasterReader):
    """The base class of file readers. A subclass decodes `raw` values, to which this class applies `transform`.

    `options` and `files` are those of `RasterReader`.
    """

    def __init__(
        self, raw: RasterMetadata, transform: DisplayTransform, options: ReadOptions, files: list[str]
    ) -> None:
        # A georeference applies to the pixels as stored, so it overrides the orientation.
        self._raw, self._transform = raw, replace(transform, orientation=1) if raw.georeference else transform
        self._palette: Array | None = None
        stored = self._resolve_palette(options) if len(raw.bands) == 1 and raw.bands[0].color_table else raw
        if self._transform.orientation in TRANSPOSED:
            dpi, exif = stored.dpi and stored.dpi[::-1], transpose_exif(stored.exif)
            stored = replace(stored, height=raw.width, width=raw.height, dpi=dpi, exif=exif)
        super().__init__(stored, options, files)

    @abstractmethod
    def _read_raw(self, window: Window, bands: list[int]) -> RasterData:
        """Decode `bands` of `window`, in the file's own orientation and values."""

    def _resolve_palette(self, options: ReadOptions) -> RasterMetadata:
        """Expand a display image's color table. Categorical and georeferenced rasters keep their indexes and table."""
        raw, (band,) = self._raw, self._raw.bands
        entries = [band.color_table.get(index, (0, 0, 0, 255)) for index in range(max(255, *band.color_table) + 1)]
        palette = np.array(entries, np.uint8).T
        is_gray, is_opaque = (palette[:3] == palette[0]).all(), (palette[3] == 255).all()
        steps = np.abs(np.diff(palette[:3, : len(band.color_table)].astype(int), prepend=0)).max(0)
        is_ramp = np.quantile(steps, 0.9) <= MAX_RAMP_STEP
        if options.labels or options.class_bands or band.categories or raw.dtype.kind != "u":
            return raw
        if options.labels is None and raw.georeference and not (is_gray and is_ramp):
            return raw
        if options.labels is None:
            sample = RasterSample.from_reader(lambda window: self._read_raw(window, [0]), raw.window, 1)
            if has_categorical_values(sample) if is_gray and is_ramp else has_categorical_colors(sample, palette):
                return raw
        if raw.georeference and is_ramp:
            return replace(raw, bands=(replace(band, is_categorical=False),))
        colors = [*([ColorInterp.gray] if is_gray else RGB), *[ColorInterp.alpha] * (not is_opaque)]
        self._palette = palette[[*([0] if is_gray else [0, 1, 2]), *[3] * (not is_opaque)]]
        return replace(raw, dtype=palette.dtype, bands=tuple(map(Band, colors)), nodata=None)

    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        orientation = self._transform.orientation
        if orientation == 1:
            return self._read_display_values(window, bands)
        (top, left, bottom, right), (_, _, height, width) = window, self.stored_metadata.window
        step_y, step_x = (-1 if orientation in flipped else 1 for flipped in (FLIPPED_Y, FLIPPED_X))
        top, bottom = (height - bottom, height - top) if step_y < 0 else (top, bottom)
        left, right = (width - right, width - left) if step_x < 0 else (left, right)
        is_transposed = orientation in TRANSPOSED
        raw_window = Window(left, top, right, bottom) if is_transposed else Window(top, left, bottom, right)
        pixels = self._read_display_values(raw_window, bands)

        def orient_array(array: Array) -> Array:
            return (array.swapaxes(1, 2) if is_transposed else array)[:, ::step_y, ::step_x].copy()

        valid_mask = None if pixels.valid_mask is None else orient_array(pixels.valid_mask)
        return RasterData(orient_array(pixels.data), valid_mask)

    def _read_display_values(self, window: Window, bands: list[int]) -> RasterData:
        if self._palette is not None:
            return RasterData(self._palette[bands].take(self._read_raw(window, [0]).data[0], axis=1, mode="clip"))
        pixels, transform, dtype = self._read_raw(window, bands), self._transform, self._raw.dtype
        if not (transform.white or transform.is_inverted or transform.is_premultiplied):
            return pixels
        max_value = 1 if dtype.kind == "f" else np.iinfo(dtype).max
        white = transform.white or max_value
        values = pixels.data * (max_value / white)
        color_positions = [position for position, band in enumerate(bands) if band not in self._alpha_indexes]
        if transform.is_inverted:
            values[color_positions] = max_value - values[color_positions]
        if transform.is_premultiplied:
            alpha = self._read_raw(window, self._alpha_indexes[-1:]).data / white
            values[color_positions] /= np.where(alpha > 0, alpha, 1)
        return RasterData(saturate_cast(values, dtype), pixels.valid_mask)
