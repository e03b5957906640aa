"""Detects bands that were upsampled by nearest neighbor, and recovers their native grids."""

from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from srcli.errors import Parameter, SrcliError
from srcli.iterables import select_evenly
from srcli.raster.data import Array
from srcli.raster.grid import PIXEL_TOLERANCE, ROTATION, NativeGrid, Upsampling
from srcli.raster.lattice import MAX_RATIO, MIN_RATIO, Edges, Lattice, fit_lattice
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.rotation import MAX_SKEW, fit_rotation
from srcli.raster.sampling import RasterSample, spread_windows
from srcli.raster.windows import Window

WINDOW_SIZE, WINDOW_COUNT, MIN_AGREEMENT = 256, 4, 0.75
"""A lattice is fitted to this many windows of at most this size, of which this fraction must agree."""
MIN_REPEATED_FRACTION, MIN_JOINT_REPEAT_FRACTION = 0.03, 0.45
"""The edges that the adjacent line repeats on both sides, as a fraction of all edges and of those that it repeats on
the first side. This cheap test spares 121 of 151 aerial images and photographs the fit."""
MIN_CHANCE_VIOLATION_COUNT, MIN_REPEATED_LINE_COUNT = 24, 4
"""With less evidence, a lattice could fit by chance."""
MAX_VIOLATION = 0.2
"""See `Lattice.measure_violation`. Aerial images upsampled by 1.1 to 6 and rotated by up to 10 degrees have up to 0.07.
None of those 151 images reaches it, in color, in gray or in 32 levels."""
MIN_EDGE_DENSITY = 0.25
"""The fraction of the source pixels' sides that are edges, along each axis. Regions of classes have fewer."""
MAX_RATIO_DEVIATION = 0.08
"""Between windows, or from the ratio that the user states."""
MAX_DENOMINATOR = 32
"""Of a ratio that is extrapolated from sample windows to a whole raster."""
MAX_STATED_RATIO = 16
"""A tile's halo is about 50 native pixels, so its memory grows with the square of this ratio."""


class LatticeFit(NamedTuple):
    """A detected `upsampling`, with the `lattices` of the windows that show it."""

    upsampling: Upsampling
    lattices: dict[Window, Lattice]


def detect_upsampling(sample: RasterSample, known: list[LatticeFit]) -> Upsampling | None:
    """Return the nearest-neighbor upsampling that all bands of `sample` share, or None.

    `known` has the fits for other bands of the raster. They are tried first, and a new fit is appended.
    """
    edges = {window: Edges.from_pixels(pixels) for window, pixels in sample.windows.items()}
    if not _has_repeated_edges(list(edges.values())):
        return None
    parts = {
        part: window_edges.crop(part.relative_to(window))
        for window, window_edges in edges.items()
        for part in window.subdivide(WINDOW_SIZE)
    }
    for upsampling, lattices in known:
        # Twice the ratio would fit too, with about half the density.
        if all(_is_explained(parts[window], lattice, min_density=0.6) for window, lattice in lattices.items()):
            return upsampling
    windows = sorted(parts, key=lambda window: -sum(map(np.count_nonzero, parts[window])))[:WINDOW_COUNT]
    windows = [window for window in windows if 4 * window.area > windows[0].area]
    parts = {window: parts[window] for window in windows}
    if fit := _fit_aligned_grid(edges, parts, sample.extent in edges) or _fit_local_lattices(parts):
        known.append(fit)
    return fit and fit.upsampling


def mark_upsampled_bands(metadata: RasterMetadata, sample: RasterSample, is_display_image: bool) -> RasterMetadata:
    """Set the `upsampling` of each continuous band whose pixels nearest neighbor repeated or displaced.

    Args:
        metadata: The bands to examine.
        sample: A sample of those bands.
        is_display_image: Whether the raster is a non-georeferenced image, whose colors have one resolution.

    Returns:
        `metadata` with the detected upsampling, and with native grids if another band has full resolution.
    """
    bands, known = list(metadata.bands), list[LatticeFit]()
    for group in (*metadata.band_groups, *((index,) for index in metadata.rgb_indexes if not is_display_image)):
        if bands[group[0]].is_continuous and not bands[group[0]].upsampling:
            upsampling = detect_upsampling(sample.select_bands(list(group)), known)
            for index in group if upsampling else ():
                bands[index] = replace(bands[index], upsampling=upsampling)
    others = [index for index, band in enumerate(bands) if band.is_continuous and not band.upsampling]
    metadata = replace(metadata, bands=tuple(bands))
    if others and not (known or is_display_image):
        ordered = [index for index in metadata.source_indexes if index in others]
        metadata = set_rotation(metadata, _has_rotation(sample.select_bands(ordered)))
    has_guide = known and not is_display_image and sample.select_bands(others).has_variation
    return assign_native_grids(metadata) if has_guide else metadata


