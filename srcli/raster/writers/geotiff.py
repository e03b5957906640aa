"""Block-wise writing of GeoTIFFs, and GDAL's conversion of finished ones to other creation options."""

import base64
from contextlib import closing
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import ColorInterp
from rasterio.io import DatasetWriter, MemoryFile

from srcli.concurrency import count_usable_cores, map_on_all_cores
from srcli.errors import Parameter, UsageError
from srcli.raster.env import GDAL_ERRORS, capture_gdal_log, check_gdal_write, configure_raster_libraries, get_root_cause
from srcli.raster.georeference import Georeference
from srcli.raster.image_header import build_icc_profile
from srcli.raster.metadata import RGB, Band, RasterMetadata
from srcli.raster.sampling import WindowReader
from srcli.raster.writers.block_store import AppendFile, BlockStore, translate_disk_errors
from srcli.raster.writers.tiff_blocks import BLOCK_SIZE, MAX_INTERLEAVED_BANDS, BlockCodec, get_chunk_size
from srcli.raster.writers.tiff_directories import (
    Directory,
    is_bigtiff,
    parse_directories,
    serialize_directories,
    set_block_locations,
)

PREDICTOR_CODECS = ("DEFLATE", "LZW", "ZSTD")
MAX_HALF_FLOAT = 65504

ValueLimits = tuple[float, float]
CreationOptions = dict[str, str]
"""GDAL creation options, with upper-case keys."""


class GeoTiffWriter:
    """Appends blocks to a GeoTIFF, and writes its header last. Methods raise SrcliError if the disk is full.

    Attributes:
        header_size: The number of bytes before the first block.
        store: The locations of the raster's blocks, which may be in other files too.
    """

    def __init__(
        self, path: Path, metadata: RasterMetadata, is_temporary: bool = False, codec: BlockCodec | None = None
    ) -> None:
        """Prepare to write a file.

        Args:
            path: The file.
            metadata: The raster's metadata.
            is_temporary: Whether the file will be read back and deleted.
            codec: A codec that stores more than a GeoTIFF does, for a file that is only read through `store`.
        """
        self._metadata, (self._template, self._is_big) = metadata, create_template(metadata)
        self.store = BlockStore(metadata.window, codec or BlockCodec.from_metadata(metadata))
        self._path, self._is_temporary, self.header_size = path, is_temporary, len(self._build_header())

    @cached_property
    def file(self) -> AppendFile:
        """The file, which is opened on first use and keeps the blocks that it has. The caller must close it."""
        return AppendFile(self._path, self.header_size, self._is_temporary)

    def write_raster(self, read: WindowReader) -> None:
        """Compress and append the whole raster, whose windows `read` returns on any thread."""
        append_raster(self.file, self.store, read, get_chunk_size(self._metadata))

    def finish(self) -> None:
        """Append the blocks that are in other files, and write the header."""
        self.file.flush()
        self.store = self.store.consolidate(self.file, get_chunk_size(self._metadata))
        self.file.flush()
        with translate_disk_errors():
            self.file.write_header(self._build_header())

    def _build_header(self) -> bytes:
        offsets, sizes = (
            np.split(table, [self.store.codec.plane_count]) for table in (self.store.offsets, self.store.sizes)
        )
        directories = map(partial(set_block_locations, is_big=self._is_big), self._template, offsets, sizes)
        return serialize_directories(list(directories), self._is_big)


def append_raster(
    file: AppendFile, store: BlockStore, read: WindowReader, chunk_size: int, copy_count: int = 4
) -> None:
    """Read and compress a whole raster on all cores.

    Args:
        file: The file to append the blocks to.
        store: Receives their locations.
        read: Returns a window of the raster, on any thread.
        chunk_size: The size of those windows, a multiple of `BLOCK_SIZE`.
        copy_count: The memory that a window needs, as a multiple of its own size.
    """
    codec = store.codec
    chunks = map_on_all_cores(
        lambda window: (window, codec.encode(read(window))),
        store.extent.subdivide(chunk_size),
        lambda window: copy_count * window.area * codec.band_count * codec.dtype.itemsize,
    )
    with closing(chunks):
        for window, blocks in chunks:
            store.append_blocks(file, window, blocks)
    file.flush()


def create_template(metadata: RasterMetadata) -> tuple[list[Directory], bool]:
    """Return the directories that GDAL writes for `metadata` (the image and any mask), and whether it is a BigTIFF."""
    options = _get_geotiff_options(metadata, {}) | {"SPARSE_OK": "YES", "ENDIANNESS": "LITTLE"}
    options.pop("NUM_THREADS", None)
    # In memory, because GDAL crashes if it cannot write the directory of a mask.
    with check_gdal_write(), MemoryFile() as file:
        with _create_dataset(file.name, metadata.redact_secrets(), options) as dataset:
            if metadata.has_mask:
                dataset.write_mask(np.zeros((1, 1), bool), window=((0, 1), (0, 1)))
        data = file.read()
    return parse_directories(data), is_bigtiff(data)


