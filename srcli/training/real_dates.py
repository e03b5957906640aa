"""Finds time series among the training images, and samples registered patches of them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice

import torch
from torch import Tensor

from srcli.data.batch_random import BatchRandom
from srcli.errors import SrcliError, prefix_errors
from srcli.inference.dates import RegisteredDates, select_clearest_dates
from srcli.jobs.combining import list_images
from srcli.models.multi_date.detector_grids import DetectorGrids, estimate_detector_grids
from srcli.raster.factory import open_raster
from srcli.raster.grid import Grid
from srcli.raster.grouping import group_stacks
from srcli.raster.paths import get_file_name
from srcli.raster.products.band_files import match_band_file
from srcli.raster.readers.base import ReadOptions
from srcli.raster.readers.time_series import TimeSeriesReader
from srcli.raster.sampling import spread_windows
from srcli.training.date_simulation import DATE_COUNT, MARGIN, DatePatches

MIN_DATES = 3
"""A patch needs the date that is shown, one to fuse, and one to hold out."""
MIN_OVERLAP = 0.8
"""Of an image's area. Neighboring tiles of a mosaic overlap by far less."""
WINDOW_SIZE, MAX_WINDOWS = 96, 128
"""The windows stay on the device, at 3.5 MB each."""
MAX_PATCH_SIZE = WINDOW_SIZE - 2 * MARGIN


def find_time_series(inputs: Sequence[str], read_options: ReadOptions) -> list[list[str]]:
    """Return the groups of at least MIN_DATES rasters in `inputs`, read by `read_options`, that cover one area."""
    images = list_images(inputs) if inputs else []
    band_files = {name for name in images if match_band_file(get_file_name(name))}
    names = [*group_stacks(sorted(band_files)), *(name for name in images if name not in band_files)]
    groups: list[tuple[Grid, list[str]]] = []
    for name in names:
        # An unreadable image is reported when its chips are listed.
        with suppress(SrcliError), closing(open_raster(name, read_options)) as reader:
            if (grid := reader.stored_metadata).crs and grid.transform:
                if members := next((members for first, members in groups if _has_same_area(first, grid)), None):
                    members.append(name)
                else:
                    groups.append((grid, [name]))
    return [members for _, members in groups if len(members) >= MIN_DATES]


def _has_same_area(first: Grid, other: Grid) -> bool:
    if first.crs != other.crs or not math.isclose(first.resolution[0], other.resolution[0], rel_tol=0.01):
        return False
    return first.project_window(first.window, other).intersection(other.window).area > MIN_OVERLAP * first.window.area


def load_date_windows(series: Sequence[list[str]], read_options: ReadOptions) -> list[list[Tensor]]:
    """Read and register evenly spaced windows of each time series.

    Args:
        series: From `find_time_series`.
        read_options: How to read each date.

    Returns:
        For each window and group of bands, the fields of `DatePatches` with DATE_COUNT dates and no batch axis.

    Raises:
        SrcliError: A date cannot be read.
    """
    windows: list[list[Tensor]] = []
    for names in series[:MAX_WINDOWS]:
        with ExitStack() as stack, prefix_errors(names[0]):
            readers = {name: stack.enter_context(closing(open_raster(name, read_options))) for name in names}
            reader = TimeSeriesReader(readers, names[0])
            windows += islice(_iter_windows(reader, MAX_WINDOWS // len(series) or 1), MAX_WINDOWS // len(series) or 1)
    return windows


def _iter_windows(reader: TimeSeriesReader, count: int) -> Iterator[list[Tensor]]:
    """Yield about `count` windows of `reader`: its first three bands together, and any others alone."""
    band_count = len(reader.fused_bands)
    groups = [[0, 1, 2]] * (band_count >= 3) + [[band] * 3 for band in range(3 * (band_count >= 3), band_count)]
    for window in spread_windows(reader.metadata.window, WINDOW_SIZE, math.isqrt(count // len(groups)) or 1):
        sources = select_clearest_dates(reader.read_dates(window), DATE_COUNT)
        if window.area < WINDOW_SIZE**2 or len(sources) < MIN_DATES:
            continue
        dates = RegisteredDates(sources, torch.from_numpy(sources[0].raster.fill_nearest()), is_composite=True).dates
        values = torch.stack([torch.from_numpy(source.raster.fill_nearest()) for source in sources])
        values, flow = values / values.abs().mean().clamp(min=1e-30) / 2, torch.cat([date.flow[0] for date in dates])
        valid_mask = torch.cat([date.valid_mask[0].all(1, keepdim=True) for date in dates]).float()
        for bands in groups:
            fields = values[:, bands], valid_mask, flow, *estimate_detector_grids(values[:, bands], valid_mask)
            yield [torch.cat([field, field.new_zeros(DATE_COUNT - len(field), *field.shape[1:])]) for field in fields]


class RealDateSampler:
    """Holds windows from `load_date_windows` on a device."""

    def __init__(self, windows: Sequence[list[Tensor]], device: torch.device) -> None:
        """Upload `windows` to `device`."""
        self._fields = [torch.stack(field).to(device) for field in zip(*windows, strict=True)]
        self._is_present = self._fields[1].mean((2, 3, 4)) > 0.3

    def sample(self, size: int, random: BatchRandom, date_count: int = DATE_COUNT) -> DatePatches:
        """Return patches of `size` pixels and `date_count` dates, in an order and an orientation from `random`."""
        windows = (random.uniform(shape=(1,)) * len(self._is_present)).long()
        priorities = random.normal(DATE_COUNT).sigmoid() + self._is_present[windows[:, 0]]
        order = priorities.argsort(1, descending=True)[:, :date_count]
        values, valid_mask, flow, phases, beats, is_detected = (field[windows, order] for field in self._fields)
        is_flipped, is_transposed = random.uniform(shape=(2, 1)) < 0.5, random.uniform(shape=(1, 1)) < 0.5
        positions = torch.arange(size, device=random.device)
        first = (random.uniform(shape=(2, 1)) * (WINDOW_SIZE - size + 1)).long()
        columns, rows = (first + torch.where(is_flipped, positions.flip(0), positions)).unbind(1)
        pixels = rows[:, :, None] * WINDOW_SIZE + columns[:, None]
        pixels = torch.where(is_transposed, pixels.mT, pixels).flatten(1)[:, None]

        def crop(planes: Tensor) -> Tensor:
            flat = planes.reshape(len(planes), -1, WINDOW_SIZE**2)
            return flat.gather(2, pixels.expand(-1, flat.shape[1], -1)).view(*planes.shape[:-2], size, size)

        def swap_axes(vectors: Tensor, *dims: int) -> Tensor:
            return torch.where(is_transposed.view(-1, *[1] * (vectors.ndim - 1)), vectors.flip(dims), vectors)

        # A flip negates the flow and the phase along its axis, and so each phase's gradient across its own axis.
        signs = 1 - 2 * is_flipped[:, None].float()
        flow = swap_axes(crop(flow - flow[:, :1]) * signs[..., None], 2)
        phases = swap_axes(crop(phases) * signs[:, :, None, :, :, None], 3)
        grids = DetectorGrids(phases, swap_axes(beats * signs * signs.mT, 2, 3), is_detected)
        return DatePatches(crop(values), crop(valid_mask), grids, flow)
