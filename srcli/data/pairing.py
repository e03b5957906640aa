"""Real pairs: matches a user's low-resolution images with high-resolution ones, by extent or by name."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from rasterio import warp

from srcli.data.chips import Chip, format_chip_name, index_images, map_skipping_errors
from srcli.data.lr_source import LrSource
from srcli.data.name_matching import LR_PATTERN, match_names
from srcli.data.warping import compute_pixel_ratio
from srcli.errors import Parameter, SrcliError, UsageError, prefix_errors
from srcli.progress import Record, Reporter
from srcli.raster.data import Array
from srcli.raster.factory import open_raster
from srcli.raster.metadata import RasterMetadata
from srcli.raster.readers.base import ReadOptions
from srcli.raster.windows import Window

REAL_PAIRS = "given"
"""The degradation name that results and model cards give for real pairs."""
MIN_LR_SIZE = 6
MAX_UNSPLIT_SIZE = 4096
"""A non-georeferenced pair up to this many high-resolution pixels high and wide is one chip."""
MIN_RESOLUTION_RATIO = 0.8
"""The lowest resolution of a high-resolution raster, relative to the reference grid's."""
MAX_HR_DOWNSAMPLING = 8
"""The largest factor by which a high-resolution raster is downsampled onto the reference grid."""


@dataclass(frozen=True)
class ImageHeader:
    """The name, path and stored metadata of an image."""

    name: str
    path: Path
    metadata: RasterMetadata

    @property
    def is_georeferenced(self) -> bool:
        """Whether the image has both a CRS and an affine transform."""
        return bool(self.metadata.crs and self.metadata.transform)


@dataclass(frozen=True)
class _ImagePair:
    name: str
    hr: ImageHeader
    lr: ImageHeader
    match_by_extent: bool
    resolution_ratio: float


