"""Brings a scene's low-resolution bands to its finest grid, injecting detail from its higher-resolution bands."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srcli.inference.band_sets import LrBandSet, WindowData, group_lr_bands, stack_bands
from srcli.inference.unguided import UnguidedUpscaler, compute_unguided_weights
from srcli.models.backends.base import Backend
from srcli.models.guided.calibration import MAX_SHIFT, Calibration, calibrate_bands
from srcli.models.guided.operators import ResamplingGrid, decimate, deconvolve, replicate, upsample_cubic
from srcli.models.guided.sharpen import sharpen_bands
from srcli.raster.data import Array, RasterData
from srcli.raster.grid import NativeGrid
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.sampling import WindowReader, sample_windows
from srcli.raster.windows import Window
from srcli.resampling import ValueRange, compute_local_bounds
from srcli.runtime.threads import use_torch_threads

SAMPLE_COUNT = 9
SAMPLE_LR_PIXELS = 50
SAMPLE_SIZE_RANGE = (192, 384)
"""In high-resolution pixels. Within this range, a sample's size is SAMPLE_LR_PIXELS of the largest pixels."""
MIN_GUIDE_AREA_RATIO = 1.4
"""A band's pixel area must be at least this many times its guide's."""
THERMAL_WAVELENGTH = 3
"""In micrometers. Beyond it a band measures emitted radiation, whose edges differ from those of reflective bands."""
TILE_SIZE = 256
CPU = torch.device("cpu")

logger = logging.getLogger(__name__)


