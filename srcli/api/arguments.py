"""Converts validated arguments to the types of the lower layers, and checks the rules that span several of them."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from srcli.api.options import BandNames, PathLike, Paths
from srcli.errors import Parameter, UsageError

if TYPE_CHECKING:
    import numpy as np

    from srcli.jobs.geometry import AreaOfInterest
    from srcli.jobs.options import OutputOptions
    from srcli.jobs.regrid import GridOptions
    from srcli.jobs.target_grid import Resolution
    from srcli.raster.readers.base import ReadOptions

EXCLUSIVE_OUTPUT_OPTIONS = (
    ("scale", "resolution"),
    *(("like", name) for name in ("scale", "resolution", "crs", "align")),
    *(("render", name) for name in ("unscale", "dtype")),
)


@runtime_checkable
class Geometry(Protocol):
    """An object with a GeoJSON representation, such as a shapely geometry or a GeoDataFrame."""

    @property
    def __geo_interface__(self) -> Mapping[str, Any]: ...


@runtime_checkable
class StacItem(Protocol):
    """A `pystac.Item`, which is too slow to import for `srcli --help`."""

    def get_self_href(self) -> str | None:
        """Return the item's own path or URL, if it has one."""

    def to_dict(self, include_self_link: bool = True, transform_hrefs: bool = True) -> dict[str, Any]:
        """Return the item's JSON. `transform_hrefs` may fetch its catalog; `include_self_link` keeps its own link."""


Inputs = PathLike | StacItem | Iterable[PathLike | StacItem]
Cutline = PathLike | Mapping[str, Any] | Geometry
KeyValuePairs = Mapping[str, object] | str | Iterable[str]


