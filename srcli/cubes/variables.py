"""Groups the variables of an xarray Dataset into cubes, and builds the upscaled variables from the results."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from srcli.cubes.coordinates import SpatialCoordinates, remove_stale_encoding
from srcli.cubes.cube import Cube, find_channel_axis
from srcli.errors import Message, Parameter, UsageError
from srcli.raster.clouds import CLOUD_DECODERS
from srcli.raster.grid import Grid
from srcli.raster.metadata import Band
from srcli.raster.products.base import COLOR_INTERPS, build_spectral_band
from srcli.raster.readers.gdal_metadata import CLASS_DESCRIPTION

SPATIAL_DIMS = (
    re.compile(r"y|lat|latitude|rlat|rows?|lines?|height|northing|south_north|ydim"),
    re.compile(r"x|lon|longitude|rlon|cols?|columns?|samples?|width|easting|west_east|xdim"),
)
BAND_DIMS = re.compile(r"(band|channel|variable|wavelength|polari[sz]ation|colou?r)s?|c|rgba?|common_name|band_name")
TIME_DIMS = re.compile(r"time|t|dates?|datetime|solar_day|year|season|month")
FLAG_ATTRIBUTES = ("flag_values", "flag_masks", "flags_definition")
NODATA_ATTRIBUTES = ("_FillValue", "nodata", "missing_value", "fill_value")
PER_BAND_ATTRIBUTES = ("long_name", "descriptions", "scales", "offsets", "units", "nodatavals", "band_tags")
FIRST_BAND_ATTRIBUTES = re.compile(r"(central_)?wavelength.*|fwhm.*|band(name|width)|common_name|solar_irradiance.*")
"""rioxarray merges the tags of a file's first band into the attributes."""
PACKING_ENCODING = ("dtype", "rasterio_dtype", "scale_factor", "add_offset", "_Unsigned")
ARRAY_VARIABLE = "__values__"
"""The name of a DataArray while it is handled as a Dataset."""


@dataclass(frozen=True)
class VariableGroup:
    """Variables that are the bands of one cube: one with a `band_dim`, or several that agree in everything else.

    Attributes:
        names: The variables' names.
        outer_dims: The dimensions other than the bands, y and x. Time comes last.
        band_dim: The dimension of the bands, or None if each variable is one band.
        cube: The pixels and their header.
    """

    names: tuple[Hashable, ...]
    outer_dims: tuple[Hashable, ...]
    band_dim: Hashable | None
    cube: Cube


