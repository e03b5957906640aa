"""Recovers the source pixels of a window that was upsampled by nearest neighbor.

Two adjacent pixels can differ only if they come from different source pixels. So along each axis the edges form a
periodic pattern, whose frequency and phase give the source grid at any ratio and under a small rotation.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from srcli.raster.data import Array, RasterData
from srcli.raster.grid import NativeGrid
from srcli.raster.windows import Window

MIN_RATIO, MAX_RATIO = 1.05, 8.3
"""Closer to 1, too few pixels repeat to give the phase. Beyond 8, a 128-pixel sample has too few source pixels."""
MAX_SHEAR = 0.2
"""The tangent of the largest rotation, 11 degrees. Adjacent UTM zones differ by at most 6."""
PEAK_COUNT = 4
"""The spectral peaks to test. A harmonic can be as strong as the fundamental."""
MAX_CANDIDATE_VIOLATION = 0.35
"""A harmonic or subharmonic of the true frequency has at least 0.5, and an unrelated frequency 1."""
FREQUENCY_TOLERANCE = 0.04
"""In cycles per pixel. Reprojecting a scene of 1 degree to geographic coordinates varies it by up to 0.02."""
TIE_TOLERANCE = 1e-5
"""In source pixels. Pillow assigns a pixel center that is exactly on a source line to either side."""
REFINEMENT_COUNT = 12


class Edges(NamedTuple):
    """Where each pixel of a window differs from the next one along an axis. That axis is the first in both arrays."""

    vertical: Array
    horizontal: Array

    @classmethod
    def from_pixels(cls, pixels: RasterData) -> Self:
        """Return the edges between valid `pixels` in any band."""
        planes = (pixels.data, pixels.data.transpose(0, 2, 1))
        edges = [(data[:, 1:] != data[:, :-1]).any(0) for data in planes]
        if pixels.valid_mask is not None:
            mask = pixels.valid_mask.all(0)
            edges = [is_edge & valid[1:] & valid[:-1] for is_edge, valid in zip(edges, (mask, mask.T), strict=True)]
        return cls(*edges)

    def crop(self, window: Window) -> Self:
        """Return the edges between the pixels of `window`."""
        top, left, bottom, right = window
        return type(self)(self.vertical[top : bottom - 1, left:right], self.horizontal[left : right - 1, top:bottom])


class LatticeAxis(NamedTuple):
    """A source coordinate as a linear function of a window's coordinates, in which pixel centers are at 0.5, 1.5..."""

    frequency: float = 1
    """Source pixels per pixel along this axis."""
    shear: float = 0
    """Source pixels per pixel along the other axis."""
    phase: float = 0
    tolerance: float = 0
    """A pixel center this close to a source line may belong to either side."""

    def locate(self, along: Array, across: Array) -> Array:
        """Return the source coordinate of the positions `along` this axis and `across` it."""
        return self.frequency * along + (self.shear * across if self.shear else 0) + self.phase

    def find_crossings(self, along: Array, across: Array) -> Array:
        """Return whether a source line lies between consecutive positions `along` (a column), at each of `across`."""
        coordinates, tolerance = self.locate(along, across), self.tolerance
        return np.asarray(np.floor(coordinates[1:] + tolerance) != np.floor(coordinates[:-1] - tolerance))

    def measure_violation(self, is_edge: Array) -> float:
        """Return the fraction of `is_edge` that crosses no source line, scaled so that unrelated edges give about 1."""
        rows, columns = np.ogrid[: is_edge.shape[0] + 1, : is_edge.shape[1]]
        violation_count = np.count_nonzero(is_edge & ~self.find_crossings(rows + 0.5, columns + 0.5))
        return float(violation_count / max(1, np.count_nonzero(is_edge) * (1 - self.frequency)))


