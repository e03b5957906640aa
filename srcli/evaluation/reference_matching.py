"""Matches a user's reference image with a scene: their grids, their bands, and windows in which they register."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from scipy.optimize import linear_sum_assignment

from srcli.data.lr_source import list_continuous_bands
from srcli.data.pairing import MIN_RESOLUTION_RATIO
from srcli.data.warping import compute_pixel_ratio, read_on_grid
from srcli.errors import Parameter, SrcliError
from srcli.evaluation.detail import DetailReference, estimate_shift, upsample_baseline
from srcli.evaluation.scoring import select_valid_windows
from srcli.jobs.geometry import AreaOfInterest
from srcli.jobs.options import OutputOptions
from srcli.jobs.series import Dates, select_dates
from srcli.models.card import SCALES
from srcli.raster.data import Array, RasterData
from srcli.raster.display_bands import find_color_bands
from srcli.raster.env import GDAL_ERRORS
from srcli.raster.georeference import Georeference
from srcli.raster.grid import Grid
from srcli.raster.metadata import RasterMetadata
from srcli.raster.readers.base import RasterReader
from srcli.raster.readers.time_series import COMPOSITE, TimeSeriesReader
from srcli.raster.sampling import has_variation, spread_windows
from srcli.raster.windows import Window

# In pixels of the scene.
WINDOW_SIZE, MIN_WINDOW_SIZE = 128, 32
MAX_SHIFT = 32
MAX_RESIDUAL_SHIFT = 2
"""After a larger shift, the reference is read again at the offset, so that the two windows overlap."""
PROBE_SIZE = 4

MAX_CANDIDATE_WINDOWS = 12
MIN_CORRELATION, MIN_CORRELATION_SIZE = 0.25, 64
"""Of two bands' detail. Sentinel-2 and an orthophoto have about 0.5, and different areas up to 0.1 in a full window.

Chance correlation is inversely proportional to a window's size, so the threshold rises in one smaller than the second
value.
"""
MIN_BAND_CORRELATION = 0.15
MAX_ASPECT_ERROR = 0.02
FILL_VALUES = (0, 255)
"""Orthophotos often have a black or white collar that they do not declare as nodata."""
PIXEL_CRS = CRS.from_epsg(3857)
"""GDAL's warper needs a CRS. Any will do if both grids have the same."""


@dataclass(frozen=True)
class RegisteredWindow:
    """A window of the scene, with the reference's pixels."""

    window: Window
    planes: Array
    """The reference's continuous bands on the upscaled grid of `window`, with NaN for nodata."""
    offset: Array
    """The whole (row, column) pixels of that grid by which `planes` has been moved back."""
    detail: DetailReference
    """Relates the scene's continuous bands to `planes`."""


