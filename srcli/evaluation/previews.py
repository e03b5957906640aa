"""Renders crops and error maps for HTML reports."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image, ImageDraw

from srcli.raster.data import Array, RasterData
from srcli.raster.display_bands import select_display_bands
from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window

OVERVIEW_SIZE = 240


@dataclass(frozen=True)
class Comparison:
    """Crops of one window from several images, as PNG data URIs."""

    title: str
    images: dict[str, str]
    """By caption."""
    error_maps: dict[str, str] = field(default_factory=dict)
    """Each image's absolute difference from the reference, by the same captions."""
    overview: str = ""
    """A thumbnail of the whole image, with the window outlined."""
    note: str = ""


def find_most_detailed_window(raster: RasterData, window_size: int) -> Window:
    """Return the `window_size` square of `raster` with the largest gradients, where methods differ most."""
    plane = raster.fill_nearest()[0].astype(float)
    cells = list(raster.window.subdivide(window_size))
    windows = [cell for cell in cells if cell.area == window_size**2] or cells[:1]
    return max(windows, key=lambda window: float(np.abs(np.diff(plane[window.slices])).sum()))


def render_comparison(
    title: str, images: dict[str, Array], reference: RasterData, metadata: RasterMetadata, window: Window
) -> Comparison:
    """Render the same window of several images.

    Args:
        title: The heading.
        images: Arrays (bands, height, width), by caption.
        reference: Sets the contrast stretch and valid mask of every image.
        metadata: Selects the bands to display.
        window: The crop.

    Returns:
        The crops.
    """
    stretch = _build_contrast_stretch(reference, metadata, window)
    uris = {caption: _encode_data_uri(_to_pil_image(stretch(values))) for caption, values in images.items()}
    return Comparison(title, uris)


def render_error_comparison(
    title: str, results: dict[str, Array], reference: RasterData, metadata: RasterMetadata, window: Window
) -> Comparison:
    """Render the same window of a reference and of predictions, with error maps and an overview.

    Args:
        title: The heading.
        results: Predictions (bands, height, width), by caption.
        reference: The ground truth.
        metadata: Selects the bands to display.
        window: The crop.

    Returns:
        The crops, with all error maps on one color scale.
    """
    stretch = _build_contrast_stretch(reference, metadata, window)
    errors = {caption: np.abs(stretch(values) - stretch(reference.data)).mean(0) for caption, values in results.items()}
    max_error = max(1.0, *(float(np.quantile(error, 0.995)) for error in errors.values()))
    # Black through red and yellow to white.
    heatmaps = {
        caption: 765 * error / max_error - np.reshape([0, 255, 510], (3, 1, 1)) for caption, error in errors.items()
    }
    step = -(-max(reference.data.shape[1:]) // (2 * OVERVIEW_SIZE))
    decimated = RasterData(reference.data[:, ::step, ::step], reference.full_mask[:, ::step, ::step])
    overview = _to_pil_image(_build_contrast_stretch(decimated, metadata, decimated.window)(decimated.data))
    overview.thumbnail((OVERVIEW_SIZE, OVERVIEW_SIZE))
    top, left, bottom, right = (edge * overview.width / reference.window.width for edge in window)
    ImageDraw.Draw(overview).rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline="red", width=2)
    names = ", ".join(
        metadata.bands[index].description or str(index + 1) for index in select_display_bands(metadata.output_metadata)
    )
    return replace(
        render_comparison(title, {"reference": reference.data} | results, reference, metadata, window),
        error_maps={caption: _encode_data_uri(_to_pil_image(colors)) for caption, colors in heatmaps.items()},
        overview=_encode_data_uri(overview),
        note=f"Rows {window.top} to {window.bottom}, columns {window.left} to {window.right}; bands {names}. "
        f"In the error maps, white is {max_error:.0f} of 255 display levels.",
    )


def _build_contrast_stretch(
    reference: RasterData, metadata: RasterMetadata, window: Window
) -> Callable[[Array], Array]:
    """Return a function that maps an image to the display levels (0 to 255) of its `window`."""
    bands = select_display_bands(metadata.output_metadata)
    index = (bands, *window.slices)
    valid_mask, low, high = reference.full_mask[index], np.array(0), np.array(255)
    if tuple(bands) != metadata.rgb_indexes and (metadata.dtype != np.uint8 or len(bands) > 1):
        samples = reference.crop(window).select_bands(bands).fill_nearest().astype(float)
        low, high = np.quantile(samples, (0.005, 0.995), (1, 2), keepdims=True)
    gain = 255 / np.where(high > low, high - low, 1)
    return lambda values: np.nan_to_num((np.where(valid_mask, values[index], low).astype(float) - low) * gain)


def _to_pil_image(levels: Array) -> Image.Image:
    rgb = np.broadcast_to(levels.clip(0, 255).round().astype(np.uint8), (3, *levels.shape[1:]))
    return Image.fromarray(rgb.transpose(1, 2, 0))


def _encode_data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