class LabeledArray:
    """A DataArray or a Dataset as cubes.

    Attributes:
        dataset: The input as a Dataset.
        coordinates: The position of its pixels.
        groups: Its variables that are imagery: numeric, and with both spatial dimensions.
    """

    def __init__(self, pixels: Any, parameter: str, channel_axis: int | str | None = None) -> None:
        """Identify the dimensions and group the variables.

        Args:
            pixels: The DataArray or Dataset. Variables that are not backed by Dask are loaded.
            parameter: The parameter that took it.
            channel_axis: The name or index of the band dimension. By default it is identified by its name.

        Raises:
            UsageError: The dimensions are ambiguous, the grid is irregular, or a data type is unsupported.
        """
        self._parameter, is_dataset = Parameter(parameter), hasattr(pixels, "data_vars")
        self.dataset = pixels if is_dataset else pixels.to_dataset(name=ARRAY_VARIABLE)
        largest = max(self.dataset.data_vars.values(), key=lambda variable: variable.size, default=None)
        dims = largest.dims if largest is not None else ()
        self._band_dim = self._find_band_dim(dims, channel_axis)
        spatial_dims = self._find_spatial_dims(dims)
        self.coordinates = SpatialCoordinates(self.dataset, spatial_dims, parameter)
        names_by_key = defaultdict(list)
        for name, variable in self.dataset.data_vars.variables.items():
            is_imagery = variable.dtype.kind in "iufc" or not is_dataset
            if is_imagery and set(spatial_dims) <= set(variable.dims) and not self._is_cell_bounds(name):
                own_name = name if any(map(self._is_band_dim, variable.dims)) else None
                key = own_name, frozenset(variable.dims), variable.dtype.name, str(_get_nodata(variable.attrs))
                names_by_key[key].append(name)
        if not names_by_key:
            raise UsageError(self._parameter, f" has no numeric variable with the dimensions {spatial_dims}")
        self.groups = list(map(self._build_group, names_by_key.values()))

    def append_cloud_band(self, group: VariableGroup) -> Cube:
        """Return the cube of `group`, with a variable such as SCL as its last band if that is in another group."""
        dims, cube = (*group.outer_dims, *self.coordinates.dims), group.cube
        for name, variable in self.dataset.data_vars.variables.items():
            if str(name).upper() in CLOUD_DECODERS and name not in group.names and set(variable.dims) == set(dims):
                # A narrower type keeps the low bits, which have the cloud flags.
                flags = variable.transpose(*dims).fillna(0).data.astype(cube.values.dtype)[..., np.newaxis, :, :]
                metadata = replace(cube.metadata, bands=(*cube.metadata.bands, self._describe_variable(name)))
                return Cube(np.concatenate([cube.values, flags], -3), metadata)
        return cube

    def build_variables(
        self, group: VariableGroup, values: Any, band_indexes: list[int], output: Grid, nodata: float | None
    ) -> dict[Hashable, Any]:
        """Return the upscaled variables of a group, with their dimension order, attributes and encoding.

        Args:
            group: The group.
            values: Its result, of shape (..., bands, height, width). It may lack the last outer dimension.
            band_indexes: The input band of each band of `values`.
            output: The result's grid.
            nodata: The result's nodata value.
        """
        band_dims = () if group.band_dim is None else (group.band_dim,)
        dims, variables = (*group.outer_dims[: values.ndim - 3], *band_dims, *self.coordinates.dims), {}
        parts = {group.names[0]: values}
        if not band_dims:
            parts = {group.names[index]: values[..., position, :, :] for position, index in enumerate(band_indexes)}
        for name, data in parts.items():
            source = self.dataset.variables[name]
            attrs = self.coordinates.rescale_attributes(source.attrs, output)
            encoding = remove_stale_encoding(source.encoding)
            if band_dims:
                attrs = _select_band_attributes(attrs, source.sizes[group.band_dim], band_indexes)
            if nodata is not None:
                declared = [key for key in NODATA_ATTRIBUTES if key in attrs]
                keys = declared or ([] if "_FillValue" in encoding else ["_FillValue"])
                attrs |= {key: values.dtype.type(nodata) if key == "_FillValue" else nodata for key in keys}
            if values.dtype != source.dtype:
                encoding = {key: value for key, value in encoding.items() if key not in PACKING_ENCODING}
            variables[name] = type(source)(dims, data, attrs, encoding).transpose(*source.dims, missing_dims="ignore")
        return variables

    def _find_band_dim(self, dims: Sequence[Hashable], channel_axis: int | str | None) -> Hashable | None:
        """Return the band dimension that `channel_axis` or the shape identifies, or None to identify it by name."""
        if isinstance(channel_axis, str) and channel_axis in self.dataset.dims:
            return channel_axis
        is_unnamed = all(re.fullmatch(r"dim_\d+", str(dim)) for dim in dims)
        if channel_axis is None and not is_unnamed:
            return None
        shape = tuple(self.dataset.sizes[dim] for dim in dims)
        axis = find_channel_axis(shape, channel_axis, self._parameter.name)
        return None if axis is None else dims[axis]

    def _is_band_dim(self, dim: Hashable) -> bool:
        if self._band_dim is not None:
            return dim == self._band_dim
        return bool(BAND_DIMS.fullmatch(str(dim).lower())) and not self.is_time_dim(dim)

    def is_time_dim(self, dim: Hashable) -> bool:
        """Return whether the dimension `dim` has dates, by its name or its coordinate."""
        return bool(TIME_DIMS.fullmatch(str(dim).lower())) or self.dataset[dim].dtype.kind == "M"

    def _find_spatial_dims(self, dims: Sequence[Hashable]) -> tuple[Hashable, ...]:
        """Identify y and x by their CF `axis` attribute or their name, or else as the only two that remain."""
        named = [
            [dim for dim in dims if self.dataset[dim].attrs.get("axis") == axis or pattern.fullmatch(str(dim).lower())]
            for axis, pattern in zip("YX", SPATIAL_DIMS, strict=True)
        ]
        if all(named) and self._band_dim not in (found := (named[0][-1], named[1][-1])):
            return found
        remaining = tuple(dim for dim in dims if not (self._is_band_dim(dim) or self.is_time_dim(dim)))
        if len(remaining) < 2:
            raise UsageError(self._parameter, f" has the dimensions {tuple(dims)}; name its spatial ones y and x")
        if self._band_dim is None:
            # Raises an error if the last dimension may be one of bands.
            find_channel_axis(tuple(self.dataset.sizes[dim] for dim in remaining), None, self._parameter.name)
        return remaining[-2:]

    def _is_cell_bounds(self, name: Hashable) -> bool:
        return any(str(variable.attrs.get("bounds")) == name for variable in self.dataset.variables.values())

    def _build_group(self, names: list[Hashable]) -> VariableGroup:
        variables, spatial_dims = [self.dataset.variables[name] for name in names], self.coordinates.dims
        other_dims = [dim for dim in variables[0].dims if dim not in spatial_dims]
        band_dims = list(filter(self._is_band_dim, other_dims))[-1:]
        outer_dims = tuple(sorted((dim for dim in other_dims if dim not in band_dims), key=self.is_time_dim))
        arrays = [variable.transpose(*outer_dims, *band_dims, *spatial_dims).data for variable in variables]
        if band_dims:
            values, bands = arrays[0], self._describe_bands(variables[0].attrs, band_dims[0])
        else:
            values = np.stack(arrays, -3) if len(arrays) > 1 else arrays[0][..., np.newaxis, :, :]
            bands = tuple(map(self._describe_variable, names))
        label = Message(self._parameter) if names[0] == ARRAY_VARIABLE else f"the variable {names[0]!r}"
        cube = Cube.from_values(values, label, bands, self.coordinates.georeference, _get_nodata(variables[0].attrs))
        return VariableGroup(tuple(names), outer_dims, next(iter(band_dims), None), cube)

    def _describe_variable(self, name: Hashable) -> Band:
        attrs = self.dataset.variables[name].attrs
        description = attrs.get("long_name") if name == ARRAY_VARIABLE else name
        return _build_band(description, attrs, attrs.get("scale_factor", 1), attrs.get("add_offset", 0))

    def _describe_bands(self, attrs: Mapping[Hashable, Any], dim: Hashable) -> tuple[Band, ...]:
        count, coords = self.dataset.sizes[dim], self.dataset.coords

        def get_values(attribute: str, coordinate: Hashable, default: object) -> list[Any]:
            if coordinate in coords and coords[coordinate].dims == (dim,):
                return list(coords[coordinate].values.tolist())
            return list(attrs[attribute]) if _is_per_band(attrs.get(attribute), count) else [default] * count

        names = get_values("long_name", dim if self.dataset[dim].dtype.kind in "UOT" else None, None)
        scales = get_values("scales", None, attrs.get("scale_factor", 1))
        offsets = get_values("offsets", None, attrs.get("add_offset", 0))
        spectra = zip(get_values("", "common_name", None), get_values("", "center_wavelength", None), strict=True)
        return tuple(
            _build_band(name, attrs, scale, offset, *spectrum)
            for name, scale, offset, spectrum in zip(names, scales, offsets, spectra, strict=True)
        )


