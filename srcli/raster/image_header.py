"""Reads and writes the image metadata that GDAL omits: EXIF, DPI, and PNG color chunks."""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image

from srcli.raster.exif import EXIF_ERRORS, load_exif, reset_xmp_orientation
from srcli.raster.metadata import RasterMetadata

Tag = ExifTags.Base
SRCLI_TAG_PREFIX = "SRCLI_"
# A TIFF's other tags describe its layout, or are copied by GDAL.
CAMERA_TAGS = (Tag.Make, Tag.Model, Tag.DateTime, Tag.Artist, Tag.Copyright, Tag.Orientation)
TIFF_EXIF_TAGS = (*CAMERA_TAGS, ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo)
RESOLUTION_UNIT_INCH, PHOTOMETRIC_SEPARATED, ASSOCIATED_ALPHA = 2, 5, 1
IFD_ENTRY_BYTES = 12
EXIF_PREAMBLE_BYTES = len(b"Exif\0\0") + 8
SRGB_GAMMA = 2.2


@dataclass(frozen=True)
class ImageHeader:
    """The header of a PNG, JPEG, WebP or TIFF image.

    Attributes:
        orientation: The EXIF orientation, which has been removed from `exif` and reset in `xmp`.
        srcli_tags: The provenance tags of an earlier srcli run.
    """

    orientation: int = 1
    exif: bytes = b""
    xmp: bytes = b""
    dpi: tuple[float, ...] | None = None
    icc_profile: bytes | None = None
    color_chunks: dict[bytes, bytes] = field(default_factory=dict)
    srcli_tags: dict[str, str] = field(default_factory=dict)
    is_cmyk: bool = False
    is_premultiplied: bool = False

    @classmethod
    def from_image(cls, image: Image.Image) -> "ImageHeader":
        """Return the header of the Pillow `image`. A corrupt EXIF record is ignored, as viewers do."""
        info, orientation, record = image.info, 1, b""
        lines = [f"{key}={value}" for key, value in info.items() if str(key).startswith(SRCLI_TAG_PREFIX)]
        lines += bytes(info.get("comment", b"")).decode(errors="replace").splitlines() if image.format != "PNG" else []
        with suppress(*EXIF_ERRORS):
            exif = load_exif(info.get("exif", b""))
            orientation = exif.pop(Tag.Orientation, 1)
            if (history := str(exif.get(Tag.ImageHistory, ""))).startswith(SRCLI_TAG_PREFIX):
                lines += history.splitlines()
                del exif[Tag.ImageHistory]
            record = exif.tobytes() if exif else b""
        return cls(
            orientation,
            record,
            reset_xmp_orientation(info.get("xmp", b"")),
            tuple(map(float, info["dpi"])) if "dpi" in info else None,
            None if image.mode == "CMYK" else info.get("icc_profile"),
            _read_color_chunks(image) if image.format == "PNG" else {},
            dict(line.partition("=")[::2] for line in lines if line.startswith(SRCLI_TAG_PREFIX)),
        )

    @classmethod
    def from_tiff(cls, file: IO[bytes]) -> "ImageHeader":
        """Return the header in the first IFD of the TIFF or BigTIFF `file`, up to any corrupt entry."""
        header, ifd, exif = cls(), Image.Exif(), Image.Exif()
        with suppress(*EXIF_ERRORS):
            prefix = file.read(16)
            ifd.endian, ifd.bigtiff = "<" if prefix[:2] == b"II" else ">", b"+" in prefix[:4]
            ifd.load_from_fp(file, struct.unpack_from(ifd.endian + ("8xQ" if ifd.bigtiff else "4xI"), prefix)[0])
            exif.update({tag: ifd[tag] for tag in CAMERA_TAGS if tag in ifd})
            header = cls(
                exif.pop(Tag.Orientation, 1),
                is_cmyk=ifd.get(Tag.PhotometricInterpretation) == PHOTOMETRIC_SEPARATED,
                is_premultiplied=ifd.get(Tag.ExtraSamples) in (ASSOCIATED_ALPHA, (ASSOCIATED_ALPHA,)),
            )
            is_in_inches = ifd.get(Tag.ResolutionUnit, RESOLUTION_UNIT_INCH) == RESOLUTION_UNIT_INCH
            if is_in_inches and ifd.get(Tag.XResolution, 0) > 1:
                header = replace(header, dpi=(float(ifd[Tag.XResolution]), float(ifd[Tag.YResolution])))
            for sub_ifd in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo):
                if sub_ifd in ifd:
                    entries = ifd.get_ifd(sub_ifd).items()
                    exif[sub_ifd] = {tag: value for tag, value in entries if tag != ExifTags.IFD.Interop}
            header = replace(header, exif=exif.tobytes() if exif else b"")
        return header

    def apply_to(self, metadata: RasterMetadata) -> RasterMetadata:
        """Return `metadata` with this header's tags, EXIF, XMP, DPI and color metadata."""
        return replace(
            metadata.add_tags(**self.srcli_tags) if self.srcli_tags else metadata,
            exif=self.exif,
            xmp=self.xmp or metadata.xmp,
            dpi=self.dpi,
            icc_profile=self.icc_profile or metadata.icc_profile,
            color_chunks=self.color_chunks,
        )


