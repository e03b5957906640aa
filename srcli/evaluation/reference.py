"""`srcli check --reference`: scores the pixels that `upscale` would write against a real higher-resolution image."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from scipy import ndimage

from srcli.data.warping import to_float_with_nan
from srcli.errors import Parameter, SrcliError
from srcli.evaluation.detail import DetailReference, estimate_shift
from srcli.evaluation.previews import Comparison, find_most_detailed_window, render_comparison
from srcli.evaluation.reference_matching import MAX_RESIDUAL_SHIFT, ReferenceMatcher, RegisteredWindow
from srcli.evaluation.scoring import (
    ModelResult,
    build_model_plan,
    compute_bias,
    get_series,
    upsample_lanczos_unsharp,
    upscale_windows,
)
from srcli.inference.config import InferenceConfig
from srcli.iterables import average_by_key
from srcli.models.registry import Model
from srcli.progress import Record
from srcli.raster.data import RasterData, saturate_cast
from srcli.raster.readers.base import RasterReader
from srcli.raster.windows import Window

REFERENCE = "reference"
"""The only key of a result's `gains`."""
MIN_WINDOWS, MAX_WINDOWS, MAX_BAND_WINDOWS = 2, 6, 16
PREVIEW_SIZE = 160


class ReferenceScorer:
    """Computes the detail score of models in windows of a scene, at its own resolution."""

    tolerance = 0.03

    def __init__(self, scene: RasterReader, reference: RasterReader, scale: int, inference: InferenceConfig) -> None:
        """Register the two images, and match their bands.

        Args:
            scene: The low-resolution image.
            reference: The high-resolution image.
            scale: The upscaling factor.
            inference: The guided model, device and precision.

        Raises:
            SrcliError: The images do not overlap or correlate, or `reference` has too low a resolution.
        """
        self._scene, self._scale, self._inference = scene, scale, inference
        matcher = ReferenceMatcher(scene, reference, scale)
        band_count = min(len(reader.metadata.output_metadata.bands) for reader in (scene, reference))
        self._windows = matcher.register_windows(min(MAX_WINDOWS, max(MIN_WINDOWS, MAX_BAND_WINDOWS // band_count)))
        if not (matches := matcher.match_bands(self._windows)):
            raise SrcliError("has no band that correlates with a band of ", Parameter("reference"))
        self._bands, self._reference_bands = list(matches), list(matches.values())
        names, bands = scene.metadata.get_band_names(scene.options.bands), scene.metadata.bands
        self._band_matches = {names[band]: matcher.reference_band_names[index] for band, index in matches.items()}
        # Only the matched bands are upscaled. The others remain as guides, as they do when `bands` omits them.
        self._band_order = self._bands + [band for band in range(len(bands)) if band not in matches]
        ordered = (replace(bands[band], is_guide_only=band not in matches) for band in self._band_order)
        self._metadata = replace(scene.metadata, bands=tuple(ordered))
        self._inputs = [scene.read(registered.window).select_bands(self._bands) for registered in self._windows]
        self._previews: dict[str, RasterData] = {}
        baselines = self._upscale_windows(Model.from_bicubic(scale))
        self._details = list(map(self._build_detail_reference, self._windows, baselines))
        self._previews[REFERENCE] = self._normalize_reference(baselines[0])

    @property
    def window_count(self) -> int:
        """The number of windows that are scored."""
        return len(self._windows)

    def score_model(self, model: Model) -> ModelResult:
        """Return the scores of `model`."""
        return self._score_predictions(model.label, self._upscale_windows(model))

    def score_lanczos(self, label: str) -> ModelResult:
        """Return the scores of Lanczos resampling with an unsharp mask, under the name `label`."""
        return self._score_predictions(label, [upsample_lanczos_unsharp(lr, self._scale) for lr in self._inputs])

    def summarize_registration(self) -> Record:
        """Return the band matches, the median shift in pixels of the scene, and bicubic's median correlation."""
        shifts = [window.offset + detail.shift for window, detail in zip(self._windows, self._details, strict=True)]
        return {
            "bands": self._band_matches,
            "shift": (np.median(shifts, 0) / self._scale).tolist(),
            "correlation": float(np.median([detail.correlations.diagonal() for detail in self._details])),
        }

    def render_crops(self, results: Sequence[ModelResult]) -> Comparison:
        """Return a detailed crop of the reference, and of the prediction that gave each of `results`."""
        metadata, reference = self._metadata.output_metadata, self._previews[REFERENCE]
        images = {f"{result.model}, {result.gain:+.2f} dB": self._previews[result.model].data for result in results}
        window = find_most_detailed_window(reference, PREVIEW_SIZE)
        comparison = render_comparison(
            "The reference", {REFERENCE: reference.data} | images, reference, metadata, window
        )
        return replace(comparison, note="The reference is shifted, and scaled to the scene's brightness and contrast.")

    def _upscale_windows(self, model: Model) -> list[RasterData]:
        scene, windows = self._scene, [registered.window for registered in self._windows]
        if series := get_series(scene, model):
            # A time series reads its dates in its own band order.
            plan = build_model_plan(self._inference, model, scene.metadata, scene.read, series)
            return [result.select_bands(self._bands) for result in upscale_windows(plan, windows)]
        return upscale_windows(build_model_plan(self._inference, model, self._metadata, self._read_ordered), windows)

    def _read_ordered(self, window: Window) -> RasterData:
        return self._scene.read(window).select_bands(self._band_order)

    def _build_detail_reference(self, registered: RegisteredWindow, bicubic: RasterData) -> DetailReference:
        baseline = to_float_with_nan(bicubic, list(range(len(self._bands))))
        planes = registered.planes[self._reference_bands]
        shift = estimate_shift(baseline, planes, self._scale, MAX_RESIDUAL_SHIFT + 1)
        return DetailReference(baseline, planes, self._scale, shift)

    def _score_predictions(self, label: str, predictions: list[RasterData]) -> ModelResult:
        self._previews[label] = predictions[0]
        gains, biases = [], []
        for lr, detail, prediction in zip(self._inputs, self._details, predictions, strict=True):
            band_gains = zip(self._band_matches, detail.compute_gains(prediction.data).tolist(), strict=True)
            gains += [(name, gain) for name, gain in band_gains if np.isfinite(gain)]
            for index, band in enumerate(self._bands):
                if lr.full_mask[index].any():
                    biases.append((str(band + 1), compute_bias(lr, prediction, index, self._scale)))
        if not (by_band := average_by_key(gains)):
            raise SrcliError("shares too few valid pixels with ", Parameter("reference"))
        gain = fmean(by_band.values())
        return ModelResult(label, gain, {REFERENCE: gain}, by_band, average_by_key(biases), np.nan)

    def _normalize_reference(self, bicubic: RasterData) -> RasterData:
        """Return the first window of the reference, moved onto `bicubic` and with its mean and standard deviation."""
        planes = self._windows[0].planes[self._reference_bands]
        planes = RasterData(planes, np.isfinite(planes)).fill_nearest()
        planes = ndimage.shift(planes, (0, *-self._details[0].shift), mode="nearest")
        target = bicubic.fill_nearest().astype(float)
        planes -= planes.mean((1, 2), keepdims=True)
        planes *= target.std((1, 2), keepdims=True) / planes.std((1, 2), keepdims=True).clip(min=1e-30)
        values = saturate_cast(planes + target.mean((1, 2), keepdims=True), bicubic.data.dtype)
        return RasterData(values, bicubic.valid_mask)
