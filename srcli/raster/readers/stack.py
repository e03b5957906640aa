"""Reads several rasters of one area as a single raster, on the grid with the highest resolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from operator import attrgetter
from pathlib import PurePath

import numpy as np
from rasterio.enums import ColorInterp

from srcli.errors import Parameter, SrcliError, prefix_errors
from srcli.raster.data import Array, RasterData, saturate_cast
from srcli.raster.detection.native_grid import assign_native_grids, set_rotation
from srcli.raster.georeference import Georeference
from srcli.raster.grid import ROTATION, Grid, GridMapping, NativeGrid
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.nodata import FILL_HALO, apply_nodata, choose_nodata
from srcli.raster.readers.base import RasterReader, ReadOptions
from srcli.raster.sampling import sample_windows
from srcli.raster.windows import Window

_GET_BANDS = attrgetter("bands")


@dataclass(frozen=True)
class StackMember:
    """One raster of a stack.

    Attributes:
        name: Prefixes its errors, and names those of its bands that have no description.
        reader: Reads it.
        is_guide_only: Whether it is read to sharpen the others, and not written.
        describe_bands: Returns the bands of its metadata, with anything else that is known about them.
    """

    name: str
    reader: RasterReader
    is_guide_only: bool = False
    describe_bands: Callable[[RasterMetadata], tuple[Band, ...]] = _GET_BANDS


class StackReader(RasterReader):
    """Reads the bands of `members`, guides last, as one raster with `options`. It closes their readers."""

    is_stack = True

    def __init__(self, members: Sequence[StackMember], options: ReadOptions) -> None:
        self._members = members
        self._output_readers = [member.reader for member in members if not member.is_guide_only]
        grid = _compute_common_grid(members)
        self._mappings = [_map_member(member, grid) for member in members]
        self._covered_windows = [m.get_covered_window(grid).intersection(grid.window) for m in self._mappings]
        headers = [member.reader.stored_metadata for member in members]
        self._band_sources = [(i, band) for i, header in enumerate(headers) for band in range(len(header.bands))]
        stored = replace(
            headers[0].crop_and_scale(headers[0].window, *(Fraction(abs(axis.step)) for axis in self._mappings[0])),
            height=grid.height,
            width=grid.width,
            dtype=np.result_type(*(reader.stored_metadata.dtype for reader in self._output_readers)),
            bands=self._concatenate_bands(headers),
            georeference=grid.georeference,
        )
        super().__init__(stored, options, [file for member in members for file in member.reader.files])
        # Each member applies its own alpha band. That is also the stack's only if no other member is written.
        is_single = len(self._output_readers) == 1
        self._alpha_indexes = [i for i in self._alpha_indexes if is_single and not stored.bands[i].is_guide_only]
        self.has_slow_blocks = any(member.reader.has_slow_blocks for member in members)

    def read(self, window: Window | None = None) -> RasterData:
        """Return `window` (by default all) of every band, resampled to the stack's grid by nearest neighbor."""
        pixels = self._read_stored(window or self.stored_metadata.window, self._selected_indexes)
        return self._apply_common_nodata(pixels)

    def read_native(self, window: Window) -> dict[NativeGrid | None, RasterData]:
        """Return `window` of each of `metadata.native_groups`, without upsampling any member."""
        groups = {}
        for native_grid, positions in self.metadata.native_groups.items():
            rows, columns = (native_grid or NativeGrid(0, 0, 1, 1)).get_center_indexes(window)
            bands = [self._selected_indexes[position] for position in positions]
            pixels = self._read_at(rows + window.top, columns + window.left, bands)
            groups[native_grid] = self._apply_common_nodata(pixels)
        return groups

    def list_warnings(self) -> list[str]:
        """Return the warnings of the members that are written."""
        return [warning for reader in self._output_readers for warning in reader.list_warnings()]

    def estimate_cache_bytes(self, row_count: int) -> int:
        """Return the sum of the cache sizes of the members in use, for windows of `row_count` rows of the stack."""
        used = {self._band_sources[band][0] for band in self._selected_indexes}
        counts = {i: int(row_count / abs(self._mappings[i].rows.step)) + 2 * FILL_HALO for i in used}
        return sum(self._members[index].reader.estimate_cache_bytes(count) for index, count in counts.items())

    def close(self) -> None:
        """Close every member."""
        for member in self._members:
            member.reader.close()

    def _concatenate_bands(self, member_metadata: list[RasterMetadata]) -> tuple[Band, ...]:
        bands = []
        for member, mapping, metadata in zip(self._members, self._mappings, member_metadata, strict=True):
            for number, band in enumerate(member.describe_bands(metadata), 1):
                if member.is_guide_only or len(self._output_readers) > 1:
                    name = PurePath(member.name).stem + (f"_{number}" if len(metadata.bands) > 1 else "")
                    color = ColorInterp.undefined if band.color_interp == ColorInterp.gray else band.color_interp
                    band = replace(band, description=band.description or name, color_interp=color)
                bands.append(replace(_map_band(band, mapping), is_guide_only=member.is_guide_only))
        return tuple(bands)

    @cached_property
    def _detected_metadata(self) -> RasterMetadata:
        bands = self._concatenate_bands([member.reader.metadata for member in self._members])
        bands = tuple(
            replace(band, is_categorical=True) if i in self._categorical_indexes else band
            for i, band in enumerate(bands)
        )
        first = self._output_readers[0].metadata
        metadata = replace(self.stored_metadata, bands=bands, nodata=self._common_nodata, has_mask=False)
        if self._common_nodata is None:
            metadata = replace(metadata, nodata=first.nodata, has_mask=first.has_mask)
        metadata = set_rotation(metadata, any(band.upsampling == ROTATION for band in bands))
        metadata = assign_native_grids(self._apply_native_resolution(metadata))
        max_area = max(band.pixel_area for band in metadata.output_metadata.bands)
        guides = [band for band in metadata.bands if band.is_guide_only and band.is_continuous]
        if self.options.guide and all(guide.pixel_area >= max_area for guide in guides):
            remedy = "; give a guide with smaller pixels, or use "
            raise SrcliError("already has the resolution of its ", Parameter("guide"), remedy, Parameter("scale"))
        return metadata

    @cached_property
    def _common_nodata(self) -> float | None:
        """The nodata value for all bands; None if the written members cover the grid and declare validity alike."""
        members = [reader.metadata for reader in self._output_readers]
        is_covered = all(window == self.stored_metadata.window for window in self._covered_windows[: len(members)])
        is_masked = any(m.has_mask or ColorInterp.alpha in (b.color_interp for b in m.bands) for m in members)
        is_uniform = len({str(m.nodata) for m in members}) == 1 and not (is_masked and len(members) > 1)
        if is_covered and is_uniform:
            return None
        sample = [pixels for reader in self._output_readers for pixels in _sample_member(reader, 4)]
        dtype = self.stored_metadata.dtype
        # The extreme of a narrower type, such as a cloud mask's 255, is an ordinary value of the stack's.
        declared = (m.nodata for m in members if m.nodata is not None and (m.dtype == dtype or m.nodata <= 0))
        return choose_nodata(declared, dtype, sample)

    def _apply_common_nodata(self, pixels: RasterData) -> RasterData:
        return pixels if self._common_nodata is None else apply_nodata(pixels, self._common_nodata)

    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        return self._read_at(np.arange(window.top, window.bottom), np.arange(window.left, window.right), bands)

    def _read_at(self, rows: Array, columns: Array, bands: list[int]) -> RasterData:
        """Read `bands` at the ascending indexes `rows` and `columns`. Pixels outside a member are invalid."""
        data = np.zeros((len(bands), len(rows), len(columns)), self.stored_metadata.dtype)
        valid_mask, has_mask, fill_mask = np.zeros(data.shape, bool), False, None
        for index in sorted({self._band_sources[band][0] for band in bands}):
            row_range, column_range = self._covered_windows[index].ranges
            row_slice, column_slice = slice(*rows.searchsorted(row_range)), slice(*columns.searchsorted(column_range))
            if rows[row_slice].size and columns[column_slice].size:
                positions = [position for position, band in enumerate(bands) if self._band_sources[band][0] == index]
                member_bands = [self._band_sources[bands[position]][1] for position in positions]
                pixels = self._read_member(index, rows[row_slice], columns[column_slice], member_bands)
                data[positions, row_slice, column_slice] = pixels.data
                valid_mask[positions, row_slice, column_slice] = pixels.valid_mask is None or pixels.valid_mask
                has_mask |= pixels.valid_mask is not None
                if pixels.fill_mask is not None:
                    fill_mask = np.zeros(data.shape, bool) if fill_mask is None else fill_mask
                    fill_mask[positions, row_slice, column_slice] = pixels.fill_mask
        # The mask is kept if a member has invalid pixels between the sampled ones, so that the caller can tell.
        return RasterData(data, valid_mask if has_mask or not valid_mask.all() else None, fill_mask)

    def _read_member(self, index: int, rows: Array, columns: Array, bands: list[int]) -> RasterData:
        member, mapping = self._members[index], self._mappings[index]
        rows, columns = mapping.rows.get_nearest_indexes(rows), mapping.columns.get_nearest_indexes(columns)
        window = Window(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)
        with prefix_errors(member.name):
            pixels = member.reader.read(window).select_bands(bands)
        if index in self._guide_rescalings:
            gain, offset = self._guide_rescalings[index]
            values = np.where(pixels.full_mask, pixels.data, 0).astype(np.float64)
            pixels = replace(pixels, data=saturate_cast(values * gain + offset, self.stored_metadata.dtype))
        is_contiguous = (np.diff(rows) == 1).all() and (np.diff(columns) == 1).all()
        return pixels if is_contiguous else pixels.take(rows - window.top, columns - window.left)

    @cached_property
    def _guide_rescalings(self) -> dict[int, tuple[float, float]]:
        """By member index, the gain and offset that fit a guide of a wider data type into the output's."""
        rescalings, dtype = {}, self.stored_metadata.dtype
        for index, reader in enumerate(member.reader for member in self._members):
            if dtype.kind != "f" and not np.can_cast(reader.stored_metadata.dtype, dtype):
                sample = [pixels.data[pixels.full_mask] for pixels in _sample_member(reader, 16)]
                low, high = (min(map(np.min, sample)).item(), max(map(np.max, sample)).item()) if sample else (0, 1)
                # 10% of the type's range is left at each end for values outside the sample's range.
                type_range = np.iinfo(dtype).max - np.iinfo(dtype).min
                gain = 0.8 * type_range / (high - low)
                rescalings[index] = gain, np.iinfo(dtype).min + 0.1 * type_range - low * gain
        return rescalings


