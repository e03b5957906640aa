"""The metadata of a raster and of its bands."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from rasterio.enums import ColorInterp

from srcli.errors import Parameter, SrcliError, redact_secrets
from srcli.raster.data import RasterData
from srcli.raster.exif import TagTransform
from srcli.raster.grid import Grid, NativeGrid, Upsampling
from srcli.raster.windows import Window

RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
MAX_INDEPENDENT_BANDS = 16
"""Up to this many continuous bands, each gets a network pass, whose result does not depend on the band selection."""

Tags = dict[str, dict[str, str]]
"""Tags by GDAL metadata domain; "" is the default domain."""


class FillValue(NamedTuple):
    """An undeclared nodata `value`. It is fill only where no nearby pixel has another value within `clearance`."""

    value: float
    clearance: float


@dataclass(frozen=True)
class Band:
    """A band's metadata: GDAL's properties, and those that `srcli.raster.detection` infers.

    Attributes:
        is_categorical: Its values are class labels or bit flags, which must not be interpolated.
        value_range: The bounds of its quantity, such as 0 and 100 for a percentage.
        native_grid: Set if its pixels are larger than the raster's, or offset by a fraction of a pixel.
        upsampling: Set instead of `native_grid` if it was upsampled and is not sharpened with another band.
        is_guide_only: It is read to sharpen other bands or to share their network pass, and is not written.
        source_index: Its index among the source's bands, if the selection must not affect the processing order.
        area_fill_values: Values such as 0, which are fill where they cover a connected area in its whole band group.
        has_sharp_fill: Its zero areas end in steps, so that none is a measurement such as a sea.
        has_band_gaps: Its area fill is independent of its band group's, as Landsat 7's scan line gaps are.
        outlier_fill_values: Values such as -9999, which are fill because they lie far outside its range.
        is_tagged_alpha: It is a measurement that the file tags as alpha. The output keeps the tag.
        attribute_table: Its raster attribute table, as GDAL's XML.
        aliases: Other names by which it can be requested, such as its STAC asset's key.
    """

    color_interp: ColorInterp = ColorInterp.undefined
    description: str | None = None
    unit: str | None = None
    scale: float = 1
    offset: float = 0
    tags: Tags = field(default_factory=dict)
    color_table: dict[int, tuple[int, ...]] = field(default_factory=dict)
    categories: tuple[str, ...] = ()
    is_categorical: bool = False
    value_range: tuple[float, float] = (-math.inf, math.inf)
    native_grid: NativeGrid | None = None
    upsampling: Upsampling | None = None
    is_guide_only: bool = False
    source_index: int | None = None
    area_fill_values: tuple[float, ...] = ()
    has_sharp_fill: bool = False
    has_band_gaps: bool = False
    outlier_fill_values: tuple[FillValue, ...] = ()
    is_tagged_alpha: bool = False
    attribute_table: str = ""
    aliases: tuple[str, ...] = ()

    @property
    def output_color_interp(self) -> ColorInterp:
        """The color interpretation to write."""
        return ColorInterp.alpha if self.is_tagged_alpha else self.color_interp

    @property
    def is_continuous(self) -> bool:
        """Whether the band is a measurement: neither categorical nor alpha."""
        return not self.is_categorical and self.color_interp != ColorInterp.alpha

    @property
    def wavelength(self) -> float:
        """The central wavelength in micrometers, from GDAL's tag or ENVI's, or 0 if it is unknown."""
        text = self.tags.get("IMAGERY", {}).get("CENTRAL_WAVELENGTH_UM") or self.tags.get("", {}).get("wavelength", "")
        try:
            # ENVI's tag is often in nanometers.
            return float(text) / (1000 if float(text) > 100 else 1)
        except ValueError:
            return 0

    @property
    def physical_zero(self) -> float:
        """The stored value that is 0 after the scale and offset."""
        return -self.offset / self.scale if self.scale else 0

    @property
    def pixel_area(self) -> float:
        """The area of a native pixel, in pixels of the raster."""
        return self.native_grid.height * self.native_grid.width if self.native_grid else 1

    def crop_and_scale(self, window: Window, scale_y: float, scale_x: float) -> "Band":
        """Return the band with its native grid relative to `window`, scaled by `scale_y` and `scale_x`."""
        if not self.native_grid:
            return self
        top, left, height, width = self.native_grid
        top, left = (top - window.top) * scale_y, (left - window.left) * scale_x
        return replace(self, native_grid=NativeGrid(top, left, height * scale_y, width * scale_x))


@dataclass(frozen=True)
class RasterMetadata(Grid):
    """A grid with bands: everything about a raster except its pixels.

    Attributes:
        driver: The GDAL driver of the source file.
        has_mask: Validity is stored in a mask band.
        band_nodata: The declared nodata values, if they differ between bands.
        color_chunks: A PNG's sRGB, gAMA and cHRM chunks.
        is_lossless: False after lossy compression, which leaves no value exact.
    """

    dtype: np.dtype[Any]
    bands: tuple[Band, ...]
    driver: str = "GTiff"
    nodata: float | None = None
    has_mask: bool = False
    band_nodata: tuple[float, ...] = ()
    tags: Tags = field(default_factory=dict)
    icc_profile: bytes | None = None
    exif: bytes = b""
    xmp: bytes = b""
    color_chunks: dict[bytes, bytes] = field(default_factory=dict)
    dpi: tuple[float, ...] | None = None
    is_lossless: bool = True

    @property
    def bytes_per_pixel(self) -> int:
        """The uncompressed size of one pixel of all bands."""
        return len(self.bands) * self.dtype.itemsize

    @property
    def declares_validity(self) -> bool:
        """Whether the raster has a nodata value, a mask or an alpha band."""
        return self.nodata is not None or self.has_mask or any(b.color_interp == ColorInterp.alpha for b in self.bands)

    @property
    def output_metadata(self) -> "RasterMetadata":
        """The metadata without the guide-only bands. Those come last, so the other bands keep their indexes."""
        bands = (band for band in self.bands if not band.is_guide_only)
        return replace(self, bands=tuple(b if b.source_index is None else replace(b, source_index=None) for b in bands))

    @cached_property
    def source_indexes(self) -> list[int]:
        """The bands that have a `source_index`, once each and in that order; if none has, the output bands."""
        indexes = {band.source_index: index for index, band in reversed(list(enumerate(self.bands)))}
        ordered = [indexes[key] for key in sorted(key for key in indexes if key is not None)]
        return ordered or [index for index, band in enumerate(self.bands) if not band.is_guide_only]

    @property
    def acquisition_time(self) -> datetime | None:
        """The time in GDAL's IMAGERY domain, which is in UTC; None if it is missing or malformed."""
        try:
            time = datetime.fromisoformat(self.tags["IMAGERY"]["ACQUISITIONDATETIME"])
        except (KeyError, ValueError):
            return None
        return time.replace(tzinfo=time.tzinfo or UTC)

    @cached_property
    def rgb_indexes(self) -> tuple[int, ...]:
        """The indexes of the 8-bit red, green and blue bands, which a network takes together; empty if none."""
        if self.dtype != np.uint8:
            return ()
        bands = [self.bands[index] for index in self.source_indexes]
        colors = [None if band.is_categorical else band.color_interp for band in bands]
        if all(color in colors for color in RGB):
            indexes = tuple(colors.index(color) for color in RGB)
        else:
            indexes = (0, 1, 2) if len(colors) in (3, 4) and not {None, ColorInterp.alpha} & set(colors[:3]) else ()
        is_one_grid = len({bands[index].native_grid for index in indexes}) == 1
        return tuple(self.source_indexes[index] for index in indexes) if is_one_grid else ()

    @cached_property
    def band_groups(self) -> tuple[tuple[int, ...], ...]:
        """The indexes of the non-categorical bands: RGB as one group, and every other band as its own."""
        rgb = self.rgb_indexes
        singles = tuple((i,) for i, band in enumerate(self.bands) if i not in rgb and not band.is_categorical)
        return (rgb, *singles) if rgb else singles

    @cached_property
    def native_groups(self) -> dict[NativeGrid | None, list[int]]:
        """Band indexes by native grid, smallest pixels first, and in the order of `source_indexes` within a group.

        The key None, which sorts first, has the bands on the raster's grid. It includes every categorical band,
        because nearest neighbor is the only resampling that those get.
        """
        groups: dict[NativeGrid | None, list[int]] = {}
        for index in dict.fromkeys([*self.source_indexes, *range(len(self.bands))]):
            band = self.bands[index]
            groups.setdefault(band.native_grid if band.is_continuous else None, []).append(index)
        return {key: groups[key] for key in sorted(groups, key=lambda key: key.height * key.width if key else 0)}

    def split_native_grids(self, pixels: RasterData, window: Window) -> dict[NativeGrid | None, RasterData]:
        """Return `pixels`, which hold all bands of `window`, as `native_groups` at their native resolutions."""
        groups = {native_grid: pixels.select_bands(indexes) for native_grid, indexes in self.native_groups.items()}
        return {key: group.take(*key.get_center_indexes(window)) if key else group for key, group in groups.items()}

    def get_band_names(self, requested_names: Sequence[str] = ()) -> list[str]:
        """Return each band's description if that is unique, else its entry in `requested_names`, else its number."""
        counts = Counter(band.description for band in self.bands)
        fallbacks = [*requested_names, *map(str, range(len(requested_names) + 1, len(self.bands) + 1))]
        pairs = zip((band.description for band in self.bands), fallbacks, strict=False)
        return [description if description and counts[description] == 1 else name for description, name in pairs]

    def format_bands(self, indexes: Sequence[int]) -> str:
        """Return the bands at `indexes` for a message: by description or number, or their count if there are many."""
        if len(indexes) > 8:
            return f"{len(indexes)} bands"
        names = ", ".join(self.bands[index].description or str(index + 1) for index in sorted(indexes))
        return names if self.bands[indexes[0]].description else f"band{'s' * (len(indexes) > 1)} {names}"

    def find_band(self, name: str, parameter: str) -> int:
        """Return the zero-based index of a band.

        Args:
            name: Its number from 1, or its description. An exact match is preferred to a case-insensitive one.
            parameter: The parameter that `name` came from, for the error message.

        Raises:
            SrcliError: No band, or more than one, has that name.
        """
        if name.isdecimal() and 1 <= int(name) <= len(self.bands):
            return int(name) - 1
        descriptions = [band.description or "" for band in self.bands]
        for normalize in (str, str.casefold):
            matches = [index for index, text in enumerate(descriptions) if text and normalize(text) == normalize(name)]
            if len(matches) > 1:
                raise SrcliError(f"has {len(matches)} bands called {name!r}; give ", Parameter(parameter), " a number")
            if matches:
                return matches[0]
        choices = [f"numbers from 1 to {len(self.bands)}", *filter(None, descriptions)]
        raise SrcliError(f"has no band {name!r}; ", Parameter(parameter), f" takes {', '.join(choices)}")

    def get_reserved_values(self, band: Band) -> set[float]:
        """Return the values that a valid pixel of `band` must not have, because they would be read as invalid."""
        transparent = 0 if band.output_color_interp == ColorInterp.alpha else None
        return {value for value in (self.nodata, transparent, *band.area_fill_values) if value is not None}

    def crop_and_scale(
        self, window: Window, scale_y: Fraction | int = 1, scale_x: Fraction | int | None = None
    ) -> Self:
        """Return `Grid.crop_and_scale(window, scale_y, scale_x)`, with updated native grids, DPI and pixel tags."""
        scaled = super().crop_and_scale(window, scale_y, scale_x)
        scale_x = scale_x or scale_y
        transform = TagTransform(window.top, window.left, float(scale_y), float(scale_x), scaled.height, scaled.width)
        return replace(
            scaled,
            exif=self.exif and transform.apply_to_exif(self.exif),
            xmp=transform.apply_to_xmp(self.xmp),
            bands=tuple(band.crop_and_scale(window, float(scale_y), float(scale_x)) for band in self.bands),
            tags={
                domain: {key: transform.apply_to_tag(key, value) for key, value in items.items()}
                for domain, items in self.tags.items()
            },
            dpi=self.dpi and (self.dpi[0] * scale_x, self.dpi[1] * scale_y),
        )

    def add_tags(self, **tags: str) -> "RasterMetadata":
        """Return the metadata with `tags` added to the default domain."""
        return replace(self, tags=self.tags | {"": self.tags.get("", {}) | tags})

    def redact_secrets(self) -> "RasterMetadata":
        """Return the metadata without passwords and tokens. Tags often record the URL that a file was made from."""

        def redact_values(items: dict[str, str]) -> dict[str, str]:
            return {key: redact_secrets(value, keep_plain_queries=True) for key, value in items.items()}

        def redact_tags(tags: Tags) -> Tags:
            return {domain: redact_values(items) for domain, items in tags.items()}

        bands = tuple(
            replace(b, tags=redact_tags(b.tags), description=b.description and redact_secrets(b.description, True))
            for b in self.bands
        )
        georeference = replace(self.georeference, geolocation=redact_values(self.georeference.geolocation))
        return replace(self, bands=bands, tags=redact_tags(self.tags), georeference=georeference)
