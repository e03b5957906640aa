"""Registers unrectified rasters to each other through their RPCs or GCPs."""

import numpy as np
from affine import Affine
from rasterio.transform import GCPTransformer, RPCTransformer

from srcli.errors import SrcliError
from srcli.raster.env import translate_gdal_errors
from srcli.raster.georeference import Georeference

POINTS_PER_AXIS = 5
HEIGHT_RANGE = 100
"""In meters, on each side of the RPCs' mean height. Parallax over this range must be within the tolerance too."""
MAX_RESIDUAL = 0.5
"""In pixels of the lower-resolution raster. Guided sharpening estimates and corrects smaller shifts."""
MAX_ROUNDING_ERROR = 0.1
"""In pixels, accumulated over a raster: how far rounding the pixel ratio to an integer may move a pixel."""
REMEDY = "orthorectify both with gdalwarp"


def fit_pixel_transform(source: Georeference, height: int, width: int, target: Georeference) -> Affine | None:
    """Fit a scale and a shift on each axis to the sensor models of two unrectified rasters.

    Args:
        source: The georeference of one raster.
        height: Its height in pixels.
        width: Its width in pixels.
        target: The georeference of the other.

    Returns:
        The transform from source pixels to target pixels, or None if either raster has neither RPCs nor GCPs.

    Raises:
        SrcliError: The models are of different kinds, or no such transform fits within `MAX_RESIDUAL`.
    """
    if not ((source.rpcs or source.gcps) and (target.rpcs or target.gcps)):
        return None
    if source is target:
        return Affine.identity()
    uses_rpcs = bool(source.rpcs and target.rpcs)
    if not uses_rpcs and not (source.gcps and target.gcps):
        raise SrcliError(f"cannot be registered: one raster has RPCs and another has GCPs; {REMEDY}")
    mean_height = source.rpcs.height_off if source.rpcs else 0
    axes = np.linspace(0, height, POINTS_PER_AXIS), np.linspace(0, width, POINTS_PER_AXIS)
    rows, columns, heights = map(np.ravel, np.meshgrid(*axes, mean_height + np.array([-HEIGHT_RANGE, HEIGHT_RANGE])))
    models = [RPCTransformer(g.rpcs) if uses_rpcs else GCPTransformer(list(g.gcps)) for g in (source, target)]
    with translate_gdal_errors("has RPCs or GCPs that cannot be evaluated", REMEDY), models[0], models[1]:
        xs, ys = models[0].xy(rows, columns, heights, offset="ul")
        # The inverse of a model is approximate, so both rasters' positions come from the same ground points.
        source_points, target_points = (np.array(model.rowcol(xs, ys, heights, op=np.positive)) for model in models)
    if not np.isfinite(source_points + target_points).all():
        raise SrcliError(f"has RPCs or GCPs that cannot be evaluated; {REMEDY}")
    steps, starts, residual = [], [], 0.0
    for source_axis, target_axis in zip(source_points, target_points, strict=True):
        step = float(np.polyfit(source_axis, target_axis, 1)[0])
        if round(step) and abs(step - round(step)) * np.ptp(source_axis) < MAX_ROUNDING_ERROR:
            step = round(step)
        offsets = target_axis - step * source_axis
        steps.append(step)
        starts.append(float(offsets.mean()))
        residual = max(residual, np.abs(offsets - offsets.mean()).max() / max(1, abs(step)))
    if residual > MAX_RESIDUAL:
        kind = "RPCs" if uses_rpcs else "GCPs"
        problem = f"by their {kind}, a shift and a scale leave {residual:.1f} pixels of error"
        raise SrcliError(f"cannot be registered to the other rasters: {problem}; {REMEDY}")
    return Affine(steps[1], 0, starts[1], 0, steps[0], starts[0])
