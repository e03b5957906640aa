"""DEFLATE (RFC 1951) for the residuals of upscaled imagery.

Those of 16-bit data hardly repeat, yet even ISA-L spends most of its time searching for matches. Huffman codes alone
are three times as fast, and zlib's own mode for them is slower than ISA-L. Data that does repeat, such as nodata,
classes and most 8-bit color, goes to ISA-L.
"""

import numpy as np
from isal import isal_zlib

from srcli.raster.data import Array
from srcli.runtime.jit import Kernel
from srcli.runtime.tracing import Buffer, Value, Variable, loop

ISAL_LEVEL, ISAL_WINDOW_BITS = 1, 12
"""On 16 bits, this is up to a quarter faster than level 2 with 15 bits, for 1 to 4% more bytes."""
SAMPLE_ROW_COUNT, SAMPLE_STEP = 4, 27
"""One group of rows in `SAMPLE_STEP` is sampled. Consecutive rows show the repetition that nearest neighbor leaves."""
MAX_SIZE_RATIO = 1.1
"""Huffman codes alone are used unless they make the sample larger than this multiple of ISA-L's size."""
SYMBOL_COUNT, END_OF_BLOCK = 257, 256
MAX_CODE_LENGTH, CODES_PER_WRITE = 14, 4
"""That many codes, and up to 7 pending bits, fit in 64 bits."""
ZLIB_HEADER = b"\x78\x01"

_REVERSED_CODES = np.packbits(
    np.unpackbits(np.arange(1 << MAX_CODE_LENGTH, dtype="<u2").view(np.uint8), bitorder="little")
).view(">u2") >> (16 - MAX_CODE_LENGTH)
"""DEFLATE fills a byte from its lowest bit, but stores a Huffman code from its highest."""


def deflate_blocks(blocks: Array) -> list[bytes]:
    """Return a zlib stream for each of `blocks` (blocks, rows, bytes). Rows and bytes come in multiples of 4."""
    sample = blocks.reshape(-1, SAMPLE_ROW_COUNT * blocks.shape[2])[SAMPLE_STEP // 2 :: SAMPLE_STEP].copy()
    counts = np.zeros(SYMBOL_COUNT, np.int64)
    _count_bytes(sample, counts)
    lengths = compute_code_lengths(counts)
    if counts @ lengths / 8 > MAX_SIZE_RATIO * len(_compress_with_isal(sample)):
        return list(map(_compress_with_isal, blocks))
    header, header_bit_count = _build_header(lengths)
    streams = np.empty((len(blocks), len(header) + 2 * blocks[0].size + 16), np.uint8)
    streams[:, : len(header)] = np.frombuffer(header, np.uint8)
    # A kernel is compiled for each length of a last axis, so the block count must not be one.
    sizes = np.empty((len(blocks), 1), np.int64)
    _encode_blocks(blocks, np.stack([_assign_codes(lengths), lengths]), streams, sizes, header_bit_count)
    return [
        b"".join([stream[:size].data, isal_zlib.adler32(block.data).to_bytes(4)])
        for block, stream, size in zip(blocks, streams, sizes[:, 0].tolist(), strict=True)
    ]


def compute_code_lengths(counts: Array) -> Array:
    """Return the lengths of a complete prefix code for symbols with `counts`. Those not counted get a code too."""
    # A code of length n takes 2**-n of the code space. Shannon's lengths fit, and the rest goes where it saves most.
    space = 1 << MAX_CODE_LENGTH
    spans = 1 << np.log2(1 + counts * (space - len(counts)) // max(1, counts.sum())).astype(np.int64)
    while remaining := space - spans.sum():
        order = np.argsort(-counts / spans, kind="stable")
        order = order[spans[order] <= remaining]
        spans[order[spans[order].cumsum() <= remaining]] *= 2
    return MAX_CODE_LENGTH - np.log2(spans).astype(np.int64)


def _compress_with_isal(block: Array) -> bytes:
    return isal_zlib.compress(block.data, ISAL_LEVEL, ISAL_WINDOW_BITS)


def _assign_codes(lengths: Array) -> Array:
    """Return the canonical codes with `lengths`, in the order in which their bits are written."""
    order, codes = np.argsort(lengths, kind="stable"), np.empty_like(lengths)
    spans = 1 << (MAX_CODE_LENGTH - lengths[order])
    codes[order] = _REVERSED_CODES[spans.cumsum() - spans]
    return codes


def _build_header(lengths: Array) -> tuple[bytes, int]:
    """Return the start of a zlib stream of one block whose codes have `lengths`, and its number of bits."""
    # The last block, with dynamic codes: 257 for literals, 2 for distances, and 19 for code lengths.
    start = 1 | 2 << 1 | 0 << 3 | 1 << 8 | 15 << 13
    # The three repeat codes are unused, and each length from 0 to 15 is a code of 4 bits.
    length_codes = sum(4 << 3 * index for index in range(3, 19))
    # Some decoders reject a block without distance codes.
    nibbles = _REVERSED_CODES[np.r_[lengths, 1, 1]] >> (MAX_CODE_LENGTH - 4)
    table = int.from_bytes((nibbles[::2] | np.r_[nibbles[1::2], 0] << 4).astype(np.uint8).tobytes(), "little")
    bit_count = 17 + 19 * 3 + 4 * len(nibbles)
    block_header = (start | length_codes << 17 | table << 17 + 19 * 3).to_bytes(bit_count // 8 + 1, "little")
    return ZLIB_HEADER + block_header, 8 * len(ZLIB_HEADER) + bit_count


@Kernel
def _count_bytes(rows: Buffer, counts: Buffer) -> None:
    for row in loop(0, rows.shape[0]):
        for column in loop(0, rows.shape[1]):
            count = counts[rows[row, column].load().widen()]
            count.store(count.load() + 1)


@Kernel
def _encode_blocks(blocks: Buffer, table: Buffer, streams: Buffer, sizes: Buffer, start_bit: Value) -> None:
    """Append each of `blocks` to its row of `streams` at `start_bit`. `table` holds the codes and their lengths."""

    def write_symbols(symbols: list[Value | int]) -> None:
        for symbol in symbols:
            pending.value |= table[0, symbol].load() << pending_count.value
            pending_count.value += (table[0, symbol] + SYMBOL_COUNT).load()
        streams[index, position.value].store(pending.value)
        position.value += pending_count.value >> 3
        pending.value >>= pending_count.value & ~7
        pending_count.value &= 7

    for index in loop(0, blocks.shape[0]):
        position, pending_count = Variable(start_bit >> 3), Variable(start_bit & 7)
        pending = Variable(streams[index, position.value].load().widen())
        for row in loop(0, blocks.shape[1]):
            for column in loop(0, blocks.shape[2], CODES_PER_WRITE):
                start = blocks[index, row, column]
                write_symbols([(start + offset).load().widen() for offset in range(CODES_PER_WRITE)])
        write_symbols([END_OF_BLOCK])
        sizes[index].store(position.value + (pending_count.value + 7 >> 3))
