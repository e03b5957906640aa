"""Upscales low-resolution bands with a single-image model, for the detail that their guides do not explain."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from srcli.inference.band_groups import WindowSampler, group_bands
from srcli.inference.predictor import Predictor
from srcli.inference.stages import BatchContext, NetworkStage, StageWindows
from srcli.models.backends.base import Backend
from srcli.models.guided.calibration import Calibration
from srcli.models.guided.operators import ResamplingGrid, resample_from_subpixels
from srcli.models.guided.regression import apply_ramp
from srcli.models.loading import load_backend
from srcli.models.registry import find_model
from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window
from srcli.resampling import ValueRange

UNGUIDED_MODEL = "sensor-lite"
"""It costs as much as the guided network. `sensor` costs nine times as much, for 0.15 dB on real Sentinel-2."""
MIN_SCALE, MAX_SCALE = 2, 4
WEAK_GUIDE_RESIDUAL_RANGE, MAX_BLEND_WEIGHT = (0.3, 0.6), 0.5
"""Values of 1 - R squared over which the weight rises. On real B8A with RGB guides, 0.5 gains up to 0.45 dB."""
MAX_BLEND_RATIO = 2.5
"""At larger ratios, even a weak guide holds more detail than the single-image model recovers."""


def compute_unguided_weights(calibration: Calibration, ratio: float) -> list[float]:
    """Return the single-image model's weight for each guided band of `calibration`, at this pixel size `ratio`."""
    residuals = calibration.residuals[:, 0]
    if len(calibration.basis) == 1:
        # A pan band counts as weak only if it explains no band. Blending Landsat's infrared bands cost up to 0.5 dB.
        residuals = residuals.min().expand_as(residuals)
    weights = apply_ramp(residuals, *WEAK_GUIDE_RESIDUAL_RANGE) * MAX_BLEND_WEIGHT * (ratio <= MAX_BLEND_RATIO)
    return [round(weight, 1) for weight in weights.tolist()]


@dataclass(frozen=True)
class UnguidedUpscaler:
    """Runs the single-image model on a set of bands that share a native grid."""

    stage: NetworkStage

    @classmethod
    def load(cls, metadata: RasterMetadata, sampler: WindowSampler, ratio: float, like: Backend) -> Self:
        """Load the model, and group the bands for it.

        Args:
            metadata: Holds the set's bands.
            sampler: Returns windows of those bands on their native grid.
            ratio: The size of a native pixel in output pixels. The model's scale is the nearest available.
            like: The backend whose device and precision to use.

        Returns:
            The upscaler for the set.
        """
        model = find_model(UNGUIDED_MODEL, min(max(round(ratio), MIN_SCALE), MAX_SCALE))
        predictor = Predictor(model, load_backend(model, like.device, like.precision))
        value_ranges = tuple(ValueRange(*band.value_range, band.physical_zero) for band in metadata.bands)
        return cls(NetworkStage(predictor, model, group_bands(metadata, model.band_count, sampler), value_ranges))

    def upscale_bands(self, lr: Tensor, grids: dict[int, ResamplingGrid]) -> list[Tensor]:
        """Upscale some bands of a window.

        Args:
            lr: All of the set's bands (bands, [tiles,] height, width), since correlated ones share a network pass.
            grids: The calibrated grid of each requested band, by its index in `lr`.

        Returns:
            The requested bands on the high-resolution grid.
        """
        window, scale = Window(0, 0, *lr.shape[-2:]), self.stage.model.scale
        skipped_bands = frozenset(() if self.stage.grouping.regressed else range(len(lr))) - grids.keys()
        tiles = lr.view(len(lr), -1, *lr.shape[-2:]).transpose(0, 1)
        windows = [StageWindows(window, window.scale(scale))] * len(tiles)
        subpixels = self.stage(tiles, windows, BatchContext(frozenset(skipped_bands)))
        return [
            grid.apply(resample_from_subpixels, subpixels[:, band] if lr.ndim == 4 else subpixels[0, band], scale)
            for band, grid in grids.items()
        ]
