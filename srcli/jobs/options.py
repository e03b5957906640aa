"""The options of an upscaling batch, and the output grid that they give for one input."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from rasterio.crs import CRS
from rasterio.enums import ColorInterp

from srcli.errors import Parameter, SrcliError
from srcli.inference.config import InferenceConfig, has_lr_bands
from srcli.inference.tiling import ScaleFactor
from srcli.jobs.regrid import GridLocation, GridOptions, divide_pixel_sizes
from srcli.jobs.render import RenderRange, check_render_range, render_metadata
from srcli.jobs.target_grid import BatchLayout, Resolution, covers_grid
from srcli.jobs.unscale import select_unscaled_dtypes, unscale_metadata
from srcli.jobs.warp import Warp
from srcli.models.card import MAX_SCALE
from srcli.models.registry import Model
from srcli.raster.data import can_represent
from srcli.raster.georeference import Georeference, to_decimal_fraction
from srcli.raster.grid import Grid
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.readers.base import RasterReader, ReadOptions
from srcli.raster.windows import Window
from srcli.raster.writers.output import WriteOptions

if TYPE_CHECKING:
    from srcli.jobs.geometry import AreaOfInterest, PixelGeometry

COUNT_BAND = Band(description="date_count", is_categorical=True)
DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")
MIN_X_SCALE = 1 / 4
"""Below this, the resampling kernel is wider than a tile's halo."""
UNIT_SYMBOLS = {"metre": "m", "meter": "m", "degree": "deg", "foot": "ft", "us survey foot": "ft"}


@dataclass(frozen=True)
class OutputGrid:
    """How an output is derived from its upscaled input.

    Attributes:
        scale_factor: Upscaled pixels per input pixel.
        full_metadata: The grid and bands of the whole upscaled input. Every window is cut from this grid, so the
            outputs for adjacent areas fit together.
        tile_metadata: The same grid, with the bands as they are after rendering or unscaling.
        window: The part of that grid that is needed.
        cutline: The polygons on that grid outside which pixels are invalid.
        target: The output's grid, if it was requested and not just derived from `window`.
        warp: How to resample to `target`, unless that is the grid of `window`.
    """

    scale_factor: ScaleFactor
    full_metadata: RasterMetadata
    tile_metadata: RasterMetadata
    window: Window
    cutline: "PixelGeometry | None"
    target: Grid | None
    warp: Warp | None

    @property
    def metadata(self) -> RasterMetadata:
        """The grid and bands of the output file."""
        metadata, target = self.tile_metadata.crop_and_scale(self.window), self.target
        if not target:
            return metadata
        georeference = replace(metadata.georeference, transform=target.transform)
        if self.warp:
            epoch = georeference.epoch if target.crs == metadata.crs else None
            georeference = Georeference(target.crs, target.transform, epoch=epoch)
        return replace(metadata, height=target.height, width=target.width, georeference=georeference)

    @property
    def scale(self) -> float:
        """The larger of the two scale factors from the input to the output, as an int if it is one."""
        largest = float(f"{self.warp.scale:.3g}") if self.warp else max(self.scale_factor)
        return int(largest) if largest == int(largest) else float(largest)


