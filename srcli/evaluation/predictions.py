"""Reads another tool's predictions, matched with the reference images by file name."""

from pathlib import Path

import numpy as np

from srcli.data.chips import LoadedChip, index_images
from srcli.data.datasets import Dataset
from srcli.data.degradations import get_divisible_window
from srcli.data.name_matching import match_names
from srcli.errors import FatalError, SrcliError, prefix_errors
from srcli.raster.data import Array, saturate_cast
from srcli.raster.factory import open_raster
from srcli.raster.readers.base import ReadOptions


class PredictionDirectory:
    """Images in any format, each named after its reference or low-resolution image, plus a suffix such as `_x3`."""

    def __init__(self, directory: Path, dataset: Dataset, scale: int) -> None:
        """Match the images in `directory`, which were upscaled by `scale`, with those of `dataset`."""
        self.label, self._scale = f"{directory}/", scale
        results, lr_images = index_images([directory]), dataset.pairing.lr_images if dataset.pairing else {}
        self._matches = match_names(dataset.images, results, scale) | match_names(lr_images, results, scale)
        self._names = {path: name for name, path in dataset.images.items()}

    def read_prediction(self, loaded: LoadedChip) -> Array:
        """Return the prediction (bands, height, width) for the chip `loaded`.

        Raises:
            FatalError: It is missing, ambiguous, or has the wrong shape or dtype. Skipping the chip would make the
                models' means incomparable.
        """
        chip = loaded.chip
        source = chip.lr_source.path if chip.lr_source else chip.path
        matches = self._matches.get(source) or self._matches.get(chip.path, [])
        if len(matches) != 1:
            description = " and ".join(str(match.path) for match in matches) or "no result"
            raise FatalError(f"{self.label} has {description} for {self._names[chip.path]}; expected exactly one")
        try:
            with prefix_errors(matches[0].path):
                return _convert_to_reference_dtype(self._read_validated(matches[0].path, source, loaded), loaded)
        except SrcliError as error:
            raise FatalError(error.message) from error

    def _read_validated(self, path: Path, source: Path, loaded: LoadedChip) -> Array:
        chip, band_count = loaded.chip, len(loaded.metadata.bands)
        with open_raster(source) as original, open_raster(path, ReadOptions(labels=False)) as reader:
            expected = original.stored_metadata.crop_and_scale(
                original.stored_metadata.window, self._scale if chip.lr_source else 1
            )
            metadata, covered = reader.metadata, get_divisible_window(expected, self._scale)
            if metadata.window not in (covered, expected.window):
                raise SrcliError(f"is {metadata.width} x {metadata.height}, not {covered.width} x {covered.height}")
            values = reader.read(chip.window.intersection(covered)).data
        if chip.read_options.bands and len(values) == len(expected.bands):
            values = values[[expected.find_band(name, "bands") for name in chip.read_options.bands]]
        if len(values) == 3 and band_count == 1:
            values = saturate_cast(values.mean(0, keepdims=True), values.dtype)
        min_band_count = 1 + max(index for index, band in enumerate(loaded.metadata.bands) if band.is_continuous)
        if not min_band_count <= len(values) <= band_count + (not metadata.bands[-1].is_continuous):
            raise SrcliError(f"has {len(values)} bands, not {band_count}")
        return values


def _convert_to_reference_dtype(values: Array, loaded: LoadedChip) -> Array:
    """Round float `values`, in the reference's units or in [0, 1], as saving them in the reference's dtype would."""
    reference, dtype = loaded.hr, loaded.metadata.dtype
    if values.dtype == dtype or dtype.kind == "f":
        return values
    if values.dtype.kind != "f":
        raise SrcliError(f"has dtype {values.dtype}; expected {dtype} or floating point")
    is_finite = np.isfinite(values)
    if is_finite.any() and np.abs(values[is_finite]).max() < 2 < reference.data[reference.full_mask].max(initial=0):
        values = values * np.iinfo(dtype).max
    # NaN is kept, because only `ReferenceImage` knows whether that pixel is scored.
    return np.where(is_finite, saturate_cast(np.where(is_finite, values, 0), dtype), np.nan)
