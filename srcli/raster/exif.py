"""Updates EXIF, XMP and GDAL tags when an image is cropped, scaled or rotated."""

import re
import struct
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import ExifTags, Image

EXIF_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error, TypeError, KeyError, ZeroDivisionError)
NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
XMP_PROPERTY = re.compile(rb"(?P<start>[<\s][\w-]+:(?P<name>\w+)(>|\s*=\s*[\"']))(?P<value>[^<\"']+)")
PIXEL_VALUED_TAGS = {
    "XResolution": "dx",
    "YResolution": "dy",
    "FocalPlaneXResolution": "dx",
    "FocalPlaneYResolution": "dy",
    "ImageWidth": "nx",
    "ImageLength": "ny",
    "ExifImageWidth": "nx",
    "ExifImageHeight": "ny",
    "PixelXDimension": "nx",
    "PixelYDimension": "ny",
    "CalibratedFocalLength": "dx",
    "CalibratedOpticalCenterX": "px",
    "CalibratedOpticalCenterY": "py",
    "DewarpData": "dx dy dx dy",
}
"""The kind of each number in a tag: a distance (d), a position (p) or the image size (n), along x or y."""
_KINDS_BY_UPPERCASE_NAME = {name.upper(): kinds.split() for name, kinds in PIXEL_VALUED_TAGS.items()}


class TagTransform(NamedTuple):
    """A crop at (`top`, `left`) and a scaling, which give an image of `height` x `width` pixels."""

    top: int
    left: int
    scale_y: float
    scale_x: float
    height: int
    width: int

    def apply_to_tag(self, name: str, value: str) -> str:
        """Return the new `value` of the XMP property or GDAL tag `name`.

        Only a fraction's numerator is scaled, and the date that DJI puts before a semicolon is skipped.
        """
        kinds = iter(_KINDS_BY_UPPERCASE_NAME.get(re.sub("^(TIFFTAG|EXIF)_", "", name).upper(), ()))

        def replace_number(match: re.Match[str]) -> str:
            return f"{self._apply_to_number(float(match[0]), kind):.12g}" if (kind := next(kinds, None)) else match[0]

        date, separator, numbers = value.rpartition(";")
        return date + separator + NUMBER.sub(replace_number, numbers)

    def apply_to_xmp(self, packet: bytes) -> bytes:
        """Return the XMP `packet` with its pixel-valued properties updated."""

        def replace_property(match: re.Match[bytes]) -> bytes:
            value = self.apply_to_tag(match["name"].decode(), match["value"].decode("latin-1"))
            return match["start"] + value.encode("latin-1")

        return XMP_PROPERTY.sub(replace_property, packet)

    def apply_to_exif(self, record: bytes) -> bytes:
        """Return the EXIF `record` with its pixel-valued tags updated, or no bytes if it is corrupt."""
        exif = load_exif(record)
        with suppress(*EXIF_ERRORS):
            for ifd in _iterate_ifds(exif):
                for tag in list(ifd):
                    if kind := PIXEL_VALUED_TAGS.get(ExifTags.TAGS.get(tag, "")):
                        ifd[tag] = self._apply_to_number(float(ifd[tag]), kind)
            return exif.tobytes() if exif else b""
        return b""

    def _apply_to_number(self, value: float, kind: str) -> float:
        start, factor, size = (
            (self.left, self.scale_x, self.width) if "x" in kind else (self.top, self.scale_y, self.height)
        )
        return {"d": value * factor, "p": (value - start) * factor, "n": size}[kind[0]]


def load_exif(record: bytes) -> Image.Exif:
    """Return the parsed EXIF `record`."""
    exif = Image.Exif()
    exif.load(record)
    return exif


def transpose_exif(record: bytes) -> bytes:
    """Return the EXIF `record` with its x and y resolutions swapped."""
    exif, base = load_exif(record), ExifTags.Base
    for ifd in _iterate_ifds(exif):
        for x, y in ((base.XResolution, base.YResolution), (base.FocalPlaneXResolution, base.FocalPlaneYResolution)):
            if x in ifd and y in ifd:
                ifd[x], ifd[y] = ifd[y], ifd[x]
    return exif.tobytes() if exif else b""


def reset_xmp_orientation(packet: bytes) -> bytes:
    """Return the XMP `packet` with its Orientation property, if it has one, set to 1 (upright)."""
    return XMP_PROPERTY.sub(
        lambda match: match["start"] + b"1" if match["name"] == b"Orientation" else match[0], packet
    )


def _iterate_ifds(exif: Image.Exif) -> Iterator[MutableMapping[int, Any]]:
    yield exif
    if ExifTags.IFD.Exif in exif:
        yield exif.get_ifd(ExifTags.IFD.Exif)
