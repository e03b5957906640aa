"""Reads adjacent or overlapping rasters as one, without merging them into a file."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self, override

import numpy as np
from rasterio.enums import ColorInterp

from srcli.errors import Parameter, SrcliError, prefix_errors
from srcli.raster.data import RasterData, mask_non_finite
from srcli.raster.georeference import Georeference
from srcli.raster.grid import SNAP_TOLERANCE, GridMapping
from srcli.raster.metadata import Band, RasterMetadata, Tags
from srcli.raster.paths import get_file_name
from srcli.raster.readers.base import RasterReader, ReadOptions
from srcli.raster.windows import Window

MIN_OPEN_TILES, MAX_OPEN_FILES = 4, 64
"""Beyond these, the least recently read tile is closed. Four tiles meet at a corner, and a product has many files."""
MAX_COVERAGE_CELLS = 10_000_000
"""If the tiles' edges divide the mosaic into more rectangles, it is assumed to have gaps."""
MAX_DRIFT = 0.5
"""In pixels, accumulated over a tile: how far its pixel size may differ from the first tile's."""


class MosaicName(str):
    """The name of a mosaic, which carries the names of its `tiles` so that it can be opened. Later tiles are on top."""

    tiles: tuple[str, ...]

    def __new__(cls, name: str, tiles: Sequence[str]) -> Self:
        """Give the mosaic of `tiles` the `name` that messages and records show."""
        mosaic = super().__new__(cls, name)
        mosaic.tiles = tuple(tiles)
        return mosaic


class _Tile(NamedTuple):
    name: str
    metadata: RasterMetadata
    window: Window
    """Its position on the grid of the first tile."""
    misalignment: float
    """How far it was moved onto that grid, in pixels."""