@dataclass(frozen=True)
class PairMatcher:
    """Matches high-resolution images with `lr_images`, and splits the pairs into chips."""

    lr_images: dict[str, Path]
    scale: int | None
    """The downsampling factor of `lr_images`; None infers the most common one."""
    align: bool
    reporter: Reporter

    def list_chips(
        self, images: dict[str, Path], all_images: dict[str, Path], chip_size: int, read_options: ReadOptions
    ) -> list[Chip]:
        """List the chips of real pairs. A chip whose two images do not correlate is reported and skipped.

        Args:
            images: The high-resolution images to split, by name.
            all_images: A superset of `images`, within which names must match unambiguously.
            chip_size: The maximum height and width of a chip, in high-resolution pixels.
            read_options: How to read both images of a pair.

        Returns:
            The chips, each with its `lr_source`.

        Raises:
            UsageError: `lr_images` has several scales and `scale` is None.
            SrcliError: No image has a match.
        """
        pairs = list(self._match_images(images, all_images, read_options))
        ratio_counts = Counter(round(pair.resolution_ratio) for pair in pairs)
        scale = self.scale or max(ratio_counts, key=ratio_counts.__getitem__, default=0)
        self.reporter.start_task("Matching pairs", len(pairs), "")

        def list_pair_chips(pair: _ImagePair) -> list[Chip]:
            self.reporter.advance()
            with prefix_errors(f"{pair.hr.path} does not match {pair.lr.path}"):
                return self._split_pair(pair, scale, chip_size, read_options)

        chip_lists = map_skipping_errors(list_pair_chips, pairs, self.reporter.report_skipped)
        if not (chips := [chip for pair_chips in chip_lists for chip in pair_chips]):
            raise SrcliError(
                "no image has a match in ",
                Parameter("coarse"),
                "; georeferenced rasters match by extent, and others by name",
            )
        return chips

    def _match_images(
        self, images: dict[str, Path], all_images: dict[str, Path], read_options: ReadOptions
    ) -> Iterator[_ImagePair]:
        name_matches = match_names(all_images, self.lr_images, self.scale)
        scales = sorted({scale for matches in name_matches.values() for match in matches for scale in match.scales})
        if not self.scale and any(len(matches) > 1 for matches in name_matches.values()) and len(scales) > 1:
            raise UsageError(
                Parameter("coarse"),
                f" has images for x{', x'.join(map(str, scales))}; choose one with ",
                Parameter("scale"),
            )
        lr_headers = {image.path: image for image in read_headers(self.lr_images, read_options, self.reporter)}
        georeferenced = [image for image in lr_headers.values() if image.is_georeferenced]
        bounds = np.array([_get_geographic_bounds(image) for image in georeferenced]).reshape(-1, 4)
        for hr in read_headers(images, read_options, self.reporter):
            same_name = [lr_headers[match.path] for match in name_matches.get(hr.path, ()) if match.path in lr_headers]
            candidates = same_name
            if hr.is_georeferenced and all(image.is_georeferenced for image in same_name):
                west, south, east, north = _get_geographic_bounds(hr)
                is_near = (bounds[:, :2] < (east, north)).all(1) & (bounds[:, 2:] > (west, south)).all(1)
                overlapping = [image for image in compress(georeferenced, is_near) if _compute_overlap(hr, image).area]
                candidates = [image for image in overlapping if image in same_name] or overlapping
            elif len(same_name) > 1:
                candidates = []
            if not candidates:
                description = f"{len(same_name)} images" if len(same_name) > 1 else "no image"
                self.reporter.report_skipped(
                    SrcliError(f"{hr.path}: ", Parameter("coarse"), f" has {description} with its name or extent")
                )
            for image in candidates:
                name = f"{hr.name}+{image.name}" if len(candidates) > 1 else hr.name
                yield _ImagePair(name, hr, image, *_compute_resolution_ratio(hr, image))

    def _split_pair(self, pair: _ImagePair, scale: int, chip_size: int, read_options: ReadOptions) -> list[Chip]:
        hr, lr, by_extent, ratio = pair.hr, pair.lr, pair.match_by_extent, pair.resolution_ratio
        window = _compute_overlap(hr, lr) if by_extent else get_common_window(hr.metadata, lr.metadata, scale)
        if scale < 2 or (by_extent and not MIN_RESOLUTION_RATIO <= ratio / scale <= MAX_HR_DOWNSAMPLING):
            raise SrcliError(f"their pixel sizes have a ratio of {ratio:.3g}, which does not fit x{max(2, scale)}")
        step = max(4 * MIN_LR_SIZE, int(chip_size / max(scale, round(ratio))))
        is_whole = not hr.is_georeferenced and max(window.height, window.width) * scale <= MAX_UNSPLIT_SIZE
        lr_windows = [window] if is_whole or max(window.height, window.width) <= step else list(window.subdivide(step))
        hr_windows = [part.scale(scale) for part in lr_windows if min(part.height, part.width) >= MIN_LR_SIZE]
        lr_source, chips, errors = LrSource(lr.path, scale, by_extent), [], []
        with open_raster(hr.path, read_options) as hr_reader, open_raster(lr.path, read_options) as lr_reader:
            for chip_window in hr_windows:
                name = format_chip_name(pair.name, chip_window) if len(lr_windows) > 1 else pair.name
                try:
                    aligned = lr_source.fit_alignment(hr_reader, lr_reader, chip_window)
                except SrcliError as error:
                    errors.append((name, error))
                    continue
                if aligned:
                    source = aligned if self.align else lr_source
                    chips.append(Chip(hr.path, name, chip_window, len(lr.metadata.bands), read_options, source))
        if not chips:
            raise errors[0][1] if errors else SrcliError("they share too few valid pixels")
        for name, chip_error in errors:
            self.reporter.report_skipped(SrcliError(f"{name} does not match {lr.path}: ", chip_error.message))
        return chips


