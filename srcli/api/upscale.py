"""The public interface: `srcli.upscale`."""

import datetime
import os
from collections.abc import Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import Annotated, Any

from srcli.api import options
from srcli.api.arguments import (
    Cutline,
    Inputs,
    KeyValuePairs,
    StacItem,
    build_output_options,
    build_read_options,
    parse_pairs,
    to_list,
    to_local_path,
    to_source_name,
)
from srcli.api.options import Option, PathLike
from srcli.api.signatures import public_function
from srcli.errors import BatchError, Parameter, SrcliError, UsageError
from srcli.models.registry import DEFAULT_MODEL
from srcli.progress import Record, Reporter
from srcli.runtime.distributed import SINGLE_PROCESS, init_process_group


@public_function
def upscale(
    input: Annotated[
        Inputs, Option("Files, directories, satellite products or URLs.", metavar="INPUT", is_argument=True)
    ] = (),
    output: Annotated[
        PathLike | None, Option("A file or a directory. Default: NAME_x2 beside the input.", "-o", metavar="PATH")
    ] = None,
    *,
    model: options.ModelName = DEFAULT_MODEL,
    scale: options.OutputScale = None,
    resolution: options.Resolution = None,
    crs: Annotated[Any, Option("Reproject to this CRS, such as EPSG:3857.", metavar="CRS")] = None,
    like: Annotated[
        PathLike | None, Option("Write on the grid of this raster: its CRS, pixel size and extent.", metavar="RASTER")
    ] = None,
    align: Annotated[bool, Option("Put pixel edges at multiples of the pixel size, as gdalwarp -tap does.")] = False,
    bands: options.Bands = None,
    bounds: Annotated[
        Iterable[float] | None,
        Option(
            "Write only this bounding box: left, bottom, right, top.",
            metavar="LEFT BOTTOM RIGHT TOP",
            cli_type=tuple[float, float, float, float],
        ),
    ] = None,
    bounds_crs: Annotated[
        Any, Option("The CRS of `bounds`, such as EPSG:4326. Default: the output's.", metavar="CRS")
    ] = None,
    cutline: Annotated[
        Cutline | None, Option("Crop to the polygons of this vector file, and mask the rest.", metavar="FILE")
    ] = None,
    dtype: options.DataType = None,
    unscale: Annotated[bool, Option("Write physical values as float32, with NaN for nodata.")] = False,
    render: Annotated[bool, Option("Write a stretched 8-bit image for viewing: true color, or `bands`.")] = False,
    render_range: Annotated[
        Iterable[float] | None,
        Option(
            "Render these physical values as black and white. Default: measured on the scene.",
            metavar="MIN MAX",
            cli_type=tuple[float, float],
        ),
    ] = None,
    guide: options.Guides = None,
    stack: options.Stack = False,
    mosaic: Annotated[bool, Option("Read adjacent or overlapping inputs as one scene.")] = False,
    multi_date: Annotated[bool, Option("Fuse the inputs as dates of one area, which recovers real detail.")] = False,
    date: Annotated[
        str | datetime.date | None,
        Option(
            "With `multi_date`: the day or input that the output shows, all, or composite. Default: the clearest.",
            metavar="DATE",
            cli_type=str,
        ),
    ] = None,
    count_band: Annotated[bool, Option("With `multi_date`: add a band of how many dates each pixel used.")] = False,
    nodata: options.Nodata = None,
    class_band: options.ClassBands = None,
    labels: options.Labels = None,
    native_resolution: options.NativeResolution = None,
    format: Annotated[str | None, Option("tif, png, jpg, webp or bmp. Default: the input's.")] = None,
    cog: Annotated[bool, Option("Write a Cloud Optimized GeoTIFF with overviews.")] = False,
    co: Annotated[KeyValuePairs | None, Option("A GDAL creation option.", metavar="KEY=VALUE")] = None,
    files_from: Annotated[PathLike | None, Option("A text file that lists one input per line.", metavar="LIST")] = None,
    overwrite: Annotated[bool, Option("Replace existing outputs.")] = False,
    skip_existing: Annotated[bool, Option("Skip the inputs whose output exists.")] = False,
    dry_run: Annotated[bool, Option("List the outputs and their estimated sizes; write nothing.")] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
    distributed: options.Distributed = False,
    progress: options.ProgressHandler = None,
) -> Any:
    """Upscale rasters and images, preserving their extent and metadata.

    `input` also takes pystac Items and ItemCollections. `cutline` also takes a GeoJSON mapping or an object with
    `__geo_interface__`, and `co` also takes a mapping.

    Returns:
        For one image, a dict with the keys `input`, `output`, `model`, `scale`, `width`, `height`, `bands`, `dtype` and
        `class_bands`, or None if `skip_existing` skipped it. `multi_date` adds `date` and `dates`, guided
        sharpening adds `sharpened`, and `dry_run` adds
        `estimated_bytes`. For a directory or a list, a list of these records.

    Raises:
        UsageError: An argument is invalid, or two arguments conflict.
        BatchError: Some inputs of a directory or list failed. The other outputs have been written.
        FatalError: The model or the device failed, so no input can be processed.
        SrcliError: The only input cannot be read, or its output exists or cannot be written.
    """
    sources, reporter = list(map(to_source_name, to_list(input))), Reporter(progress)
    if not sources and files_from is None:
        raise UsageError("name a file or directory to upscale, such as scene.tif")
    if overwrite and skip_existing:
        raise UsageError("give ", Parameter("overwrite"), " or ", Parameter("skip_existing"), ", not both")
    for name, value in (("date", date), ("count_band", count_band)):
        if value and not multi_date:
            raise UsageError(Parameter(name), " requires ", Parameter("multi_date"))
    if count_band and (render or render_range):
        raise UsageError("give ", Parameter("count_band"), " or ", Parameter("render"), ", not both")
    if output is not None and to_local_path("output", output).as_posix().startswith("/vsi"):
        raise UsageError(Parameter("output"), " takes a path on this machine, not one of GDAL's virtual file systems")
    with init_process_group() if distributed else nullcontext(SINGLE_PROCESS) as ranks, ExitStack() as cleanup:
        from srcli.inference.config import InferenceConfig
        from srcli.jobs.batch import Batch
        from srcli.jobs.options import UpscaleOptions
        from srcli.jobs.output_paths import choose_format, read_file_list
        from srcli.jobs.planning import BatchInputs
        from srcli.raster.paths import GEOTIFF
        from srcli.raster.writers.output import WriteOptions

        if dry_run and ranks.count > 1:
            raise UsageError(Parameter("dry_run"), " runs in one process; run it without torchrun")
        listed = None if files_from is None else read_file_list(to_local_path("files_from", files_from))
        inputs = BatchInputs(sources, listed, stack, mosaic, multi_date, None if date is None else str(date))
        read_options = build_read_options(bands, nodata, class_band, labels, guide, native_resolution=native_resolution)
        output_options = build_output_options(
            scale,
            resolution,
            bounds,
            bounds_crs,
            cutline,
            dtype,
            crs=crs,
            like=like,
            align=align,
            unscale=unscale,
            render=render,
            render_range=render_range,
        )
        read_options = replace(read_options, prefers_rgb=output_options.render)
        creation_options = {key.upper(): _format_gdal_value(value) for key, value in parse_pairs("co", co).items()}
        write_options = WriteOptions(cog, creation_options, overwrite, output_options.render)
        write_options.validate(output_format := choose_format(format, cog))
        inference = InferenceConfig.from_name(os.fspath(model), device, precision, multi_date)
        read_options = inference.adapt_read_options(read_options)
        batch_options = UpscaleOptions(
            inference, read_options, replace(output_options, count_band=count_band), write_options
        )
        output_name = os.fspath(output) if output else None
        pool, jobs = inputs.plan_jobs(batch_options, output_name, output_format, reporter, cleanup)
        if jobs and set(creation_options) - {"QUALITY"} and all(job.format != GEOTIFF for job in jobs):
            raise UsageError(Parameter("co"), " takes only QUALITY for this format; other options need a GeoTIFF")
        other_inputs = [file for file in (cutline, like, files_from) if isinstance(file, str)]
        records, errors = [], []
        with closing(Batch(jobs, pool, other_inputs, ranks, reporter).run(skip_existing, dry_run)) as results:
            for result in results:
                if isinstance(result, SrcliError):
                    errors.append(result)
                    if len(jobs) > 1:
                        reporter.report_skipped(result)
                else:
                    records.append(result)
                    _report_output(result, reporter)
    is_single = inputs.is_combined or (inputs.has_one_output and isinstance(input, str | StacItem))
    if errors:
        summary = f"{len(errors)} of {len(jobs)} inputs failed" if len(jobs) > 1 else errors[0].message
        raise errors[0] if is_single else BatchError(summary, records, errors)
    return next(iter(records), None) if is_single else records


def _format_gdal_value(value: object) -> str:
    return {True: "YES", False: "NO"}[value] if isinstance(value, bool) else str(value)


def _report_output(record: Record, reporter: Reporter) -> None:
    if numbers := ", ".join(map(str, record["class_bands"])):
        reporter.log_message(
            f"{record['input']}: band {numbers} holds classes or flags, so it is resampled by nearest neighbor"
        )
    reporter.report_finished(record)