def set_rotation(metadata: RasterMetadata, is_rotated: bool) -> RasterMetadata:
    """Return `metadata` with all continuous bands marked as rotated if `is_rotated` and they have one resolution.

    Otherwise none is marked, since moving only some bands' pixels would misregister them with the others'.
    """
    bands = {i: band for i, band in enumerate(metadata.bands) if band.is_continuous}
    full = [i for i, band in bands.items() if not band.native_grid and band.upsampling in (None, ROTATION)]
    upsampling = ROTATION if is_rotated and len(full) == len(bands) else None
    marked = (replace(band, upsampling=upsampling) if i in full else band for i, band in enumerate(metadata.bands))
    return replace(metadata, bands=tuple(marked))


def assign_native_grids(metadata: RasterMetadata) -> RasterMetadata:
    """Return `metadata` with each axis-aligned upsampling as a native grid, if a band can guide those bands."""
    if not any(band.is_continuous and not band.upsampling and band.pixel_area <= 1 for band in metadata.bands):
        return metadata
    bands = (
        replace(band, native_grid=band.upsampling.grid, upsampling=None)
        if band.upsampling and band.upsampling.grid and band.is_continuous
        else band
        for band in metadata.bands
    )
    return replace(metadata, bands=tuple(bands))


def apply_native_resolution(metadata: RasterMetadata, resolution: float) -> RasterMetadata:
    """Return `metadata` with the native `resolution` that the user states for its output bands.

    It is in the CRS's units, or in pixels if there is no transform. Bands whose pixels are that large keep them.

    Raises:
        SrcliError: `resolution` is smaller than the raster's pixel size, or over `MAX_STATED_RATIO` times it.
    """
    sizes = (1, 1) if metadata.transform is None else metadata.resolution
    if not min(sizes) * (1 - PIXEL_TOLERANCE) <= resolution <= MAX_STATED_RATIO * min(sizes):
        unit = "pixels" if metadata.transform is None else "in the CRS's units"
        expected = f"from {min(sizes):.10g} to {MAX_STATED_RATIO * min(sizes):.10g} ({unit})"
        raise SrcliError(Parameter("native_resolution"), f" must be {expected} for this input, not {resolution:g}")
    height, width = ratios = tuple(ratio if (ratio := resolution / size) >= MIN_RATIO else 1 for size in sizes)

    def apply_to_band(band: Band) -> Band:
        if band.is_guide_only or not band.is_continuous:
            return band
        if grid := band.native_grid:
            is_coarser = height * width > band.pixel_area * (1 + MAX_RATIO_DEVIATION) ** 2
            return replace(band, native_grid=grid._replace(height=height, width=width)) if is_coarser else band
        if band.upsampling and ratios != (1, 1) and np.allclose(band.upsampling.ratios, ratios, MAX_RATIO_DEVIATION):
            return replace(band, upsampling=band.upsampling._replace(is_stated=True))
        stated = Upsampling(ratios, NativeGrid(0, 0, height, width), is_interpolated=True, is_stated=True)
        return replace(band, upsampling=stated if ratios != (1, 1) else None)

    return replace(metadata, bands=tuple(map(apply_to_band, metadata.bands)))


def _has_rotation(sample: RasterSample) -> bool:
    """Return whether half of the windows around those of `sample` show the same rotation by nearest neighbor."""
    if whole := sample.windows.get(sample.extent):
        windows = spread_windows(sample.extent, WINDOW_SIZE, 2)
    else:
        corners = dict.fromkeys((w.top - w.top % WINDOW_SIZE, w.left - w.left % WINDOW_SIZE) for w in sample.windows)
        blocks = [Window(top, left, top + WINDOW_SIZE, left + WINDOW_SIZE) for top, left in corners]
        windows = [block.intersection(sample.extent) for block in select_evenly(blocks, WINDOW_COUNT)]
    shears, failure_count = [], 0
    for window in windows:
        if lattice := fit_rotation((whole.crop(window) if whole else sample.read(window)).fill_nearest()):
            shears.append(lattice.rows.shear)
        elif 2 * (failure_count := failure_count + 1) > len(windows):
            return False
    return bool(shears) and max(shears) - min(shears) < 2 * MAX_SKEW * abs(shears[0])


def _has_repeated_edges(windows: list[Edges]) -> bool:
    for axis in range(2):
        edge_count = one_side_count = both_sides_count = 0
        for edges in windows:
            is_edge, is_repeated = edges[axis][:, :-1], ~edges[1 - axis].T
            edge_count += int(is_edge.sum())
            one_side_count += int((one_side := is_edge & is_repeated[:-1]).sum())
            both_sides_count += int((one_side & is_repeated[1:]).sum())
        if both_sides_count > max(MIN_REPEATED_FRACTION * edge_count, MIN_JOINT_REPEAT_FRACTION * one_side_count):
            return True
    return False


