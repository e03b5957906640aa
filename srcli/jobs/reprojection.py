"""Reprojection of polygons onto a raster: edge densification, longitude wrapping and poles.

Polygons go from their CRS to the raster's geodetic CRS (longitude and latitude), are clipped there to the raster's
surroundings, and only then are projected. A distant polygon therefore never reaches a projection that is undefined
for it. "Polygons" are one-dimensional arrays of shapely polygons throughout.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import shapely
from rasterio.crs import CRS
from shapely.affinity import translate

from srcli.raster.data import Array

TOLERANCE_PIXELS = 1e-3
"""The largest distance between a densified edge and the true curve."""
MAX_SEGMENT_TURNS = 1 / 360
"""The longest segment before adaptive subdivision, as a fraction of the equator: 1 degree, or 111 km."""
EQUATOR_METERS = 40_075_017
MAX_SUBDIVISIONS = 16
FOOTPRINT_SAMPLES = 33
"""Points along each side of the grid that is sampled to find the raster's longitudes and latitudes."""
SEAM_MARGIN_TURNS = 3e-13
"""Keeps a vertex on its own side of a projection's seam. PROJ wraps longitudes 1e-12 radians past it."""
SEAM_BUFFER_PIXELS = 4e-4
"""Closes the gap that the margin leaves where a projection is continuous across the seam, as a polar one is."""
CYLINDRICAL_PROJECTIONS = ("merc", "webmerc", "eqc", "cea", "mill")

Box = tuple[float, float, float, float]
"""Minimum x, minimum y, maximum x and maximum y."""
PointTransform = Callable[[Array], Array]
"""Maps (N, 2) coordinates to (N, 2) coordinates, which are infinite where it is undefined."""


def get_x_period(crs: CRS | None) -> float | None:
    """Return the x distance of one turn around the globe in `crs`, or None if its x axis does not wrap."""
    if crs and crs.is_geographic:
        return round(2 * math.pi / crs.units_factor[1], 6)
    if not crs or crs.to_dict().get("proj") not in CYLINDRICAL_PROJECTIONS or not crs.geodetic_crs:
        return None
    center, quarter = _get_central_meridian(crs), _get_turn(crs.geodetic_crs) / 4
    start, end = _create_transform(crs.geodetic_crs, crs)(np.array([(center, 0), (center + quarter, 0)]))
    return 4 * abs(float(end[0] - start[0]))


def extract_polygons(geometries: Array | shapely.Geometry) -> Array:
    """Return the non-empty polygons in `geometries`, which may be nested collections of any types."""
    parts = shapely.get_parts(geometries)
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts = shapely.get_parts(parts)
    return parts[(shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)]


def clip_polygons(polygons: Array, box: Box, period: float | None = None) -> Array:
    """Clip valid polygons to a box.

    Args:
        polygons: The polygons to clip.
        box: The rectangle to keep.
        period: If given, polygons repeat at this interval along x, and every repetition that meets `box` is kept.

    Returns:
        The parts inside `box`.
    """
    if period and len(polygons):
        left, _, right, _ = shapely.total_bounds(polygons)
        turns = range(math.ceil((box[0] - right) / period), math.floor((box[2] - left) / period) + 1)
        copies = [shapely.transform(polygons, partial(np.add, (turn * period, 0))) for turn in turns]
        polygons = np.concatenate([polygons[:0], *copies])
    return extract_polygons(shapely.intersection(polygons, shapely.box(*box)))


