"""Upscales a NumPy array, a Dask array, a DataArray or a Dataset, and returns the same type."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from srcli.cubes.cube import Cube, find_channel_axis, is_lazy
from srcli.cubes.job import ARRAY_NAME, CubeJob, CubeOptions
from srcli.cubes.variables import ARRAY_VARIABLE, LabeledArray, VariableGroup
from srcli.errors import Message, Parameter, UsageError, prefix_errors
from srcli.jobs.series import ALL_DATES
from srcli.models.registry import BICUBIC
from srcli.progress import Reporter
from srcli.raster.metadata import Band
from srcli.raster.readers.time_series import COMPOSITE


def upscale_pixels(
    pixels: Any, guides: Sequence[Any], channel_axis: int | str | None, options: CubeOptions, reporter: Reporter
) -> Any:
    """Return the upscaled array, which is lazy if `pixels` is.

    Args:
        pixels: The array.
        guides: Higher-resolution arrays of the same area.
        channel_axis: The index or name of the band axis; by default it is identified.
        options: The other options. For an xarray object, `date` may also be a time label.
        reporter: Receives the progress, unless the result is lazy.

    Raises:
        SrcliError: An array is unsupported, or an option does not suit it.
    """
    upscale = _upscale_labeled if _is_labeled(pixels) else _upscale_unlabeled
    return upscale(pixels, guides, channel_axis, options, reporter)


def _is_labeled(pixels: object) -> bool:
    return hasattr(pixels, "dims") and hasattr(pixels, "coords")


def _upscale_unlabeled(
    pixels: Any, guides: Sequence[Any], channel_axis: int | str | None, options: CubeOptions, reporter: Reporter
) -> Any:
    cube, axis = _read_unlabeled(pixels, "pixels", channel_axis)
    if isinstance(options.date, str) and options.date not in (ALL_DATES, COMPOSITE):
        raise UsageError(Parameter("date"), f" takes an index, {ALL_DATES} or {COMPOSITE} for an array without labels")
    job = CubeJob(cube, [item for guide in guides for item in _read_guide(guide, channel_axis)], options)
    (values,) = _run_jobs([job], reporter)
    if cube.metadata.has_mask:
        masked_arrays: Any = import_module("dask.array.ma") if is_lazy(values) else np.ma
        mask = masked_arrays.getmaskarray(cube.values)
        if options.date != ALL_DATES:
            mask = mask.all(-4) if options.date == COMPOSITE else mask[..., options.date, :, :, :]
        axis_indexes = [np.array(job.band_indexes), *(item.nearest_indexes for item in job.axes)]
        for position, indexes in enumerate(axis_indexes, -3):
            mask = np.take(mask, indexes, axis=position)
        mask = mask.rechunk(values.chunks) if is_lazy(values) else mask
        values = masked_arrays.masked_array(values, mask, fill_value=getattr(pixels, "fill_value", None))
    if axis is None:
        return values[0] if len(values) == 1 else values
    return np.moveaxis(values, -3, axis if options.date == ALL_DATES else max(axis - cube.values.ndim, -values.ndim))


def _read_unlabeled(pixels: Any, parameter: str, channel_axis: int | str | None) -> tuple[Cube, int | None]:
    """Return the cube of `pixels`, and the index of its band axis."""
    try:
        values = pixels if is_lazy(pixels) or np.ma.isMaskedArray(pixels) else np.asarray(pixels)
        if values.dtype.kind in "OUS" and not values.ndim:
            raise TypeError(f"its type is {type(pixels).__name__}")
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        remedy = "; pass files to srcli.upscale" if parameter == "pixels" else ""
        raise UsageError(Parameter(parameter), f" is not a NumPy, Dask or xarray array ({error}){remedy}") from None
    is_single_band_guide = values.ndim == 2 and parameter == "guide"
    axis = find_channel_axis(values.shape, None if is_single_band_guide else channel_axis, parameter)
    values = values[np.newaxis] if axis is None else np.moveaxis(values, axis, -3)
    return Cube.from_values(values, Message(Parameter(parameter))), axis


def _read_guide(guide: Any, channel_axis: int | str | None) -> list[Cube]:
    if _is_labeled(guide):
        return [group.cube for group in LabeledArray(guide, "guide").groups]
    return [_read_unlabeled(guide, "guide", channel_axis)[0]]


def _align_guide(guide: Any, source: LabeledArray, group: VariableGroup, channel_axis: int | str | None) -> list[Cube]:
    """Return the cubes of `guide` with the outer dimensions of `group`, matched by their labels."""
    if not _is_labeled(guide):
        return _read_guide(guide, channel_axis if isinstance(channel_axis, int) else None)
    for dim in group.outer_dims:
        if dim in guide.indexes and dim in source.dataset.indexes:
            labels, available = source.dataset.indexes[dim], guide.indexes[dim]
            if not labels.equals(available):
                if not (available.is_unique and labels.isin(available).all()):
                    raise UsageError(Parameter("guide"), f" needs exactly one image for each {dim} of the array")
                guide = guide.sel({dim: labels})
    cubes = []
    for item in LabeledArray(guide, "guide", str(group.band_dim) if group.band_dim in guide.dims else None).groups:
        if extra := [dim for dim in item.outer_dims if dim not in group.outer_dims and guide.sizes[dim] > 1]:
            raise UsageError(Parameter("guide"), f" has the dimension {extra[0]}, which the array lacks; select one")
        kept = [dim for dim in item.outer_dims if dim in group.outer_dims]
        values = item.cube.values[*(slice(None) if dim in kept else 0 for dim in item.outer_dims), ...]
        values = values.transpose(*(kept.index(dim) for dim in group.outer_dims if dim in kept), -3, -2, -1)
        values = values[*(slice(None) if dim in kept else np.newaxis for dim in group.outer_dims), ...]
        cubes.append(Cube(values, item.cube.metadata))
    return cubes


def _upscale_labeled(
    pixels: Any, guides: Sequence[Any], channel_axis: int | str | None, options: CubeOptions, reporter: Reporter
) -> Any:
    source = LabeledArray(pixels, "pixels", channel_axis)
    is_dataset, dataset, coordinates = hasattr(pixels, "data_vars"), source.dataset, source.coordinates
    selection = _select_variables(source, options) if is_dataset else [(source.groups[0], options)]
    time_dim = _find_time_dim(source) if options.multi_date else None
    date = options.date if time_dim is None else _find_date(dataset, time_dim, options.date)
    groups, jobs = _create_group_jobs(source, selection, guides, channel_axis, time_dim, date)
    axes, variables = jobs[0].axes, dict[Any, Any]()
    output = coordinates.scale_georeference(axes, jobs[0].grid.full_metadata)
    for group, job, values in zip(groups, jobs, _run_jobs(jobs, reporter), strict=True):
        variables |= source.build_variables(group, values, job.band_indexes, output, job.grid.full_metadata.nodata)
    chunks: Any = next((item.chunksizes for item in variables.values() if item.chunks), {})

    def resample_variable(name: Hashable) -> Any:
        variable = coordinates.resample_variable(name, axes, output)
        spatial_chunks = {dim: chunks[dim] for dim in coordinates.dims if dim in chunks and dim in variable.dims}
        return variable.chunk(spatial_chunks) if variable.chunks and spatial_chunks else variable

    imagery = {name for group in source.groups for name in group.names}
    names = [name for name in dataset.data_vars if name in variables or name not in imagery]
    spatial_coords = [name for name, item in dataset.coords.variables.items() if {*item.dims} & {*coordinates.dims}]
    coords = {name: resample_variable(name) for name in spatial_coords}
    result = dataset.drop_vars([*dataset.data_vars, *spatial_coords]).copy()
    for holder in (result, *result.variables.values()):
        holder.attrs = coordinates.rescale_attributes(holder.attrs, output)
    result.encoding = {name: value for name, value in dataset.encoding.items() if name != "source"}
    result = result.assign_coords(coords)
    if not is_dataset and (band_dim := source.groups[0].band_dim) is not None:
        result = result.isel({band_dim: jobs[0].band_indexes}, missing_dims="ignore")
    result = result.assign({name: resample_variable(name) for name in names if name not in variables})
    if date != ALL_DATES:
        dated = [name for name, item in result.variables.items() if time_dim in item.dims]
        result = result.drop_vars(dated) if date == COMPOSITE else result.isel({time_dim: date}, missing_dims="ignore")
    others = {name: result.variables[name] for name in result.data_vars}
    result = result.drop_vars(others).assign({n: (others | variables)[n] for n in names if n in others | variables})
    return result if is_dataset else result[ARRAY_VARIABLE].rename(pixels.name)


def _create_group_jobs(
    source: LabeledArray,
    selection: Sequence[tuple[VariableGroup, CubeOptions]],
    guides: Sequence[Any],
    channel_axis: int | str | None,
    time_dim: Hashable | None,
    date: int | str,
) -> tuple[list[VariableGroup], list[CubeJob]]:
    """Return the groups of `selection` that have a result, and their jobs. Dates along `time_dim` are fused."""
    groups, inputs = [], []
    for group, options in selection:
        cubes = [group.cube, *(cube for item in guides for cube in _align_guide(item, source, group, channel_axis))]
        has_dates = time_dim in group.outer_dims[-1:]
        if has_dates and any(band.is_continuous for band in group.cube.metadata.bands):
            cubes[0], options = source.append_cloud_band(group), replace(options, date=date)
        elif has_dates and date == COMPOSITE:
            continue
        else:
            options = replace(options, multi_date=False, date=ALL_DATES)
            if has_dates and isinstance(date, int):
                cubes = [cube.select_date(date) for cube in cubes]
        groups.append(group)
        inputs.append((cubes[0], cubes[1:], options))
    if time_dim is not None and not any(options.multi_date for *_, options in inputs):
        raise UsageError(Parameter("multi_date"), f" needs a continuous band with the dimension {time_dim}")
    return groups, _create_jobs(inputs)


def _find_time_dim(source: LabeledArray) -> Hashable:
    """Return the dimension of the dates to fuse: the one of time, or else the only outer one."""
    dims = list(dict.fromkeys(dim for group in source.groups for dim in group.outer_dims))
    if len(candidates := list(filter(source.is_time_dim, dims)) or dims) != 1:
        problem = f" needs one dimension of dates, such as time, and the array has {tuple(source.dataset.dims)}"
        raise UsageError(Parameter("multi_date"), problem)
    return candidates[0]


def _find_date(dataset: Any, dim: Hashable, date: int | str) -> int | str:
    """Return `date`, with a label of `dim`, such as a day, converted to its index."""
    if isinstance(date, int) or date in (ALL_DATES, COMPOSITE):
        return date
    try:
        indexes = np.ravel(np.arange(dataset.sizes[dim])[dataset.indexes[dim].get_loc(date)])
    except (KeyError, TypeError, ValueError):
        indexes = np.empty(0)
    if len(indexes) != 1:
        remedy = f"give a label of {dim} that matches one, an index, {ALL_DATES} or {COMPOSITE}"
        raise UsageError(Parameter("date", date), f" matches {len(indexes)} dates; {remedy}")
    return int(indexes[0])


def _select_variables(source: LabeledArray, options: CubeOptions) -> list[tuple[VariableGroup, CubeOptions]]:
    """Return the groups to upscale, with their options. For a Dataset, `bands` and `class_band` name variables."""
    names = [name for name in source.dataset.data_vars if any(name in group.names for group in source.groups)]
    header = replace(source.groups[0].cube.metadata, bands=tuple(Band(description=str(name)) for name in names))
    with prefix_errors(ARRAY_NAME):
        requested = {names[header.find_band(name, "bands")] for name in options.read_options.bands} or set(names)
        categorical = {names[header.find_band(name, "class_band")] for name in options.read_options.class_bands}

    def get_band_numbers(group: VariableGroup, selected: set[Hashable]) -> tuple[str, ...]:
        owners = group.names if group.band_dim is None else group.names * len(group.cube.metadata.bands)
        return tuple(str(number) for number, name in enumerate(owners, 1) if name in selected)

    selection = []
    for group in source.groups:
        if bands := get_band_numbers(group, requested):
            read_options = replace(options.read_options, bands=bands, class_bands=get_band_numbers(group, categorical))
            selection.append((group, replace(options, read_options=read_options)))
    return selection


def _create_jobs(inputs: Sequence[tuple[Cube, Sequence[Cube], CubeOptions]]) -> list[CubeJob]:
    """Return a job for each cube with its guides and options, all with the same output grid."""
    jobs = [CubeJob(*arguments) for arguments in inputs]
    # With a guide, the default scale is 1 only for a cube with a continuous band.
    scale = min(job.grid.scale for job in jobs)
    for position, (cube, guides, options) in enumerate(inputs):
        if len(jobs) > 1 and all(band.is_categorical for band in jobs[position].grid.full_metadata.bands):
            options = replace(options, output_options=replace(options.output_options, scale=scale))
            options = options if options.multi_date else replace(options, model=BICUBIC)
            jobs[position] = CubeJob(cube, guides, options)
    return jobs


def _run_jobs(jobs: Sequence[CubeJob], reporter: Reporter) -> list[Any]:
    """Return the result of each of `jobs`: a Dask array if its input is one, and otherwise a NumPy array."""
    lazy_jobs = [job for job in jobs if is_lazy(job.cubes[0].values)]
    results = {}
    if lazy_jobs:
        from srcli.cubes.lazy import build_lazy_array, choose_chunk_size

        results = {job: build_lazy_array(job, choose_chunk_size(lazy_jobs)) for job in lazy_jobs}
    if eager_jobs := [job for job in jobs if job not in results]:
        pixel_count = sum(math.prod(job.output_shape) // job.output_shape[-3] for job in eager_jobs)
        reporter.start_task("Upscaling", pixel_count, "px")
        results |= {job: job.compute(reporter) for job in eager_jobs}
    return [results[job] for job in jobs]