def build_icc_profile(metadata: RasterMetadata) -> bytes | None:
    """Return the ICC profile of `metadata`, or one built from its PNG gamma, for formats that cannot store a gamma."""
    encoded_gamma = int.from_bytes(metadata.color_chunks.get(b"gAMA", b""))
    has_custom_gamma = encoded_gamma and abs(100_000 / encoded_gamma - SRGB_GAMMA) > 0.05
    if metadata.icc_profile or not has_custom_gamma or b"sRGB" in metadata.color_chunks or len(metadata.bands) < 3:
        return metadata.icc_profile
    from PIL import ImageCms

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The three channels share one parametric curve. Function type 0 is a pure power law, with an s15Fixed16 exponent.
    start = srgb.index(b"para\0\0\0\0") + 8
    return srgb[:start] + struct.pack(">HHI", 0, 0, round(65536 * 100_000 / encoded_gamma)) + srgb[start + 8 :]


def add_exif(path: Path, record: bytes) -> None:
    """Add the EXIF `record`, which GDAL cannot write, to the finished TIFF at `path`. A BigTIFF is left unchanged.

    The record is appended, followed by a new first IFD that has both its entries and the image's.
    """
    with path.open("rb+") as file:
        signature, first_offset = struct.unpack("<4sI", file.read(8))
        if signature != b"II*\0":
            return
        file.seek(first_offset)
        entries, next_offset = _read_ifd_entries(file), file.read(4)
        exif = load_exif(record)
        for tag in list(exif):
            if tag not in TIFF_EXIF_TAGS:
                del exif[tag]
            elif tag in tuple(ExifTags.IFD):
                exif[tag] = exif.get_ifd(tag)
        exif.endian = "<"
        end = file.seek(0, io.SEEK_END)
        file.write(bytes(end % 2))
        appended = exif.tobytes(offset=file.tell())[EXIF_PREAMBLE_BYTES:]
        file.write(appended + bytes(len(appended) % 2))
        entries, ifd_offset = _read_ifd_entries(io.BytesIO(appended)) | entries, file.tell()
        file.write(struct.pack("<H", len(entries)) + b"".join(entries[tag] for tag in sorted(entries)) + next_offset)
        file.seek(4)
        file.write(struct.pack("<I", ifd_offset))


def _read_ifd_entries(file: io.BufferedIOBase) -> dict[int, bytes]:
    entries = [file.read(IFD_ENTRY_BYTES) for _ in range(int.from_bytes(file.read(2), "little"))]
    return {int.from_bytes(entry[:2], "little"): entry for entry in entries}


def _read_color_chunks(png: Image.Image) -> dict[bytes, bytes]:
    chunks = {b"sRGB": bytes([png.info["srgb"]])} if "srgb" in png.info else {}
    for chunk, key in ((b"gAMA", "gamma"), (b"cHRM", "chromaticity")):
        if key in png.info:
            numbers = png.info[key] if chunk == b"cHRM" else [png.info[key]]
            chunks[chunk] = struct.pack(f">{len(numbers)}I", *(round(number * 100_000) for number in numbers))
    return chunks