def reproject_polygons(polygons: Array, source_crs: CRS, target_crs: CRS, box: Box, pixel_size: float) -> Array:
    """Reproject polygons whose edges are straight in `source_crs`.

    Args:
        polygons: Valid polygons in `source_crs`.
        source_crs: Their CRS.
        target_crs: The raster's CRS.
        box: The raster's bounds in `target_crs`. Parts far outside it may be dropped.
        pixel_size: The raster's pixel size in `target_crs`, which sets the tolerance.

    Returns:
        Valid polygons in `target_crs`. If its x axis wraps, they may be whole turns away from `box`.

    Raises:
        ValueError: There is no transformation between the two CRSs, or a vertex is not on the globe.
    """
    geodetic_crs = target_crs if target_crs.is_geographic else target_crs.geodetic_crs
    if not geodetic_crs:
        raise ValueError("it is a local CRS")
    turn, tolerance = _get_turn(geodetic_crs), TOLERANCE_PIXELS * pixel_size
    if source_crs != geodetic_crs:
        to_geodetic = _create_transform(source_crs, geodetic_crs)
        polygons = shapely.segmentize(polygons, MAX_SEGMENT_TURNS * _get_turn(source_crs))
        polygons = _map_polygons(polygons, to_geodetic, tolerance * turn / _get_turn(target_crs), turn)
        polygons = repair_polygons(unwrap_polygons(polygons, turn, lambda _: True))
    if target_crs.is_geographic:
        return polygons

    west, south, east, north = _find_footprint(box, target_crs)
    seam, margin = _get_central_meridian(target_crs) + turn / 2, SEAM_MARGIN_TURNS * turn
    polygons = clip_polygons(polygons, (west, south, east, north), turn)
    polygons = clip_polygons(polygons, (seam - turn + margin, south, seam - margin, north), turn)
    to_target = partial(_project_visible, _create_transform(geodetic_crs, target_crs), _find_anchor(box, target_crs))
    polygons = repair_polygons(
        _map_polygons(shapely.segmentize(polygons, MAX_SEGMENT_TURNS * turn), to_target, tolerance)
    )
    if east - west >= turn or (seam - west) % turn <= east - west:
        polygons = extract_polygons(shapely.buffer(polygons, SEAM_BUFFER_PIXELS * pixel_size, join_style="bevel"))
    return polygons


def repair_polygons(polygons: Array) -> Array:
    """Return valid polygons that cover what `polygons` cover by the even-odd rule."""
    return extract_polygons(shapely.make_valid(polygons))


def unwrap_polygons(polygons: Array, turn: float, should_unwrap: Callable[[shapely.LinearRing], bool]) -> Array:
    """Make longitudes continuous in rings that jump across the antimeridian.

    Args:
        polygons: Polygons in longitude and latitude.
        turn: 360 degrees, in their angular unit.
        should_unwrap: Decides for each exterior ring that has a jump of more than half a turn.

    Returns:
        The polygons, with longitudes past 180 degrees in place of the jumps.
    """
    points, indexes = shapely.get_coordinates(shapely.get_exterior_ring(polygons), return_index=True)
    has_jump = (np.abs(np.diff(points[:, 0])) > turn / 2) & (np.diff(indexes) == 0)
    polygons = polygons.copy()
    for index in np.unique(indexes[1:][has_jump]):
        if should_unwrap(polygons[index].exterior):
            shell, *holes = (shapely.make_valid(unwrap_ring(ring, turn)) for ring in shapely.get_rings(polygons[index]))
            copies = [translate(hole, shift) for hole in holes for shift in (-turn, 0, turn)]
            polygons[index] = shell.difference(shapely.union_all(copies))
    return polygons


def unwrap_ring(ring: shapely.LinearRing, turn: float) -> shapely.Polygon:
    """Return the area inside `ring` if each edge takes the shorter way around a globe of `turn` units."""
    points = shapely.get_coordinates(ring)
    points[:, 0] = np.unwrap(points[:, 0], period=turn)
    if abs(points[-1, 0] - points[0, 0]) > turn / 2:
        # The ring circles a pole. It is closed from its vertex nearest that pole, so that no edge is crossed.
        pole = math.copysign(turn / 4, points[:, 1].mean())
        start = np.abs(points[:, 1] - pole).argmin()
        points = np.concatenate([points[start:], points[1 : start + 1] + (points[-1] - points[0])])
        points = np.concatenate([points, [(points[-1, 0], pole), (points[0, 0], pole)]])
    return shapely.Polygon(points)


def _map_polygons(polygons: Array, transform: PointTransform, tolerance: float, turn: float | None = None) -> Array:
    """Apply `transform`, halving each segment until its midpoint maps to within `tolerance` of the mapped segment.

    `turn` is the period of the mapped x axis, if it wraps.
    """
    if not len(polygons):
        return polygons
    rings, polygon_indexes = shapely.get_rings(polygons, return_index=True)
    points, ring_indexes = shapely.get_coordinates(rings, return_index=True)
    mapped, starts = transform(points), np.flatnonzero(np.diff(ring_indexes) == 0)
    if not np.isfinite(mapped).all():
        x, y = points[~np.isfinite(mapped).all(1)][0]
        raise ValueError(f"the point {x:.10g} {y:.10g} is not on the globe")
    for _ in range(MAX_SUBDIVISIONS):
        midpoints = (points[starts] + points[starts + 1]) / 2
        mapped_midpoints = transform(midpoints)
        halves = np.stack([mapped_midpoints - mapped[starts], mapped[starts + 1] - mapped_midpoints])
        if turn:
            halves[..., 0] = (halves[..., 0] + turn / 2) % turn - turn / 2
        cross_product = halves[0, :, 0] * halves[1, :, 1] - halves[0, :, 1] * halves[1, :, 0]
        is_curved = np.abs(cross_product) > tolerance * np.hypot(*halves.sum(0).T)
        if not len(starts := starts[is_curved]):
            break
        points = np.insert(points, starts + 1, midpoints[is_curved], axis=0)
        mapped = np.insert(mapped, starts + 1, mapped_midpoints[is_curved], axis=0)
        ring_indexes = np.insert(ring_indexes, starts + 1, ring_indexes[starts])
        starts = ((starts + np.arange(len(starts)))[:, None] + (0, 1)).ravel()
    return shapely.polygons(shapely.linearrings(mapped, indices=ring_indexes), indices=polygon_indexes)


