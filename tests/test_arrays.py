"""`upscale_array` with NumPy arrays."""

import numpy as np
import pytest
from helpers import make_imagery, read_raster, repeat_pixels, write_raster
from hypothesis import given
from hypothesis import strategies as st

from srcli import UsageError, upscale, upscale_array
from srcli.jobs.options import DTYPES


@given(
    st.sampled_from(DTYPES), st.integers(1, 5), st.sampled_from([(1, 1), (9, 30), (3, 260)]), st.sampled_from([2, 2.5])
)
def test_arrays_get_the_same_pixels_as_files(dtype, bands, size, scale):
    values = make_imagery(*size, bands, dtype)
    values[:, :4, 3:8] = 0
    upscale(write_raster("in.tif", values), "out.tif", model="sensor-lite", scale=scale, overwrite=True)
    result = upscale_array(values, model="sensor-lite", scale=scale)
    np.testing.assert_array_equal(result, read_raster("out.tif"), strict=True)


def test_arrays_may_be_2d_reversed_big_endian_or_read_only():
    values = make_imagery(9, 12, 1, "int16")
    expected = upscale_array(values, model="sensor-lite")[0]
    awkward = values[0, ::-1].astype(">i2")[::-1]
    awkward.flags.writeable = False
    np.testing.assert_array_equal(upscale_array(awkward, model="sensor-lite"), expected, strict=True)


def test_a_masked_array_keeps_its_mask_and_masked_values_do_not_affect_the_result():
    values, mask = make_imagery(12, 12, 2, "float32"), np.random.default_rng(0).random((2, 12, 12)) < 0.2
    values[0, 0, 0], mask[0, 0, 0] = np.nan, False
    results = [
        upscale_array(np.ma.array(np.where(mask, hidden, values), mask=mask, fill_value=-1), model="sensor-lite")
        for hidden in (np.float32(7), np.float32(1e9))
    ]
    np.testing.assert_array_equal(results[0].mask, repeat_pixels(mask, 2))
    np.testing.assert_array_equal(*(result.filled() for result in results))
    assert results[0].fill_value == -1


@pytest.mark.parametrize(
    ("pixels", "hint"),
    [
        (np.ones(5), "bands, height"),
        (np.ones((4, 4), "int64"), "int32"),
        (np.ones((3, 0, 4)), "at least 1"),
        ("scene.tif", "srcli.upscale"),
        (None, "NoneType"),
        ([[1, 2], [3]], "not a NumPy"),
        *((np.ones(shape), "channel_axis") for shape in [(40, 50, 3), (64, 64, 13), (8, 8, 1), (20, 20, 200)]),
    ],
)
def test_unsupported_arrays_are_refused(pixels, hint):
    with pytest.raises(UsageError, match=hint):
        upscale_array(pixels)


@pytest.mark.parametrize("channel_axis", [3, "band"])
def test_channel_axis_must_exist(channel_axis):
    with pytest.raises(UsageError, match="channel_axis"):
        upscale_array(np.ones((3, 8, 8)), channel_axis=channel_axis)


def test_channel_axis_and_leading_axes_keep_their_positions():
    dates = np.stack([make_imagery(10, 12, 2, "uint16", start) for start in (0, 50)])
    expected = np.stack([upscale_array(date, model="sensor-lite") for date in dates])
    np.testing.assert_array_equal(upscale_array(dates, model="sensor-lite"), expected, strict=True)
    result = upscale_array(dates.transpose(0, 2, 3, 1), model="sensor-lite", channel_axis=-1)
    np.testing.assert_array_equal(result, expected.transpose(0, 2, 3, 1))
