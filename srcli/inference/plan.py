"""Everything that is decided once for a scene, so that its tiles are consistent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from srcli.inference.chains import ChainBuilder
from srcli.inference.composite_stages import compute_stage_windows
from srcli.inference.dates import TileDates
from srcli.inference.fusion import DateFusion
from srcli.inference.masking import NearestIndex, avoid_reserved_values, restore_valid_mask
from srcli.inference.native import NativeBands, NativeReader
from srcli.inference.normalization import get_lossless_dtype
from srcli.inference.predictor import Predictor
from srcli.inference.resampled_inputs import PredictorLoader, build_routed_chain
from srcli.inference.sharpening import CPU, Sharpener, to_tensors
from srcli.inference.sharpening_stage import SharpeningStage
from srcli.inference.stages import (
    BandChunk,
    BatchContext,
    CropStage,
    Stage,
    StageWindows,
    concatenate_chunks,
)
from srcli.inference.tiling import (
    ScaleFactor,
    TileGrid,
    compute_blocks_per_axis,
    select_model_chain,
)
from srcli.progress import Record
from srcli.raster.data import Array, RasterData
from srcli.raster.metadata import RasterMetadata
from srcli.raster.sampling import WindowReader, sample_windows
from srcli.raster.windows import Window
from srcli.runtime.devices import copy_to_device, copy_to_host

SAMPLE_SIZE, SAMPLE_COUNT = 96, 9

TileData = RasterData | NativeBands


class TileResult(NamedTuple):
    """The computed bands of a tile, in the output dtype."""

    data: Array
    value_ranges: list[list[float]]
    """Each band's minimum and maximum, which usually save the host a search for reserved values."""


