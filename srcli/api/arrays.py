"""The public interface: `srcli.upscale_array`."""

import datetime
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from srcli.api import options
from srcli.api.arguments import build_output_options, build_read_options
from srcli.api.options import Option
from srcli.api.signatures import public_function
from srcli.errors import Parameter, UsageError
from srcli.models.registry import DEFAULT_MODEL
from srcli.progress import Reporter


@public_function
def upscale_array[ArrayType](
    pixels: Annotated[
        ArrayType,
        Option(
            "A NumPy, masked or Dask array of shape (..., bands, height, width) or (height, width), or an xarray "
            "DataArray or Dataset."
        ),
    ],
    *,
    model: options.ModelName = DEFAULT_MODEL,
    scale: options.OutputScale = None,
    resolution: options.Resolution = None,
    channel_axis: Annotated[
        int | str | None,
        Option("The index or name of the band dimension. Default: the third from last, or one named like `band`."),
    ] = None,
    bands: options.Bands = None,
    dtype: options.DataType = None,
    guide: Annotated[Any, Option("A higher-resolution array or file of the same area, or a list of them.")] = None,
    multi_date: Annotated[bool, Option("Fuse the dates along the time dimension, which recovers real detail.")] = False,
    date: Annotated[
        int | str | datetime.date | None,
        Option("With `multi_date`: the index or label of the one date to return, or composite. Default: all."),
    ] = None,
    nodata: options.Nodata = None,
    class_band: options.ClassBands = None,
    labels: options.Labels = None,
    native_resolution: options.NativeResolution = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
    progress: options.ProgressHandler = None,
) -> ArrayType:
    """Upscale an array, with the same result as `upscale` gives for a GeoTIFF of each of its rasters.

    Along any dimension other than the bands, y and x, such as time, the rasters are independent unless `multi_date` is
    set. The bands of a Dataset are its variables. `resolution` requires xarray coordinates.

    Returns:
        An array of the same type as `pixels`, which is lazy if `pixels` is backed by Dask. A masked array has its mask
        upscaled, and an xarray object has its coordinates and georeference rescaled.

    Raises:
        UsageError: An argument is invalid, or `pixels` has an ambiguous shape or an unsupported data type.
        FatalError: The model or the device failed.
        SrcliError: An option does not suit the array, such as a band that it does not have.
    """
    from srcli.cubes.job import CubeOptions
    from srcli.cubes.upscale import upscale_pixels

    if date is not None and not multi_date:
        raise UsageError(Parameter("date"), " requires ", Parameter("multi_date"))
    guides = [] if guide is None else guide if isinstance(guide, list | tuple) else [guide]
    guide_files = [os.fspath(item) for item in guides if isinstance(item, str | os.PathLike)]
    guide_arrays = [item for item in guides if not isinstance(item, str | os.PathLike)]
    if not all(guide_files):
        raise UsageError(Parameter("guide"), " takes an array or a path, not ''")
    guide_names = map(_to_absolute_name, guide_files)
    read_options = build_read_options(
        bands, nodata, class_band, labels, guide_names, native_resolution=native_resolution
    )
    output_options = build_output_options(scale, resolution, dtype=dtype)
    cube_options = CubeOptions(
        _to_absolute_name(os.fspath(model)), device, precision, read_options, output_options, multi_date
    )
    if date is not None:
        cube_options = replace(cube_options, date=date if isinstance(date, int) else str(date))
    return upscale_pixels(pixels, guide_arrays, channel_axis, cube_options, Reporter(progress))


def _to_absolute_name(name: str) -> str:
    """Return `name` as an absolute path if it is a local file, since a Dask worker has its own working directory."""
    return str(Path(name).absolute()) if Path(name).suffix and Path(name).exists() else name
