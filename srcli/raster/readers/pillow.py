"""Reads PNG, JPEG, WebP and similar images, which Pillow decodes whole."""

import io
from functools import cached_property

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from rasterio.enums import ColorInterp

from srcli.errors import SrcliError
from srcli.raster.data import RasterData
from srcli.raster.georeference import Georeference
from srcli.raster.image_header import ImageHeader
from srcli.raster.metadata import RGB, Band, RasterMetadata
from srcli.raster.readers.base import ReadOptions
from srcli.raster.readers.display import DisplayReader, DisplayTransform
from srcli.raster.windows import Window

MAX_DECODED_PIXELS = 500_000_000
DRIVERS = {"MPO": "JPEG", "TIFF": "GTiff"}
"""The GDAL drivers of the Pillow formats that have another name."""
PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError)


class PillowReader(DisplayReader):
    """Reads an open Pillow `image`, which it decodes on first use and closes.

    `header` and `georeference` supply its metadata. `options` and `files` are those of `RasterReader`.

    Raises:
        SrcliError: `image` is animated, or has more than `MAX_DECODED_PIXELS` pixels.
    """

    def __init__(
        self, image: ImageFile, header: ImageHeader, georeference: Georeference, options: ReadOptions, files: list[str]
    ) -> None:
        self._image = image
        width, height = image.size
        if width * height > MAX_DECODED_PIXELS:
            limit = f"the limit for images that are decoded whole is {MAX_DECODED_PIXELS:,} pixels"
            raise SrcliError(f"is {width} x {height} and {limit}; convert it to a tiled GeoTIFF")
        if image.format not in DRIVERS and getattr(image, "is_animated", False):
            raise SrcliError("is an animation; save its frames as separate images")
        is_gray = Image.getmodebase(image.mode) == "L"
        self._mode = ("L" if is_gray else "RGB") + ("A" if image.has_transparency_data else "")
        colors = [*([ColorInterp.gray] if is_gray else RGB), *[ColorInterp.alpha] * image.has_transparency_data]
        bands, driver = tuple(map(Band, colors)), DRIVERS.get(str(image.format), str(image.format))
        is_lossless = _is_lossless_webp(image) if driver == "WEBP" else driver not in ("JPEG", "AVIF")
        if image.mode == "P":
            self._mode = "P"
            bands = (Band(ColorInterp.palette, color_table=_read_color_table(self._decoded), is_categorical=True),)
        dtype = np.dtype(np.uint8)
        raw = RasterMetadata(height, width, dtype, bands, driver, georeference=georeference, is_lossless=is_lossless)
        # Pillow applies a TIFF's orientation when it decodes.
        transform = DisplayTransform(1 if image.format == "TIFF" else header.orientation)
        super().__init__(header.apply_to(raw), transform, options, files)

    def close(self) -> None:
        """Close the file and free the decoded image."""
        self._image.close()
        self.__dict__.pop("_decoded", None)

    @cached_property
    def _decoded(self) -> Image.Image:
        try:
            self._image.load()
            return _convert_cmyk_to_srgb(self._image) if self._image.mode == "CMYK" else self._image
        except PILLOW_ERRORS as error:
            raise SrcliError(f"is damaged or truncated ({error}); copy or download it again") from error

    def _read_raw(self, window: Window, bands: list[int]) -> RasterData:
        crop = self._decoded.crop((window.left, window.top, window.right, window.bottom))
        data = np.atleast_3d(np.asarray(crop if crop.mode == self._mode else crop.convert(self._mode)))
        return RasterData(np.ascontiguousarray(data.transpose(2, 0, 1)[bands]))


def _read_color_table(image: Image.Image) -> dict[int, tuple[int, ...]]:
    pixel = image.crop((0, 0, 1, 1))
    pixel.apply_transparency()
    rgba = pixel.getpalette("RGBA") or [0, 0, 0, 255]
    return {index: tuple(rgba[4 * index : 4 * index + 4]) for index in range(len(rgba) // 4)}


def _convert_cmyk_to_srgb(image: Image.Image) -> Image.Image:
    """Convert through the embedded ICC profile. Without one, `Image.convert` does it later."""
    if "icc_profile" not in image.info:
        return image
    from PIL import ImageCms

    try:
        profile = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except ImageCms.PyCMSError as error:
        raise ValueError(f"its ICC profile is invalid: {error}") from error


def _is_lossless_webp(image: ImageFile) -> bool:
    """Return whether the first bitstream chunk after the 12-byte RIFF header is VP8L."""
    file = image.fp
    assert file
    file.seek(12)
    while (header := file.read(8)) and not header.startswith((b"VP8 ", b"VP8L")):
        size = int.from_bytes(header[4:], "little")
        file.seek(size + size % 2, io.SEEK_CUR)
    return header.startswith(b"VP8L")
