"""Chooses an output's target grid, and how to reach it: by cropping the upscaled input, or by warping it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple, Self

from rasterio.crs import CRS

from srcli.errors import Parameter, SrcliError, UsageError, prefix_errors
from srcli.inference.tiling import MAX_LEARNED_SCALE, ScaleFactor, compute_chain_scale, select_model_chain
from srcli.jobs.projection import is_defined_everywhere, measure_scale
from srcli.jobs.target_grid import BatchLayout, Resolution, build_grid, is_north_up, suggest_extent
from srcli.jobs.warp import Warp
from srcli.models.card import MAX_SCALE
from srcli.models.registry import Model
from srcli.raster.factory import open_raster
from srcli.raster.georeference import Georeference, to_decimal_fraction
from srcli.raster.grid import PIXEL_TOLERANCE, Grid
from srcli.raster.windows import Window

if TYPE_CHECKING:
    from srcli.jobs.geometry import AreaOfInterest, PixelGeometry

INTEGER_RATIO_TOLERANCE = 1e-9
"""A ratio of pixel sizes within this relative distance of an integer is that integer with rounding errors."""
SCALE_TOLERANCE = 1.05
"""Projections differ slightly in scale, so a ratio of 2.01 still uses the x2 network, and one of 0.99 is accepted."""


class GridLocation(NamedTuple):
    """The part of an upscaled input that an output is made from.

    Attributes:
        scale_factor: The factor by which the input is upscaled.
        window: The window of the upscaled input that is needed.
        cutline: The polygons on the upscaled input outside which pixels are invalid.
        target: The output's grid, if it was requested and not just derived from `window`.
        warp: How to resample to `target`, unless that is the grid of `window`.
    """

    scale_factor: ScaleFactor
    window: Window
    cutline: "PixelGeometry | None" = None
    target: Grid | None = None
    warp: Warp | None = None


@dataclass(frozen=True)
class GridOptions:
    """The options that choose a grid other than the input's own.

    Attributes:
        crs: The output's CRS.
        like: The output's whole grid.
        align: Whether pixel edges are multiples of the pixel size.
    """

    crs: CRS | None = None
    like: Grid | None = None
    align: bool = False

    def __post_init__(self) -> None:
        if self.crs and not (self.crs.is_geographic or self.crs.is_projected):
            problem = f" takes a projected or geographic CRS, such as EPSG:3857, and {self.crs} is neither"
            raise UsageError(Parameter("crs"), problem)

    @classmethod
    def from_raster(cls, name: str) -> Self:
        """Return the options for the grid of the raster `name`. Raises SrcliError if that cannot be read."""
        with prefix_errors(name), open_raster(name) as reader:
            stored = reader.stored_metadata
            if stored.transform is None:
                raise SrcliError("has no geotransform, which ", Parameter("like"), " needs")
        return cls(like=Grid(stored.height, stored.width, georeference=Georeference(stored.crs, stored.transform)))

    def __bool__(self) -> bool:
        return bool(self.crs or self.like or self.align)

    def compute_target(
        self, source: Grid, scale: float, resolution: Resolution | None, batch: BatchLayout | None
    ) -> Grid | None:
        """Return the grid for all of an input, or None if that is the input's own with smaller pixels.

        Args:
            source: The input's grid.
            scale: The scale, which applies if there is no `resolution`.
            resolution: The requested pixel size.
            batch: The inputs whose outputs must share one grid.

        Raises:
            SrcliError: `source` lacks the georeferencing that the options need, or cannot be transformed to `crs`.
        """
        if self:
            self._check_georeference(source)
        if self.like:
            return self.like
        crs, origin = self.crs or source.crs, batch.find_origin(source) if batch else None
        # Inputs in several CRSs have no common corner, so a batch that is reprojected is aligned.
        is_aligned = self.align or bool(batch and self.crs)
        if not (is_aligned or origin or (self.crs and not (crs == source.crs and is_north_up(source)))):
            return None
        extent, size = suggest_extent(source.crop_and_scale(source.window, to_decimal_fraction(scale)), crs)
        if crs == source.crs and is_north_up(source):
            extent, _ = suggest_extent(source, crs)
        elif batch:
            # GDAL rounds the extent to whole pixels, which can cut a corner that no adjacent tile covers.
            extent = extent._replace(right=extent.right + size[1] / 2, bottom=extent.bottom - size[0] / 2)
        size = resolution.to_pixel_size(source, crs, batch) if resolution else size
        target = build_grid(extent, size, crs, None if is_aligned else origin or (extent.left, extent.top))
        aligned = _find_aligned_window(source, target)
        return None if aligned and aligned[1] == source.crop_and_scale(source.window, *aligned[0]).window else target

    def locate_target(
        self,
        source: Grid,
        target: Grid,
        scale: float | None,
        models: Sequence[Model],
        bounds: "AreaOfInterest | None",
        cutline: "AreaOfInterest | None",
    ) -> GridLocation:
        """Return the part of the input that a target grid needs, after cropping that grid to the requested area.

        Args:
            source: The input's grid.
            target: The result of `compute_target`.
            scale: The scale from which `target` was derived, or None if it has a requested pixel size.
            models: The model at each of its scales.
            bounds: The rectangle to crop to.
            cutline: The polygons to mask to. The output is cropped to them too, unless `like` gives its extent.

        Raises:
            SrcliError: An area or `like` lies outside the input, or the pixel size does not suit it.
        """
        needed, window, source_cutline, target_cutline = source.window, target.window, None, None
        if bounds:
            window, _ = bounds.locate(target, window)
        if cutline:
            cutline = replace(cutline, crs=cutline.crs or source.crs)
            cutline_window, target_cutline = cutline.locate(target, window)
            window = window if self.like else cutline_window
        cropped = target.crop_and_scale(window)
        if source.transform is not None and (self.like or bounds) and is_defined_everywhere(cropped, source.crs):
            from srcli.jobs.geometry import AreaOfInterest

            needed, _ = AreaOfInterest.from_grid("bounds" if bounds else "like", cropped).locate(source, needed)
        # Without `like`, the scale is measured on the whole scene, so that the outputs for adjacent areas fit together.
        ratios = measure_scale(source, needed if self.like else source.window, target)
        if source.transform is not None and cutline:
            needed, source_cutline = cutline.locate(source, needed)
        if aligned := _find_aligned_window(source, cropped):
            factor, upscaled_window = aligned
            return GridLocation(
                factor, upscaled_window, source_cutline and source_cutline.scale(*map(float, factor)), cropped
            )
        if scale is None and not 1 / SCALE_TOLERANCE <= max(ratios) <= MAX_SCALE * SCALE_TOLERANCE:
            problem = f" asks for a scale of {max(ratios):.3g}, and the scale must be from 1 to {MAX_SCALE}"
            remedy = "" if self.like else "; it is in the units of the output's CRS, or in meters if written as in 2.5m"
            raise SrcliError(Parameter("like" if self.like else "resolution"), problem, remedy)
        network_scale = _select_network_scale(models, scale or max(ratios) / SCALE_TOLERANCE)
        kernel_scale = ratios[0] / network_scale, ratios[1] / network_scale
        warp = Warp(kernel_scale, scale or max(ratios), target_cutline and target_cutline.relative_to(window))
        upscaled_window = needed.scale(network_scale).pad(warp.margin).intersection(source.window.scale(network_scale))
        source_cutline = source_cutline and source_cutline.scale(network_scale, network_scale)
        return GridLocation(ScaleFactor.from_scalar(network_scale), upscaled_window, source_cutline, cropped, warp)

    def _check_georeference(self, source: Grid) -> None:
        parameter = Parameter("like" if self.like else "crs" if self.crs else "align")
        if source.transform is None and not (source.georeference.gcps and source.crs):
            remedy = "; orthorectify the result with gdalwarp -rpc and a DEM" * bool(source.georeference.rpcs)
            raise SrcliError("has no geotransform or control points, which ", parameter, f" needs{remedy}")
        if (self.like or self.crs) and bool(source.crs) != bool(self.crs or (self.like and self.like.crs)):
            problem = "has a CRS and the raster of " if source.crs else "has no CRS, which "
            raise SrcliError(problem, parameter, " has none" if source.crs else " needs", "; assign it with gdal_edit")


def divide_pixel_sizes(source: Sequence[float], target: Sequence[float]) -> ScaleFactor:
    """Return the exact factor from the pixel size `source` to `target`, taking both as decimal numbers."""
    ratios = (to_decimal_fraction(a) / to_decimal_fraction(b) for a, b in zip(source, target, strict=True))
    return ScaleFactor(
        *(Fraction(round(r)) if math.isclose(r, round(r), rel_tol=INTEGER_RATIO_TOLERANCE) else r for r in ratios)
    )


def _find_aligned_window(source: Grid, target: Grid) -> tuple[ScaleFactor, Window] | None:
    """Return the factor and the window at which `target` is part of the upscaled `source`, or None if it is not."""
    if source.crs != target.crs or not (is_north_up(source) and is_north_up(target)):
        return None
    factor = divide_pixel_sizes(source.resolution, target.resolution)
    if not 1 <= min(factor) <= max(factor) <= MAX_SCALE:
        return None
    upscaled = source.crop_and_scale(source.window, *factor)
    corner = target.project_corners(target.window, upscaled)[0]
    top, left = map(round, corner)
    window = Window(top, left, top + target.height, left + target.width)
    is_aligned = abs(corner - (top, left)).max() < PIXEL_TOLERANCE and window.intersection(upscaled.window) == window
    return (factor, window) if is_aligned else None


def _select_network_scale(models: Sequence[Model], ratio: float) -> int:
    """Return a scale of at least `ratio`, up to x4, that needs no resampling before the warp."""
    if not models or models[0].is_bicubic:
        return min(math.ceil(ratio), MAX_LEARNED_SCALE)
    return compute_chain_scale(select_model_chain(models, ScaleFactor.from_scalar(Fraction(ratio))))
