"""CPU kernels in fp32: Winograd convolution (Lavin and Gray, 2016) and DRDAN's attention.

Images are (N, H, W, C). Winograd convolution splits one into overlapping 8 x 8 tiles, and transforms each into a
domain where convolution is 64 independent matrix products. A 3x3 kernel then gives 6 x 6 outputs for a fifth of the
multiplications, and a 5x5 kernel 4 x 4 outputs for a sixth. Tiles pass through all three steps in small groups, so
that transformed values stay in cache.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

from srcli.runtime.jit import Kernel, get_lane_count
from srcli.runtime.tracing import (
    FLOAT,
    Buffer,
    Operand,
    Pointer,
    Value,
    Variable,
    allocate,
    exp,
    loop,
    maximum,
    minimum,
    select,
    to_value,
)

type Matrix = NDArray[np.float64]
type Transform = Callable[[Sequence[Value]], list[Value]]

POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])
"""The interpolation points, apart from infinity. More would make the fp32 rounding error too large."""
TILE_SIZE = len(POINTS) + 1
PANEL_WIDTH = 16
"""The number of output channels that a matrix product computes at once."""
GROUP_SIZE = 12
"""The number of tiles in a group. On Zen 3, 6 to 48 are within 5% of each other."""
UNROLL_COUNT = 4
ATTENTION_CHUNK_SIZE = 64

_POLYNOMIALS = [polyfromroots(np.delete(POINTS, index)) for index in range(len(POINTS))]
_TO_DOMAIN = np.array([*(np.append(polynomial, 0) for polynomial in _POLYNOMIALS), polyfromroots(POINTS)])
_BUTTERFLY = np.eye(TILE_SIZE)
"""Sums and differences for each pair of opposite points. Factoring it out halves a transform's arithmetic."""
_BUTTERFLY[1:-1, 1:-1] = np.kron(np.eye(3), [[1, 1], [1, -1]])


def build_vandermonde(term_count: int) -> Matrix:
    """Return the matrix that evaluates a polynomial of `term_count` terms at `POINTS` and at infinity."""
    return np.vstack([POINTS[:, None] ** np.arange(term_count), np.eye(term_count)[-1]])


def build_weight_transform(kernel_size: int) -> Matrix:
    """Return the matrix (64, kernel_size**2) that takes a square kernel's taps to the domain."""
    divisors = np.append([polyval(*pair) for pair in zip(POINTS, _POLYNOMIALS, strict=True)], 1)
    matrix = build_vandermonde(kernel_size) / divisors[:, None]
    return np.kron(matrix, matrix)