class Lattice(NamedTuple):
    """The affine map from a window's pixels to those of its source. An axis that is not upsampled is the identity."""

    rows: LatticeAxis
    columns: LatticeAxis

    @classmethod
    def from_native_grid(cls, grid: NativeGrid, top: int, left: int) -> Self:
        """Return `grid` for the window that starts at the row `top` and the column `left`."""
        axes = (top, grid.top, grid.height), (left, grid.left, grid.width)
        return cls(*(LatticeAxis(1 / size, 0, (start - edge) / size, TIE_TOLERANCE) for start, edge, size in axes))

    def locate(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """Return the source coordinates of the window coordinates `rows` and `columns`, which must broadcast."""
        return self.rows.locate(rows, columns), self.columns.locate(columns, rows)

    def locate_in_window(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """Return the window coordinates of the source coordinates `rows` and `columns`: the inverse of `locate`."""
        (a, b, top, _), (d, c, left, _) = self
        rows, columns, determinant = rows - top, columns - left, a * d - b * c
        return (d * rows - b * columns) / determinant, (a * columns - c * rows) / determinant

    def find_violations(self, edges: Edges) -> Edges:
        """Return those of `edges` that lie inside a source pixel."""
        violations = []
        for is_edge, axis, other_axis in zip(edges, self, reversed(self), strict=True):
            along, across = (indexes + 0.5 for indexes in np.ogrid[: is_edge.shape[0] + 1, : is_edge.shape[1]])
            is_violation = is_edge & ~axis.find_crossings(along, across)
            if other_axis.shear:
                other_indexes = np.floor(other_axis.locate(across, along))
                is_violation &= other_indexes[1:] == other_indexes[:-1]
            violations.append(is_violation)
        return Edges(*violations)

    def count_chance_violations(self, edges: Edges) -> float:
        """Return how many violations `edges` would have if they were unrelated to the lattice."""
        return float(sum(np.count_nonzero(e) * (1 - axis.frequency) for e, axis in zip(edges, self, strict=True)))

    def measure_violation(self, edges: Edges) -> float:
        """Return the violations among `edges`, as a fraction of `count_chance_violations`."""
        violation_count = sum(map(np.count_nonzero, self.find_violations(edges)))
        return float(violation_count / max(1, self.count_chance_violations(edges)))


def fit_lattice(edges: Edges, ratios: tuple[float, ...] | None = None) -> Lattice:
    """Return the coarsest lattice that explains `edges`, with the identity for an axis that none explains.

    Args:
        edges: The edges of a window.
        ratios: The approximate height and width of a source pixel, if known. The best fit near them is returned.
    """
    axes = []
    for is_edge, is_cross_edge, ratio in zip(edges, reversed(edges), ratios or (0, 0), strict=True):
        if ratio:
            tolerance = min(FREQUENCY_TOLERANCE, (1 - 1 / ratio) / 2)
            peaks = _list_peaks(is_edge, 1 / ratio - tolerance, 1 / ratio + tolerance, 1) if ratio > 1 else []
        else:
            peaks = _list_peaks(is_edge, 1 / MAX_RATIO, 1 / MIN_RATIO, PEAK_COUNT)
            peaks = [axis for axis in peaks if axis.measure_violation(is_edge) < MAX_CANDIDATE_VIOLATION]
        lowest = min((axis.frequency for axis in peaks), default=1)
        peaks = [axis for axis in peaks if axis.frequency < lowest + FREQUENCY_TOLERANCE]
        if len(peaks) > 1 and abs(lowest - 0.5) < FREQUENCY_TOLERANCE:
            direction = _measure_shear_direction(is_edge, is_cross_edge.T)
            peaks = [axis for axis in peaks if axis.shear * direction >= 0] or peaks
        violations = {axis: axis.measure_violation(is_edge) for axis in peaks}
        axes.append(min(violations, key=violations.__getitem__, default=LatticeAxis(1 / (ratio or 1))))
    return _reduce_violations(Lattice(*axes), edges)


def _measure_shear_direction(is_edge: Array, is_cross_edge: Array) -> int:
    """Return a number with the sign of the shear, which at a ratio of 2 the spectrum of `is_edge` cannot show.

    Where a source line steps, a source pixel has the shape of an S or a Z. `is_cross_edge` is along the other axis.
    """
    is_pair = is_edge[:-2] & ~is_edge[1:-1] & is_edge[2:]
    is_joined = ~is_cross_edge[2:-2]
    rising, falling = is_pair[1:, :-1] & is_pair[:-1, 1:], is_pair[:-1, :-1] & is_pair[1:, 1:]
    return int(np.count_nonzero(rising & is_joined)) - int(np.count_nonzero(falling & is_joined))


def _list_peaks(is_edge: Array, low: float, high: float, count: int) -> list[LatticeAxis]:
    """Return the axes of the `count` strongest periodic patterns of `is_edge` with a frequency from `low` to `high`."""
    if not is_edge.any():
        return []
    signal, (height, width) = is_edge - np.float32(is_edge.mean()), 2 * np.array(is_edge.shape)
    spectrum = np.fft.rfft(signal, width)[:, : math.ceil(MAX_SHEAR * high * width) + 1]
    magnitudes = np.abs(np.fft.fft(spectrum, height, 0))
    frequencies, shears = np.arange(height)[:, None] / height, np.arange(spectrum.shape[1]) / width
    # A real signal's peak at (frequency, shear) has an alias at (1 - frequency, -shear).
    is_direct, is_alias = ((low <= f) & (f <= high) & (shears <= MAX_SHEAR * f) for f in (frequencies, 1 - frequencies))
    magnitudes *= is_direct | is_alias
    axes = []
    for _ in range(count):
        row, column = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
        if not magnitudes[row, column]:
            break
        magnitudes[max(0, row - 3) : row + 4, max(0, column - 3) : column + 4] = 0
        peak = _refine_peak(signal, row / height, column / width)
        axes += [peak] * is_direct[row, column].item()
        axes += [LatticeAxis(1 - peak.frequency, -peak.shear, -peak.phase)] * is_alias[row, column].item()
    return axes


def _refine_peak(signal: Array, frequency: float, shear: float) -> LatticeAxis:
    """Maximize the Fourier transform of `signal` near `frequency` and `shear`, on two successively finer grids."""
    along, across = np.arange(len(signal)) + 1, np.arange(signal.shape[1]) + 0.5
    for radius in (1 / 2, 1 / 16):
        offsets = np.linspace(-radius, radius, 17)
        frequencies, shears = frequency + offsets / len(along), shear + offsets / len(across)
        waves = np.exp(-2j * np.pi * np.outer(frequencies, along)).astype(np.complex64)
        # Unlike `@`, einsum starts no BLAS threads, which take a hundred times as long when the cores are busy.
        real, imaginary = (np.einsum("fy,yx->fx", part.copy(), signal) for part in (waves.real, waves.imag))
        transform = np.einsum("fx,xs->fs", real + 1j * imaginary, np.exp(-2j * np.pi * np.outer(across, shears)))
        row, column = np.unravel_index(np.abs(transform).argmax(), transform.shape)
        frequency, shear = float(frequencies[row]), float(shears[column])
    return LatticeAxis(frequency, shear, float(np.angle(transform[row, column]) / (2 * np.pi)))


def _reduce_violations(lattice: Lattice, edges: Edges) -> Lattice:
    """Move the source lines toward the violating edges. Near a whole ratio, aliases bias the spectral estimate."""
    history = []
    for _ in range(REFINEMENT_COUNT):
        violations = lattice.find_violations(edges)
        history.append((sum(map(np.count_nonzero, violations)), lattice))
        if not history[-1][0]:
            break
        lattice = Lattice(*map(_step_toward_edges, lattice, violations))
    return min(history)[1]


def _step_toward_edges(axis: LatticeAxis, is_violation: Array) -> LatticeAxis:
    """Return `axis` after one step of gradient descent on the distance from each violation to the nearest line."""
    if not is_violation.any():
        return axis
    sizes, positions = np.array(is_violation.shape), np.argwhere(is_violation) + np.array([1, 0.5])
    coordinates = axis.locate(*positions.T)
    offsets = np.rint(coordinates) - coordinates
    errors = offsets - offsets.clip(-axis.frequency / 2, axis.frequency / 2)
    # With coordinates from -1 to 1, this step corrects at most the whole error at a corner.
    slopes = errors @ (2 * positions / sizes - 1) / len(errors) * 2 / sizes
    phase = axis.phase + errors.mean() - slopes @ sizes / 2
    return LatticeAxis(float(axis.frequency + slopes[0]), float(axis.shear + slopes[1]), float(phase))
