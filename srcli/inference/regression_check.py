"""Compares regressed bands with their own network pass, on samples of a scene."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from srcli.inference.band_groups import BandGroup, BandGrouping
from srcli.inference.stages import BatchContext, NetworkStage, StageWindows
from srcli.raster.sampling import spread_windows
from srcli.raster.windows import Window
from srcli.resampling import upsample_extrapolated

MIN_REPRODUCED_FRACTION = 0.96
"""The slope of a band's regressed detail on the detail of its own pass. Of 314 regressed bands, interpolated between
those of WorldView, Sentinel-2 and aerial scenes, 221 reach it and 2 of these lose over 0.2 dB; of the other 93, 43 do.
"""
SAMPLE_COUNT, SAMPLE_SIZE = 4, 48


@torch.inference_mode()
def verify_regression(stage: NetworkStage, samples: Iterable[Tensor]) -> BandGrouping:
    """Return the grouping of `stage`, with a network pass for the regressed bands that would get less detail without.

    Args:
        stage: A stage with regressed bands.
        samples: Windows of all its bands, with invalid pixels filled.
    """
    grouping, scale, band_count = stage.grouping, stage.model.scale, len(stage.value_ranges)
    own_groups = tuple(BandGroup(regressed.bands) for regressed in grouping.regressed)
    own_stage = replace(stage, grouping=BandGrouping(own_groups))
    products, powers = torch.zeros(2, band_count, dtype=torch.float64)
    for values in islice(samples, SAMPLE_COUNT):
        crop = spread_windows(Window(0, 0, *values.shape[1:]), SAMPLE_SIZE, 1)[0]
        lr, window = values[None, :, *crop.slices], crop.relative_to(crop)
        arguments = lr, [StageWindows(window, window.scale(scale))], BatchContext()
        regressed_result = stage(*arguments)
        for bands, own_result in own_stage.iter_chunks(*arguments):
            bicubic = upsample_extrapolated(lr[:, list(bands)], scale)
            own_detail = own_result - bicubic
            products[list(bands)] += ((regressed_result[:, list(bands)] - bicubic) * own_detail).sum((0, 2, 3))
            powers[list(bands)] += own_detail.square().sum((0, 2, 3))
    is_reproduced = products > MIN_REPRODUCED_FRACTION * powers
    regressed = tuple(group for group in grouping.regressed if is_reproduced[list(group.bands)].all())
    failed = (BandGroup(group.bands) for group in grouping.regressed if group not in regressed)
    return replace(grouping, groups=(*grouping.groups, *failed), regressed=regressed)
