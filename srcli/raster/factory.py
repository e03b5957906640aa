"""Chooses the reader for a source, and opens it."""

import io
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from PIL import Image
from PIL.ImageFile import ImageFile

from srcli.errors import SrcliError, prefix_errors
from srcli.raster.archives import ARCHIVE, Archive, is_archive
from srcli.raster.band_names import resolve_band_names
from srcli.raster.discovery import find_images, is_single_image, list_archive_images
from srcli.raster.env import UnknownFormatError
from srcli.raster.georeference import Georeference
from srcli.raster.grouping import StackName, find_scenes, is_product
from srcli.raster.image_header import ImageHeader
from srcli.raster.paths import GEOTIFF, JPEG, PNG, get_file_name, is_gdal_name, is_remote
from srcli.raster.products import find_product
from srcli.raster.products.band_files import recognize_band_files, select_stack_files
from srcli.raster.products.collection import EmbeddedItem
from srcli.raster.products.reader import ProductReader
from srcli.raster.readers.base import DEFAULT_READ_OPTIONS, RasterReader, ReadOptions
from srcli.raster.readers.gdal import GdalReader
from srcli.raster.readers.mosaic import MosaicName, MosaicReader
from srcli.raster.readers.pillow import PILLOW_ERRORS, PillowReader
from srcli.raster.readers.sidecars import read_georeference_sidecars
from srcli.raster.readers.stack import StackMember, StackReader
from srcli.raster.vsi import read_bytes

PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF")
GDAL_SIDECAR_SUFFIXES = (".aux.xml", ".msk")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_BIT_DEPTH_OFFSET = 24
MAX_IN_MEMORY_PIXELS = 40_000_000
MAX_DOWNLOADED_TIFF_BYTES = 256 << 20
UNSUPPORTED_SIGNATURES = {
    b"ftyphei": "HEIC",
    b"ftypmif1": "HEIF",
    b"ftypavi": "AVIF (this build of Pillow has no decoder for it)",
    b"\x0e\x03\x13\x01": "HDF4",
    b"JXL ": "JPEG XL",
    b"msid": "MrSID",
}


def open_raster(name: str | Path, options: ReadOptions = DEFAULT_READ_OPTIONS) -> RasterReader:
    """Open a source for reading.

    Args:
        name: A path, a satellite product, a directory of band files, a `StackName`, a `MosaicName`, or any other name
            that GDAL opens: a URL, a /vsi path or a subdataset.
        options: The bands to read, and any rasters to combine with it.

    Returns:
        A reader, which the caller must close.

    Raises:
        SrcliError: A source is missing, corrupt or unsupported, or `options` do not apply to it.
    """
    name = os.fspath(name)
    if not (options.guide or options.stacked):
        return _open_single(name, options)
    return _open_stack([*_list_band_files(name), *options.stacked], options, name)


def _open_stack(names: Sequence[str], options: ReadOptions, source: str) -> StackReader:
    """Open `names` and `options.guide` as one raster. Errors name their file, unless that is `source`."""
    band_files, members = recognize_band_files(names) if len(names) > 1 else {}, []
    member_options = ReadOptions(nodata=options.nodata, labels=options.labels)
    with ExitStack() as exit_stack:
        for index, name in enumerate((*names, *options.guide)):
            is_guide, band_file = index >= len(names), band_files.get(name)
            with nullcontext() if name == source else prefix_errors(name):
                reader = _open_single(name, ReadOptions(labels=False) if is_guide else member_options)
            member = StackMember(get_file_name(name), exit_stack.enter_context(reader), is_guide)
            members.append(replace(member, describe_bands=band_file.describe) if band_file and not is_guide else member)
        listed = [band for m in members[: len(names)] for band in m.describe_bands(m.reader.stored_metadata)]
        bands, class_bands = (resolve_band_names(listed, given) for given in (options.bands, options.class_bands))
        stack = StackReader(members, replace(options, bands=bands, class_bands=class_bands))
        exit_stack.pop_all()
        return stack


def _list_band_files(name: str) -> Sequence[str]:
    """Return the files of a `StackName` or of a directory of band files, and otherwise only `name`."""
    if isinstance(name, StackName):
        return name.files
    if isinstance(name, MosaicName) or not Path(name).is_dir() or is_single_image(name):
        return [name]
    images = [str(image) for image in find_images(Path(name)) if image.parent == Path(name) and not is_product(image)]
    if len(scenes := find_scenes(images)) > 1:
        raise SrcliError(f"has the band files of {len(scenes)} scenes; put each scene in a directory of its own")
    return select_stack_files(images, is_directory_listing=True) or [name]


def _open_tile(name: str, options: ReadOptions) -> RasterReader:
    """Open a tile of a mosaic. Pillow would decode a JPEG or PNG whole, and again each time that it is reopened."""
    is_image = Path(name).suffix.lower() in (*JPEG.suffixes, *PNG.suffixes) and Path(name).is_file()
    return GdalReader(str(Path(name).absolute()), options) if is_image else _open_single(name, options)


