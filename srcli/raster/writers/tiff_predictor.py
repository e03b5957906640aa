"""TIFF's horizontal predictor for integers, and its floating-point predictor."""

from itertools import batched

import numpy as np

from srcli.raster.data import Array
from srcli.runtime.jit import Kernel
from srcli.runtime.tracing import Buffer, Value, Variable, loop

LANE_COUNT = 16


def apply_predictor(bands: Array) -> Array:
    """Return the bytes (blocks, rows, bytes) of the differences along each row, with the bands interleaved.

    Args:
        bands: Little-endian values (bands, block rows, block columns, rows, columns), in a multiple of `LANE_COUNT`
            columns. Floats are differenced by byte, most significant first.
    """
    if bands.dtype.kind == "f":
        bands = bands[..., None].view(np.uint8)[..., ::-1].swapaxes(-1, -2).reshape(*bands.shape[:-1], -1)
    if bands.strides[-1] != bands.itemsize:
        bands = bands.copy()
    differences = np.empty((*bands.shape[1:-1], bands.shape[-1] * len(bands)), bands.dtype)
    _subtract_neighbors(bands, differences)
    return differences.view(np.uint8).reshape(-1, bands.shape[-2], differences.shape[-1] * bands.itemsize)


@Kernel
def _subtract_neighbors(bands: Buffer, differences: Buffer) -> None:
    band_count = differences.shape[3] // bands.shape[4]
    shifted = range(LANE_COUNT - 1, 2 * LANE_COUNT - 1)
    interleaved = [band * LANE_COUNT + lane for lane in range(LANE_COUNT) for band in range(band_count)]
    for block_row in loop(0, bands.shape[1]):
        for row in loop(0, bands.shape[3]):
            for block_column in loop(0, bands.shape[2]):
                sources = [bands[band, block_row, block_column, row] for band in range(band_count)]
                previous = [Variable(source.load(LANE_COUNT) * 0) for source in sources]
                for column in loop(0, bands.shape[4], LANE_COUNT):
                    vectors = []
                    for source, before in zip(sources, previous, strict=True):
                        values = (source + column).load(LANE_COUNT)
                        vectors.append(values - before.value.shuffle(shifted, values))
                        before.value = values
                    target = differences[block_row, block_column, row, column * band_count]
                    target.store(_concatenate(vectors, LANE_COUNT).shuffle(interleaved))


def _concatenate(vectors: list[Value], lane_count: int) -> Value:
    """Return one vector that starts with all of `vectors`, which have `lane_count` lanes each."""
    if len(vectors) == 1:
        return vectors[0]
    pairs = [pair[0].shuffle(range(2 * lane_count), pair[-1]) for pair in batched(vectors, 2)]
    return _concatenate(pairs, 2 * lane_count)