@dataclass(frozen=True)
class OutputOptions:
    """The requested grid, area and values. None means the default, or the input's own."""

    scale: float | None = None
    resolution: Resolution | None = None
    bounds: "AreaOfInterest | None" = None
    cutline: "AreaOfInterest | None" = None
    dtype: np.dtype[Any] | None = None
    grid_options: GridOptions = field(default_factory=GridOptions)
    unscale: bool = False
    render: bool = False
    render_range: RenderRange | None = None
    count_band: bool = False

    def compute_grid(
        self, reader: RasterReader, default_scale: int, models: Sequence[Model] = (), batch: BatchLayout | None = None
    ) -> OutputGrid:
        """Apply the options to one input.

        Args:
            reader: The input.
            default_scale: The scale if neither `scale` nor `resolution` is set and all bands have one resolution.
            models: The model at each of its scales, from which the scale before a warp is chosen.
            batch: The inputs whose outputs must share one grid.

        Returns:
            The output's grid.

        Raises:
            SrcliError: The grid, area, data type or rendering does not suit this input.
        """
        source = reader.metadata.output_metadata
        scale = self.scale or (1 if _has_mixed_resolutions(reader) else default_scale)
        grid = Grid(source.height, source.width, georeference=source.georeference)
        if target := self.grid_options.compute_target(grid, scale, self.resolution, batch):
            known_scale = None if self.resolution or self.grid_options.like else scale
            location = self.grid_options.locate_target(grid, target, known_scale, models, self.bounds, self.cutline)
        else:
            location = self._locate_on_input(grid, self._compute_scale_factor(grid, scale, batch))
        bands = [replace(band, native_grid=None) for band in source.bands] + [COUNT_BAND] * self.count_band
        full = replace(source, bands=tuple(bands))
        computed_dtype, dtype = select_unscaled_dtypes(source, self.dtype) if self.unscale else (self.dtype,) * 2
        full = self._convert_dtype(full.crop_and_scale(source.window, *location.scale_factor), computed_dtype)
        has_margin = location.warp and location.target and not covers_grid(grid, location.target)
        # GDAL applies an alpha band only if it is the last, so a count band after it needs a mask too.
        if full.nodata is None and (self.count_band if _has_alpha(full) else self.cutline or has_margin):
            full = replace(full, has_mask=True)
        if self.render_range:
            check_render_range(full, self.render_range)
        unscaled = unscale_metadata(full, dtype) if self.unscale and dtype is not None else full
        converted = render_metadata(full) if self.render else unscaled
        return OutputGrid(location.scale_factor, full, converted, *location[1:])

    def locate_area(self, source: Grid) -> Window:
        """Return the window of `source` within the bounds, the cutline and `like`. Raises SrcliError if it is empty."""
        window, _ = self._apply_bounds_and_cutline(source)
        if like := self.grid_options.like:
            # Deferred, because it imports shapely.
            from srcli.jobs.geometry import AreaOfInterest

            window, _ = AreaOfInterest.from_grid("like", like).locate(source, window)
        return window

    def _apply_bounds_and_cutline(self, source: Grid) -> "tuple[Window, PixelGeometry | None]":
        window = self.bounds.locate(source, source.window)[0] if self.bounds else source.window
        return self.cutline.locate(source, window) if self.cutline else (window, None)

    def _locate_on_input(self, source: Grid, scale_factor: ScaleFactor) -> GridLocation:
        window, geometry = self._apply_bounds_and_cutline(source)
        cutline = geometry.scale(*map(float, scale_factor)) if geometry else None
        extent = source.crop_and_scale(source.window, *scale_factor).window
        return GridLocation(scale_factor, scale_factor.to_output_window(window).intersection(extent), cutline)

    def _compute_scale_factor(self, grid: Grid, scale: float, batch: BatchLayout | None) -> ScaleFactor:
        if self.resolution is None:
            return ScaleFactor.from_scalar(to_decimal_fraction(scale))
        if grid.transform is None:
            raise SrcliError("has no geotransform, which ", Parameter("resolution"), " needs")
        size = self.resolution.to_pixel_size(grid, grid.crs, batch)
        scale_factor = divide_pixel_sizes(grid.resolution, size)
        # Pixels that are square in degrees are narrow on the ground, so only their height limits a size in meters.
        limiting = [scale_factor.y] if size[0] != size[1] and scale_factor.x > MIN_X_SCALE else scale_factor
        if not 1 <= min(limiting) <= max(scale_factor) <= MAX_SCALE:
            symbol = "m" if self.resolution.is_in_meters else _get_unit_symbol(grid.crs)
            smallest, largest = (
                float(f) * self.resolution.value for f in (max(scale_factor) / MAX_SCALE, min(limiting))
            )
            expected = f"from {smallest:.10g} to {largest:.10g}{f' ({symbol})' * bool(symbol)}"
            hint = f"; for meters, write {self.resolution}m" * (symbol not in ("m", ""))
            raise SrcliError(
                Parameter("resolution"), f" must be {expected} for this input, not {self.resolution}{hint}"
            )
        return scale_factor

    def _convert_dtype(self, metadata: RasterMetadata, dtype: np.dtype[Any] | None) -> RasterMetadata:
        nodata = metadata.nodata
        if dtype is None or dtype == metadata.dtype:
            return metadata
        choices = [name for name in DTYPES if name.startswith("float") or np.can_cast(metadata.dtype, name)]
        if dtype.name not in choices:
            problem = f"has {metadata.dtype} values, which {dtype} cannot represent; "
            raise SrcliError(problem, Parameter("dtype"), f" takes {', '.join(choices)}")
        if nodata is not None and not can_represent(dtype, nodata):
            problem = f"has the nodata value {nodata:g}, which {dtype} cannot represent; set another with "
            raise SrcliError(problem, Parameter("nodata"))
        # Alpha is opaque only at the maximum of its own data type, so after conversion a mask replaces it.
        untagged = {ColorInterp.alpha: ColorInterp.undefined}
        bands = tuple(
            replace(band, color_interp=untagged.get(band.color_interp, band.color_interp), is_tagged_alpha=False)
            for band in metadata.bands
        )
        nodata = None if nodata is None else float(dtype.type(nodata))
        has_mask = metadata.has_mask or _has_alpha(metadata)
        return replace(metadata, dtype=dtype, nodata=nodata, bands=bands, has_mask=has_mask)


@dataclass(frozen=True)
class UpscaleOptions:
    """The options that apply to every job of a batch."""

    inference: InferenceConfig
    read_options: ReadOptions = field(default_factory=ReadOptions)
    output_options: OutputOptions = field(default_factory=OutputOptions)
    write_options: WriteOptions = field(default_factory=WriteOptions)

    def get_name_suffix(self, reader: RasterReader | None) -> str:
        """Return the suffix of the default output name, x3 or 2.5m, for `reader` or for an input that is not open."""
        scale, resolution = self.output_options.scale, self.output_options.resolution
        requested, grid = self.output_options.grid_options, reader and reader.stored_metadata
        if requested.like:
            return f"{min(requested.like.resolution):g}{_get_unit_symbol(requested.like.crs)}"
        if resolution and (resolution.is_in_meters or requested.crs or (grid and grid.transform)):
            crs = requested.crs or (grid.crs if grid else None)
            return f"{resolution}{'' if resolution.is_in_meters else _get_unit_symbol(crs)}"
        if reader and grid and grid.transform and not scale and _has_mixed_resolutions(reader):
            return f"{min(grid.resolution):g}{_get_unit_symbol(grid.crs)}"
        return f"x{scale or self.inference.default_scale:g}"


def _has_mixed_resolutions(reader: RasterReader) -> bool:
    """Consult only the header, so that an output's size never depends on what is detected in the pixels."""
    return has_lr_bands(reader.stored_metadata)


def _has_alpha(metadata: RasterMetadata) -> bool:
    return any(band.color_interp == ColorInterp.alpha for band in metadata.bands)


def _get_unit_symbol(crs: CRS | None) -> str:
    return UNIT_SYMBOLS.get(crs.units_factor[0].lower(), "") if crs else ""