def _multiply_constant(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Return `matrix @ values`, skipping zeros. A sum starts from a coefficient of 1, which needs no instruction."""
    terms = (sorted(zip(row, values, strict=True), key=lambda term: term[0] != 1) for row in matrix.tolist())
    products = ([value * coefficient for coefficient, value in row if coefficient] for row in terms)
    return [sum(others, first) for first, *others in products]


def _transform_to_domain(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    return _multiply_constant(_BUTTERFLY, _multiply_constant(np.linalg.solve(_BUTTERFLY, matrix), values))


def _transform_from_domain(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    return _multiply_constant(np.linalg.solve(_BUTTERFLY, matrix).T, _multiply_constant(_BUTTERFLY, values))


def _map_channels(transform: Transform, sources: list[Pointer], targets: list[Pointer], channel_count: int) -> None:
    """Store in the pixels `targets` the result of `transform` for the pixels `sources`."""
    for channel in loop(0, channel_count, lane_count := get_lane_count()):
        results = transform([(source + channel).load(lane_count) for source in sources])
        for target, result in zip(targets, results, strict=True):
            (target + channel).store(result)


class _Tile:
    """A square of an image.

    Attributes:
        rows: The address of the first pixel of each row.
        columns: The range of columns inside the image.
    """

    def __init__(
        self, image: Buffer, index: Value, step: int, size: int, outside: Pointer, origin: Sequence[Operand] = (0, 0)
    ) -> None:
        """Locate a tile.

        Args:
            image: The image.
            index: The tile's index, in row-major order.
            step: The distance between tiles.
            size: Their side.
            outside: The address to use for rows outside the image.
            origin: The first tile's position (y, x).
        """
        _, height, width, self.channel_count = image.shape
        row_count, column_count = ((length + step - 1) // step for length in (height, width))
        top, left = index // column_count % row_count * step + origin[0], index % column_count * step + origin[1]
        self.rows = [
            select((y >= 0) & (y < height), image[index // column_count // row_count, y, left], outside)
            for y in (top + row for row in range(size))
        ]
        self.columns, self._stride = (maximum(left * -1, 0), minimum(width - left, size)), image.strides[2]

    def get_column(self, column: Value) -> list[Pointer]:
        """Return the pixels of `column`."""
        return [row + column * self._stride for row in self.rows]


def _view_tile(scratch: Buffer, image: Buffer) -> Buffer:
    """Return the start of `scratch` as a tile of `image`, with constant strides."""
    return Buffer(scratch[0], (), (scratch.shape[1], image.shape[3]))


def _load_tile(tile: _Tile, matrix: Matrix, rectifies: bool, domain: Buffer, scratch: Buffer) -> None:
    """Apply `matrix` on both axes of `tile`, after a ReLU if `rectifies`, and store the result in `domain` (64, C)."""
    size, channel_count, transform = len(tile.rows), tile.channel_count, partial(_transform_to_domain, matrix)
    zero = to_value(0.0).broadcast(get_lane_count())

    def transform_pixels(values: Sequence[Value]) -> list[Value]:
        return transform([maximum(value, 0) for value in values] if rectifies else values)

    first, end = tile.columns
    for column in loop(first, end):
        targets = [scratch[row, column] for row in range(TILE_SIZE)]
        _map_channels(transform_pixels, tile.get_column(column), targets, channel_count)
    for outside_columns in (0, minimum(first, size)), (maximum(end, 0), size):
        for column in loop(*outside_columns):
            targets = [scratch[row, column] for row in range(TILE_SIZE)]
            _map_channels(lambda _: [zero] * TILE_SIZE, [], targets, channel_count)
    for row in loop(0, TILE_SIZE):
        targets = [domain[row * TILE_SIZE] + column * domain.strides[0] for column in range(TILE_SIZE)]
        _map_channels(transform, [scratch[row, column] for column in range(size)], targets, channel_count)


def _store_tile(tile: _Tile, bias: Buffer | None, domain: Buffer, scratch: Buffer) -> None:
    """Transform `domain` (64, C) back, and store it in `tile` plus `bias`, or without one plus the tile's pixels."""
    size, channel_count = len(tile.rows), tile.channel_count
    transform = partial(_transform_from_domain, build_vandermonde(size))

    def transform_and_add(values: Sequence[Value]) -> list[Value]:
        return list(map(operator.add, transform(values[:TILE_SIZE]), cycle(values[TILE_SIZE:])))

    for row in loop(0, TILE_SIZE):
        sources = [domain[row * TILE_SIZE] + column * domain.strides[0] for column in range(TILE_SIZE)]
        _map_channels(transform, sources, [scratch[row, column] for column in range(size)], channel_count)
    for column in loop(*tile.columns):
        sources, targets = [scratch[row, column] for row in range(TILE_SIZE)], tile.get_column(column)
        _map_channels(transform_and_add, sources + ([bias[0]] if bias else targets), targets, channel_count)


def _multiply_panel(rows: list[Pointer], panel: Pointer, depth: int, targets: list[Pointer]) -> None:
    """Store in `targets` the products of `rows`, of length `depth`, and `panel` (depth, PANEL_WIDTH)."""
    sums = [Variable(to_value(0.0).broadcast(PANEL_WIDTH)) for _ in rows]
    for start in loop(0, depth, UNROLL_COUNT):
        for offset in range(UNROLL_COUNT):
            weights = (panel + start * PANEL_WIDTH + offset * PANEL_WIDTH).load(PANEL_WIDTH)
            for total, row in zip(sums, rows, strict=True):
                total.value += weights * (row + start + offset).load()
    for target, total in zip(targets, sums, strict=True):
        target.store(total.value)


@Kernel
def convolve_tiles(
    source: Buffer,
    weights: Buffer,
    bias: Buffer,
    target: Buffer,
    workspace: Buffer,
    scratch: Buffer,
    start: Value,
    stop: Value,
    top: Value,
    left: Value,
    *,
    step: int,
    rectifies: bool,
    accumulates: bool,
) -> None:
    """Convolve a range of tiles.

    Args:
        source: The input, whose channel count is a multiple of `get_lane_count()`.
        weights: (64, output channels / PANEL_WIDTH, input channels, PANEL_WIDTH), in the domain.
        bias: One value for each output channel.
        target: The output, of the same height and width.
        workspace: 65 contiguous rows, each with room for `GROUP_SIZE` pixels of either image. The products for a
            position in the domain overwrite the operands for the previous one.
        scratch: 10 contiguous rows of zeros, each with room for a row of a tile of either image. Eight hold a tile
            between its two transforms, and two stand for the rows outside `source` and `target`.
        start: The index of the first tile.
        stop: The index after the last tile.
        top: The vertical offset from an output pixel to the first input pixel that it reads.
        left: The horizontal offset.
        step: The side of an output tile.
        rectifies: Whether to apply a ReLU to the input.
        accumulates: Whether to add the values of `target` in place of `bias`.
    """
    # Twelve accumulator registers hide the latency of a fused multiply-add.
    row_count, length = 12 * get_lane_count() // PANEL_WIDTH, workspace.shape[1]
    operands = Buffer(workspace[1], (), (source.shape[3], length))
    products = Buffer(workspace[0], (), (target.shape[3], length))
    for first in loop(start, stop, GROUP_SIZE):
        count = minimum(stop - first, GROUP_SIZE)
        for index in loop(0, count):
            tile = _Tile(source, first + index, step, TILE_SIZE, scratch[TILE_SIZE], (top, left))
            _load_tile(tile, _TO_DOMAIN, rectifies, operands.get_item(index), _view_tile(scratch, source))
        for position in loop(0, TILE_SIZE**2):
            for panel in loop(0, target.shape[3] // PANEL_WIDTH):
                for index in loop(0, count, row_count):
                    rows = [operands[index, position] + row * source.shape[3] for row in range(row_count)]
                    corner = products[index, position] + panel * PANEL_WIDTH
                    targets = [corner + row * target.shape[3] for row in range(row_count)]
                    _multiply_panel(rows, weights[position, panel], source.shape[3], targets)
        for index in loop(0, count):
            tile = _Tile(target, first + index, step, step, scratch[TILE_SIZE + 1])
            _store_tile(tile, None if accumulates else bias, products.get_item(index), _view_tile(scratch, target))


@Kernel
def transform_tiles(
    source: Buffer, domain: Buffer, scratch: Buffer, start: Value, *, step: int, is_gradient: bool
) -> None:
    """Transform tiles to the domain, for the gradient of a convolution's weights.

    Args:
        source: The convolution's input, or its output's gradient.
        domain: Receives the result (tiles, 64, channels).
        scratch: As for `convolve_tiles`.
        start: The index of the first tile.
        step: The side of an output tile.
        is_gradient: Whether `source` is the output's gradient.
    """
    matrix, offset = (build_vandermonde(step), 0) if is_gradient else (_TO_DOMAIN, (step - TILE_SIZE) // 2)
    for index in loop(0, domain.shape[0]):
        tile = _Tile(source, start + index, step, matrix.shape[1], scratch[TILE_SIZE], (offset, offset))
        _load_tile(tile, matrix, False, domain.get_item(index), _view_tile(scratch, source))


@Kernel
def add_attended_features(
    x: Buffer, fused: Buffer, gains: Buffer, sum_weight: Value, max_weight: Value, bias: Value
) -> None:
    """Apply DRDAN's attention to `fused`, and add the result to `x` (equations 12 to 18).

    Args:
        x: The block's input (pixels, channels).
        fused: Its fused features, of the same shape.
        gains: The channel attention.
        sum_weight: The spatial attention's weight for a pixel's sum over channels.
        max_weight: Its weight for a pixel's maximum.
        bias: Its bias.
    """
    lane_count, channel_count, scores = get_lane_count(), x.shape[1], allocate(FLOAT, ATTENTION_CHUNK_SIZE)

    def load_features(pixel: Value, channel: Value) -> Value:
        return fused[pixel, channel].load(lane_count) * gains[channel].load(lane_count)

    # Separate loops let the processor overlap the long dependency chains of many pixels.
    for first in loop(0, x.shape[0], ATTENTION_CHUNK_SIZE):
        count = minimum(x.shape[0] - first, ATTENTION_CHUNK_SIZE)
        for index in loop(0, count):
            total, peak = (Variable(to_value(initial).broadcast(lane_count)) for initial in (0.0, -np.inf))
            for channel in loop(0, channel_count, lane_count):
                values = load_features(first + index, channel)
                total.value, peak.value = total.value + values, maximum(values, peak.value)
            score = total.value.reduce(operator.add) * sum_weight + peak.value.reduce(maximum) * max_weight + bias
            (scores + index).store(score)
        for index in loop(0, count):
            (scores + index).store(to_value(1.0) / (exp((scores + index).load() * -1.0) + 1.0) + 1.0)
        for index in loop(0, count):
            for channel in loop(0, channel_count, lane_count):
                target = x[first + index, channel]
                target.store(target.load(lane_count) + load_features(first + index, channel) * (scores + index).load())
