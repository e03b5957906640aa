"""Cutlines and bounds: reprojection, longitude wrapping, vector formats and cost."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from affine import Affine
from helpers import make_imagery, read_masks, read_raster, write_raster
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Transformer
from rasterio.crs import CRS

from srcli import SrcliError, UsageError, upscale
from srcli.jobs import geometry
from srcli.jobs.cutline import read_cutline
from srcli.raster.georeference import Georeference
from srcli.raster.grid import Grid

GEOSTATIONARY = "+proj=geos +h=35786000 +lon_0=140 +datum=WGS84"
# The CRS, left, top and pixel size of grids of 101 x 101 pixels.
GRIDS = {
    "utm": ("EPSG:32612", 497_600, 5_429_000, 30),
    "utm at the antimeridian": ("EPSG:32760", 700_000, 8_200_000, 2000),
    "arctic": ("EPSG:3413", -2_525_000, 2_525_000, 50_000),
    "antarctic": ("EPSG:3031", -2_525_000, 2_525_000, 50_000),
    "fiji": ("EPSG:4326", 178, -15, 0.04),
    "0 to 360": ("EPSG:4326", 240, 60, 0.7),
    "web mercator world": ("EPSG:3857", -20_037_508, 20_037_508, 396_782),
    "web mercator past 180": ("EPSG:3857", 19_800_000, -1_700_000, 5000),
    "pacific mercator": ("EPSG:3832", -20_037_508, 20_037_508, 396_782),
    "geostationary": (GEOSTATIONARY, -5_555_000, 5_555_000, 110_000),
    "grads": ("EPSG:27572", 550_000, 2_450_000, 1000),
}
FIELD = shapely.Polygon(
    [(500_052, 3_999_947), (500_333, 3_999_901), (500_104, 3_999_658)],
    [[(500_121, 3_999_883), (500_192, 3_999_874), (500_133, 3_999_806)]],
)


def create_grid(name):
    crs, left, top, size = GRIDS[name]
    return Grid(101, 101, georeference=Georeference(CRS.from_user_input(crs), Affine(size, 0, left, 0, -size, top)))


def create_box(left, bottom, right, top):
    ring = [(left, bottom), (right, bottom), (right, top), (left, top), (left, bottom)]
    return {"type": "Polygon", "coordinates": [ring]}


def reproject(shape, source_crs, target_crs):
    return shapely.transform(
        shape, Transformer.from_crs(source_crs, target_crs, always_xy=True).transform, interleaved=False
    )


def assert_mask_matches(grid, cutline, expected_shape, crs="EPSG:4326"):
    """Compare with a point-in-polygon test of each pixel center, except within 0.01 pixels of an edge."""
    to_cutline_crs, results = Transformer.from_crs(grid.crs, crs, always_xy=True), []
    rows, columns = np.mgrid[: grid.height, : grid.width] + 0.5
    for shift_x, shift_y in [(0, 0), (0.01, 0), (-0.01, 0), (0, 0.01), (0, -0.01)]:
        x, y = to_cutline_crs.transform(*(grid.transform * (columns + shift_x, rows + shift_y)))
        turns = (-360, 0, 360) if crs == "EPSG:4326" else (0,)
        results.append(np.any([shapely.intersects_xy(expected_shape, x + turn, y) for turn in turns], axis=0))
    is_certain = (
        (np.all(results, axis=0) == np.any(results, axis=0)) & np.isfinite(x) & ~np.isclose(np.abs(y), 90, atol=0.01)
    )
    _, located = read_cutline(cutline).locate(grid, grid.window)
    np.testing.assert_array_equal(located.rasterize(grid.window)[is_certain], results[0][is_certain])
    assert results[0].any()


def write_vector(path, shapes, crs, **options):
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], crs=crs, geometry_type="Polygon", **options)
    return path


def upscale_area(**options):
    upscale("in.tif", "out.tif", model="bicubic", overwrite=True, **options)
    with rasterio.open("out.tif") as dataset:
        return tuple(dataset.bounds), int((dataset.read_masks(1) > 0).sum())


@pytest.mark.parametrize(
    ("grid_name", "box"),
    [
        ("utm", (-114, 45, -108, 49)),
        ("utm", (-111.5, 48, -110.5, 49)),
        ("utm", (-170, 0, -10, 80)),
        ("utm", (-180, -90, 180, 90)),
        ("utm at the antimeridian", (179.5, -17.5, 180.3, -16.5)),
        ("utm at the antimeridian", (-180, -17.5, -179.7, -16.5)),
        ("arctic", (-180, 80, 180, 90)),
        ("arctic", (100, 70, 200, 90)),
        ("antarctic", (-180, -90, 180, -75)),
        ("fiji", (-180, -18, -179, -16)),
        ("0 to 360", (-110, 30, -80, 50)),
        ("web mercator world", (160, -40, 200, 90)),
        ("web mercator world", (-179.9, -60, 179.9, 60)),
        ("web mercator world", (-170, 10, 170, 50)),
        ("web mercator past 180", (179, -18, 181, -16)),
        ("pacific mercator", (-60, -20, 10, 40)),
        ("geostationary", (-180, -90, 180, 90)),
        ("geostationary", (170, -30, 300, 85)),
        ("grads", (2, 48.4, 5, 48.9)),
    ],
)
def test_edges_are_straight_in_longitude_and_latitude(grid_name, box):
    assert_mask_matches(create_grid(grid_name), create_box(*box), shapely.box(*box))


@given(st.sampled_from(list(GRIDS)), st.integers(0, 2**32))
def test_random_triangles_match_point_in_polygon(grid_name, seed):
    grid, random = create_grid(grid_name), np.random.default_rng(seed)
    to_degrees = Transformer.from_crs(grid.crs, "EPSG:4326", always_xy=True)
    center = to_degrees.transform(*(grid.transform * tuple(random.integers(30, 70, 2) + 0.5)))
    angles = random.uniform(0, 2 * np.pi) + np.array([0, 2, 4])
    vertices = center + random.uniform(3, 40) * np.column_stack([np.cos(angles), np.sin(angles)])
    triangle = shapely.Polygon(vertices.clip((-360, -90), (360, 90)))
    assert_mask_matches(grid, triangle, triangle)


@pytest.mark.parametrize("grid_name", ["fiji", "utm at the antimeridian", "web mercator past 180"])
@pytest.mark.parametrize("is_clockwise", [False, True])
def test_a_ring_that_jumps_from_179_to_minus_179_crosses_the_antimeridian(grid_name, is_clockwise):
    cutline = shapely.Polygon(
        shapely.box(179, -18, -179, -16, ccw=is_clockwise).exterior,
        [shapely.box(-179.9, -17.2, -179.7, -16.8).exterior],
    )
    expected = shapely.box(179, -18, 181, -16) - shapely.box(180.1, -17.2, 180.3, -16.8)
    assert_mask_matches(create_grid(grid_name), cutline, expected)


@pytest.mark.parametrize(
    ("grid_name", "crs", "box"),
    [
        ("fiji", "EPSG:32760", (750_000, 8_050_000, 900_000, 8_200_000)),
        ("web mercator world", "EPSG:3413", (-3e6, -2e6, 2e6, 3e6)),
        ("arctic", "EPSG:3995", (-1e6, -2e6, 2e6, 1e6)),
        ("utm", "EPSG:3857", (-13e6, 6e6, -12e6, 6_274_861)),
    ],
)
def test_projected_cutlines_may_contain_the_antimeridian_or_a_pole(grid_name, crs, box):
    cutline = create_box(*box) | {"crs": {"type": "name", "properties": {"name": crs}}}
    assert_mask_matches(create_grid(grid_name), cutline, shapely.box(*box), crs)


def test_a_distant_polygon_is_ignored():
    near, distant = shapely.box(-111.02, 48.99, -111, 49), shapely.box(-25, -3, -15, 3)
    assert_mask_matches(create_grid("utm"), shapely.MultiPolygon([near, distant]), near)
    with pytest.raises(SrcliError, match="lies outside"):
        assert_mask_matches(create_grid("utm"), distant, distant)


def test_a_self_intersecting_ring_is_filled_by_the_even_odd_rule():
    bow_tie = shapely.Polygon([(178.5, -18), (179.9, -16), (179.9, -18), (178.5, -16)])
    assert_mask_matches(create_grid("fiji"), bow_tie, shapely.make_valid(bow_tie))


@pytest.mark.parametrize(
    ("left", "bounds", "expected_bounds"),
    [
        (0, (-20, 30, 20, 50), (-20, 30, 20, 50)),
        (0, (-110, 30, -80, 50), (250, 30, 280, 50)),
        (-180, (170, 30, -160, 50), (170, 30, 200, 50)),
        (-180, (-180, 30, 180, 50), (-180, 30, 180, 50)),
    ],
)
def test_an_area_across_the_edge_of_a_global_raster_is_contiguous(left, bounds, expected_bounds):
    values = make_imagery(90, 180, 1)
    write_raster("in.tif", values, crs="EPSG:4326", transform=Affine(2, 0, left, 0, -2, 90))
    columns = np.arange(expected_bounds[0] - left, expected_bounds[2] - left, 2) // 2
    expected = values[:, 20:30].take(columns, axis=2, mode="wrap")
    for area in ({"bounds": bounds}, {"cutline": create_box(*bounds)}):
        assert upscale_area(scale=1, **area) == (expected_bounds, expected.size)
        np.testing.assert_array_equal(read_raster("out.tif"), expected)


def test_bounds_and_split_cutlines_cross_the_antimeridian(srcli):
    write_raster("in.tif", make_imagery(200, 200, 1), crs="EPSG:4326", transform=Affine(0.02, 0, 178, 0, -0.02, -15))
    halves = shapely.MultiPolygon([shapely.box(179, -18, 180, -16), shapely.box(-180, -18, -179, -16)])
    assert upscale_area(cutline=halves) == ((179, -18, 181, -16), 200 * 200)
    srcli("upscale in.tif -m bicubic -o bounds.tif --bounds 179 -18 -179 -16 --bounds-crs EPSG:4326")
    np.testing.assert_array_equal(read_raster("bounds.tif"), read_raster("out.tif"))
    assert "greater than right" in srcli("upscale in.tif --bounds 179.5 -18 179 -16", status=2).err


@pytest.mark.parametrize(
    ("name", "crs"),
    [
        ("field.gpkg", "EPSG:3857"),
        ("field.shp", "EPSG:32633"),
        ("field.shp.zip", "EPSG:4326"),
        ("field.kml", "EPSG:4326"),
        ("field.kmz", "EPSG:4326"),
        ("field.fgb", "EPSG:32634"),
    ],
)
def test_any_vector_format_gives_the_same_mask(name, crs):
    write_raster("in.tif", make_imagery(40, 40, 1))
    expected, expected_mask = upscale_area(cutline=FIELD), read_masks("out.tif")
    driver = {"driver": "LIBKML"} if ".km" in name else {}
    assert upscale_area(cutline=write_vector(name, [reproject(FIELD, "EPSG:32633", crs)], crs, **driver)) == expected
    np.testing.assert_array_equal(read_masks("out.tif"), expected_mask)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_geojson_may_have_heights_open_rings_and_other_geometries(encoding):
    write_raster("in.tif", make_imagery(40, 40, 1))
    rings = [[(x, y, 7) for x, y in ring[:-1]] for ring in FIELD.__geo_interface__["coordinates"]]
    shapes = [None, {"type": "Point", "coordinates": [0, 0]}, {"type": "Polygon", "coordinates": rings}]
    features = [{"type": "Feature", "geometry": shape} for shape in shapes]
    Path("field.json").write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding=encoding)
    assert upscale_area(cutline="field.json") == upscale_area(cutline=FIELD)


def test_one_of_several_layers_must_be_chosen():
    write_raster("in.tif", make_imagery(40, 40, 1))
    write_vector("farm.gpkg", [FIELD.envelope], "EPSG:32633", layer="estate")
    write_vector("farm.gpkg", [FIELD], "EPSG:32633", layer="field")
    with pytest.raises(UsageError, match="layers estate, field"):
        upscale_area(cutline="farm.gpkg")
    with pytest.raises(UsageError, match="meadow"):
        upscale_area(cutline="farm.gpkg|layername=meadow")
    assert upscale_area(cutline="farm.gpkg|layername=field") == upscale_area(cutline=FIELD)


@pytest.mark.parametrize("cutline", [{"type": "Point", "coordinates": [0, 0]}, {"type": "Polygon"}, {}, 7, "no.shp"])
def test_a_cutline_without_polygons_is_a_usage_error(cutline):
    write_raster("in.tif", make_imagery(8, 8, 1))
    with pytest.raises(UsageError, match="cutline"):
        upscale_area(cutline=cutline)


def test_vertices_are_not_rasterized_again_for_every_tile(monkeypatch):
    grid = Grid(4096, 4096, georeference=Georeference(CRS.from_epsg(32633), Affine(1, 0, 1000, 0, -1, 5096)))
    circle = shapely.Point(3048, 3048).buffer(2000, quad_segs=25_000)
    _, located = read_cutline(circle).locate(grid, grid.window)
    vertex_counts, rasterize = [], geometry.rasterize

    def count_vertices(shapes, *arguments, **options):
        vertex_counts.append(shapely.count_coordinates(shapes))
        return rasterize(shapes, *arguments, **options)

    monkeypatch.setattr(geometry, "rasterize", count_vertices)
    pixel_count = sum(located.rasterize(window).sum() for window in grid.window.subdivide(256))
    assert pixel_count == rasterize([circle], (4096, 4096), transform=grid.transform, dtype="uint8").sum()
    assert sum(vertex_counts) < 8 * 100_000


def test_geometry_libraries_are_imported_only_for_an_area():
    write_raster("in.tif", make_imagery(8, 8, 1))
    check = "assert not {'shapely', 'pyogrio', 'pyproj'} & set(sys.modules)"
    subprocess.run(
        [sys.executable, "-c", f"import srcli, sys; srcli.upscale('in.tif', dry_run=True); {check}"], check=True
    )