def _project_visible(transform: PointTransform, anchor: Array, points: Array) -> Array:
    """Apply `transform`, moving points where it is undefined toward `anchor`, onto the edge of its domain.

    That edge is the horizon of a geostationary or orthographic view.
    """
    projected = transform(points)
    is_hidden = ~np.isfinite(projected).all(1)
    if is_hidden.any():
        hidden = points[is_hidden]
        visible = np.broadcast_to(anchor, hidden.shape)
        for _ in range(2 * MAX_SUBDIVISIONS):
            middle = (visible + hidden) / 2
            is_visible = np.isfinite(transform(middle)).all(1, keepdims=True)
            visible, hidden = np.where(is_visible, middle, visible), np.where(is_visible, hidden, middle)
        projected[is_hidden] = transform(visible)
    return projected


def _sample_coordinates(box: Box, crs: CRS) -> Array:
    """Return the longitudes and latitudes (rows, columns, 2) of a grid over `box`, infinite off the globe."""
    grid = np.stack(np.meshgrid(*np.linspace(box[:2], box[2:], FOOTPRINT_SAMPLES).T), -1)
    return _create_transform(crs, crs.geodetic_crs)(grid.reshape(-1, 2)).reshape(grid.shape)


def _find_anchor(box: Box, crs: CRS) -> Array:
    """Return the median longitude and latitude of `box`, with the longitude within half a turn of the central one."""
    samples, center, turn = _sample_coordinates(box, crs), _get_central_meridian(crs), _get_turn(crs.geodetic_crs)
    samples = samples[np.isfinite(samples).all(-1)]
    samples[:, 0] = (samples[:, 0] - center + turn / 2) % turn + center - turn / 2
    return np.median(samples, axis=0)


def _find_footprint(box: Box, crs: CRS) -> Box:
    """Return a range of longitudes and latitudes that contains `box` with a margin."""
    samples, turn = _sample_coordinates(box, crs), _get_turn(crs.geodetic_crs)
    center = _get_central_meridian(crs)
    if not np.isfinite(samples).all():
        return center - turn / 2, -turn / 4, center + turn / 2, turn / 4
    samples[..., 0] = (samples[..., 0] - samples[0, 0, 0] + turn / 2) % turn + samples[0, 0, 0] - turn / 2
    margin = 2 * np.max([np.abs(np.diff(samples, axis=axis)).max((0, 1)) for axis in (0, 1)], axis=0)
    (west, south), (east, north) = samples.min((0, 1)) - margin, samples.max((0, 1)) + margin
    if east - west >= turn / 2:
        west, east = center - turn / 2, center + turn / 2
    return west, max(south, -turn / 4), east, min(north, turn / 4)


def _get_turn(crs: CRS) -> float:
    """Return the length of the equator in the units of `crs`."""
    return round((2 * math.pi if crs.is_geographic else EQUATOR_METERS) / crs.units_factor[1], 6)


def _get_central_meridian(crs: CRS) -> float:
    parameters = crs.to_dict()
    degrees = 6 * parameters["zone"] - 183 if parameters.get("proj") == "utm" else parameters.get("lon_0", 0)
    return float(degrees) * _get_turn(crs.geodetic_crs) / 360


def _create_transform(source_crs: CRS, target_crs: CRS) -> PointTransform:
    # For a point outside the domain, rasterio.warp.transform raises or returns infinity depending on earlier calls.
    import pyproj

    try:
        transformer = pyproj.Transformer.from_crs(source_crs, target_crs, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise ValueError("PROJ has no transformation between them") from error
    return lambda points: np.column_stack(transformer.transform(*points.T))
