"""Finds the bands of an optical satellite product, which one date's pass of the multi-date model upscales best.

A single-image model must infer the blur and the aliasing from the pixels, and so corrects only part of them. Where
the detector grid is evident, both are known.
"""

import numpy as np

from srcli.inference.decimation import measure_roughness
from srcli.inference.plan import SAMPLE_COUNT, SAMPLE_SIZE
from srcli.inference.sharpening import to_tensors
from srcli.models.multi_date.detector_grids import estimate_detector_grids
from srcli.raster.metadata import MAX_INDEPENDENT_BANDS, RasterMetadata
from srcli.raster.sampling import WindowReader, sample_windows

ROUGHNESS_RANGE = (0.15, 0.5)
"""See `measure_roughness`. The optical bands of Sentinel-2 and Landsat 8 have 0.17 to 0.39. Interpolated and thermal
bands have up to 0.1, and the noise of a cirrus band has from 0.6."""


def find_orthorectified_bands(metadata: RasterMetadata, read: WindowReader) -> list[int]:
    """Return the highest-resolution bands of `metadata` that are optical, if samples from `read` show their grid.

    The result is empty unless one of them is written. It is also empty for data that a reprojection can give such a
    grid although it has no optical blur: 8-bit images, which are usually sharpened, and a lone band of elevations.
    """
    finest = metadata.native_groups.get(None, [])
    bands = [index for index in metadata.source_indexes if index in finest and not metadata.bands[index].upsampling]
    min_band_count = 1 if metadata.dtype == np.uint16 else 2
    if metadata.dtype.itemsize == 1 or not min_band_count <= len(bands) <= MAX_INDEPENDENT_BANDS:
        return []
    # These are the windows that the plan samples too, so a slow source decodes no further blocks.
    windows = sample_windows(lambda w: read(w).select_bands(bands), metadata.window, SAMPLE_SIZE, SAMPLE_COUNT)
    samples = [(to_tensors(raster)[0], raster.full_mask) for _, raster in windows]
    roughness, _ = measure_roughness(samples, len(bands))
    positions = np.flatnonzero((roughness > ROUGHNESS_RANGE[0]) & (roughness < ROUGHNESS_RANGE[1])).tolist()
    bands = [bands[position] for position in positions]
    if len(bands) < min_band_count or all(metadata.bands[index].is_guide_only for index in bands):
        return []
    detected_count = 0
    for values, valid_mask in samples:
        images = values[None, positions].float()
        mask = images.new_tensor(valid_mask[positions].all(0))[None, None]
        detected_count += int(estimate_detector_grids(images, mask).is_detected)
    return bands if 2 * detected_count >= len(samples) else []