def separate_hr_and_lr(images: dict[str, Path], lr_sources: Sequence[Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the high-resolution `images` and the low-resolution images in `lr_sources`, each by name.

    One directory may contain the other, or they may be the same.
    """
    lr_images = {
        # Training and validation directories may contain the same names. Name matching ignores an `lr-N` directory.
        f"lr-{index}/{name}" if len(lr_sources) > 1 else name: path
        for index, source in enumerate(lr_sources)
        for name, path in index_images([source]).items()
    }
    hr_paths = {path.resolve() for path in images.values()}
    shared = {path.resolve(): name for name, path in lr_images.items() if path.resolve() in hr_paths}
    if len(shared) == len(hr_paths):
        is_same_directory = len(shared) == len(lr_images)
        shared = {path: name for path, name in shared.items() if is_same_directory and LR_PATTERN.search(name)}
        lr_images = {
            name: path for name, path in lr_images.items() if path.resolve() in shared or path.resolve() not in hr_paths
        }
    return {name: path for name, path in images.items() if path.resolve() not in shared}, lr_images


def read_headers(images: dict[str, Path], read_options: ReadOptions, reporter: Reporter) -> Iterator[ImageHeader]:
    """Read the metadata of images in parallel.

    Args:
        images: Image paths by name.
        read_options: How to open them.
        reporter: Receives the error of each unreadable image.

    Returns:
        The headers of the readable images.
    """

    def read_header(name: str) -> ImageHeader:
        with prefix_errors(images[name]), open_raster(images[name], read_options) as reader:
            return ImageHeader(name, images[name], reader.stored_metadata)

    return map_skipping_errors(read_header, images, reporter.report_skipped)


def _get_geographic_bounds(image: ImageHeader) -> Array:
    """Return (west, south, east, north) in degrees, as a prefilter for `_compute_overlap`; infinite for a local CRS."""
    georeference, extent = image.metadata.georeference, image.metadata.window
    assert georeference.crs and georeference.transform
    if not (georeference.crs.is_projected or georeference.crs.is_geographic):
        return np.array([-np.inf, -np.inf, np.inf, np.inf])
    xs, ys = georeference.transform * (np.array([0, extent.right] * 2), np.repeat([0, extent.bottom], 2))
    west, south, east, north = warp.transform_bounds(
        georeference.crs, "EPSG:4326", xs.min(), ys.min(), xs.max(), ys.max()
    )
    return np.array([west, south, east, north] if west <= east else [-180, south, 180, north])


def _compute_overlap(hr: ImageHeader, lr: ImageHeader) -> Window:
    """Return the window of `lr` that `hr` covers."""
    return hr.metadata.project_window(hr.metadata.window, lr.metadata).intersection(lr.metadata.window)


def _compute_resolution_ratio(hr: ImageHeader, lr: ImageHeader) -> tuple[bool, float]:
    """Return whether to match `hr` and `lr` by extent, and the ratio of their pixel sizes.

    Equal transforms are ignored, because downsampled copies often keep the transform of their source.
    """
    hr_metadata, lr_metadata = hr.metadata, lr.metadata
    if hr.is_georeferenced and lr.is_georeferenced and hr_metadata.transform != lr_metadata.transform:
        return True, 1 / compute_pixel_ratio(lr_metadata, hr_metadata)
    return False, hr_metadata.width / lr_metadata.width


def get_common_window(hr_metadata: RasterMetadata, lr_metadata: RasterMetadata, scale: int) -> Window:
    """Return the low-resolution window that two images with the same top-left corner both cover.

    Args:
        hr_metadata: The high-resolution image's metadata.
        lr_metadata: The low-resolution image's metadata.
        scale: The expected ratio of their sizes.

    Raises:
        SrcliError: The sizes do not have that ratio, or `scale` is less than 2.
    """
    hr, lr = hr_metadata.window, lr_metadata.window
    if scale < 2 or max(abs(hr.height - scale * lr.height), abs(hr.width - scale * lr.width)) >= scale:
        sizes = f"{hr.width} x {hr.height} and {lr.width} x {lr.height}"
        raise SrcliError(f"their sizes, {sizes}, do not fit x{max(2, scale)}")
    return Window(0, 0, min(lr.height, hr.height // scale), min(lr.width, hr.width // scale))


def summarize_alignment(chips: Sequence[Chip]) -> Record | None:
    """Return the `alignment` record, which summarizes the corrections of `chips`; None if none was aligned."""
    alignments = [chip.lr_source.alignment for chip in chips if chip.lr_source and chip.lr_source.alignment]
    if not alignments:
        return None
    lengths = [math.hypot(*alignment.shift) for alignment in alignments]
    stretches = [float(np.abs(alignment.drift).max()) for alignment in alignments if alignment.drift]
    band_count = Counter(len(alignment.gains) for alignment in alignments).most_common(1)[0][0]
    typical = [alignment for alignment in alignments if len(alignment.gains) == band_count]
    return {
        "pairs": len(alignments),
        "corrected": sum(
            any((*alignment.shift, *alignment.offsets, alignment.drift)) or set(alignment.gains) != {1}
            for alignment in alignments
        ),
        "stretched": len(stretches),
        "largest_stretch": max(stretches, default=0.0),
        "shift": np.median([alignment.shift for alignment in alignments], 0).tolist(),
        "largest_shift": max(lengths),
        "gains": np.median([alignment.gains for alignment in typical], 0).tolist(),
        "offsets": np.median([alignment.offsets for alignment in typical], 0).tolist(),
    }


def format_alignment(summary: Record) -> str:
    """Return the `summary` from `summarize_alignment` as a message."""
    if not summary["corrected"]:
        return f"The {summary['pairs']} pairs need no shift, gain or offset."
    gains, offsets = (" ".join(f"{value:.4g}" for value in summary[name]) for name in ("gains", "offsets"))
    stretch_note = ""
    # The record of a resumed run may predate this key.
    if count := summary.get("stretched"):
        stretch_note = f" In {count}, its scale or rotation was corrected by up to {summary['largest_stretch']:.2%}."
    return (
        f"The reference image was aligned in {summary['corrected']} of {summary['pairs']} pairs. "
        "Median shift: {:+.2f} high-resolution pixels down and {:+.2f} right; ".format(*summary["shift"])
        + f"largest: {summary['largest_shift']:.2f}. Median gain by band: {gains}; offset: {offsets}."
        + stretch_note
    )
