"""Estimates of an output's size on disk."""

import zlib

import numpy as np

from srcli.raster.data import Array
from srcli.raster.metadata import RasterMetadata
from srcli.raster.paths import BMP, JPEG, WEBP, Format
from srcli.raster.readers.base import RasterReader
from srcli.raster.readers.pillow import PillowReader
from srcli.raster.sampling import spread_windows
from srcli.raster.windows import Window

SAMPLE_SIZE, SAMPLES_PER_AXIS = 64, 4
TYPICAL_COMPRESSION_RATIOS = {BMP: 1.0, JPEG: 0.15, WEBP: 0.1}
TYPICAL_LOSSLESS_RATIO = 0.5
UPSCALED_SIZE_FACTOR = 0.8
"""Upscaled pixels are smoother than their input, and compress to about this fraction of its size per pixel."""
MIN_COMPRESSION_RATIO = 0.002
MIN_ESTIMATE_FRACTION = 0.5
"""A job is refused if even this fraction of its estimated size does not fit on the disk."""


def estimate_output_bytes(reader: RasterReader, window: Window, output: RasterMetadata, format: Format) -> int:
    """Estimate the size of an output file, from the compressibility of samples where possible.

    Args:
        reader: The input.
        window: The part of the input that is upscaled.
        output: The output's metadata.
        format: The output's file format.

    Returns:
        The size in bytes.
    """
    raw_bytes = output.window.area * output.bytes_per_pixel
    is_measurable = not isinstance(reader, PillowReader) and output.dtype == reader.stored_metadata.dtype
    if format in TYPICAL_COMPRESSION_RATIOS or not is_measurable:
        return round(raw_bytes * TYPICAL_COMPRESSION_RATIOS.get(format, TYPICAL_LOSSLESS_RATIO))
    samples = spread_windows(window, SAMPLE_SIZE, SAMPLES_PER_AXIS)
    ratios = [_measure_compression_ratio(reader.read(sample).data) for sample in samples]
    return round(raw_bytes * max(MIN_COMPRESSION_RATIO, UPSCALED_SIZE_FACTOR * float(np.mean(ratios))))


def _measure_compression_ratio(values: Array) -> float:
    differences = np.diff(values.view(f"u{values.itemsize}"))
    return min(1, len(zlib.compress(differences.tobytes(), 1)) / differences.nbytes) if differences.any() else 0
