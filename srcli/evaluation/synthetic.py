"""`srcli check` without a reference: degrades windows of a scene, and scores how well models restore them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from srcli.concurrency import map_in_order
from srcli.data.degradations import degrade_raster, parse_degradation
from srcli.errors import Parameter, SrcliError
from srcli.evaluation.protocol import ReferenceImage, average_scores
from srcli.evaluation.scoring import (
    ModelResult,
    compute_bias,
    select_valid_windows,
    upsample_lanczos_unsharp,
)
from srcli.inference.executor import allocate_workers, upscale_image
from srcli.inference.predictor import Predictor
from srcli.iterables import average_by_key
from srcli.models.registry import Model
from srcli.raster.data import RasterData
from srcli.raster.limits import check_processed_size
from srcli.raster.readers.base import RasterReader

PRODUCT_DEGRADATIONS = ("ortho",)
"""A georeferenced image has been resampled from its detector's grid onto a map grid."""
PHOTO_DEGRADATIONS = ("blur", "box", "bicubic", "nearest")
"""The degradation that produced any other image is unknown, so a model is scored under each of these."""
LR_WINDOW_SIZE = 64
MAX_WINDOWS, MAX_BAND_GROUP_WINDOWS = 6, 12
MIN_LR_WINDOW_SIZE = 8


class SceneSample:
    """Windows of a scene's highest-resolution bands.

    Attributes:
        bands: The indexes of those bands.
        metadata: The scene's metadata, with only those bands.
        windows: Nonconstant windows, spread over the scene.
        active_fraction: The estimated fraction of the scene that is nonconstant, and so needs a network.
    """

    def __init__(self, reader: RasterReader, scale: int) -> None:
        """Sample the scene `reader`, in windows that suit a test at `scale`.

        Raises:
            SrcliError: The scene is too small or too large, or has only categorical bands.
        """
        self.reader, self.scale = reader, scale
        check_processed_size(reader.stored_metadata.height, reader.stored_metadata.width, "check a part of it")
        full_metadata, min_size = reader.metadata, MIN_LR_WINDOW_SIZE * self.scale
        self.bands = [index for index, band in enumerate(full_metadata.bands) if band.pixel_area == 1]
        self.metadata = replace(
            full_metadata, bands=tuple(replace(full_metadata.bands[band], is_guide_only=False) for band in self.bands)
        )
        if not self.metadata.band_groups:
            raise SrcliError("has only categorical bands, which every model upscales by nearest neighbor")
        if min(full_metadata.height, full_metadata.width) < min_size:
            raise SrcliError(f"is too small to check; it must be at least {min_size} x {min_size} pixels")
        band_indexes = [self.bands[band] for group in self.metadata.band_groups for band in group]
        window_count = max(1, min(MAX_WINDOWS, MAX_BAND_GROUP_WINDOWS // len(self.metadata.band_groups)))
        self.windows, self.active_fraction = select_valid_windows(
            lambda window: reader.read(window).select_bands(band_indexes),
            full_metadata.window,
            LR_WINDOW_SIZE * self.scale,
            window_count,
        )


@dataclass(frozen=True)
class _SyntheticPair:
    degradation: str
    lr: RasterData
    reference: ReferenceImage


class SyntheticScorer:
    """Computes the PSNR gain of models on degraded windows of a scene."""

    tolerance = 0.1

    def __init__(self, sample: SceneSample, degradations: Sequence[str], device: str, precision: str) -> None:
        """Degrade the windows.

        Args:
            sample: The windows.
            degradations: The degradations to apply; if empty, the default for this kind of scene.
            device: A value of `--device`.
            precision: A value of `--precision`.

        Raises:
            SrcliError: No window has valid, nonconstant pixels.
        """
        self._sample, self._scale, self._device, self._precision = sample, sample.scale, device, precision
        defaults = PRODUCT_DEGRADATIONS if sample.metadata.transform is not None else PHOTO_DEGRADATIONS
        self._pairs = self._create_pairs(degradations or defaults)
        bicubic = zip(self._pairs, self._upscale_pairs(Model.from_bicubic(self._scale)), strict=True)
        self._bicubic_scores = [pair.reference.compute_score(result.data) for pair, result in bicubic]

    @property
    def window_count(self) -> int:
        """The number of windows that are scored."""
        return len(self._sample.windows)

    def score_model(self, model: Model) -> ModelResult:
        """Return the scores of `model`."""
        return self._score_predictions(model.label, self._upscale_pairs(model))

    def score_lanczos(self, label: str) -> ModelResult:
        """Return the scores of Lanczos resampling with an unsharp mask, under the name `label`."""
        return self._score_predictions(label, [upsample_lanczos_unsharp(pair.lr, self._scale) for pair in self._pairs])

    def _upscale_pairs(self, model: Model) -> list[RasterData]:
        predictor = Predictor.load(model, self._device, self._precision)
        with allocate_workers([predictor], len(self._pairs)) as worker_count:
            upscale = partial(upscale_image, predictor, metadata=self._sample.metadata)
            return list(map_in_order(upscale, [pair.lr for pair in self._pairs], worker_count))

    def _create_pairs(self, degradations: Sequence[str]) -> list[_SyntheticPair]:
        sample, pairs = self._sample, []
        for seed, window in enumerate(sample.windows):
            hr, metadata = sample.reader.read(window).select_bands(sample.bands), sample.metadata.crop_and_scale(window)
            for name in degradations if min(window.height, window.width) > 3 * self._scale else ():
                lr = degrade_raster(hr, metadata, self._scale, parse_degradation(name), seed)
                pairs.append(_SyntheticPair(name, lr, ReferenceImage(hr, lr, metadata, self._scale, "luma")))
        if not (pairs := [pair for pair in pairs if not pair.reference.is_empty]):
            raise SrcliError(
                "has no nonconstant window with valid pixels in every band; select fewer with ", Parameter("bands")
            )
        return pairs

    def _score_predictions(self, label: str, predictions: list[RasterData]) -> ModelResult:
        reader, bands = self._sample.reader, self._sample.bands
        scores, gains, by_band, biases = [], [], [], []
        names = reader.metadata.get_band_names(reader.options.bands)
        for pair, prediction, bicubic in zip(self._pairs, predictions, self._bicubic_scores, strict=True):
            scores.append(score := pair.reference.compute_score(prediction.data))
            gains.append((pair.degradation, score.psnr - bicubic.psnr))
            by_band += [(names[bands[key - 1]], psnr - bicubic.bands[key]) for key, psnr in score.bands.items()]
            for band in pair.reference.bands:
                biases.append((str(bands[band] + 1), compute_bias(pair.lr, prediction, band, self._scale)))
        means, sam = average_by_key(gains), average_scores(scores).sam
        return ModelResult(label, fmean(means.values()), means, average_by_key(by_band), average_by_key(biases), sam)