def to_list(value: object) -> list[Any]:
    """Return `value`, which is None, one value or an iterable of values, as a list."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def to_source_name(value: str | StacItem) -> str:
    """Return a name that opens `value`. An item without a location has links relative to the current directory."""
    if isinstance(value, str):
        return value
    from srcli.raster.products.collection import EmbeddedItem

    return EmbeddedItem(value.get_self_href() or "item.json", value.to_dict(transform_hrefs=False), is_listed=False)


def to_local_path(name: str, value: PathLike) -> Path:
    """Return `value` of the parameter `name` as a `Path`, or raise `UsageError` if it is a URL."""
    if "://" in os.fspath(value):
        raise UsageError(Parameter(name), " takes a path on this machine, not a URL")
    return Path(value)


def to_local_paths(name: str, values: Paths | None) -> list[Path]:
    """Return `values` of the parameter `name` as a list of paths, or raise `UsageError` if one is a URL."""
    return [to_local_path(name, value) for value in to_list(values)]


def to_output_directory(name: str, value: PathLike) -> Path:
    """Return `value` of the parameter `name` as a `Path`, or raise `UsageError` if it is a URL or an existing file."""
    directory = to_local_path(name, value)
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file; ", Parameter(name), " takes a directory")
    return directory


def to_report_path(name: str, value: PathLike, suffix: str) -> Path:
    """Return the path of a report, which may replace an earlier report but never another type of file.

    Args:
        name: The parameter's name.
        value: Its value.
        suffix: The suffix of this type of report, such as `.csv`.

    Raises:
        UsageError: `value` is a URL, or exists and is not a file with that suffix.
    """
    path = to_local_path(name, value)
    if path.exists() and not (path.is_file() and path.suffix.lower() == suffix):
        raise UsageError(f"{path} exists and is not a {suffix} file; choose another name for ", Parameter(name))
    return path


def parse_pairs(name: str, pairs: KeyValuePairs | None) -> dict[str, object]:
    """Return `pairs` of the parameter `name` as a dict, or raise `UsageError` for a string that is not KEY=VALUE."""
    parsed: dict[str, object] = {}
    for item in [pairs] if isinstance(pairs, Mapping) else to_list(pairs):
        if isinstance(item, Mapping):
            parsed |= {str(key): value for key, value in item.items()}
            continue
        key, separator, value = item.partition("=")
        if not separator:
            raise UsageError(Parameter(name), f" takes KEY=VALUE, not {item!r}")
        parsed[key] = value
    return parsed


def validate_pairing(coarse: object, degradation: str | None, no_align: bool) -> None:
    """Raise `UsageError` if `coarse` is given with `degradation`, or `no_align` without `coarse`."""
    if coarse and degradation:
        raise UsageError(
            Parameter("coarse"),
            " supplies the low-resolution images and ",
            Parameter("degradation"),
            " synthesizes them; choose one",
        )
    if no_align and not coarse:
        raise UsageError(Parameter("no_align"), " applies only to pairs given with ", Parameter("coarse"))


def build_read_options(
    bands: BandNames | None = None,
    nodata: float | None = None,
    class_band: BandNames | None = None,
    labels: bool | None = None,
    guide: Paths | None = None,
    stacked: Iterable[str] = (),
    native_resolution: float | None = None,
) -> "ReadOptions":
    """Return the `ReadOptions` for the parameters of the same names, which `srcli.upscale` documents.

    `stacked` is the files of a stack after the first.
    """
    from srcli.raster.readers.base import ReadOptions

    band_names = tuple(str(name).strip() for name in (bands.split(",") if isinstance(bands, str) else to_list(bands)))
    class_bands = tuple(map(str, to_list(class_band)))
    guides = tuple(to_list(guide))
    return ReadOptions(
        band_names, nodata, class_bands, labels, guides, tuple(stacked), native_resolution=native_resolution
    )


def build_output_options(
    scale: float | None = None,
    resolution: float | str | None = None,
    bounds: Iterable[float] | None = None,
    bounds_crs: object = None,
    cutline: Cutline | None = None,
    dtype: object = None,
    *,
    crs: object = None,
    like: PathLike | None = None,
    align: bool = False,
    unscale: bool = False,
    render: bool = False,
    render_range: Iterable[float] | None = None,
) -> "OutputOptions":
    """Return the `OutputOptions` for the parameters of the same names, which `srcli.upscale` documents.

    Raises:
        UsageError: A value is invalid, or two conflict.
    """
    from srcli.jobs.options import OutputOptions

    is_rendered = render or render_range is not None
    values = {"scale": scale, "resolution": resolution, "crs": crs, "like": like, "dtype": dtype}
    is_given = {name: value is not None for name, value in values.items()}
    is_given |= {"align": align, "unscale": unscale, "render": is_rendered}
    for first, second in EXCLUSIVE_OUTPUT_OPTIONS:
        if is_given[first] and is_given[second]:
            raise UsageError("give ", Parameter(first), " or ", Parameter(second), ", not both")
    if bounds is None and bounds_crs is not None:
        raise UsageError(Parameter("bounds_crs"), " requires ", Parameter("bounds"))
    parsed_dtype = None if dtype is None else _parse_dtype(dtype)
    if unscale and parsed_dtype and parsed_dtype.kind != "f":
        raise UsageError(
            Parameter("unscale"), " writes floating point, so ", Parameter("dtype"), f" cannot be {parsed_dtype}"
        )
    grid_options = _parse_grid_options(crs, like, align)
    output_crs = grid_options.like.crs if grid_options.like else grid_options.crs
    return OutputOptions(
        scale,
        None if resolution is None else _parse_resolution(resolution),
        None if bounds is None else _parse_bounds(to_list(bounds), output_crs if bounds_crs is None else bounds_crs),
        None if cutline is None else _parse_cutline(cutline),
        parsed_dtype,
        grid_options,
        unscale,
        is_rendered,
        None if render_range is None else _parse_render_range(to_list(render_range)),
    )


def _parse_resolution(resolution: float | str) -> "Resolution":
    from srcli.jobs.target_grid import Resolution

    text, value = str(resolution).strip(), math.nan
    with suppress(ValueError):
        value = float(text.removesuffix("m"))
    if not 0 < value < math.inf:
        expected = "a pixel size above 0, in the CRS's units or in meters as in 2.5m"
        raise UsageError(Parameter("resolution"), f" takes {expected}, not {resolution!r}")
    return Resolution(value, text.endswith("m"))


def _parse_grid_options(crs: object, like: PathLike | None, align: bool) -> "GridOptions":
    from srcli.jobs.regrid import GridOptions

    if crs is not None:
        from srcli.jobs.geometry import parse_crs

        return GridOptions(parse_crs(crs, Parameter("crs")), align=align)
    return GridOptions(align=align) if like is None else GridOptions.from_raster(os.fspath(like))


def _parse_render_range(ends: list[float]) -> tuple[float, float]:
    if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
        raise UsageError(Parameter("render_range"), f" takes a minimum and a larger maximum, not {tuple(ends)}")
    return ends[0], ends[1]


def _parse_bounds(edges: list[float], crs: object) -> "AreaOfInterest":
    from srcli.jobs.geometry import AreaOfInterest

    if len(edges) != 4:
        raise UsageError(Parameter("bounds"), " takes left, bottom, right and top")
    return AreaOfInterest.from_bounds(edges, crs)


def _parse_cutline(cutline: Cutline) -> "AreaOfInterest":
    from srcli.jobs.cutline import read_cutline

    return read_cutline(to_local_path("cutline", cutline) if isinstance(cutline, str | os.PathLike) else cutline)


def _parse_dtype(dtype: Any) -> "np.dtype[Any]":
    import numpy as np

    from srcli.jobs.options import DTYPES

    try:
        name = np.dtype(dtype.lower() if isinstance(dtype, str) else dtype).name
    except (TypeError, ValueError):
        name = ""
    # GDAL's Byte is unsigned, and NumPy's is signed.
    name = "uint8" if str(dtype).lower() == "byte" else name
    if name not in DTYPES:
        raise UsageError(Parameter("dtype"), f" takes one of {', '.join(DTYPES)}, not {dtype!r}")
    return np.dtype(name)
