"""Writing of PNG, JPEG, WebP and BMP images."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, override

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin
from rasterio.enums import ColorInterp

from srcli.concurrency import map_on_all_cores
from srcli.errors import Message, Parameter, SrcliError
from srcli.raster.data import Array, RasterData, saturate_cast
from srcli.raster.exif import load_exif
from srcli.raster.image_header import SRCLI_TAG_PREFIX, build_icc_profile
from srcli.raster.metadata import RGB, RasterMetadata
from srcli.raster.paths import BMP, JPEG, PNG, WEBP, Format
from srcli.raster.sampling import WindowReader
from srcli.raster.windows import Window
from srcli.raster.writers.block_store import translate_disk_errors
from srcli.raster.writers.geotiff import CreationOptions
from srcli.raster.writers.jpeg import encode_jpeg_strip, join_jpeg_strips
from srcli.raster.writers.png import encode_png_strip, join_png_strips
from srcli.raster.writers.tiff_blocks import BLOCK_SIZE

MAX_PIXELS = 2_000_000_000
MAX_BMP_BYTES = 2**32 - 2**10
DEFAULT_QUALITY = 95
MODES = ("L", "LA", "RGB", "RGBA")
MAX_JPEG_SEGMENT_BYTES = 65_500


def check_format_supports(metadata: RasterMetadata, format: Format, is_rendered: bool = False) -> None:
    """Check that an image format can store a raster.

    Args:
        metadata: The raster's metadata.
        format: The format.
        is_rendered: Whether the raster is only for viewing, so that its alpha and its exact values may be lost.

    Raises:
        SrcliError: The raster is too large for `format`, or would lose information.
    """
    size = f"{metadata.width} x {metadata.height}"
    remedy = (
        "; write a GeoTIFF (name a .tif file in ",
        Parameter("output"),
        ", or else use ",
        Parameter("format", "tif"),
        ")",
    )
    if not is_rendered and (reason := _find_unsupported_reason(metadata, format)):
        raise SrcliError(reason, *remedy, ", or an 8-bit image for viewing with ", Parameter("render", True))
    if max(metadata.height, metadata.width) > format.max_size:
        limit = f"a {format.name} is at most {format.max_size} pixels on each side"
        raise SrcliError(f"would be {size}, and {limit}", *remedy)
    if metadata.window.area > (MAX_BMP_BYTES // 3 if format == BMP else MAX_PIXELS):
        raise SrcliError(f"would be {size}, too large for a {format.name}", *remedy)


def _find_unsupported_reason(metadata: RasterMetadata, format: Format) -> str | None:
    (color_indexes, alpha), name = _get_channel_indexes(metadata), format.name
    is_categorical = any(band.is_categorical for band in metadata.bands)
    if len(color_indexes) not in (1, 3):
        problem = f"has {len(color_indexes)} bands, and {name} stores one or three"
        return Message(problem, " (select them with ", Parameter("bands"), ")")
    allows_16bit = format == PNG or not metadata.georeference
    if metadata.dtype != np.uint8 and not (metadata.dtype == np.uint16 and allows_16bit):
        return f"has {metadata.dtype} values, which {name} cannot store"
    has_color_table = bool(metadata.bands[color_indexes[0]].color_table)
    # WebP preserves a palette's colors, but not its indexes.
    is_georeferenced_webp = format == WEBP and bool(metadata.georeference)
    if (format == JPEG and (is_categorical or has_color_table)) or (
        has_color_table and (alpha is not None or is_georeferenced_webp)
    ):
        return Message(
            f"has categorical values, which {name} would alter (if it has none, pass ", Parameter("labels", False), ")"
        )
    if metadata.georeference and (alpha is not None or metadata.has_mask) and not format.has_alpha:
        return f"has a mask, which {name} cannot store"
    return None


def _get_channel_indexes(metadata: RasterMetadata) -> tuple[list[int], int | None]:
    """Return the band indexes of the color channels, in RGB order, and that of alpha."""
    color_interps = [band.output_color_interp for band in metadata.bands]
    alpha = color_interps.index(ColorInterp.alpha) if ColorInterp.alpha in color_interps and color_interps[1:] else None
    color_indexes = [index for index in range(len(color_interps)) if index != alpha]
    if {color_interps[index] for index in color_indexes} == set(RGB):
        color_indexes.sort(key=lambda index: RGB.index(color_interps[index]))
    return color_indexes, alpha


class _CheckedFile(io.BufferedWriter):
    """Hides its descriptor. Given one, Pillow writes to it directly, and ignores a short write on a full disk."""

    @override
    def fileno(self) -> int:
        raise io.UnsupportedOperation


class ImageWriter:
    """Encodes a raster as an image. PNG and JPEG are streamed; WebP, BMP and palettes are held in memory."""

    def __init__(self, metadata: RasterMetadata, format: Format, options: CreationOptions) -> None:
        """Create a writer.

        Args:
            metadata: The image's metadata, which must pass `check_format_supports`.
            format: The file format.
            options: Creation options. Only QUALITY is used.
        """
        self._metadata, self._format, self._options = metadata, format, options
        self._color_indexes, self._alpha_index = _get_channel_indexes(metadata)
        self._is_16bit = metadata.dtype == np.uint16 and format == PNG
        self._color_table = {} if self._is_16bit else metadata.bands[self._color_indexes[0]].color_table
        self._has_alpha = (self._alpha_index is not None or metadata.has_mask) and not self._color_table
        self._channel_count = len(self._color_indexes) + (self._has_alpha and format.has_alpha)

    def write(self, path: Path, read: WindowReader) -> None:
        """Create `path` from the windows that `read` returns on any thread. Raises SrcliError on a full disk."""
        metadata, settings = self._metadata, self._get_encoder_settings()

        def map_strips[Strip](encode: Callable[[Array], Strip]) -> Iterator[Strip]:
            tops = range(0, metadata.height, BLOCK_SIZE)
            windows = (Window(top, 0, min(top + BLOCK_SIZE, metadata.height), metadata.width) for top in tops)
            strip_bytes = 4 * BLOCK_SIZE * metadata.width * metadata.bytes_per_pixel
            strips = map_on_all_cores(
                lambda window: encode(self._to_channels(read(window))), windows, lambda _: strip_bytes
            )
            return stack.enter_context(closing(strips))

        with translate_disk_errors(), _CheckedFile(io.FileIO(path, "wb")) as file, ExitStack() as stack:
            if self._format == JPEG:
                jpeg_strips = map_strips(lambda channels: encode_jpeg_strip(_to_image(channels), settings))
                file.writelines(join_jpeg_strips(jpeg_strips, metadata.height))
            elif self._format == PNG and not self._color_table:
                file.writelines(join_png_strips(map_strips(encode_png_strip), metadata, self._channel_count, settings))
            else:
                image = stack.enter_context(
                    Image.new(MODES[self._channel_count - 1], (metadata.width, metadata.height))
                )
                for index, strip in enumerate(map_strips(_to_image)):
                    image.paste(strip, (0, index * BLOCK_SIZE))
                if self._color_table:
                    self._set_palette(image)
                image.save(file, self._format.name, **settings)

    def _to_channels(self, pixels: RasterData) -> Array:
        """Return the channels to encode. If the format has no alpha, they are composited on white."""
        values, opaque = pixels.data, np.iinfo(pixels.data.dtype).max
        channels = values if self._color_indexes == list(range(len(values))) else values[self._color_indexes]
        if self._has_alpha:
            alpha = (
                pixels.full_mask.any(0) * values.dtype.type(opaque)
                if self._alpha_index is None
                else values[self._alpha_index]
            )
            if self._format.has_alpha:
                channels = np.concatenate([channels, alpha[None]])
            else:
                rows, columns = (alpha < opaque).nonzero()
                channels, weights = channels.copy(), alpha[rows, columns] / opaque
                channels[:, rows, columns] = np.rint(opaque - (opaque - channels[:, rows, columns]) * weights)
        needs_8bit = values.dtype == np.uint16 and not self._is_16bit
        return saturate_cast(channels / 257, np.dtype(np.uint8)) if needs_8bit else channels

    def _set_palette(self, image: Image.Image) -> None:
        entries = [self._color_table.get(index, (0, 0, 0, 255)) for index in range(256)]
        mode = "RGBA" if self._format.has_alpha and any(entry[3] < 255 for entry in entries) else "RGB"
        entry_count = min(256, max(*self._color_table, image.getextrema()[1]) + 1)  # type: ignore[operator]
        image.putpalette([level for entry in entries[: int(entry_count)] for level in entry[: len(mode)]], mode)

    def _get_encoder_settings(self) -> dict[str, Any]:
        metadata, format = self._metadata, self._format
        srcli_tags = {
            key: value for key, value in metadata.tags.get("", {}).items() if key.startswith(SRCLI_TAG_PREFIX)
        }
        comment = "\n".join(f"{key}={value}" for key, value in srcli_tags.items())
        icc_profile = metadata.icc_profile if format == PNG else build_icc_profile(metadata)
        embedded = {"icc_profile": icc_profile, "exif": metadata.exif, "xmp": metadata.xmp, "dpi": metadata.dpi}
        settings: dict[str, Any] = {name: value for name, value in embedded.items() if value}
        quality = int(self._options.get("QUALITY", DEFAULT_QUALITY)) if format in (JPEG, WEBP) else None
        if format == JPEG:
            too_long = [name for name in ("exif", "xmp") if len(settings.get(name, b"")) > MAX_JPEG_SEGMENT_BYTES]
            settings = {name: value for name, value in settings.items() if name not in too_long}
            return settings | {"quality": quality, "comment": comment}
        if format == WEBP:
            exif = load_exif(metadata.exif)
            exif[ExifTags.Base.ImageHistory] = comment
            is_lossless = metadata.driver == WEBP.name and metadata.is_lossless and "QUALITY" not in self._options
            is_lossless |= any(band.is_categorical for band in metadata.bands)
            # In lossless mode, "quality" is the compression effort.
            settings |= {"lossless": is_lossless, "quality": 20 if is_lossless else quality, "method": 2}
            return settings | ({"exif": exif} if comment else {})
        chunks = PngImagePlugin.PngInfo()
        for name, data in metadata.color_chunks.items():
            chunks.add(name, data)
        for key, value in srcli_tags.items():
            chunks.add_text(key, value)
        if metadata.xmp:
            chunks.add_itxt("XML:com.adobe.xmp", metadata.xmp)
        return settings | {"compress_level": 3, "pnginfo": chunks}


def _to_image(channels: Array) -> Image.Image:
    return Image.merge(MODES[len(channels) - 1], [Image.fromarray(channel) for channel in channels])
