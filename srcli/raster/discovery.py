"""Distinguishes images from other files, and lists the images in a directory or an archive."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import rasterio

from srcli.errors import SrcliError
from srcli.raster.archives import Archive, is_archive
from srcli.raster.env import translate_gdal_errors
from srcli.raster.paths import FORMATS, derive_output_name
from srcli.raster.products import find_products, is_product_metadata

OTHER_IMAGE_SUFFIXES = (
    ".avif .bil .bip .bsq .dt1 .dt2 .ecw .gif .gtiff .h5 .hdf .heic .heif .hgt .img .j2k .jp2 .jxl .nc .nitf .ntf "
    ".pgm .ppm .sid .vrt"
)
IMAGE_SUFFIXES = {suffix for format in FORMATS for suffix in format.suffixes} | set(OTHER_IMAGE_SUFFIXES.split())
SIDECAR = re.compile(
    r"\.(aux|xml|ovr|msk|rrd|rpb|imd|prj|hdr|sta|enp|stx|clr|tab|wld|(tif|tiff|tf|pn?g|jp?e?g|j2|bm?p|wp|gf)w)$", re.I
)
# These are never passed to GDAL, which would read a table as an XYZ grid, and contact a service that a file describes.
DOCUMENT = re.compile(r"\.(txt|csv|tsv|(geo)?json|html?|md|pdf|ya?ml|log|py|kml|shp|shx|dbf|cpg|np[yz]|pth?)$", re.I)
MAX_PROBED_MEMBERS = 500
"""GDAL searches an archive's whole index for each file that it opens, so probing them all takes quadratic time."""
# Files that make their directory one dataset: a Zarr store, an ArcInfo grid or a Sentinel-2 product.
DATASET_DIRECTORY_MARKERS = (".zarray", ".zgroup", "zarr.json", "hdr.adf", "MTD_MSIL1C.xml", "MTD_MSIL2A.xml")


def is_single_image(name: str | Path) -> bool:
    """Return False if `name` is a directory of images, a sidecar or a document.

    A missing file counts as an image, so that opening it reports the error.
    """
    path = Path(name)
    if path.is_dir():
        is_candidate = _is_dataset_directory(path) or any(is_product_metadata(str(file)) for file in path.iterdir())
        return is_candidate and next(find_images(path), None) == path
    return not path.is_file() or is_product_metadata(str(path)) or (not is_sidecar(path.name) and _is_image_file(path))


def is_sidecar(name: str) -> bool:
    """Return whether the file name `name` has the suffix of a raster's sidecar."""
    return bool(SIDECAR.search(name))


def find_images(directory: Path, excluded_directory: Path | None = None) -> Iterator[Path]:
    """Yield every image below `directory` in a fixed order, skipping hidden names and `excluded_directory`.

    A product is one image: its directory or, if that contains other images too, its metadata file.
    """
    return _walk_directory(directory, {os.path.realpath(excluded_directory)} if excluded_directory else set(), ())


def list_archive_images(archive: Archive) -> list[str]:
    """Return the GDAL names of the images in `archive`.

    Raises:
        SrcliError: It is corrupt, or has more than `MAX_PROBED_MEMBERS` files that their suffixes do not identify.
    """
    names = list(filter(may_be_image, archive.members))
    if (count := sum(not _has_image_suffix(name) for name in names)) > MAX_PROBED_MEMBERS:
        problem = f"is an archive with {count:,} files of unknown types, and the limit is {MAX_PROBED_MEMBERS:,}"
        raise SrcliError(f"{problem}; unpack it, or name one image, such as {max(names, key=_has_image_suffix)}")
    return [name for name in names if _has_image_suffix(name) or _can_gdal_open(name)]


def _walk_directory(directory: Path, visited: set[str], product_prefixes: tuple[str, ...]) -> Iterator[Path]:
    """Yield the images below `directory`, except files whose absolute paths start with one of `product_prefixes`."""
    visited.add(os.path.realpath(directory))
    if _is_dataset_directory(directory):
        yield directory
        return
    with os.scandir(directory) as entries:
        visible = sorted((e.name, e.is_dir()) for e in entries if not e.name.startswith(".") and e.name != "__MACOSX")
    subdirectories = [directory / name for name, is_dir in visible if is_dir]
    files = [directory / name for name, is_dir in visible if not is_dir]
    absolute_paths = {file: os.path.abspath(file) for file in files}  # noqa: PTH100 (symlinks must not be resolved)
    metadata_paths = [absolute_paths[file] for file in files if is_product_metadata(str(file))]
    products = find_products(metadata_paths, allow_remote=False)
    product_prefixes += tuple(prefix for prefixes in products.values() for prefix in prefixes)
    unpacked_names = {derive_output_name(str(path))[0] for path in subdirectories}
    files = [file for file in files if not (is_archive(file) and derive_output_name(str(file))[0] in unpacked_names)]
    files = [f for f in files if may_be_image(f.name) and not absolute_paths[f].startswith(product_prefixes)]
    images = list(filter(_is_image_file, files))
    if not images and not products:
        # A STAC item with remote assets is an input only if no images are beside it; otherwise it describes those.
        products = find_products(metadata_paths, allow_remote=True)
    nested_images = (
        image
        for subdirectory in subdirectories
        if os.path.realpath(subdirectory) not in visited
        for image in _walk_directory(subdirectory, visited, product_prefixes)
    )
    results = chain((directory / Path(name).name for name in products), images, nested_images)
    first_two = list(islice(results, 2))
    yield from [directory] if len(products) == len(first_two) == 1 else chain(first_two, results)


def may_be_image(name: str) -> bool:
    """Return False if the file name `name` has the suffix of a sidecar or a document."""
    return not is_sidecar(name) and not DOCUMENT.search(name)


def _has_image_suffix(name: str) -> bool:
    return Path(name).suffix.lower() in IMAGE_SUFFIXES


def _is_dataset_directory(directory: Path) -> bool:
    return any((directory / marker).is_file() for marker in DATASET_DIRECTORY_MARKERS)


def _is_image_file(path: Path) -> bool:
    """A file with an image suffix and a corrupt archive both count, so that opening them reports any error."""
    if _has_image_suffix(path.name):
        return True
    if is_archive(path):
        with suppress(SrcliError):
            return any(map(is_product_metadata, Archive(path).members)) or len(list_archive_images(Archive(path))) == 1
        return True
    prefix = "/vsigzip/" if path.suffix.lower() == ".gz" else ""
    return path.is_file() and _can_gdal_open(prefix + str(path.absolute()))


def _can_gdal_open(name: str) -> bool:
    with suppress(SrcliError), translate_gdal_errors("", ""), rasterio.open(name):
        return True
    return False
