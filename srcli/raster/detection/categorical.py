"""Detects categorical bands from the statistics of their edges: pairs of adjacent pixels that differ.

A categorical band consists of constant regions with arbitrary jumps between them. A continuous band, however coarsely
quantized, steps to adjacent levels. Three statistics separate them:

- density: the fraction of adjacent pairs that are edges;
- persistence: the fraction of edges whose new value continues for another pixel;
- rank jump: the mean number of levels that an edge skips, scaled so that randomly paired values give 1.

The thresholds rest on these ranges, measured on 29 aerial images of up to 256 x 256 pixels, one elevation model, one
land cover map, and synthetic regions (the argmax of 3 to 60 noise fields, blurred with a sigma of 1 to 3):

    input                              density      persistence   rank jump
    imagery quantized to 3 or 4 levels 0.02 - 0.26  0.62 - 0.86   0.00 - 0.20
    imagery, 8 or 16 levels            0.11 - 0.66  0.29 - 0.73   0.04 - 0.41
    imagery, 32 levels                 0.41 - 0.82  0.17 - 0.47   0.13 - 0.50
    imagery, 64 or 256 levels          0.51 - 0.98  0.02 - 0.30   0.12 - 0.58
    elevation, 3 to 64 levels          0.02 - 0.54  0.33 - 0.96   0.00 - 0.02
    imagery dithered to 2 levels       0.39 - 0.69  0.27 - 0.37
    binary masks of the imagery        0.01 - 0.08  0.97 - 0.99
    land cover, 15 classes             0.18         0.47          0.95
    synthetic regions                  0.11 - 0.67  0.38 - 0.95   0.97 - 1.05
"""

from dataclasses import dataclass

import numpy as np

from srcli.raster.data import Array, RasterData
from srcli.raster.detection.native_grid import detect_upsampling
from srcli.raster.sampling import RasterSample

FEW_CLASSES, MANY_CLASSES = 32, 256
"""The level counts above which stricter thresholds apply, since imagery with more levels has larger rank jumps."""
BAND_RATIOS = (2, 3, 4, 6)
"""Those of Landsat (2), Sentinel-2 (2, 3 and 6) and commercial pan bands (4). Other regular blocks may be classes."""
MAX_EDGE_COUNT = 20_000
"""More edges are subsampled."""
MIN_EDGES_PER_LEVEL = 6
"""Isolated pixels on a constant background each have their own level, and at most 4 edges."""

SHORT_RUN_PERSISTENCE, SHORT_RUN_MIN_EDGE_COUNT = 0.2, 100
"""Lower persistence along rows rules out classes. All 29 8-bit images are below it, and no categorical input."""
MAX_MASK_DENSITY, MIN_MASK_PERSISTENCE = 0.25, 0.6
"""Either makes two levels a mask. Both lie between the masks' ranges and the dithered images'."""
MAX_SPARSE_LEVEL_COUNT, MAX_SPARSE_DENSITY = 8, 0.035
"""A few wide regions are classes in any order. Imagery is denser from 4 levels up; 3 of 29 images with 3 are not."""
MAX_TERRACE_SKIP_FRACTION, MIN_TERRACE_LEVEL_COUNT = 0.02, 5
"""They are instead the terraces of a quantized surface if the levels are consecutive integers, or this many and evenly
spaced, and fewer edges skip a level. Elevation in 3 to 8 levels has 0, and 3 to 8 synthetic classes 0.3 to 0.74."""
MAX_HISTOGRAM_ROUGHNESS, ROUGHNESS_SIGMAS = 0.5, 3
"""Von Neumann's ratio of the log histogram, which resampling does not change. Class codes are arbitrary, so theirs is
1, with a standard deviation of 1 / sqrt(level count); a measurement must lie this many deviations below that too.
Resampled radar has up to 0.07, 28 aerial images up to 0.05, land cover 1.42, and synthetic classes from 0.94."""
MIN_LOG_COUNT_DEVIATION = 0.3
"""A flatter histogram is no evidence: the parcels of a regular grid are all equally frequent. Radar has
a deviation of 1.7 or more, and synthetic classes up to 0.21."""

# Each rule is (minimum rank jump, minimum persistence). A band is categorical if it exceeds both in any of its rules.
CONSECUTIVE_CODE_RULES = ((0.4, 0.6), (0.8, 0.35))
"""Imagery with persistence above 0.6 has rank jumps up to about 0.4, and no imagery reaches 0.8."""
SPARSE_CODE_RULES = ((0.35, 0.2), (-np.inf, 0.8))
"""Quantization leaves no gaps between common levels, so codes such as 11, 21, 22 and 41 need less evidence."""
MANY_LEVEL_RULES = ((0.6, 0.35),)
"""Above `FEW_CLASSES` levels. Imagery reaches 0.58 and 0.30; 60 synthetic classes have at least 0.97 and 0.38."""
SEGMENT_ID_RULES = ((0.6, 0.8),)
"""Above `MANY_CLASSES` levels, where only a segmentation into large regions is plausible."""
SPARSE_CODE_STEP, MIN_COMMON_LEVEL_FRACTION = 1.5, 0.02
"""A gap is a step this many times the smallest, between two levels that each end this fraction of the edges."""