class ReferenceMatcher:
    """Registers a reference image, on any grid and from any sensor, with windows of a scene."""

    def __init__(self, scene: RasterReader, reference: RasterReader, scale: int) -> None:
        """Relate the grids of `scene` and `reference`, for predictions at `scale`.

        Raises:
            SrcliError: The images do not overlap, or the reference's pixels are too large for `scale`.
        """
        self._scene, self._reference, self._scale = scene, reference, scale
        self._scene_bands = list_continuous_bands(scene.metadata)
        self._reference_bands = list_continuous_bands(reference.metadata)
        self._scene_grid, self._reference_grid = _relate_grids(scene.metadata, reference.metadata)
        self._overlap = _compute_overlap(self._scene_grid, self._reference_grid)
        if not self._overlap.area:
            raise SrcliError("does not overlap ", Parameter("reference"), "; check the CRS and extent of both")
        if min(self._overlap.height, self._overlap.width) < MIN_WINDOW_SIZE:
            overlap = f"has only {self._overlap.width} x {self._overlap.height} pixels within "
            raise SrcliError(overlap, Parameter("reference"), f"; {MIN_WINDOW_SIZE} x {MIN_WINDOW_SIZE} are needed")
        ratio = compute_pixel_ratio(self._reference_grid, self._scene_grid.crop_and_scale(self._overlap))
        if ratio < MIN_RESOLUTION_RATIO * scale:
            usable = [candidate for candidate in SCALES if ratio >= MIN_RESOLUTION_RATIO * candidate]
            remedy = ("use ", Parameter("scale", usable[-1])) if usable else ("give a higher-resolution image",)
            problem = f" has {ratio:.3g} times the scene's resolution, too little to score x{scale}; "
            raise SrcliError(Parameter("reference"), problem, *remedy)

    def register_windows(self, window_count: int) -> list[RegisteredWindow]:
        """Return up to `window_count` windows, spread over the overlap, in which the two images correlate.

        Raises:
            SrcliError: There is none.
        """
        candidates, _ = select_valid_windows(self._read_covered, self._overlap, WINDOW_SIZE, MAX_CANDIDATE_WINDOWS)
        stride, registered, best_correlation = max(1, len(candidates) // window_count), [], 0.0
        for window in (window for start in range(stride) for window in candidates[start::stride]):
            candidate = self._register_window(window)
            correlation = float(np.median(candidate.detail.correlations.max(0)))
            best_correlation = max(best_correlation, correlation)
            if correlation >= MIN_CORRELATION * max(1, MIN_CORRELATION_SIZE / window.area**0.5):
                registered.append(candidate)
            if len(registered) == window_count:
                break
        if registered:
            return registered
        if not best_correlation:
            raise SrcliError("shares too few valid, nonconstant pixels with ", Parameter("reference"))
        raise SrcliError(
            "cannot be registered with ",
            Parameter("reference"),
            f": their detail correlates by at most {best_correlation:.2f} at shifts of up to {MAX_SHIFT} pixels; "
            "check that both show the same area without clouds",
        )

    def match_bands(self, windows: list[RegisteredWindow]) -> dict[int, int]:
        """Return the index in `planes` of the counterpart of each scene band that has one in `windows`.

        Bands match by description, then by color, and the rest by the correlation of their detail.
        """
        correlations = np.mean([window.detail.correlations for window in windows], 0)
        scores = correlations.copy()
        # Each bonus exceeds what the weaker criteria can add to the two pairs that an exchange affects.
        for bonus, get_keys in ((32, _get_descriptions), (8, _get_colors)):
            scene_keys, reference_keys = get_keys(self._scene.metadata), get_keys(self._reference.metadata)
            for row, column in np.ndindex(scores.shape):
                key = scene_keys.get(self._scene_bands[row])
                scores[row, column] += bonus * bool(key and key == reference_keys.get(self._reference_bands[column]))
        scene_colors, reference_colors = _get_colors(self._scene.metadata), _get_colors(self._reference.metadata)
        # If both images name their colors, a color that one lacks must not be paired with, say, near infrared.
        for row, column in np.ndindex(scores.shape) if scene_colors and reference_colors else ():
            if scene_colors.get(self._scene_bands[row]) != reference_colors.get(self._reference_bands[column]):
                scores[row, column] = correlations[row, column] = 0
        pairs = zip(*linear_sum_assignment(scores, maximize=True), strict=True)
        correlated = ((row, column) for row, column in pairs if correlations[row, column] >= MIN_BAND_CORRELATION)
        return {self._scene_bands[row]: int(column) for row, column in correlated}

    @cached_property
    def reference_band_names(self) -> list[str]:
        """The description, or else the number, of each band of a window's `planes`."""
        names = self._reference.metadata.get_band_names()
        return [names[band] for band in self._reference_bands]

    def _read_covered(self, window: Window) -> RasterData:
        """Read the scene, with each quadrant of `window` invalid if the reference has no data at its center."""
        raster = self._scene.read(window).select_bands(self._scene_bands)
        is_uncovered = np.ones((window.height, window.width), bool)
        size = -(-min(window.height, window.width) // 2)
        for quadrant in raster.window.subdivide(size) if has_variation(raster) else ():
            (probe,) = spread_windows(quadrant, PROBE_SIZE, 1)
            grid = self._scene_grid.crop_and_scale(window).crop_and_scale(probe)
            source = grid.project_window(grid.window, self._reference_grid).intersection(self._reference_grid.window)
            is_uncovered[quadrant.slices] = not (source.area and has_variation(self._reference.read(source)))
        return raster.invalidate(is_uncovered)

    def _register_window(self, window: Window) -> RegisteredWindow:
        raster, scale = self._scene.read(window).select_bands(self._scene_bands), self._scale
        baseline = upsample_baseline(raster, scale)
        offset = np.zeros(2, int)
        planes = self._read_reference(window, offset)
        shift = estimate_shift(baseline, planes, scale, MAX_SHIFT)
        if np.abs(shift).max() > MAX_RESIDUAL_SHIFT * scale:
            planes = self._read_reference(window, offset := shift.round().astype(int))
            shift = estimate_shift(baseline, planes, scale, MAX_RESIDUAL_SHIFT)
        return RegisteredWindow(window, planes, offset, DetailReference(baseline, planes, scale, shift))

    def _read_reference(self, window: Window, offset: Array) -> Array:
        upscaled = self._scene_grid.crop_and_scale(window, self._scale)
        target = upscaled.crop_and_scale(Window(*np.add(upscaled.window, np.tile(offset, 2)).tolist()))
        planes = read_on_grid(self._reference, self._reference_bands, self._reference_grid, target, is_averaged=True)
        is_fill = np.any([np.isclose(planes, value, 0, 1e-9).all(0) for value in FILL_VALUES], 0)
        return np.where(is_fill, np.nan, planes)


def open_time_series(dates: Dates, requested: str | None, reference: Grid) -> TimeSeriesReader:
    """Return a reader whose shown date is chosen, and whose other dates are registered, within a reference image.

    Args:
        dates: The result of `open_dates`.
        requested: A value of `--date` other than ALL_DATES. None selects the clearest date.
        reference: The grid of the reference image.

    Raises:
        SrcliError: No date matches `requested`, or none overlaps `reference`.
    """
    is_georeferenced = all(grid.transform is not None for grid in (reference, *(d.metadata for d in dates.values())))
    area = AreaOfInterest.from_grid("reference", reference) if is_georeferenced else None
    selected = select_dates(dates, requested, OutputOptions(bounds=area))
    overlap = _compute_overlap(*_relate_grids(dates[selected[0]].metadata, reference))
    # A composite prefers the clearest dates.
    ordered = {name: dates[name] for name in selected} | dates
    return TimeSeriesReader(ordered, selected[0], overlap if overlap.area else None, requested == COMPOSITE)


def _relate_grids(scene: Grid, reference: Grid) -> tuple[Grid, Grid]:
    """Return both grids with a CRS and a transform. Unless both have a transform, they share one extent."""
    if scene.transform is not None and reference.transform is not None:
        crs = scene.crs or reference.crs or PIXEL_CRS
        georeferences = [replace(grid.georeference, crs=grid.crs or crs) for grid in (scene, reference)]
    elif abs(reference.width * scene.height / (reference.height * scene.width) - 1) <= MAX_ASPECT_ERROR:
        transforms = (Affine(2 / grid.width, 0, -1, 0, -2 / grid.height, 1) for grid in (scene, reference))
        georeferences = [Georeference(PIXEL_CRS, Affine.scale(scene.width) * transform) for transform in transforms]
    else:
        raise SrcliError(
            f"has {scene.width} x {scene.height} pixels and ",
            Parameter("reference"),
            f" has {reference.width} x {reference.height}, so they cannot have the same extent; georeference both, "
            "or crop them to one extent",
        )
    return (
        Grid(scene.height, scene.width, georeference=georeferences[0]),
        Grid(reference.height, reference.width, georeference=georeferences[1]),
    )


def _compute_overlap(scene: Grid, reference: Grid) -> Window:
    """Return the window of `scene` that `reference` covers. It is empty if their coordinates cannot be transformed."""
    # A regional mosaic is cropped first, because its far corners may lie outside the domain of the scene's CRS.
    with suppress(*GDAL_ERRORS, OverflowError):
        if (shared := scene.project_window(scene.window, reference).intersection(reference.window)).area:
            return reference.project_window(shared, scene).intersection(scene.window)
    return Window(0, 0, 0, 0)


def _get_descriptions(metadata: RasterMetadata) -> dict[int, str]:
    return {index: (band.description or "").casefold() for index, band in enumerate(metadata.bands)}


def _get_colors(metadata: RasterMetadata) -> dict[int, str]:
    return {band: color for color, band in find_color_bands(metadata.output_metadata).items()}
