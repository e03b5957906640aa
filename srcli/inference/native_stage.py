"""Upscales bands that were upsampled before, from their native pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from torch import Tensor

from srcli.inference.composite_stages import StageChain
from srcli.inference.interpolated import InterpolatedGrid
from srcli.inference.masking import NearestIndex
from srcli.inference.stages import BatchContext, ResamplingStage, Stage, StageWindows
from srcli.inference.tiling import ScaleFactor
from srcli.raster.data import Array, RasterData
from srcli.raster.grid import ROTATION, Upsampling
from srcli.raster.lattice import MAX_SHEAR, Edges, Lattice, LatticeAxis, fit_lattice
from srcli.raster.rotation import fit_rotation
from srcli.raster.windows import Window
from srcli.resampling import CUBIC_RADIUS, sample_cubic

MAX_GLOBAL_VIOLATION = 0.1
"""A tile with more gets its own lattice instead of the scene's, as another part of a mosaic does."""
VIOLATION_WINDOW, VIOLATION_RANGE, MIN_EDGE_WEIGHT = 15, (0.35, 0.7), 4
"""Where a lattice explains the edges in a window of this size poorly, the input has detail of its own, such as text.
Across this range of `Lattice.measure_violation`, damped by this many edges, the result fades to bicubic."""


@dataclass(frozen=True)
class NativeGridStage(Stage):
    """Extracts each tile's native pixels, upscales them, and resamples the result onto the output grid.

    Attributes:
        upsampling: How the bands were upsampled.
        chain: The stages for the native pixels. Their scale is a whole number.
        fallback: Resamples the input to the output grid, where its pixels are not repeated.
        interpolated_grid: Set if the bands were interpolated instead of repeated.
    """

    upsampling: Upsampling
    chain: StageChain
    fallback: ResamplingStage
    interpolated_grid: InterpolatedGrid | None = None

    @property
    def scale_factor(self) -> ScaleFactor:
        """The ratio of the output grid to the input grid."""
        return self.fallback.scale_factor

    def get_input_window(self, target: Window, extent: Window) -> Window:
        """Return the input for `target` with the chain's halo, which is in native pixels, within `extent`."""
        rotation_margin = 1 if self.upsampling.grid else 1 + MAX_SHEAR
        halo = math.ceil((self.chain.halo + CUBIC_RADIUS) * max(self.upsampling.ratios) * rotation_margin)
        return self.scale_factor.to_input_window(target).pad(halo).intersection(extent)

    def get_batch_key(self, windows: StageWindows) -> object:
        """Return the target size in `windows`. Tiles are computed separately, so their phases may differ."""
        return windows.target.height, windows.target.width

    @override
    def __call__(self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext) -> Tensor:
        return torch.cat([self._upscale_tile(*tile, context) for tile in zip(values.split(1), windows, strict=True)])

    def _upscale_tile(self, values: Tensor, windows: StageWindows, context: BatchContext) -> Tensor:
        source, target = windows
        if grid := self.interpolated_grid:
            lattice = Lattice.from_native_grid(grid.native_grid, source.top, source.left)
            native = grid.recover_pixels(values, source, self.fallback.value_ranges)
            return self._upscale_native(native, _get_native_window(lattice, source), lattice, windows, context)
        planes = values[0].cpu().numpy()
        if self.upsampling == ROTATION:
            lattice, weights = fit_rotation(planes) or Lattice(LatticeAxis(), LatticeAxis()), None
        else:
            edges = Edges.from_pixels(RasterData(planes))
            lattice = self._find_lattice(edges, source)
            weights = _compute_fallback_weights(lattice, edges)
        native_window = _get_native_window(lattice, source)
        input_centers = lattice.locate_in_window(*(indexes + 0.5 for indexes in np.ogrid[native_window.slices]))
        rows, columns = (
            torch.from_numpy(np.floor(positions).clip(0, size - 1).astype(int)).to(values.device)
            for positions, size in zip(input_centers, values.shape[2:], strict=True)
        )
        result = self._upscale_native(values[..., rows, columns], native_window, lattice, windows, context)
        if weights is not None:
            weights = NearestIndex(target, source, self.scale_factor).resample(weights)
            result = result.lerp(self.fallback(values, [windows], context), torch.from_numpy(weights).to(result))
        return result

    def _find_lattice(self, edges: Edges, source: Window) -> Lattice:
        """A reprojection is affine only locally, so each tile is fitted unless one grid explains the whole scene."""
        grid, ratios = self.upsampling.grid, self.upsampling.ratios
        if grid:
            lattice = Lattice.from_native_grid(grid, source.top, source.left)
            if lattice.measure_violation(edges) < MAX_GLOBAL_VIOLATION:
                return lattice
            return min(lattice, fit_lattice(edges, ratios), key=lambda fit: fit.measure_violation(edges))
        return fit_lattice(edges, ratios)

    def _upscale_native(
        self, native: Tensor, native_window: Window, lattice: Lattice, windows: StageWindows, context: BatchContext
    ) -> Tensor:
        """Return the target in `windows`, from the pixels `native`, which are at `native_window` of `lattice`."""
        (source, target), scale = windows, int(self.chain.scale_factor.y)
        rows, columns = self.scale_factor.compute_input_centers(target)
        rows, columns = lattice.locate(rows[:, None] - source.top, columns[None] - source.left)
        rows, columns = (rows - native_window.top) * scale, (columns - native_window.left) * scale
        extent = native_window.relative_to(native_window)
        needed = _get_bounding_window(rows, columns).pad(CUBIC_RADIUS).intersection(extent.scale(scale))
        upscaled = self.chain(native, [StageWindows(extent, needed)], context)
        positions = (torch.from_numpy(p).to(native.device) for p in (rows - needed.top, columns - needed.left))
        return sample_cubic(upscaled, *positions)


def _get_native_window(lattice: Lattice, window: Window) -> Window:
    """Return the native pixels of `lattice` that contain the center of a pixel of `window`."""
    corners = np.array([[0.5], [window.height - 0.5]]), np.array([[0.5, window.width - 0.5]])
    return _get_bounding_window(*lattice.locate(*corners))


def _get_bounding_window(rows: Array, columns: Array) -> Window:
    top, left, bottom, right = map(math.floor, (rows.min(), columns.min(), rows.max(), columns.max()))
    return Window(top, left, bottom + 1, right + 1)


def _compute_fallback_weights(lattice: Lattice, edges: Edges) -> Array | None:
    """Return the weight of bicubic at each pixel, from the `edges` that `lattice` misses; None if all are 0."""
    violations = lattice.find_violations(edges)
    if not any(map(np.any, violations)):
        return None
    from scipy import ndimage

    def sum_locally(lines: Edges, weights: Sequence[float]) -> Array:
        vertical, horizontal = (
            weight * np.pad(part, ((0, 1), (0, 0))) for part, weight in zip(lines, weights, strict=True)
        )
        return np.asarray(ndimage.uniform_filter(vertical + horizontal.T, VIOLATION_WINDOW)) * VIOLATION_WINDOW**2

    chance_counts = sum_locally(edges, [1.0 - axis.frequency for axis in lattice])
    violation = sum_locally(violations, (1.0, 1.0)) / (chance_counts + MIN_EDGE_WEIGHT)
    weights = np.interp(violation, VIOLATION_RANGE, (0, 1))
    return weights if weights.any() else None