# For colors. Measured on the same images quantized to 8, 16 and 256 colors, and on the land cover map as RGB.
MIN_COLOR_DISTANCE, MIN_COLOR_JUMP, MIN_COLOR_PERSISTENCE = 32, 0.82, 0.4
"""An edge's mean RGB distance, the same relative to random pairs, and persistence. The map has 155, 0.98 and 0.45.
The images' median jumps are 0.69, 0.62 and 0.35; 3 of the 29 pass for classes with 8 colors, and none with more."""
MIN_COLOR_MASK_PERSISTENCE, MIN_SIMILAR_COLOR_PERSISTENCE = 0.75, 0.85
"""For a mask, and for up to `FEW_CLASSES` colors at any distance. The quantized images reach 0.67."""


@dataclass(frozen=True)
class EdgeStatistics:
    """The values `before` and `after` each edge, with the edges' density and persistence."""

    before: Array
    after: Array
    density: float
    persistence: float

    @classmethod
    def from_windows(cls, windows: list[tuple[Array, Array]]) -> "EdgeStatistics | None":
        """Return the statistics along both axes of `windows`, (codes, valid mask) pairs; None if there is no edge."""
        planes = [pair for codes, mask in windows for pair in ((codes, mask), (codes.T, mask.T))]
        edge_masks = [(codes[1:-1] != codes[:-2]) & mask[1:-1] & mask[:-2] for codes, mask in planes]
        if not (edge_count := sum(map(np.count_nonzero, edge_masks))):
            return None
        edges = [(codes, is_edge) for (codes, _), is_edge in zip(planes, edge_masks, strict=True)]
        persistent_count = sum(np.count_nonzero(is_edge & (codes[2:] == codes[1:-1])) for codes, is_edge in edges)
        before = np.concatenate([codes[:-2][is_edge] for codes, is_edge in edges])
        after = np.concatenate([codes[1:-1][is_edge] for codes, is_edge in edges])
        pair_count, step = sum(np.count_nonzero(mask[1:-1]) for _, mask in planes), 1 + edge_count // MAX_EDGE_COUNT
        return cls(before[::step], after[::step], float(edge_count / pair_count), float(persistent_count / edge_count))

    @property
    def levels(self) -> Array:
        """The sorted distinct values on either side of an edge."""
        return np.union1d(self.before, self.after)

    @property
    def is_mask(self) -> bool:
        """Whether the band has two levels and is not dithered, or is a few wide regions. Neither needs a rank jump."""
        count = len(self.levels)
        is_binary_mask = count == 2 and (self.density < MAX_MASK_DENSITY or self.persistence > MIN_MASK_PERSISTENCE)
        return is_binary_mask or (count <= MAX_SPARSE_LEVEL_COUNT and self.density < MAX_SPARSE_DENSITY)

    @property
    def is_terraced(self) -> bool:
        """Whether there are three or more evenly spaced levels, and nearly all edges join adjacent ones."""
        steps = np.diff(self.levels.astype(float))
        if len(steps) < 2 or np.ptp(steps) or (steps[0] != 1 and len(self.levels) < MIN_TERRACE_LEVEL_COUNT):
            return False
        return bool((np.abs(self.before.astype(float) - self.after) > steps[0]).mean() < MAX_TERRACE_SKIP_FRACTION)

    @property
    def has_smooth_histogram(self) -> bool:
        """Whether adjacent levels are about equally frequent, as a measurement's are however noisy it is."""
        log_counts = np.log(np.unique(np.concatenate([self.before, self.after]), return_counts=True)[1])
        max_roughness = min(MAX_HISTOGRAM_ROUGHNESS, 1 - ROUGHNESS_SIGMAS / len(log_counts) ** 0.5)
        is_peaked = log_counts.std() > MIN_LOG_COUNT_DEVIATION
        return bool(is_peaked and np.square(np.diff(log_counts)).mean() < 2 * max_roughness * log_counts.var())

    def shuffle_pairs(self) -> tuple[Array, Array]:
        """Return the same values, randomly paired with different ones. The permutation is seeded."""
        first = np.concatenate([self.before, self.after])
        second = np.random.default_rng(0).permutation(first)
        differs = first != second
        return (first[differs], second[differs]) if differs.any() else (self.before, self.after)


