"""An array as a set of rasters that share one header, and the reader for one of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from srcli.errors import Message, Parameter, UsageError
from srcli.jobs.options import DTYPES
from srcli.raster.data import Array, RasterData, can_represent
from srcli.raster.georeference import Georeference
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.readers.base import RasterReader, ReadOptions
from srcli.raster.windows import Window

MAX_TYPICAL_BANDS = 16
"""A longer axis is as likely to be spatial as spectral."""

ArraySource = Callable[[Window], Array]
"""Returns a window of all bands of one raster, as a NumPy array or masked array."""


@dataclass(frozen=True)
class Cube:
    """Rasters with the same grid and bands.

    Attributes:
        values: A NumPy or Dask array of shape (..., bands, height, width). The leading axes are the outer axes.
        metadata: The header of each raster.
    """

    values: Any
    metadata: RasterMetadata

    @classmethod
    def from_values(
        cls,
        values: Any,
        label: str,
        bands: tuple[Band, ...] = (),
        georeference: Georeference | None = None,
        nodata: float | None = None,
    ) -> Self:
        """Return the cube of an array.

        Args:
            values: The array, of shape (..., bands, height, width).
            label: What an error message calls it.
            bands: The metadata of each band; by default none.
            georeference: Its georeference; by default none.
            nodata: Its declared nodata value. One that the data type cannot represent is ignored.

        Raises:
            UsageError: `values` is empty, or has an unsupported data type.
        """
        if values.dtype.name not in DTYPES:
            raise UsageError(label, f" has the unsupported dtype {values.dtype}; convert it to {', '.join(DTYPES)}")
        if not all(size > 0 for size in values.shape):
            raise UsageError(label, f" has the shape {values.shape}; every size must be known and at least 1")
        (count, height, width), dtype = values.shape[-3:], values.dtype.newbyteorder("=")
        metadata = RasterMetadata(
            height,
            width,
            dtype,
            bands or (Band(),) * count,
            "MEM",
            nodata if nodata is not None and can_represent(dtype, nodata) else None,
            has_mask=np.ma.isMaskedArray(getattr(values, "_meta", values)),
            georeference=georeference or Georeference(),
        )
        return cls(values, metadata)

    @property
    def outer_shape(self) -> tuple[int, ...]:
        """The sizes of the outer axes, such as time."""
        return tuple(self.values.shape[:-3])

    def select_date(self, index: int) -> "Cube":
        """Return the cube at `index` of the last outer axis, which may be a broadcast one, or absent."""
        if not self.outer_shape:
            return self
        return Cube(self.values[..., index % self.outer_shape[-1], :, :, :], self.metadata)

    def broadcast_index(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """Return the outer index that corresponds to `index` of a larger cube, by NumPy's broadcasting rules."""
        trailing = index[len(index) - len(self.outer_shape) :]
        return tuple(position % size for position, size in zip(trailing, self.outer_shape, strict=True))


class CubeReader(RasterReader):
    """Reads `source` with `options`, as it would a GeoTIFF with the same values and the header `metadata`."""

    def __init__(self, source: ArraySource, metadata: RasterMetadata, options: ReadOptions) -> None:
        self._source = source
        super().__init__(metadata, options, files=[])

    @property
    def is_display_image(self) -> bool:
        """False: an array is treated as measurements, even with no georeference."""
        return False

    def close(self) -> None:
        """Do nothing: the caller owns the array."""

    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        values, stored = self._source(window)[bands], self.stored_metadata
        pixels = RasterData(np.asarray(values, stored.dtype)).invalidate(np.asarray(np.ma.getmask(values)))
        return pixels if stored.nodata is None else pixels.invalidate(pixels.data == stored.dtype.type(stored.nodata))


def is_lazy(values: object) -> bool:
    """Return whether `values` is a Dask array, without importing Dask."""
    return hasattr(values, "__dask_keys__")


def wrap_array(values: Array) -> ArraySource:
    """Return a source that slices `values`, of shape (bands, height, width)."""
    return lambda window: values[:, *window.slices]


def find_channel_axis(shape: tuple[int, ...], requested: int | str | None, parameter: str) -> int | None:
    """Return the index of the band axis of an array without dimension names, or None if it is 2-D.

    Args:
        shape: The array's shape.
        requested: The value of `channel_axis`. By default the bands precede the height and the width.
        parameter: The parameter that took the array.

    Raises:
        UsageError: The array has under two axes, `requested` is not one of them, or the bands may be last.
    """
    if len(shape) < 2:
        raise UsageError(Parameter(parameter), f" takes (..., bands, height, width) or (height, width), not {shape}")
    if requested is not None:
        if len(shape) == 2 or requested not in range(-len(shape), len(shape)):
            raise UsageError(Parameter("channel_axis", requested), f" is not a band axis of the shape {shape}")
        return int(requested) % len(shape)
    if len(shape) == 2:
        return None
    first, second, last = shape[-3:]
    if first > MAX_TYPICAL_BANDS:
        may_have_bands_last = last < min(first, second) or first == second != last
    else:
        may_have_bands_last = first == second > last
    if may_have_bands_last:
        remedy = Message("transpose it, or make it a DataArray with a `band` dimension")
        if parameter == "pixels":
            first_axis = Parameter("channel_axis", len(shape) - 3)
            remedy = Message("transpose it or pass ", Parameter("channel_axis", -1), " if so, and else ", first_axis)
        raise UsageError(Parameter(parameter), f" of shape {shape} may have its bands last; ", remedy)
    return len(shape) - 3