def _is_explained(edges: Edges, lattice: Lattice, min_density: float = MIN_EDGE_DENSITY) -> bool:
    """Return whether `lattice` explains `edges`. Lines without any edge may be nodata, and do not count."""
    for is_edge, axis in zip(edges, lattice, strict=True):
        rows, columns = is_edge.any(1).nonzero()[0], is_edge.any(0)
        if rows.size and 0 < np.ptp(rows) * (1 - axis.frequency) < MIN_REPEATED_LINE_COUNT:
            return False
        if not rows.size or is_edge[rows[0] : rows[-1] + 1, columns].mean() < min_density * axis.frequency:
            return False
    has_evidence = lattice.count_chance_violations(edges) >= MIN_CHANCE_VIOLATION_COUNT
    return has_evidence and lattice.measure_violation(edges) < MAX_VIOLATION


def _fit_aligned_grid(edges: dict[Window, Edges], parts: dict[Window, Edges], is_whole: bool) -> LatticeFit | None:
    """Find one axis-aligned grid that explains all `edges` exactly, and is evident in their most textured `parts`.

    If `is_whole`, the edges cover the raster. Otherwise only a simple fraction is safe to extrapolate between windows.
    """
    axes = []
    for axis in range(2):
        lines = [window[axis] + 1 + pair[axis].any(1).nonzero()[0] for window, pair in edges.items()]
        # A gap beyond the common one or two spacings is a flat area.
        gaps = np.concatenate([np.diff(window_lines) for window_lines in lines])
        if not gaps.size or (ratio := float(gaps[gaps <= np.median(gaps) + 1].mean())) > MAX_RATIO:
            return None
        sizes = [float(Fraction(ratio).limit_denominator(n + 1)) for n in range(MAX_DENOMINATOR)]
        sizes = [size for size in dict.fromkeys(sizes) if abs(size - ratio) <= MAX_RATIO_DEVIATION * (ratio - 1)]
        sizes += [ratio + step / 32 / len(gaps) for step in sorted(range(-32, 33), key=abs)] * is_whole
        all_lines = np.unique(np.concatenate(lines))
        fits = ((edge, size) for size in sizes if (edge := _find_source_line(all_lines, size)) is not None)
        if (fit := next(fits, None)) is None or 1 != fit[1] < MIN_RATIO:
            return None
        axes.append(fit)
    (top, height), (left, width) = axes
    grid = NativeGrid(top, left, height, width)
    lattices = {window: Lattice.from_native_grid(grid, window.top, window.left) for window in parts}
    lattices = {window: lattice for window, lattice in lattices.items() if _is_explained(parts[window], lattice)}
    return LatticeFit(Upsampling((height, width), grid), lattices) if lattices else None


def _fit_local_lattices(parts: dict[Window, Edges]) -> LatticeFit | None:
    """Fit a lattice to each of `parts`, and require `MIN_AGREEMENT` of them to have one with the same ratios."""
    lattices: dict[Window, Lattice] = {}
    for index, (window, edges) in enumerate(parts.items()):
        if _is_explained(edges, lattice := fit_lattice(edges)):
            lattices[window] = lattice
        elif index + 1 - len(lattices) > (1 - MIN_AGREEMENT) * len(parts):
            return None
    ratios = np.array([[1 / axis.frequency for axis in lattice] for lattice in lattices.values()])
    if np.abs(ratios / ratios[0] - 1).max() > MAX_RATIO_DEVIATION:
        return None
    return LatticeFit(Upsampling(tuple(np.median(ratios, 0).round(2).tolist())), lattices)


def _find_source_line(lines: Array, size: float) -> float | None:
    """Return the first of the source lines, `size` apart, that round to the sorted `lines`; None if there are none."""
    # Most tools keep the corner, which the lines alone show only to within a fraction of a pixel.
    if ((lines + 0.5 + 1e-6) % size).max() < 1:
        return 0
    offsets = np.sort(lines % size)
    gaps = np.diff(offsets, append=offsets[0] + size)
    if (spread := size - gaps.max()) > 1 + 1e-6:
        return None
    # Where ties were rounded both ways, several gaps are equally wide, and only one gives each line its own source.
    for start in np.roll(offsets, -1)[gaps > gaps.max() - 1e-6]:
        first = round(float(start + spread / 2), 6) % size
        if np.diff(np.rint((lines - first) / size)).all():
            return first
    return None