def copy_geotiff(source: Path, target: Path, metadata: RasterMetadata, cog: bool, options: CreationOptions) -> None:
    """Copy a GeoTIFF with other creation options.

    Args:
        source: The finished GeoTIFF.
        target: The file to create.
        metadata: The raster's metadata.
        cog: Whether to write a Cloud Optimized GeoTIFF.
        options: Creation options that override srcli's defaults.

    Raises:
        SrcliError: The copy could not be written.
    """
    driver, options = _get_driver_and_options(metadata, cog, options)
    with check_gdal_write():
        rasterio.shutil.copy(source.absolute(), target.absolute(), driver=driver, **options)
        # On a full disk, GDAL can truncate an uncompressed file without raising or logging an error.
        with rasterio.open(target.absolute()) as dataset:
            corner = (dataset.height - 1, dataset.height), (dataset.width - 1, dataset.width)
            dataset.read(window=corner)
            dataset.read_masks(1, window=corner)


def check_options_for_any_raster(cog: bool, options: CreationOptions) -> None:
    """Raise UsageError if no common kind of raster accepts `options`, for the COG driver if `cog` or else GTiff."""
    gray, rgb = (Band(ColorInterp.gray),), tuple(map(Band, RGB))
    gray_kinds = ((dtype, gray) for dtype in ("uint8", "uint16", "uint32", "float32"))
    raster_kinds = [("uint8", rgb), *gray_kinds, ("uint8", gray * 4)]
    errors, georeference = [], Georeference(CRS.from_epsg(3857), Affine.scale(10, -10))
    for dtype, bands in raster_kinds:
        try:
            check_creation_options(
                RasterMetadata(1, 1, np.dtype(dtype), bands, georeference=georeference), cog, options
            )
        except UsageError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


def check_creation_options(metadata: RasterMetadata, cog: bool, options: CreationOptions) -> ValueLimits | None:
    """Try creation options on a tiny raster, so that a mistake is reported before inference and not after it.

    Args:
        metadata: The output's metadata.
        cog: Whether the options are for the COG driver and not GTiff.
        options: The user's creation options.

    Returns:
        The smallest and largest value that the file can store, if options such as NBITS narrow the data type.

    Raises:
        UsageError: GDAL rejects an option or warns about it.
    """
    driver, merged = _get_driver_and_options(metadata, cog, options)
    tiny_metadata = replace(metadata, height=16, width=16)
    with configure_raster_libraries(), rasterio.Env(), MemoryFile() as source, MemoryFile() as target:
        _create_dataset(source.name, tiny_metadata, _get_geotiff_options(tiny_metadata, {})).close()
        with capture_gdal_log() as records:
            try:
                rasterio.shutil.copy(source.name, target.name, driver=driver, **merged)
                problems = [record.getMessage() for record in records]
            except GDAL_ERRORS as error:
                problems = [get_root_cause(error)]
        if problems:
            remedy = f"see the options of its {driver} driver"
            raise UsageError("GDAL rejects ", Parameter("co"), f" for this output ({problems[0]}); {remedy}")
        with rasterio.open(target.name) as dataset:
            dtype, bit_count = np.dtype(dataset.dtypes[0]), int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 0))
    if not bit_count and dtype == metadata.dtype:
        return None
    if dtype.kind == "f":
        return -MAX_HALF_FLOAT, MAX_HALF_FLOAT
    return 0, 2**bit_count - 1 if bit_count else np.iinfo(dtype).max


def _get_driver_and_options(
    metadata: RasterMetadata, cog: bool, options: CreationOptions
) -> tuple[str, CreationOptions]:
    if not cog:
        return "GTiff", _get_geotiff_options(metadata, options)
    is_categorical = any(band.is_categorical for band in metadata.bands)
    defaults = _get_compression_options(metadata, options, predictor="YES", level="LEVEL")
    if is_categorical:
        # RESAMPLING also applies to the warp that TILING_SCHEME and TARGET_SRS cause.
        return "COG", defaults | {"RESAMPLING": "NEAREST"} | options
    return "COG", defaults | ({} if "RESAMPLING" in options else {"OVERVIEW_RESAMPLING": "AVERAGE"}) | options


def _get_geotiff_options(metadata: RasterMetadata, options: CreationOptions) -> CreationOptions:
    defaults = _get_compression_options(
        metadata, options, predictor="3" if metadata.dtype.kind == "f" else "2", level="ZLEVEL"
    )
    if options.get("TILED", "YES").upper() in ("YES", "TRUE", "ON", "1"):
        defaults |= {"TILED": "YES", "BLOCKXSIZE": str(BLOCK_SIZE), "BLOCKYSIZE": str(BLOCK_SIZE)}
    if len(metadata.bands) > MAX_INTERLEAVED_BANDS:
        defaults["INTERLEAVE"] = "BAND"
    return defaults | options


