"""Parses source names, and derives the formats and names of outputs and sidecars."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

REMOTE = re.compile(r"\b(https?|ftp|s3|gs|az|oss)://|/vsi(curl|s3|gs|az|adls|oss|swift|webhdfs|hdfs)(_streaming)?[/?]")
URL = re.compile(r"\w+://[^\"}]*")
CONTAINER_SUFFIX = re.compile(r"(\.SAFE)?(\.zip|\.tar|\.tgz|\.tar\.\w+)$|\.SAFE$|\.gz$|_MTL\.(txt|xml|json)$", re.I)
SENTINEL_METADATA = re.compile(r"MTD_MSIL(1C|2A)\.xml")


@dataclass(frozen=True)
class Format:
    """A file format that srcli writes.

    Attributes:
        name: Its GDAL driver. Except for GeoTIFF, this is Pillow's name for it too.
        suffixes: Its file suffixes, the preferred one first.
        max_size: The largest width or height, in pixels.
        has_alpha: Whether it can store an alpha band.
    """

    name: str
    suffixes: tuple[str, ...]
    max_size: int = 2**31 - 1
    has_alpha: bool = True


GEOTIFF = Format("GTiff", (".tif", ".tiff"))
PNG = Format("PNG", (".png",))
JPEG = Format("JPEG", (".jpg", ".jpeg", ".jfif", ".jpe"), max_size=65500, has_alpha=False)
WEBP = Format("WEBP", (".webp",), max_size=16383)
BMP = Format("BMP", (".bmp",), has_alpha=False)
FORMATS = (GEOTIFF, PNG, JPEG, WEBP, BMP)


def get_format_for_suffix(suffix: str) -> Format | None:
    """Return the output format with `suffix`, in any case, or None."""
    return next((format for format in FORMATS if suffix.lower() in format.suffixes), None)


def get_format_for_driver(driver: str) -> Format:
    """Return the output format for an input that the GDAL `driver` reads: the same format, or else GeoTIFF."""
    return next((format for format in FORMATS if format.name == driver), GEOTIFF)


def list_world_files(image: Path) -> list[Path]:
    """Return the possible paths of the world file of `image`, the conventional one first."""
    suffix = image.suffix.lower()
    suffixes = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld") if suffix else (".wld",)
    return [image.with_suffix(cased) for lowercase in suffixes for cased in (lowercase, lowercase.upper())]


def get_sidecar_path(image: Path, suffix: str) -> Path:
    """Return the path `image` with `suffix` appended, as in scene.tif.aux.xml."""
    return image.with_name(image.name + suffix)


def is_gdal_name(name: str) -> bool:
    """Return whether `name` is a URL, a /vsi path or a subdataset name, as opposed to a local path."""
    return (name.startswith("/vsi") or ":" in name[2:]) and not Path(name).exists()


def is_remote(name: str) -> bool:
    """Return whether reading `name` needs the network."""
    return bool(REMOTE.search(name))


def get_file_name(source: str) -> str:
    """Return the base name of `source`, without query, password or driver; FILE_VARIABLE.tif for a subdataset."""
    if not is_gdal_name(source):
        return Path(source).name if Path(source).name not in ("", "..") else Path(source).resolve().name
    if source.startswith("/vsicurl?"):
        source = parse_qs(source.partition("?")[2]).get("url", [""])[0]
    source = URL.sub(lambda url: unquote(urlsplit(url[0]).path) or "/", source)
    if source.startswith("/"):
        return PurePosixPath(source).name
    parts = re.sub(r"\S*=\S*|\"", "", source).split(":")[1:]
    stems = [Path(_get_product_name(part) or part).stem for part in sorted(parts, key=lambda part: "." not in part)]
    return re.sub(r"[^\w.-]+", "_", "_".join(filter(None, stems)) or "image") + ".tif"


def derive_output_name(source: str) -> tuple[str, Format]:
    """Return the default output format for `source`, after a file name for it with that format's suffix."""
    name = _get_product_name(source) or get_file_name(source) or "image"
    if (stem := CONTAINER_SUFFIX.sub("", name)) != name:
        name = stem if name.lower().endswith(".gz") and ".tar." not in name.lower() else f"{stem}.tif"
    elif Path(source).is_dir() and Path(name).suffix != ".zarr":
        name += ".tif"
    if format := get_format_for_suffix(Path(name).suffix):
        return name, format
    return f"{Path(name).stem}.tif", GEOTIFF


def _get_product_name(source: str) -> str | None:
    """Return the directory's name if `source` is Sentinel-2 metadata, whose file name is the same in every product."""
    is_metadata = SENTINEL_METADATA.fullmatch(Path(source).name) or Path(source).name == "manifest.safe"
    return Path(source).absolute().parent.name if is_metadata else None