class Sharpener:
    """Calibrates once on samples of a scene, and then sharpens any window of it. It is thread-safe."""

    def __init__(
        self,
        metadata: RasterMetadata,
        read: WindowReader,
        backend: Backend | None,
        guided: bool = True,
        keeps_context_bands: bool = False,
    ) -> None:
        """Group the low-resolution bands by native grid, and calibrate each set.

        Args:
            metadata: The scene's metadata.
            read: Reads a window of the scene.
            backend: The guided network. If None, only the closed-form regression is used.
            guided: If false, all bands are interpolated and nothing is read.
            keeps_context_bands: Whether to sharpen unselected bands too, for a network pass that they share.
        """
        self._keeps_context_bands = keeps_context_bands
        self._metadata, self._backend, self._is_guided = metadata, backend, guided
        self._device_calibrations: dict[tuple[NativeGrid, torch.device], Calibration] = {}
        self.band_sets = group_lr_bands(metadata)
        if guided and self.band_sets:
            self._calibrate(read)
        self.halo = max((band_set.halo for band_set in self.band_sets), default=0)
        """The context that a tile needs, in high-resolution pixels."""
        # The lowest-resolution set guides no other, so it is needed only if it is written.
        while self.band_sets and all(metadata.bands[band].is_guide_only for band in self.band_sets[-1].bands):
            self.band_sets.pop()

    @property
    def reports(self) -> list[dict[str, Any]]:
        """One record for each band set: the `sharpened` list of the JSON output."""
        return list(map(self._build_report, self.band_sets))

    def get_alignment(self, window: Window) -> tuple[object, ...]:
        """Return everything about the position of `window` that affects sharpening: grid phases and scene edges."""
        return tuple(
            (band_set.build_grid(window), self._trim_window(window, self.halo - band_set.halo).relative_to(window))
            for band_set in self.band_sets
        )

    def sharpen_window(self, values: Tensor, valid_mask: Tensor | None, window: Window) -> Tensor:
        """Return all bands of a window, with the low-resolution ones sharpened.

        Args:
            values: All bands (C, H, W), with invalid pixels filled; or (C, tiles, H, W), of equal `get_alignment`.
            valid_mask: The valid-data mask, or None if all pixels are valid.
            window: The position of `values`. The result is inexact within `halo` of any edge that is not the scene's.
        """
        return self._sharpen_sets(WindowData(window, values.clone(), valid_mask))

    def sharpen_native(self, planes: Mapping[int, Tensor], window: Window) -> Tensor:
        """Return all bands of a window without invalid pixels, as `sharpen_window` would.

        Args:
            planes: Each band ([tiles,] H, W) on its native grid, by index. Padding at the end is ignored.
            window: The position of the result.
        """
        hr_bands = self._metadata.native_groups[None]
        values = planes[hr_bands[0]].new_zeros(len(planes), *planes[hr_bands[0]].shape)
        _assign_bands(values, hr_bands, (planes[band] for band in hr_bands))
        return self._sharpen_sets(WindowData(window, values, None, planes))

    def sharpen_tiled(self, read: WindowReader, area: Window) -> Tensor:
        """Return all bands of `area` as a CPU tensor, reading with `read` and sharpening tile by tile."""
        device = self._backend.device if self._backend else CPU
        rows: dict[int, list[Tensor]] = defaultdict(list)
        for tile in area.subdivide(TILE_SIZE):
            window = tile.pad(self.halo).intersection(self._metadata.window)
            values, mask = to_tensors(read(window))
            result = self.sharpen_window(values.to(device), None if mask is None else mask.to(device), window)
            rows[tile.top].append(result[:, *tile.relative_to(window).slices].cpu())
        return torch.cat([torch.cat(row, 2) for row in rows.values()], 1)

    # The rounding of a matrix product depends on the thread count, so tiles run in parallel instead.
    @use_torch_threads(1)
    @torch.inference_mode()
    def _sharpen_sets(self, data: WindowData) -> Tensor:
        for band_set in self.band_sets:
            self._sharpen_set(band_set, data, self._trim_window(data.window, self.halo - band_set.halo), self._backend)
        return data.values

    def _trim_window(self, window: Window, margin: int) -> Window:
        """Remove `margin` from each edge of `window` that is not an edge of the scene."""
        edges = zip(window, window.pad(-margin), self._metadata.window, strict=True)
        inner = Window(*(edge if edge == scene_edge else trimmed for edge, trimmed, scene_edge in edges))
        return inner if inner.area else window

    def _list_required_bands(self, band_set: LrBandSet, includes_context: bool = False) -> list[int]:
        """Return the bands of `band_set` to compute: of the last set, which guides no other, only the output bands."""
        is_last, bands = band_set is self.band_sets[-1] and not includes_context, self._metadata.bands
        return sorted(band for band in band_set.bands if not (is_last and bands[band].is_guide_only))

    def _sharpen_set(
        self, band_set: LrBandSet, data: WindowData, inner_window: Window, backend: Backend | None
    ) -> None:
        """Update `data` in place. Outside `inner_window`, guided bands are only deconvolved, to guide later sets."""
        values, grid = data.values, band_set.build_grid(data.window)
        lr = band_set.extract_lr(band_set.bands, data, data.window)
        planes = dict(zip(band_set.bands, lr, strict=True))
        required = self._list_required_bands(band_set, self._keeps_context_bands)
        grids = {band: grid.with_calibration(0, *band_set.get_band_shift(band)) for band in required}
        if calibration := band_set.calibration:
            if (key := (band_set.native_grid, values.device)) not in self._device_calibrations:
                self._device_calibrations[key] = calibration.to(values.device)
            sample = band_set.build_sample(band_set.guided_bands, data, inner_window)
            guided = {band: position for position, band in enumerate(band_set.guided_bands) if band in grids}
            if guided and inner_window != data.window:
                calibrated_grid = grid.with_calibration(calibration.mtf, *calibration.shift)
                _assign_bands(values, guided, calibrated_grid.apply(deconvolve, stack_bands(planes, guided)))
            results = sharpen_bands(sample, self._device_calibrations[key], backend, list(guided.values()))
            _assign_bands(values[..., *inner_window.relative_to(data.window).slices], guided, results)
        for band in grids.keys() - band_set.guided_bands:
            values[band] = grids[band].apply(upsample_cubic, planes[band])
        weights = {band: weight for band, weight in band_set.unguided_weights.items() if band in grids}
        if weights and backend and band_set.unguided_upscaler:
            band_grids = {band_set.bands.index(band): grids[band] for band in weights}
            unguided = band_set.unguided_upscaler.upscale_bands(lr, band_grids)
            for (band, weight), result in zip(weights.items(), unguided, strict=True):
                values[band].lerp_(result, weight)
        self._clamp_to_local_bounds(values, planes, grids)

    def _clamp_to_local_bounds(
        self, values: Tensor, planes: dict[int, Tensor], grids: dict[int, ResamplingGrid]
    ) -> None:
        """Clamp the bands of `values` in `grids` near the range of the 3 x 3 surrounding pixels of their `planes`."""
        for grid in dict.fromkeys(grids.values()):
            bands = [band for band in grids if grids[band] == grid]
            # One output pixel can cause the whole difference between two native ones, so the margin is their area.
            area = grid.rows.step * grid.columns.step
            described = (self._metadata.bands[band] for band in bands)
            value_ranges = [ValueRange(*band.value_range, band.physical_zero) for band in described]
            bounds = compute_local_bounds(stack_bands(planes, bands).movedim(0, -3), value_ranges, area, area)
            for band, floor, ceiling in zip(bands, *(bound.unbind(-3) for bound in bounds), strict=True):
                values[band].clamp_(grid.apply(replicate, floor), grid.apply(replicate, ceiling))

    @use_torch_threads(1)
    @torch.inference_mode()
    def _calibrate(self, read: WindowReader) -> None:
        """Select the guides of each set and calibrate it. Sharpened bands then guide lower-resolution sets."""
        bands = self._metadata.bands
        indexes = chain.from_iterable(self._metadata.native_groups.values())
        hr_bands = [i for i in indexes if _is_reflective(bands[i]) and bands[i].pixel_area < MIN_GUIDE_AREA_RATIO]
        if not hr_bands:
            return
        windows = self._read_samples(read, hr_bands)
        guides = [
            band for band in hr_bands if any(data.values[band].min() < data.values[band].max() for data in windows)
        ]
        for band_set in self.band_sets:
            band_set.guide_bands = [
                band for band in guides if bands[band].pixel_area * MIN_GUIDE_AREA_RATIO <= band_set.pixel_area
            ]
            candidates = [band for band in band_set.bands if _is_reflective(bands[band])]
            samples = (band_set.build_sample(candidates, data, data.window) for data in windows)
            if band_set.guide_bands and candidates and (calibration := calibrate_bands(list(samples))):
                positions = [position for position, is_guided in enumerate(calibration.is_guided) if is_guided]
                band_set.guided_bands = [candidates[position] for position in positions]
                band_set.calibration = calibration.select_bands(positions)
                guides = [*guides, *band_set.guided_bands]
                names, offsets = self._metadata.format_bands(band_set.guided_bands), list(band_set.offsets.values())
                logger.info(
                    "%s: MTF %g, shift %s px, band offsets %s px", names, calibration.mtf, band_set.shift, offsets
                )
            if self._backend and band_set.pixel_area >= MIN_GUIDE_AREA_RATIO:
                self._load_unguided_upscaler(band_set, candidates, windows, self._backend)
            for data in windows if band_set is not self.band_sets[-1] else ():
                self._sharpen_set(band_set, data, data.window, None)

    def _load_unguided_upscaler(
        self, band_set: LrBandSet, candidates: list[int], windows: list[WindowData], backend: Backend
    ) -> None:
        """Set the single-image model's weight for each band in `candidates`, and load the model if any is positive."""
        weights, ratio = dict.fromkeys(candidates, 1.0), math.sqrt(band_set.pixel_area)
        if band_set.calibration:
            weights |= zip(band_set.guided_bands, compute_unguided_weights(band_set.calibration, ratio), strict=True)
        band_set.unguided_weights = {band: weight for band, weight in sorted(weights.items()) if weight}

        def sample_native_windows() -> Iterator[tuple[Tensor, Array]]:
            for window, values, valid_mask, _ in windows:
                valid_mask = torch.ones_like(values, dtype=torch.bool) if valid_mask is None else valid_mask
                lr, lr_mask = (
                    band_set.build_grid(window).apply(decimate, planes[band_set.bands])
                    for planes in (values, valid_mask)
                )
                yield lr, lr_mask.numpy()

        if band_set.unguided_weights:
            names = self._metadata.format_bands(list(band_set.unguided_weights))
            logger.info("%s: single-image model with weights %s", names, list(band_set.unguided_weights.values()))
            metadata = replace(self._metadata, bands=tuple(self._metadata.bands[band] for band in band_set.bands))
            band_set.unguided_upscaler = UnguidedUpscaler.load(metadata, sample_native_windows, ratio, backend)

    def _read_samples(self, read: WindowReader, hr_bands: list[int]) -> list[WindowData]:
        def read_where_guided(window: Window) -> RasterData:
            raster = read(window)
            return raster.invalidate(~np.logical_or.reduce(raster.full_mask[hr_bands]))

        extent, max_ratio = self._metadata.window, max(max(band_set.native_grid[2:]) for band_set in self.band_sets)
        size = int(np.clip(SAMPLE_LR_PIXELS * max_ratio, *SAMPLE_SIZE_RANGE))
        # A single sample of the default size would miss most of a small scene.
        size *= 2 if min(extent.height, extent.width) < 2 * size else 1
        samples = sample_windows(read_where_guided, extent, size, SAMPLE_COUNT)
        return [WindowData(window, *to_tensors(raster)) for window, raster in samples]

    def _build_report(self, band_set: LrBandSet) -> dict[str, Any]:
        bands, ratio = self._list_required_bands(band_set), round(math.sqrt(band_set.pixel_area), 3)
        offsets = {band: offset for band, offset in band_set.offsets.items() if band in bands}
        return {
            "bands": [band + 1 for band in bands],
            "guided": [band + 1 for band in offsets],
            "guides": sorted(band + 1 for band in band_set.guide_bands) if offsets else [],
            "ratio": ratio,
            "mtf": band_set.calibration.mtf if band_set.calibration else None,
            "shift": list(band_set.shift),
            "offsets": [list(offset) for offset in offsets.values()],
            "summary": self._format_summary(band_set, bands, ratio),
        }

    def _format_summary(self, band_set: LrBandSet, bands: list[int], ratio: float) -> str:
        clauses = []
        if guided := [band for band in bands if band in band_set.guided_bands]:
            names, guides = map(self._metadata.format_bands, (guided, band_set.guide_bands))
            axes = zip(band_set.shift, (("up", "down"), ("left", "right")), strict=True)
            moves = " and ".join(f"{abs(shift):g} px {directions[shift > 0]}" for shift, directions in axes if shift)
            alignment = f", and moved {moves} to align with the guide" if moves else ""
            clauses.append(f"{names} sharpened x{ratio:g} with {guides}{alignment}")
            if misaligned := [band for band in guided if any(band_set.offsets[band])]:
                clauses.append(f"{self._metadata.format_bands(misaligned)} moved separately to align with the guide")
        by_reason = defaultdict(list)
        for band in sorted({*bands} - {*guided}):
            is_upscaled = band in band_set.unguided_weights
            action = f"upscaled x{ratio:g} without a guide" if is_upscaled else f"interpolated x{ratio:g}"
            by_reason[f"{action}, because {self._explain_fallback(band_set, band)}"].append(band)
        clauses += (f"{self._metadata.format_bands(unguided)} {reason}" for reason, unguided in by_reason.items())
        return "; ".join(clauses) + "."

    def _explain_fallback(self, band_set: LrBandSet, band: int) -> str:
        if not self._is_guided:
            return "the bicubic model uses no guides"
        if not _is_reflective(self._metadata.bands[band]):
            return "thermal detail does not follow reflective bands"
        if not band_set.guide_bands:
            return "no higher-resolution reflective band has valid, varying pixels"
        if band_set.calibration:
            return "the detail is uncorrelated with the guides or was already resampled"
        return (
            "the detail is uncorrelated with the guides, was already resampled, or is misaligned by more than "
            f"{MAX_SHIFT} of its own pixels, or the valid area is too small"
        )


def to_tensors(raster: RasterData) -> tuple[Tensor, Tensor | None]:
    """Return the filled floating-point values and the mask of `raster`, as `Sharpener.sharpen_window` takes them."""
    values = torch.from_numpy(raster.fill_nearest().astype(np.result_type(raster.data.dtype, np.float32)))
    return values, None if raster.valid_mask is None else torch.from_numpy(raster.valid_mask.copy())


def _is_reflective(band: Band) -> bool:
    return band.is_continuous and band.wavelength <= THERMAL_WAVELENGTH


def _assign_bands(planes: Tensor, bands: Iterable[int], results: Iterable[Tensor]) -> None:
    for band, result in zip(bands, results, strict=True):
        planes[band] = result
