"""The TIFF predictor and the DEFLATE encoder, checked against other libraries' decoders."""

import math
import zlib

import numpy as np
import pytest
import rasterio
from helpers import make_metadata
from hypothesis import given
from hypothesis import strategies as st
from isal import isal_zlib

from srcli.raster.data import RasterData
from srcli.raster.writers import deflate
from srcli.raster.writers.deflate import MAX_CODE_LENGTH, SYMBOL_COUNT, compute_code_lengths, deflate_blocks
from srcli.raster.writers.geotiff import GeoTiffWriter
from srcli.raster.writers.tiff_blocks import BlockCodec


def make_noise(shape, sigma, seed=0):
    return np.random.default_rng(seed).normal(0, sigma, shape).round().astype(np.int64)


@given(st.dictionaries(st.integers(0, 255), st.integers(1, 10**9)))
def test_code_lengths_form_a_complete_code_near_the_entropy(counts_by_symbol):
    counts = np.array([counts_by_symbol.get(symbol, 0) for symbol in range(SYMBOL_COUNT)])
    lengths = compute_code_lengths(counts)
    assert 1 <= lengths.min() <= lengths.max() <= MAX_CODE_LENGTH
    assert (0.5**lengths).sum() == 1
    entropy = sum(count * math.log2(counts.sum() / count) for count in counts_by_symbol.values())
    assert counts @ lengths <= entropy + 1.05 * counts.sum()


@given(st.integers(1, 3), st.sampled_from([0, 0.3, 3, 1000]), st.booleans(), st.integers(0, 99))
def test_huffman_streams_decompress_even_if_the_sample_misses_symbols(block_count, sigma, is_sample_empty, seed):
    blocks = make_noise((block_count, 256, 256), sigma, seed).astype(np.uint8)
    if is_sample_empty:
        blocks.reshape(-1, deflate.SAMPLE_ROW_COUNT * 256)[deflate.SAMPLE_STEP // 2 :: deflate.SAMPLE_STEP] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deflate, "MAX_SIZE_RATIO", math.inf)
        streams = deflate_blocks(blocks)
    for decompress in (zlib.decompress, isal_zlib.decompress):
        assert list(map(decompress, streams)) == [block.tobytes() for block in blocks]


@pytest.mark.parametrize(
    ("transform", "uses_huffman_alone"),
    [
        (lambda values: values, True),
        (lambda values: values * 0, False),
        (lambda values: values * (np.arange(512)[:, None] < 60), False),
        (lambda values: values[:, :256, :256].repeat(2, 1).repeat(2, 2), False),
        (lambda values: (values[:1] // 8).repeat(3, 0), False),
    ],
    ids=["noisy", "constant", "mostly nodata", "nearest neighbor", "gray as RGB"],
)
def test_blocks_are_never_much_larger_than_isal_makes_them(monkeypatch, transform, uses_huffman_alone):
    values = transform(2000 + make_noise((3, 512, 512), 30)).astype(np.uint16)
    codec = BlockCodec(3, values.dtype, has_mask=False)
    actual = codec.encode(RasterData(values))
    monkeypatch.setattr(deflate, "MAX_SIZE_RATIO", 0)
    expected = codec.encode(RasterData(values))
    assert (actual != expected) == uses_huffman_alone
    assert sum(map(len, actual)) <= 1.12 * sum(map(len, expected))


@pytest.mark.parametrize(
    ("dtype", "band_count"),
    [
        ("uint8", 1),
        ("uint8", 3),
        ("int8", 5),
        ("uint16", 4),
        ("int16", 13),
        ("int32", 2),
        ("float32", 3),
        ("float64", 1),
    ],
)
def test_gdal_reads_huffman_blocks_from_any_memory_layout(tmp_path, monkeypatch, dtype, band_count):
    monkeypatch.setattr(deflate, "MAX_SIZE_RATIO", math.inf)
    values = make_noise((256, 512, band_count), 40).astype(dtype).transpose(2, 0, 1)
    writer = GeoTiffWriter(tmp_path / "out.tif", make_metadata(values))
    writer.write_raster(RasterData(values).crop)
    writer.finish()
    writer.file.close()
    with rasterio.open(tmp_path / "out.tif") as dataset:
        np.testing.assert_array_equal(dataset.read(), values)