def _open_single(name: str, options: ReadOptions) -> RasterReader:
    if isinstance(name, MosaicName):
        return MosaicReader(name.tiles, _open_tile, options)
    if list(files := _list_band_files(name)) != [name]:
        return _open_stack(files, options, name) if len(files) > 1 else _open_single(files[0], options)
    if product := name.read_product() if isinstance(name, EmbeddedItem) else find_product(name):
        return ProductReader(product, options)
    path = Path(name)
    if is_gdal_name(name):
        return _open_virtual(name, options)
    if not path.exists():
        raise SrcliError("no such file")
    # An absolute path keeps rasterio and GDAL from parsing part of an unusual file name as a scheme.
    name = str(path.absolute())
    if path.is_dir():
        return GdalReader(name, options)
    if is_archive(path):
        images = list_archive_images(Archive(path))
        if len(images) != 1:
            remedy = f"; unpack it, or name one, such as {images[0]}" if images else ""
            raise SrcliError(f"is an archive of {len(images) or 'no'} images{remedy}")
        return _open_virtual(images[0], options)
    if path.suffix.lower() == ".gz":
        return _open_virtual(f"/vsigzip/{name}", options)
    sidecars = [name + suffix for suffix in GDAL_SIDECAR_SUFFIXES if Path(name + suffix).is_file()]
    return _open_file(name, Path(name), Georeference(), [name, *sidecars], options)


def _open_virtual(name: str, options: ReadOptions) -> RasterReader:
    """Open a URL, /vsi path or subdataset. A non-georeferenced image is fetched whole, to read as if local."""
    file_name = get_file_name(name)
    is_remote_archive = is_remote(name) and bool(ARCHIVE.search(file_name))
    if is_remote_archive and not name.startswith(("/vsizip/", "/vsitar/")):
        kind = "zip" if file_name.lower().endswith(".zip") else "tar"
        name = f"/vsi{kind}/{{{re.sub('^(?=https?:)', '/vsicurl/', name)}}}"
    try:
        reader = GdalReader(name, options)
    except UnknownFormatError as error:
        if is_remote_archive:
            raise SrcliError("is a remote archive, which opens only if it contains one file; download it") from error
        if Path(file_name).suffix[1:].upper() not in PILLOW_FORMATS or (content := read_bytes(name)) is None:
            raise
        return _open_file(name, content, Georeference(), [name], options)
    stored = reader.stored_metadata
    is_small = stored.window.area * stored.bytes_per_pixel <= MAX_DOWNLOADED_TIFF_BYTES
    is_plain_tiff = stored.driver == GEOTIFF.name and not stored.georeference and is_small
    with ExitStack() as exit_stack:
        exit_stack.callback(reader.close)
        # `read_bytes` returns None for a subdataset, which is not a file.
        if not (stored.driver in PILLOW_FORMATS or is_plain_tiff) or not (content := read_bytes(name)):
            exit_stack.pop_all()
            return reader
    return _open_file(name, content, stored.georeference, reader.files, options)


def _open_file(
    name: str, content: Path | bytes, georeference: Georeference, files: list[str], options: ReadOptions
) -> RasterReader:
    """Choose between Pillow and GDAL. `georeference` and `files` are what GDAL found, if it has opened `name`."""
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        prefix = file.read(PNG_BIT_DEPTH_OFFSET + 1)
        file.seek(0)
        header = ImageHeader.from_tiff(file) if prefix.startswith(TIFF_SIGNATURES) else None
    formats = ("TIFF",) if header else PILLOW_FORMATS
    image = _open_with_pillow(content, formats) if not header or header.is_cmyk else None
    if image is None:
        return _open_with_gdal(name, prefix, options, header)
    with ExitStack() as exit_stack:
        exit_stack.callback(image.close)
        header = header or ImageHeader.from_image(image)
        # Pillow would keep only the top 8 bits of a 16-bit color PNG.
        if image.format == "PNG" and prefix[PNG_BIT_DEPTH_OFFSET] == 16:
            return GdalReader(name, options, header)
        is_streamed = _is_large_and_sequential(image, header)
        if is_streamed or image.format == "TIFF" or any(file.endswith(GDAL_SIDECAR_SUFFIXES) for file in files):
            # GDAL supports fewer variants of BMP and WebP than Pillow.
            with suppress(UnknownFormatError):
                gdal_reader = GdalReader(name, options, header)
                if is_streamed or gdal_reader.stored_metadata.georeference or any(f.endswith(".msk") for f in files):
                    return gdal_reader
                gdal_reader.close()
        georeference, files = read_georeference_sidecars(name, georeference, files)
        reader = PillowReader(image, header, georeference, options, files)
        exit_stack.pop_all()
        return reader


def _open_with_gdal(name: str, prefix: bytes, options: ReadOptions, header: ImageHeader | None) -> RasterReader:
    """If GDAL has no driver for the file, name its format from `prefix`, its first bytes."""
    try:
        return GdalReader(name, options, header)
    except UnknownFormatError as error:
        for signature, format_name in UNSUPPORTED_SIGNATURES.items():
            if signature in prefix[:12]:
                raise SrcliError(f"is {format_name}, which srcli cannot read; convert it to GeoTIFF or PNG") from error
        raise error if prefix else SrcliError("is empty; copy or download it again") from None


def _open_with_pillow(content: Path | bytes, formats: tuple[str, ...]) -> ImageFile | None:
    # A build of Pillow without AVIF raises KeyError for that format name.
    with suppress(*PILLOW_ERRORS, KeyError):
        return Image.open(content if isinstance(content, Path) else io.BytesIO(content), formats=formats)
    return None


def _is_large_and_sequential(image: Image.Image, header: ImageHeader) -> bool:
    """Return whether GDAL, which decodes row by row, would use much less memory than Pillow."""
    is_progressive = image.info.get("progressive") or image.info.get("interlace")
    is_plain = image.format in ("JPEG", "MPO", "PNG") and image.mode in ("L", "LA", "RGB", "RGBA")
    is_large = image.width * image.height > MAX_IN_MEMORY_PIXELS
    return is_large and is_plain and not is_progressive and header.orientation == 1 and "transparency" not in image.info
