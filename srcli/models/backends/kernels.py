"""Triton kernels for DRDAN.

The tiles of a batch lie side by side in one zero-padded fp16 buffer of (row, column, channel), `MARGIN` columns apart.
Every kernel takes the tiles' `height` and `width`, and the buffer's `pitch` in pixels. They are run-time values, so a
new size needs no compilation. No sum depends on a tile's index in the batch, so its output does not either.
"""

import triton
import triton.language as tl

MARGIN = tl.constexpr(2)
RUNTIME_SIZES = ["height", "width", "pitch", "tile_count", "row_count", "program_count"]


@triton.jit
def _compute_pixel_offset(tile: tl.tensor, y: tl.tensor, x: tl.tensor, width: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """Return the buffer offset, in pixels, of (`y`, `x`) in `tile`."""
    return (y + MARGIN) * pitch + tile * (width + MARGIN) + x + MARGIN


@triton.jit
def _get_program_pixels(
    height: tl.tensor, width: tl.tensor, pitch: tl.tensor, PIXELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of this program's `PIXELS` pixels in row-major order, and the mask of those in the tile."""
    index = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    mask = index < height * width
    index = tl.where(mask, index, 0)
    return _compute_pixel_offset(tl.program_id(1), index // width, index % width, width, pitch)[:, None], mask[:, None]


@triton.jit
def _sum_taps(
    source: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    pitch: tl.tensor,
    SIZE: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    RELU: tl.constexpr,
) -> tl.tensor:
    """Return the convolution at `offsets`, computed as one matrix product per tap."""
    inputs, outputs = tl.arange(0, IN), tl.arange(0, OUT)
    source += offsets * IN + inputs[None, :]
    weights += inputs[:, None] * OUT + outputs[None, :]
    total = tl.zeros((offsets.shape[0], OUT), tl.float32) + tl.load(bias + outputs)[None, :]
    for tap in range(SIZE * SIZE):
        values = tl.load(source + ((tap // SIZE - SIZE // 2) * pitch + tap % SIZE - SIZE // 2) * IN)
        if RELU:
            values = _relu(values)
        total = tl.dot(values, tl.load(weights + tap * IN * OUT), total)
    return total


@triton.jit
def _relu(values: tl.tensor) -> tl.tensor:
    return tl.maximum(values, 0).to(tl.float16)


@triton.jit
def _apply_attention(
    x: tl.tensor, fused: tl.tensor, attention: tl.tensor, spatial: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Return the block's output (equations 12 to 18 of the paper)."""
    fused *= attention
    score = tl.sum(fused, 1) * (tl.load(spatial) / C) + tl.max(fused, 1) * tl.load(spatial + 1) + tl.load(spatial + 2)
    return (x + fused * (1 + tl.sigmoid(score))[:, None]).to(tl.float16)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def convolve_tiles(
    source: tl.tensor,
    target: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    SIZE: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    SUMS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Convolve `source` into `target` with `weights` (SIZE**2, IN, OUT) and `bias`, on a (programs, tiles) grid.

    With `SUMS`, each program writes the channel sums of its input and of its rectified output to `sums`.
    """
    offsets, mask = _get_program_pixels(height, width, pitch, PIXELS)
    channels = tl.arange(0, OUT)
    result = _sum_taps(source, weights, bias, offsets, pitch, SIZE, IN, OUT, False)
    tl.store(target + offsets * OUT + channels[None, :], result.to(tl.float16), mask=mask)
    if SUMS:
        sums += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * OUT + channels
        tl.store(sums, tl.sum(tl.load(source + offsets * IN + channels[None, :], mask=mask, other=0).to(tl.float32), 0))
        tl.store(sums + OUT, tl.sum(tl.where(mask, tl.maximum(result, 0), 0), 0))


@triton.jit
def _sum_strided(
    start: tl.tensor, stride: tl.tensor, count: tl.tensor, C: tl.constexpr, RELU: tl.constexpr
) -> tl.tensor:
    """Return the sum of `count` vectors that are `stride` elements apart."""
    total = tl.zeros((128, C), tl.float32)
    for first in range(0, count, 128):
        index = first + tl.arange(0, 128)[:, None]
        values = tl.load(start + index * stride + tl.arange(0, C)[None, :], mask=index < count, other=0)
        total += tl.maximum(values, 0) if RELU else values
    return tl.sum(total, 0)


@triton.jit
def _sum_convolution(
    corner: tl.tensor,
    total: tl.tensor,
    weights: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    C: tl.constexpr,
    RELU: tl.constexpr,
) -> tl.tensor:
    """Return the channel sums of a zero-padded 3x3 convolution. Each tap excludes at most one row and one column."""
    channels = tl.arange(0, C)
    last_row, last_column = (height - 1) * pitch * C, (width - 1) * C
    excluded_rows = _sum_strided(corner + last_row, C, width, C, RELU), _sum_strided(corner, C, width, C, RELU)
    excluded_columns = (
        _sum_strided(corner + last_column, pitch * C, height, C, RELU),
        _sum_strided(corner, pitch * C, height, C, RELU),
    )
    result = tl.zeros((C, C), tl.float32)
    for dy in tl.static_range(3):
        for dx in tl.static_range(3):
            tap_sum = total
            if dy != 1:
                tap_sum -= excluded_rows[dy // 2]
            if dx != 1:
                tap_sum -= excluded_columns[dx // 2]
            if dy != 1 and dx != 1:
                corner_value = tl.load(corner + (1 - dy // 2) * last_row + (1 - dx // 2) * last_column + channels)
                tap_sum += tl.maximum(corner_value, 0) if RELU else corner_value
            result += tap_sum[:, None] * tl.load(
                weights + ((dy * 3 + dx) * C + channels[:, None]) * C + channels[None, :]
            )
    return tl.sum(result, 0)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def compute_channel_attention(
    x: tl.tensor,
    first: tl.tensor,
    sums: tl.tensor,
    through_first: tl.tensor,
    second: tl.tensor,
    mean_bias: tl.tensor,
    squeeze: tl.tensor,
    squeeze_bias: tl.tensor,
    excite: tl.tensor,
    excite_bias: tl.tensor,
    attention: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    program_count: tl.tensor,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Write each tile's channel gains to `attention`, before the fused features exist.

    Their mean is linear in the `sums` from `convolve_tiles` and in the border pixels of `x` and `first`. The other
    tensors are `KernelBlock.attention`.
    """
    tile, channels, hidden = tl.program_id(0), tl.arange(0, C), tl.arange(0, HIDDEN)
    corner = _compute_pixel_offset(tile, 0, 0, width, pitch) * C
    sums += tile * program_count * 2 * C
    x_sum = _sum_strided(sums, 2 * C, program_count, C, False)
    rectified_sum = _sum_strided(sums + C, 2 * C, program_count, C, False)
    total = _sum_convolution(x + corner, x_sum, through_first, height, width, pitch, C, False)
    total += _sum_convolution(first + corner, rectified_sum, second, height, width, pitch, C, True)
    means = total / (height * width) + tl.load(mean_bias + channels)
    squeezed = tl.sum(tl.load(squeeze + hidden[:, None] * C + channels[None, :]) * means[None, :], 1)
    squeezed = tl.maximum(squeezed + tl.load(squeeze_bias + hidden), 0)
    excited = tl.sum(tl.load(excite + channels[:, None] * HIDDEN + hidden[None, :]) * squeezed[None, :], 1)
    tl.store(attention + tile * C + channels, tl.sigmoid(excited + tl.load(excite_bias + channels)).to(tl.float16))


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def finish_block_by_taps(
    x: tl.tensor,
    first: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    attention: tl.tensor,
    spatial: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Overwrite the block's input `x` with its output, given the first convolution's output `first`.

    `weights` holds the second convolution's nine taps, then `from_first` and `from_input`. `attention` holds the
    channel gains, and `spatial` the spatial attention's three parameters.
    """
    offsets, mask = _get_program_pixels(height, width, pitch, PIXELS)
    channels = tl.arange(0, C)
    fused = _sum_taps(first, weights, bias, offsets, pitch, 3, C, C, True)
    elements = offsets * C + channels[None, :]
    weights += channels[:, None] * C + channels[None, :]
    inputs = tl.load(x + elements)
    fused = tl.dot(
        inputs, tl.load(weights + 10 * C * C), tl.dot(tl.load(first + elements), tl.load(weights + 9 * C * C), fused)
    )
    gains = tl.load(attention + tl.program_id(1) * C + channels)[None, :]
    tl.store(x + elements, _apply_attention(inputs, fused, gains, spatial, C), mask=mask)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def finish_block_by_strips(
    x: tl.tensor,
    first: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    attention: tl.tensor,
    spatial: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    tile_count: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Compute what `finish_block_by_taps` does, over strips of `row_count` rows and `PIXELS` columns.

    All weights stay in shared memory, and each input row is loaded once and contributes to three output rows. It is
    the faster kernel on a GPU with enough shared memory.
    """
    channels = tl.arange(0, C)
    columns = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    tile = columns // (width + MARGIN)
    mask = (tile < tile_count) & (columns % (width + MARGIN) < width)
    gains = tl.load(attention + tl.minimum(tile, tile_count - 1) * C + channels[None, :])
    top = tl.program_id(1) * row_count
    start = _compute_pixel_offset(0, top - 1, columns, width, pitch) * C + channels[None, :]
    weights += channels[:, None] * C + channels[None, :]
    TAP: tl.constexpr = C * C
    north_west, north, north_east = tl.load(weights), tl.load(weights + TAP), tl.load(weights + 2 * TAP)
    west, center, east = tl.load(weights + 3 * TAP), tl.load(weights + 4 * TAP), tl.load(weights + 5 * TAP)
    south_west, south, south_east = tl.load(weights + 6 * TAP), tl.load(weights + 7 * TAP), tl.load(weights + 8 * TAP)
    from_first, from_input = tl.load(weights + 9 * TAP), tl.load(weights + 10 * TAP)
    initial = tl.zeros((PIXELS, C), tl.float32) + tl.load(bias + channels)[None, :]
    previous, current = initial, initial
    for row in range(tl.minimum(row_count, height - top) + 2):
        elements = start + row * pitch * C
        left, middle, right = tl.load(first + elements - C), tl.load(first + elements), tl.load(first + elements + C)
        inputs = tl.load(x + elements - pitch * C)
        current = tl.dot(middle, from_first, current)
        left, middle, right = _relu(left), _relu(middle), _relu(right)
        fused = tl.dot(right, south_east, tl.dot(middle, south, tl.dot(left, south_west, previous)))
        previous = tl.dot(right, east, tl.dot(middle, center, tl.dot(left, west, current)))
        current = tl.dot(right, north_east, tl.dot(middle, north, tl.dot(left, north_west, initial)))
        result = _apply_attention(inputs, tl.dot(inputs, from_input, fused), gains, spatial, C)
        tl.store(x + elements - pitch * C, result, mask=mask & (row >= 2))