def _get_compression_options(
    metadata: RasterMetadata, options: CreationOptions, predictor: str, level: str
) -> CreationOptions:
    # DEFLATE opens everywhere, and level 1 is five times as fast as the default for 7% more bytes.
    codec = options.get("COMPRESS", "DEFLATE").upper()
    # GDAL's default never chooses BigTIFF for a compressed file, and then fails at 4 GiB.
    defaults = {"COMPRESS": codec, "NUM_THREADS": str(count_usable_cores()), "BIGTIFF": "IF_SAFER"}
    is_rgb = tuple(band.color_interp for band in metadata.bands[:3]) == RGB
    if metadata.has_mask and len(metadata.bands) > (4 if is_rgb else 2):
        # Multithreaded, GDAL applies the image's ExtraSamples to the mask, and logs an error if there are several.
        del defaults["NUM_THREADS"]
    if codec in PREDICTOR_CODECS and "NBITS" not in options:
        defaults["PREDICTOR"] = predictor
    return defaults | {level: "1"} if codec == "DEFLATE" else defaults


def _create_dataset(name: str, metadata: RasterMetadata, options: CreationOptions) -> DatasetWriter:
    color_interps = tuple(band.output_color_interp for band in metadata.bands)
    stores_color_table = can_store_color_table(metadata)
    if not stores_color_table:
        # By default, GDAL tags any fourth 8-bit band as alpha.
        options = options | {"PHOTOMETRIC": "RGB" if color_interps[:3] == RGB else "MINISBLACK"}
    if icc_profile := build_icc_profile(metadata):
        options = options | {"SOURCE_ICC_PROFILE": base64.b64encode(icc_profile).decode()}
    shape = {"width": metadata.width, "height": metadata.height, "count": len(color_interps), "dtype": metadata.dtype}
    georeference = metadata.georeference.to_creation_arguments()
    dataset = rasterio.open(name, "w", driver="GTiff", nodata=metadata.nodata, **shape, **georeference, **options)
    if stores_color_table:
        dataset.write_colormap(1, metadata.bands[0].color_table)
    dataset.colorinterp = [
        ColorInterp.undefined if interp == ColorInterp.palette and not stores_color_table else interp
        for interp in color_interps
    ]
    dataset.descriptions, dataset.units, dataset.scales, dataset.offsets = zip(
        *((band.description, band.unit or "", band.scale, band.offset) for band in metadata.bands), strict=True
    )
    for number, tags in enumerate((_get_dataset_tags(metadata), *(band.tags for band in metadata.bands))):
        for domain, items in tags.items():
            # `bidx` and `ns` are parameters of `update_tags`; GDAL's keys are case-insensitive.
            keywords = {key.upper() if key in ("bidx", "ns") else key: value for key, value in items.items()}
            dataset.update_tags(number, domain or None, **keywords)
    if b"=" in metadata.xmp:
        # GDAL stores the packet as the one item of its domain, and rasterio writes each item as KEY=VALUE.
        key, _, value = metadata.xmp.decode(errors="replace").rstrip("\0").partition("=")
        dataset.update_tags(ns="xml:XMP", **{key: value})
    return dataset


def _get_dataset_tags(metadata: RasterMetadata) -> dict[str, Any]:
    tags = dict(metadata.tags.get("", {}))
    if metadata.georeference.gcps:
        # With pixel-is-point, GDAL reads back the control points that it wrote shifted by one pixel.
        tags.pop("AREA_OR_POINT", None)
    if metadata.dpi:
        tags |= {"TIFFTAG_XRESOLUTION": str(metadata.dpi[0]), "TIFFTAG_YRESOLUTION": str(metadata.dpi[1])}
        tags["TIFFTAG_RESOLUTIONUNIT"] = "2"
    return metadata.tags | {"": tags, "GEOLOCATION": metadata.georeference.geolocation}


@lru_cache(64)
def can_store_crs(wkt: str) -> bool:
    """Return whether GeoTIFF keys can express the CRS `wkt`. If not, it needs a sidecar."""
    crs, shape = CRS.from_wkt(wkt), {"width": 1, "height": 1, "count": 1, "dtype": "uint8"}
    with rasterio.Env(), capture_gdal_log(), MemoryFile() as file:
        file.open(driver="GTiff", crs=crs, **shape).close()
        with file.open() as written:
            return len(written.files) == 1 and bool(written.crs)


def can_store_color_table(metadata: RasterMetadata) -> bool:
    """Return whether a TIFF can store the color table in `metadata`. If not, it needs a sidecar."""
    first, *others = metadata.bands
    has_only_alpha_besides = [band.color_interp for band in others] in ([], [ColorInterp.alpha])
    return bool(first.color_table) and has_only_alpha_besides and metadata.dtype in (np.uint8, np.uint16)
