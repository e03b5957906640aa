"""Guided sharpening of one window. Planes are in the file's units."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, groupby
from operator import add

from torch import Tensor
from torch.nn import functional as F

from srcli.models.backends.base import Backend
from srcli.models.guided.calibration import Calibration, CalibrationSample
from srcli.models.guided.features import NetworkInput, build_network_input
from srcli.models.guided.network import CORRECTION_CHANNELS
from srcli.models.guided.operators import (
    ResamplingGrid,
    blur_lr,
    downsample,
    resample_from_subpixels,
    upsample_cubic,
    upsample_linear,
)
from srcli.models.guided.regression import GuideDetail, combine_planes, fit_regression

GPU_CHUNK_PIXELS = 2_400_000
"""HR pixels times bands that are processed at once, per tile. Each needs a few hundred bytes of intermediates."""
GUIDED_HALO = 8
"""In LR pixels. More distant pixels have a negligible effect on the result."""
BACK_PROJECTION_WEIGHT = 0.9
"""The fraction of the error in the LR pixels that is added back. On four sensors with a pan band, it is the least that
keeps consistency better than MTF-GLP's, and it lowers the correlation with the pan band by about 0.015."""
MAX_INVALID_WEIGHT = 0.02
"""An LR pixel is unusable once invalid guide pixels have this much weight in its neighborhood."""


def sharpen_bands(
    sample: CalibrationSample, calibration: Calibration, backend: Backend | None, bands: Sequence[int]
) -> Iterator[Tensor]:
    """Sharpen LR bands and register them to their guides.

    Args:
        sample: A group's bands and guides in one window, or in several tiles on a second axis that share `sample.grid`.
        calibration: The calibration of those bands.
        backend: Runs the network. If None, the result is the closed-form estimate.
        bands: The indexes of the bands to sharpen, in ascending order.

    Yields:
        Each of `bands` on the HR grid, without limits on overshoot.
    """
    normalized = calibration.band_normalization.normalize(sample.lr)
    components = calibration.compute_components(sample.grid, sample.guides)
    tile_count, tile_area = components.shape[1:-2].numel(), components.shape[-2:].numel()
    chunk_size = 1 if components.is_cpu else max(1, GPU_CHUNK_PIXELS // tile_area)
    for band_offset, group in groupby(bands, calibration.offsets.__getitem__):
        grid = sample.grid.with_calibration(calibration.mtf, *map(add, calibration.shift, band_offset))
        guide_detail = GuideDetail.from_guides(grid, components, sample.usable_mask)
        for indexes in _iter_slices(group, chunk_size):
            lr, chunk = normalized[indexes].flatten(0, -3), calibration.select_bands(indexes)
            per_tile = chunk.repeat_bands(tile_count)
            if backend:
                sibling_prediction = combine_planes(chunk.sibling_coefficients, normalized).flatten(0, -3)
                network_input = build_network_input(grid, lr, sibling_prediction, guide_detail, chunk)
                result = _apply_network(backend, grid, network_input, lr)
            else:
                guides = guide_detail.match_sharpness(chunk.sharpness)
                result = fit_regression(grid, lr, guides, per_tile.coefficients).estimate
            offset, scale = per_tile.band_normalization
            yield from result.to(sample.lr).mul_(scale).add_(offset).view(-1, *components.shape[1:])


def _iter_slices(indexes: Iterable[int], max_length: int) -> Iterator[slice]:
    """Split ascending `indexes` into runs of consecutive values. Indexing by a list would copy it to the device."""
    for _, run in groupby(enumerate(indexes), lambda item: item[1] - item[0]):
        for chunk in batched((index for _, index in run), max_length):
            yield slice(chunk[0], chunk[-1] + 1)


def compute_usable_mask(grid: ResamplingGrid, valid_guides: Tensor) -> Tensor:
    """Return 1 at the LR pixels of `grid` whose detail depends only on pixels in all `valid_guides`, else 0."""
    invalid_weight = grid.apply(blur_lr, grid.apply(downsample, (~valid_guides.all(0)).float()), 0.5)
    return (invalid_weight < MAX_INVALID_WEIGHT).float()


def _apply_network(backend: Backend, grid: ResamplingGrid, network_input: NetworkInput, lr: Tensor) -> Tensor:
    """Return the estimate with the network's corrections and gains, moved toward consistency with `lr`."""
    planes, correction_scale, result, injected_details = network_input
    # Non-finite outputs become 0, since testing for them would synchronize with the device.
    output = backend(planes.to(backend.device)).to(planes.device).nan_to_num_(0, 0, 0)
    corrections, gains = output.tensor_split([CORRECTION_CHANNELS], 1)
    result += grid.apply(resample_from_subpixels, F.pixel_shuffle(corrections * correction_scale, 2)[:, 0])
    result += grid.apply(upsample_linear, gains).mul_(injected_details).sum(1)
    return result.add_(grid.apply(upsample_cubic, lr - grid.apply(downsample, result)), alpha=BACK_PROJECTION_WEIGHT)