def _sample_member(reader: RasterReader, window_count: int) -> list[RasterData]:
    return [pixels for _, pixels in sample_windows(reader.read, reader.stored_metadata.window, 256, window_count)]


def _map_band(band: Band, mapping: GridMapping) -> Band:
    """Return a member's `band` with its native pixels located on the stack's grid."""
    native_grid, upsampling = mapping.map_native_grid(band.native_grid), band.upsampling
    if upsampling and upsampling.grid:
        upsampling = upsampling._replace(grid=mapping.map_native_grid(upsampling.grid))
    if native_grid:
        return replace(band, native_grid=(upsampling and upsampling.grid) or native_grid, upsampling=None)
    return replace(band, upsampling=upsampling)


def _map_member(member: StackMember, grid: Grid) -> GridMapping:
    with prefix_errors(member.name):
        return GridMapping.from_grids(member.reader.stored_metadata, grid)


def _compute_common_grid(members: Sequence[StackMember]) -> Grid:
    """Return the grid with the smallest pixels (a guide's in a tie), over the union of the written members' extents."""
    first = members[0].reader.stored_metadata
    grid_member = min(members, key=lambda m: (round(_map_member(m, first).pixel_area, 6), not m.is_guide_only))
    grid = grid_member.reader.stored_metadata
    windows = [_map_member(member, grid).get_covered_window(grid) for member in members]
    for member, window in zip(members, windows, strict=True):
        if not window.intersection(windows[0]).area:
            raise SrcliError(f"does not overlap {member.name}; give rasters of the same area")
    output_windows = (window for member, window in zip(members, windows, strict=True) if not member.is_guide_only)
    tops, lefts, bottoms, rights = zip(*output_windows, strict=True)
    georeference = _merge_georeferences(members, grid)
    union = Window(min(tops), min(lefts), max(bottoms), max(rights))
    return replace(grid, georeference=georeference).crop_and_scale(union)


def _merge_georeferences(members: Sequence[StackMember], grid: Grid) -> Georeference:
    """Return the georeference of `grid`, completed by the CRS, GCPs, RPCs or geolocation that only other members have.

    Raises:
        SrcliError: Two members have different CRSs.
    """
    merged = grid.georeference
    for member in members:
        rows, columns = _map_member(member, replace(grid, georeference=merged))
        origin = -rows.start / rows.step, -columns.start / columns.step
        other = member.reader.stored_metadata.georeference.crop_and_scale(
            *origin, Fraction(rows.step), Fraction(columns.step)
        )
        merged = replace(
            merged,
            crs=merged.crs or other.crs,
            epoch=merged.epoch or other.epoch,
            gcps=merged.gcps or other.gcps,
            rpcs=merged.rpcs or other.rpcs,
            geolocation=merged.geolocation or other.geolocation,
        )
    return merged