class MosaicReader(RasterReader):
    """Reads rasters with the same bands, CRS and pixel size as one. As in GDAL, the last valid pixel wins.

    Args:
        names: The tiles.
        open_tile: Opens a tile with the given options. It is called again for a tile that had to be closed.
        options: How to read the mosaic.

    Raises:
        SrcliError: A tile cannot be opened, or differs from the first in its grid or bands.
    """

    def __init__(
        self, names: Sequence[str], open_tile: Callable[[str, ReadOptions], RasterReader], options: ReadOptions
    ) -> None:
        self._open_tile, self._tile_options = open_tile, ReadOptions(nodata=options.nodata, labels=options.labels)
        self._readers: dict[str, RasterReader] = {}
        self._lock, self._tiles, files = threading.Lock(), list[_Tile](), list[str]()
        try:
            for name in names:
                with prefix_errors(get_file_name(name)):
                    reader = self._get_reader(name)
                    # A product's nodata value and native grids are not in the headers of its files.
                    metadata = reader.metadata if reader.is_stack else reader.stored_metadata
                    self._tiles.append(_locate_tile(name, metadata, self._tiles[0] if self._tiles else None))
                files += reader.files
                self.has_slow_blocks |= reader.has_slow_blocks
            first = self._get_reader(names[0])
            self.is_stack, self.needs_detection = first.is_stack, first.needs_detection and not first.is_stack
            has_alpha = any(band.color_interp == ColorInterp.alpha for band in first.stored_metadata.bands)
            self._tile_alpha_indexes = first._true_alpha_indexes[-1:] if has_alpha else []
            edges = np.array([tile.window for tile in self._tiles])
            extent = Window(*edges[:, :2].min(0).tolist(), *edges[:, 2:].max(0).tolist())
            self._edges = edges - [extent.top, extent.left] * 2
            super().__init__(self._merge_metadata(extent, options), options, files)
        except BaseException:
            self.close()
            raise

    @override
    def list_warnings(self) -> list[str]:
        tile = max(self._tiles, key=lambda tile: tile.misalignment)
        if tile.misalignment < SNAP_TOLERANCE:
            return []
        first_name, name = get_file_name(self._tiles[0].name), get_file_name(tile.name)
        return [f"tiles are moved by up to {tile.misalignment:.2f} pixels ({name}) onto the grid of {first_name}"]

    @override
    def estimate_cache_bytes(self, row_count: int) -> int:
        first = self._tiles[0]
        tiles_per_row = min(math.ceil(self.stored_metadata.width / first.window.width), len(self._tiles))
        with self._lock:
            reader = self._get_reader(first.name)
            open_count = max(MIN_OPEN_TILES, MAX_OPEN_FILES // max(1, len(reader.files)))
            return reader.estimate_cache_bytes(row_count) * min(tiles_per_row, open_count)

    @override
    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _get_reader(self, name: str) -> RasterReader:
        reader = self._readers.pop(name) if name in self._readers else self._open_tile(name, self._tile_options)
        self._readers[name] = reader
        while (
            len(self._readers) > MIN_OPEN_TILES and sum(len(r.files) for r in self._readers.values()) > MAX_OPEN_FILES
        ):
            self._readers.pop(next(iter(self._readers))).close()
        return reader

    def _merge_metadata(self, extent: Window, options: ReadOptions) -> RasterMetadata:
        """Return the first tile's metadata for `extent`, without what is true only of that tile."""
        headers = [tile.metadata for tile in self._tiles]
        merged = headers[0].crop_and_scale(extent)
        declared = [value for m in headers for value in m.band_nodata or [m.nodata] if value is not None]
        is_uniform = len({str(m.nodata) for m in headers}) == 1 and not any(m.band_nodata for m in headers)
        can_mark_gaps = bool(declared or self._tile_alpha_indexes) or options.nodata is not None
        tags = _intersect_tags([m.tags for m in headers])
        if len({m.acquisition_time and m.acquisition_time.date() for m in headers}) == 1 and merged.acquisition_time:
            time = {"ACQUISITIONDATETIME": merged.tags["IMAGERY"]["ACQUISITIONDATETIME"]}
            tags["IMAGERY"] = tags["IMAGERY"] | time
        crs = next(filter(None, (m.crs for m in headers)), None)
        for tile in self._tiles:
            if tile.metadata.crs and tile.metadata.crs != crs:
                raise SrcliError(f"{tile.name} is in {tile.metadata.crs}, and another tile in {crs}; reproject one")
        return replace(
            merged,
            georeference=Georeference(crs, merged.transform, epoch=merged.georeference.epoch),
            dtype=np.result_type(*{m.dtype for m in headers}),
            nodata=next(iter(declared), None),
            band_nodata=() if is_uniform else tuple(dict.fromkeys(declared)),
            has_mask=any(m.has_mask for m in headers) or not (can_mark_gaps or self._is_covered()),
            is_lossless=all(m.is_lossless for m in headers),
            tags=tags,
            exif=b"",
            xmp=b"",
        )

    def _is_covered(self) -> bool:
        """Return whether the tiles leave no gap in their bounding box."""
        rows, columns = np.unique(self._edges[:, ::2]), np.unique(self._edges[:, 1::2])
        if len(rows) * len(columns) > MAX_COVERAGE_CELLS:
            return False
        is_covered = np.zeros((len(rows) - 1, len(columns) - 1), bool)
        for edges in self._edges:
            is_covered[slice(*rows.searchsorted(edges[::2])), slice(*columns.searchsorted(edges[1::2]))] = True
        return bool(is_covered.all())

    @override
    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        stored, edges = self.stored_metadata, self._edges
        nodata = stored.nodata if self.options.nodata is None else self.options.nodata
        data = np.full((len(bands), window.height, window.width), nodata or 0, stored.dtype)
        valid_mask = np.zeros(data.shape, bool)
        overlaps = ((edges[:, :2] < window[2:]) & (edges[:, 2:] > window[:2])).all(1)
        # From the top tile down, so that hidden tiles are not read.
        for index in np.flatnonzero(overlaps)[::-1]:
            tile_window = Window(*edges[index].tolist())
            part = window.intersection(tile_window)
            target = (slice(None), *part.relative_to(window).slices)
            if not valid_mask[target].all():
                pixels = self._read_tile(self._tiles[index].name, part.relative_to(tile_window), bands)
                np.copyto(data[target], pixels.data, where=pixels.full_mask & ~valid_mask[target])
                valid_mask[target] |= pixels.full_mask
        return RasterData(data, None if valid_mask.all() else valid_mask)

    def _read_tile(self, name: str, window: Window, bands: list[int]) -> RasterData:
        """Read `bands` of a tile, with only the validity that it declares. Fill is detected on the whole mosaic."""
        with self._lock, prefix_errors(get_file_name(name)):
            reader = self._get_reader(name)
            pixels = mask_non_finite(reader._read_declared(window, bands).unprotect())
            if self._tile_alpha_indexes:
                return pixels.invalidate(reader._read_stored(window, self._tile_alpha_indexes).data == 0)
            return pixels


def _locate_tile(name: str, metadata: RasterMetadata, first: _Tile | None) -> _Tile:
    """Return a tile with its position on the grid of the `first`. Raises `SrcliError` if the two do not match."""
    if metadata.transform is None:
        raise SrcliError("has no transform, which ", Parameter("mosaic"), " needs; georeference it, or leave it out")
    if first is None:
        return _Tile(name, metadata, metadata.window, 0)
    rows, columns = GridMapping.from_grids(metadata, first.metadata)
    if any(abs(axis.step - 1) * axis.length > MAX_DRIFT for axis in (rows, columns)):
        sizes = (f"{m.transform.a:g} x {m.transform.e:g}" for m in (metadata, first.metadata) if m.transform)
        problem = f"has pixels of {next(sizes)}, and {get_file_name(first.name)} of {next(sizes)}"
        if sum("SRCLI_SCALE" in m.tags.get("", {}) for m in (metadata, first.metadata)) == 1:
            raise SrcliError(f"{problem}; one is an earlier output, so move it out of the directory or name the tiles")
        raise SrcliError(f"{problem}; resample them to one size with gdalwarp, or upscale them separately")
    top, left = round(rows.start), round(columns.start)
    window = Window(top, left, top + metadata.height, left + metadata.width)
    expected = [band.crop_and_scale(window, 1, 1) for band in first.metadata.bands]
    if len(metadata.bands) != len(expected):
        problem = f"has {len(metadata.bands)} bands, and {get_file_name(first.name)} has {len(expected)}"
        raise SrcliError(f"{problem}; the tiles of a mosaic must have the same bands")
    if difference := _find_band_difference(metadata.bands, expected):
        raise SrcliError(f"differs from {get_file_name(first.name)} in its {difference}; upscale them separately")
    return _Tile(name, metadata, window, max(abs(rows.start - top), abs(columns.start - left)))


def _find_band_difference(bands: Sequence[Band], expected: Sequence[Band]) -> str | None:
    """Return the name of a property that would give the values of two tiles different meanings, or None."""
    names, expected_names = ([band.description or "" for band in group] for group in (bands, expected))
    if names != expected_names and (set(names) & set(expected_names)) - {""}:
        return "band names or order"

    def get_phase(band: Band) -> tuple[float, ...]:
        top, left, height, width = band.native_grid or (0, 0, 1, 1)
        return tuple(round(value, 2) for value in (top % height, left % width, height, width))

    properties: dict[str, Callable[[Band], object]] = {
        "scale or offset": lambda band: (band.scale, band.offset),
        "color table": lambda band: band.color_table,
        "grid of low-resolution bands": get_phase,
    }
    return next((name for name, get in properties.items() if [*map(get, bands)] != [*map(get, expected)]), None)


def _intersect_tags(all_tags: Sequence[Tags]) -> Tags:
    """Return the tags that have the same value in all of `all_tags`."""
    return {
        domain: {
            key: value for key, value in items.items() if all(t.get(domain, {}).get(key) == value for t in all_tags)
        }
        for domain, items in all_tags[0].items()
    }