def _build_band(
    name: object,
    attrs: Mapping[Hashable, Any],
    scale: float,
    offset: float,
    common_name: object = None,
    wavelength: float | None = None,
) -> Band:
    """`common_name` and `wavelength`, in micrometers, are the coordinates that stackstac takes from `eo:bands`."""
    text = "" if name is None else str(name)
    color = next((key for key in (str(common_name), text.lower()) if key in COLOR_INTERPS), None)
    band = build_spectral_band(text, color, wavelength, None, float(scale), float(offset))
    is_categorical = bool(CLASS_DESCRIPTION.search(text)) or any(key in attrs for key in FLAG_ATTRIBUTES)
    return replace(band, description=text or None, is_categorical=is_categorical)


def _get_nodata(attrs: Mapping[Hashable, Any]) -> float | None:
    values = (np.ravel(attrs[key]) for key in NODATA_ATTRIBUTES if key in attrs)
    return next((float(value[0]) for value in values if value.size and value.dtype.kind in "iuf"), None)


def _is_per_band(value: Any, band_count: int) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and len(value) == band_count


def _select_band_attributes(attrs: dict[Hashable, Any], band_count: int, indexes: list[int]) -> dict[Hashable, Any]:
    selected: dict[Hashable, Any] = {}
    for key, value in attrs.items():
        if key in PER_BAND_ATTRIBUTES and _is_per_band(value, band_count):
            selected[key] = value[indexes] if isinstance(value, np.ndarray) else type(value)(value[i] for i in indexes)
        elif indexes[0] == 0 or not FIRST_BAND_ATTRIBUTES.fullmatch(str(key).lower()):
            selected[key] = value
    return selected