def has_categorical_values(sample: RasterSample) -> bool:
    """Return whether the single band of `sample` is categorical."""
    if _has_short_runs(sample):
        return False
    edges = EdgeStatistics.from_windows([(pixels.data[0], pixels.full_mask[0]) for pixels in _decimate(sample)])
    if not edges or (edges.levels % 1).any() or len(edges.levels) > max(2, len(edges.before) / MIN_EDGES_PER_LEVEL):
        return False
    levels = edges.levels
    if edges.is_terraced or edges.has_smooth_histogram:
        return False
    if edges.is_mask or len(levels) == 2:
        return edges.is_mask

    def count_skipped_levels(first: Array, second: Array) -> float:
        return float(np.abs(levels.searchsorted(first) - levels.searchsorted(second)).mean()) - 1

    random_jump = max(count_skipped_levels(*edges.shuffle_pairs()), 1e-9)
    rank_jump = count_skipped_levels(edges.before, edges.after) / random_jump
    rules: tuple[tuple[float, float], ...]
    if len(levels) > FEW_CLASSES:
        rules = MANY_LEVEL_RULES if len(levels) <= MANY_CLASSES else SEGMENT_ID_RULES
    else:
        rules = SPARSE_CODE_RULES if _has_sparse_codes(levels, edges.after) else CONSECUTIVE_CODE_RULES
    return any(rank_jump > min_jump and edges.persistence > min_persistence for min_jump, min_persistence in rules)


def has_categorical_colors(sample: RasterSample, palette: Array | None = None) -> bool:
    """Return whether `sample` is categorical: three 8-bit bands, or indexes into `palette` (channels, entries)."""

    def encode_colors(data: Array) -> Array:
        return data[0] if palette is not None else (data[0].astype(np.int32) << 8 | data[1]) << 8 | data[2]

    def compute_mean_distance(first: Array, second: Array) -> float:
        a, b = (c >> np.array([[16], [8], [0]]) & 255 if palette is None else palette[:, c] for c in (first, second))
        return float(np.linalg.norm(a.astype(float) - b, axis=0).mean())

    if _has_short_runs(sample):
        return False
    edges = EdgeStatistics.from_windows([(encode_colors(p.data), p.full_mask[0]) for p in sample.windows.values()])
    if not edges or len(edges.levels) > min(MANY_CLASSES, len(edges.before) / MIN_EDGES_PER_LEVEL):
        return False
    if edges.is_mask and edges.persistence > MIN_COLOR_MASK_PERSISTENCE:
        return True
    min_distance = max(MIN_COLOR_DISTANCE, MIN_COLOR_JUMP * compute_mean_distance(*edges.shuffle_pairs()))
    if compute_mean_distance(edges.before, edges.after) > min_distance and edges.persistence > MIN_COLOR_PERSISTENCE:
        return True
    return len(edges.levels) <= FEW_CLASSES and edges.persistence > MIN_SIMILAR_COLOR_PERSISTENCE


def _has_sparse_codes(levels: Array, values: Array) -> bool:
    """Return whether `levels` has several gaps. One may be next to a fill value, and rare levels have random ones."""
    steps, counts = np.diff(levels.astype(float)), np.bincount(levels.searchsorted(values), minlength=len(levels))
    is_common = np.minimum(counts[1:], counts[:-1]) / counts.sum() > MIN_COMMON_LEVEL_FRACTION
    return bool(((steps > SPARSE_CODE_STEP * steps.min()) & is_common).sum() > 1)


def _has_short_runs(sample: RasterSample) -> bool:
    """A fast test on 16 rows of each window, which rejects nearly all imagery."""
    edge_count = persistent_count = 0
    for pixels in sample.windows.values():
        rows = pixels.data[:, :: 1 + pixels.window.height // 16]
        is_edge = (rows[..., 1:] != rows[..., :-1]).any(0) & (rows[0, :, 1:] == rows[0, :, 1:])  # Excludes NaN.
        edge_count += int(is_edge[:, :-1].sum())
        persistent_count += int((is_edge[:, :-1] & ~is_edge[:, 1:]).sum())
    return edge_count > SHORT_RUN_MIN_EDGE_COUNT and persistent_count / edge_count < SHORT_RUN_PERSISTENCE


def _decimate(sample: RasterSample) -> list[RasterData]:
    """Return the windows at their native resolution, since repeated pixels would look like constant regions."""
    upsampling = detect_upsampling(sample, [])
    step = int(upsampling.ratios[0]) if upsampling and upsampling.ratios in [(r, r) for r in BAND_RATIOS] else 1
    return [RasterData(p.data[:, ::step, ::step], p.full_mask[:, ::step, ::step]) for p in sample.windows.values()]
