"""Creation options that change an output's values or grid."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import make_imagery, read_raster, repeat_pixels, write_raster

COMMAND = "upscale in.tif -m bicubic -o out.tif"


@pytest.mark.parametrize(
    ("options", "dtype", "gain"),
    [("--co NBITS=10", "uint16", 16), ("--cog --co NBITS=4", "uint8", 1), ("--co NBITS=16", "float32", 1000)],
)
def test_values_that_a_creation_option_would_clip_are_an_error(srcli, options, dtype, gain):
    write_raster("in.tif", make_imagery(20, 20, 1).astype(dtype) * gain)
    assert "omit NBITS" in srcli(f"{COMMAND} {options}", status=1).err
    assert not Path("out.tif").exists()


def test_a_nodata_value_that_nbits_would_clip_is_an_error_in_a_dry_run(srcli):
    write_raster("in.tif", make_imagery(20, 20, 1).astype("uint16"), nodata=65535)
    assert "12 bit" in srcli(f"{COMMAND} --co NBITS=12 --dry-run", status=2).err


def test_overshoot_stops_at_the_limit_of_nbits(srcli):
    write_raster("in.tif", np.random.default_rng(0).integers(1, 1021, (1, 20, 20), "uint16"))
    srcli(f"{COMMAND} --co NBITS=10")
    srcli(f"{COMMAND} -o plain.tif")
    assert read_raster("plain.tif").max() > 1023
    np.testing.assert_array_equal(read_raster("out.tif"), read_raster("plain.tif").clip(0, 1023))


def test_a_tiling_scheme_reprojects_a_cog_and_preserves_classes(srcli):
    classes = repeat_pixels(np.random.default_rng(0).choice(np.uint8([10, 80, 200]), (1, 60, 60)), 5)
    write_raster("in.tif", classes, nodata=0)
    srcli(f"{COMMAND} --labels --cog --co TILING_SCHEME=GoogleMapsCompatible --co ZOOM_LEVEL=13")
    with rasterio.open("out.tif") as result:
        assert result.crs == "EPSG:3857"
        assert set(np.unique(result.read(1))) == {0, 10, 80, 200}