@dataclass(frozen=True)
class DevicePipeline:
    """The computation on the device. Tiles of different scenes can share a batch if their pipelines are equal."""

    stages: tuple[Stage, ...]
    device: torch.device
    dtype: np.dtype[Any]
    band_count: int
    """The number of output bands."""

    def __call__(
        self,
        inputs: Sequence[TileData],
        stage_windows: Sequence[Sequence[StageWindows]],
        constant_bands: frozenset[int],
        dates: Sequence[TileDates] = (),
    ) -> list[TileResult]:
        """Upload a batch, run the stages, and return the result of each tile.

        Args:
            inputs: Each tile's data, from `ScenePlan.preprocess_tile`.
            stage_windows: Each tile's windows in each stage.
            constant_bands: The output bands that skip the network.
            dates: Each tile's dates, if a stage fuses them.
        """
        values, context = self._upload_batch(inputs, constant_bands)
        context = context._replace(dates=dates)
        *earlier, (last_stage, last_windows) = zip(self.stages, zip(*stage_windows, strict=True), strict=True)
        for stage, windows in earlier:
            values = stage(values, windows, context)
        extrema: list[BandChunk] = []

        def round_chunk(chunk: BandChunk) -> BandChunk:
            bands, values = chunk
            if self.dtype.kind != "f":
                values.round_().clamp_(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
            extrema.append(BandChunk(bands, torch.stack([values.amin((2, 3)), values.amax((2, 3))], 2)))
            return chunk

        chunks = map(round_chunk, last_stage.iter_chunks(values, last_windows, context))
        # Cast on the device, which minimizes the transfer to the host.
        results = copy_to_host(concatenate_chunks(chunks, self.band_count, getattr(torch, self.dtype.name)))
        return list(map(TileResult, results, concatenate_chunks(extrema, self.band_count, values.dtype).tolist()))

    def _upload_batch(self, inputs: Sequence[Any], constant_bands: frozenset[int]) -> tuple[Tensor, BatchContext]:
        """Copy `inputs`, which all have one type, to the device, with one transfer for each grid and for the mask."""

        def upload(arrays: list[Array]) -> Tensor:
            dtype = torch.promote_types(get_lossless_dtype(arrays[0].dtype), _get_rounding_dtype(self.dtype))
            return copy_to_device(arrays, self.device).to(dtype)

        if isinstance(first := inputs[0], NativeBands):
            groups = {grid: upload([tile.arrays[grid] for tile in inputs]) for grid in first.band_groups}
            planes = {
                band: groups[grid][:, i] for grid, bands in first.band_groups.items() for i, band in enumerate(bands)
            }
            return groups[None], BatchContext(constant_bands, native_planes=planes)
        values = upload([tile.data for tile in inputs])
        valid_mask = (
            None if first.valid_mask is None else copy_to_device([tile.full_mask for tile in inputs], self.device)
        )
        return values, BatchContext(constant_bands, valid_mask)


class Tile(NamedTuple):
    """One unit of work: a window of the output, and the input that it needs."""

    plan: "ScenePlan"
    output_window: Window
    stage_windows: tuple[StageWindows, ...]
    raster: TileData
    """The input pixels in `input_window`."""
    dates: TileDates | None = None

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        """The arrays that hold the input."""
        raster = self.raster
        own = raster.arrays.values() if isinstance(raster, NativeBands) else (raster.data, raster.valid_mask)
        return *own, *(self.dates.arrays if self.dates else ())

    @property
    def input_window(self) -> Window:
        """The window on the input grid, including the halo."""
        return self.stage_windows[0].source

    @property
    def input_bytes(self) -> int:
        """The size of all input bands on the input grid, and of any dates."""
        date_bytes = sum(array.nbytes for array in self.dates.arrays if array is not None) if self.dates else 0
        return self.input_window.area * self.plan.source.bytes_per_pixel + date_bytes

    @property
    def result_bytes(self) -> int:
        """The size of the result in the output dtype."""
        return self.plan.count_result_bytes(self.output_window)

    @property
    def batch_key(self) -> tuple[object, ...]:
        """The geometry of every stage, regardless of position. Tiles in a batch must have equal keys."""
        stages = zip(self.plan.pipeline.stages, self.stage_windows, strict=True)
        return tuple((w.source.height, w.source.width, stage.get_batch_key(w)) for stage, w in stages)

    def get_input_band(self, band: int) -> Array:
        """Return the input band at index `band`, on the input grid."""
        return self.raster.upsample_band(band) if isinstance(self.raster, NativeBands) else self.raster.data[band]


class ScenePlan:
    """The stages and the tile grid of one scene, and the host-side steps before and after the device."""

    def __init__(
        self,
        metadata: RasterMetadata,
        read: WindowReader,
        scale_factor: ScaleFactor,
        predictors: Sequence[Predictor],
        device: torch.device,
        output: RasterMetadata | None = None,
        sharpener: Sharpener | None = None,
        is_constrained: bool = True,
        read_native: NativeReader | None = None,
        fusion: DateFusion | None = None,
        load_predictors: PredictorLoader | None = None,
    ) -> None:
        """Build the stages, sampling the scene if its bands must be grouped.

        Args:
            metadata: The input's metadata.
            read: Reads a window of the input.
            scale_factor: The ratio of the output grid to the input grid.
            predictors: The networks to apply in order. Cubic resampling covers the remaining factor.
            device: The device of the predictors.
            output: The whole output's metadata, if its dtype or nodata differs from the input's. If it has one band
                more than the input writes, that band gets the number of dates that each pixel used.
            sharpener: Brings low-resolution bands to the input grid before the networks.
            is_constrained: Whether to apply the local bounds and the correction of local means.
            read_native: Reads a window with each band on its native grid, for the sharpener.
            fusion: The bands that go through a multi-date model in place of the first of `predictors`.
            load_predictors: Returns the networks for any scale factor. Without it, all bands go through `predictors`
                as they are stored, even if they were resampled before.

        Raises:
            SrcliError: A model does not accept the scene's number of bands.
        """
        self.scale_factor, self.predictors, self.device = scale_factor, predictors, device
        self.chain = [predictor.model for predictor in predictors]
        self.source, self._read = metadata, read
        self.output = output or metadata.output_metadata.crop_and_scale(metadata.window, *scale_factor)
        self._band_output = replace(self.output, bands=self.output.bands[: len(metadata.output_metadata.bands)])
        self.sharpener = sharpener if sharpener and sharpener.band_sets else None
        self._read_native = read_native if self.sharpener and None in metadata.native_groups else None
        self.fusion = fusion
        builder = ChainBuilder(metadata, self._sample_bands, self.output.dtype, is_constrained, self.fusion)
        self.notices: list[str] = []
        """What the user should know about bands that are not upscaled as they are stored."""
        if load_predictors:
            chain, self.notices = build_routed_chain(builder, read, load_predictors, scale_factor)
        else:
            chain = builder.build_chain(predictors, scale_factor)
        self._computed_bands = chain.bands
        self._result_positions = _find_result_positions(metadata, chain.bands)
        stages = chain.stages
        if self.sharpener:
            stages = SharpeningStage(self.sharpener, tuple(chain.bands)), *stages
        stages = stages or (CropStage(),)
        # MPS has no float64, which 32-bit and 64-bit data needs.
        pipeline_device = CPU if device.type == "mps" else device
        self.pipeline = DevicePipeline(stages, pipeline_device, self.output.dtype, len(self._computed_bands))

    @classmethod
    def from_predictor(
        cls, predictor: Predictor, metadata: RasterMetadata, read: WindowReader, is_constrained: bool = True
    ) -> Self:
        """Return the plan for one pass of a model over all bands, ignoring their native grids.

        Args:
            predictor: The model, whose scale is the output's.
            metadata: The input's metadata.
            read: Reads a window of the input.
            is_constrained: Whether to apply the local bounds and the correction of local means.
        """
        bands = tuple(
            replace(band, native_grid=None, is_guide_only=False, source_index=None) for band in metadata.bands
        )
        factor = ScaleFactor.from_scalar(predictor.scale)
        predictors = [predictor] * len(select_model_chain([predictor.model], factor))
        metadata = replace(metadata, bands=bands)
        fusion = DateFusion.from_metadata(predictor, metadata, None) if predictor.model.takes_dates else None
        return cls(metadata, read, factor, predictors, predictor.device, is_constrained=is_constrained, fusion=fusion)

    @property
    def numerics_id(self) -> str:
        """The device type, backends and precisions, which determine the rounding of the result."""
        backends = dict.fromkeys(f"{predictor.backend.name}, {predictor.precision}" for predictor in self.predictors)
        return ", ".join([self.device.type, *backends])

    @property
    def date_reports(self) -> list[Record]:
        """Each date's subpixel shift and share of the weight (see `DateFusion.reports`); none if none is fused."""
        return self.fusion.reports if self.fusion else []

    @property
    def input_rows_per_tile(self) -> int:
        """The height of an interior tile's input window."""
        grid = self.build_tile_grid()
        return self.compute_stage_windows(grid.get_window(len(grid) // 2))[0].source.height

    def build_tile_grid(self, requested: Window | None = None) -> TileGrid:
        """Return the tiles that intersect the output window `requested`, which defaults to the whole output."""
        block_count = compute_blocks_per_axis(self.chain, self.scale_factor, self.source.output_metadata, self.output)
        return TileGrid(self.output.window, requested or self.output.window, block_count)

    def count_result_bytes(self, output_window: Window) -> int:
        """Return the size of `output_window` in the output dtype."""
        return output_window.area * self.output.bytes_per_pixel

    def compute_stage_windows(self, output_window: Window) -> tuple[StageWindows, ...]:
        """Return each stage's windows for `output_window`, by propagating the halos backward."""
        return compute_stage_windows(self.pipeline.stages, output_window, self.source.window)

    def read_tile(self, output_window: Window) -> Tile:
        """Return the tile for `output_window`, with its input."""
        windows = self.compute_stage_windows(output_window)
        native = NativeBands.read(self._read_native, self.source, windows[0].source) if self._read_native else None
        dates = self.fusion.read_dates(windows[bool(self.sharpener)].source) if self.fusion else None
        return Tile(self, output_window, windows, native or self._read(windows[0].source), dates)

    def preprocess_tile(self, tile: Tile) -> tuple[TileData, frozenset[int]] | None:
        """Return the device input of `tile`, with nodata filled, and its constant or empty bands; None if all are."""
        if isinstance(tile.raster, NativeBands):
            native = tile.raster.planes
            constant_bands = frozenset(i for i, band in enumerate(self._computed_bands) if _is_constant(native[band]))
            return (tile.raster, constant_bands) if len(constant_bands) < len(self._computed_bands) else None
        is_empty = [False] * len(self._computed_bands)
        interior = self.scale_factor.to_input_window(tile.output_window).relative_to(tile.input_window)
        if (valid_mask := tile.raster.crop(interior).valid_mask) is not None:
            is_empty = [not valid_mask[band].any() for band in self._computed_bands]
        if all(is_empty):
            return None
        raster = tile.raster if self.sharpener else _select_bands(tile.raster, self._computed_bands)
        values = raster.fill_nearest()
        if self.sharpener and self.predictors and raster.valid_mask is not None:
            # The nearest valid pixel depends on the window, and these bands must not depend on the sharpener's halo.
            bands = self.source.native_groups.get(None, [])
            window = tile.stage_windows[0].target.relative_to(tile.input_window)
            values[bands, *window.slices] = raster.crop(window).select_bands(bands).fill_nearest()
        planes = (values[band] for band in self._computed_bands) if self.sharpener else values
        constant_bands = frozenset(i for i, plane in enumerate(planes) if is_empty[i] or _is_constant(plane))
        if len(constant_bands) == len(self._computed_bands):
            return None
        return RasterData(values, raster.valid_mask if self.sharpener else None), constant_bands

    def postprocess_tile(self, tile: Tile, result: TileResult | None) -> RasterData:
        """Return the output of `tile`: the bands in `result`, the others by nearest neighbor, and the input's mask."""
        bands = self._assemble_bands(tile, result)
        if len(bands.data) == len(self.output.bands):
            return bands
        dates = tile.dates or TileDates(tile.input_window)
        counts = NearestIndex(tile.output_window, dates.window, self.scale_factor).resample(dates.count_dates())
        counts = np.where(bands.full_mask[:1], counts.astype(self.output.dtype), bands.data[:1])
        valid_mask = None if bands.valid_mask is None else np.concatenate([bands.valid_mask, bands.valid_mask[:1]])
        return RasterData(np.concatenate([bands.data, counts]), valid_mask)

    def _assemble_bands(self, tile: Tile, result: TileResult | None) -> RasterData:
        """Return the output of `tile` without any count band."""
        output, nearest = self._band_output, NearestIndex(tile.output_window, tile.input_window, self.scale_factor)
        source = tile.raster
        positions = self._result_positions
        value_ranges = {band: result.value_ranges[position] for band, position in positions.items()} if result else {}
        if result and list(positions.values()) == list(range(len(output.bands))):
            values = result.data[: len(output.bands)]
        else:
            values = np.empty((len(output.bands), tile.output_window.height, tile.output_window.width), output.dtype)
            for band in range(len(values)):
                values[band] = (
                    result.data[positions[band]]
                    if result and band in positions
                    else nearest.resample(tile.get_input_band(band))
                )
        if isinstance(source, NativeBands):
            avoid_reserved_values(dict(enumerate(values)), tile.get_input_band, output, nearest, value_ranges)
            return RasterData(values)
        source = _select_bands(source, list(range(len(output.bands))))
        return restore_valid_mask(values, source, output, nearest, value_ranges)

    def _sample_bands(self, bands: list[int]) -> Iterator[tuple[Tensor, Array]]:
        """Yield windows in which `bands` vary, as the first network receives them, with their masks."""
        read = self._read
        samples = sample_windows(lambda w: read(w).select_bands(bands), self.source.window, SAMPLE_SIZE, SAMPLE_COUNT)
        for window, raster in samples:
            if self.sharpener and any(self.source.bands[band].native_grid for band in bands):
                yield self.sharpener.sharpen_window(*to_tensors(read(window)), window)[bands], raster.full_mask
            else:
                yield to_tensors(raster)[0], raster.full_mask


def _find_result_positions(metadata: RasterMetadata, computed_bands: list[int]) -> dict[int, int]:
    """Map each computed output band to its position in `computed_bands`. A band that is requested twice has one."""
    keys = [index if band.source_index is None else ~band.source_index for index, band in enumerate(metadata.bands)]
    positions = {keys[band]: position for position, band in enumerate(computed_bands)}
    output_keys = keys[: len(metadata.output_metadata.bands)]
    return {index: positions[key] for index, key in enumerate(output_keys) if key in positions}


def _select_bands(raster: RasterData, bands: list[int]) -> RasterData:
    return raster if bands == list(range(len(raster.data))) else raster.select_bands(bands)


def _is_constant(band: Array) -> bool:
    """The first row is tested first, which usually decides."""
    return not ((band[0] != band[0, 0]).any() or (band != band[0, 0]).any())


def _get_rounding_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Return a floating-point type that represents the minimum and maximum of `dtype` exactly."""
    return torch.float32 if dtype == np.float32 else get_lossless_dtype(dtype)
