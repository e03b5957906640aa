"""Chips, the windows of dataset images that training and evaluation process: listing, reading and writing them."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from srcli.concurrency import count_usable_cores, map_in_order
from srcli.data.lr_source import LrSource
from srcli.errors import FatalError, Parameter, SrcliError, UsageError, prefix_errors
from srcli.raster.data import RasterData
from srcli.raster.discovery import find_images
from srcli.raster.factory import open_raster
from srcli.raster.grid import NativeGrid
from srcli.raster.grouping import is_product
from srcli.raster.limits import check_processed_size
from srcli.raster.metadata import RasterMetadata
from srcli.raster.paths import GEOTIFF, PNG, Format
from srcli.raster.readers.base import DEFAULT_READ_OPTIONS, ReadOptions
from srcli.raster.readers.pillow import PillowReader
from srcli.raster.windows import Window
from srcli.raster.writers.output import write_image

MIN_CHIP_SIZE = 24

SkipCallback = Callable[[SrcliError], None]


@dataclass(frozen=True)
class Chip:
    """A window of one image file."""

    path: Path
    name: str
    """Unique in its dataset: the file's relative path, plus `@ROW_COLUMN` for part of a scene."""
    window: Window
    band_count: int
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    lr_source: LrSource | None = None
    """The low-resolution image of a real pair. If set, `window` is on that image's grid, upscaled."""
    files: tuple[str, ...] = field(default=(), compare=False)
    """Every file that the chip is read from."""


@dataclass(frozen=True)
class LoadedChip:
    """A chip with its pixels."""

    chip: Chip
    hr: RasterData
    metadata: RasterMetadata
    lr: RasterData | None = None
    """The low-resolution pixels of a real pair."""

    def select_highest_resolution(self) -> "LoadedChip":
        """Return the highest-resolution output bands, on their native grid.

        In a multi-resolution scene, the other bands have no ground truth at that resolution.
        """
        bands = self.metadata.output_metadata.bands
        if not any(band.native_grid or band.is_guide_only for band in self.metadata.bands):
            return self
        native_grid = min(bands, key=lambda band: (not band.is_continuous, band.pixel_area)).native_grid
        band_indexes = [index for index, band in enumerate(bands) if band.native_grid == native_grid]
        top, left, height, _ = native_grid or NativeGrid(0, 0, 1, 1)
        step, extent = max(1, round(height)), self.hr.window
        top, left = (math.ceil(start - 0.5) % step for start in (top, left))
        aligned_window = Window(
            top, left, extent.bottom - (extent.bottom - top) % step, extent.right - (extent.right - left) % step
        )
        raster, centers = self.hr.crop(aligned_window).select_bands(band_indexes), slice(step // 2, None, step)
        valid_mask = None if raster.valid_mask is None else raster.valid_mask[:, centers, centers]
        metadata = replace(
            self.metadata, bands=tuple(replace(bands[index], native_grid=None) for index in band_indexes)
        )
        return LoadedChip(
            self.chip,
            RasterData(raster.data[:, centers, centers], valid_mask),
            metadata.crop_and_scale(aligned_window, Fraction(1, step)),
        )


def map_chips[Result](
    function: Callable[[LoadedChip], Result], chips: Iterable[Chip], on_skip: SkipCallback, thread_count: int = 0
) -> Iterator[Result]:
    """Read chips and apply a function to them in parallel.

    Chips in one row of a scene share a reader, because they share its strips.

    Args:
        function: Called with each loaded chip.
        chips: The chips to read.
        on_skip: Called with the error of each row of chips that fails.
        thread_count: The number of threads; 0 for one per core.

    Returns:
        The results of `function`, in the order of `chips`.
    """

    def process_row(row: list[Chip]) -> list[Result]:
        with prefix_errors(row[0].path), closing(_read_chip_row(row)) as loaded:
            return list(map(function, loaded))

    rows = groupby(chips, lambda chip: (chip.path, chip.lr_source and chip.lr_source.path, chip.window.top))
    return chain.from_iterable(map_skipping_errors(process_row, (list(row) for _, row in rows), on_skip, thread_count))


def _read_chip_row(row: list[Chip]) -> Generator[LoadedChip]:
    first = row[0]
    with open_raster(first.path, first.read_options) as reader:
        if not first.lr_source:
            yield from (
                LoadedChip(chip, reader.read(chip.window), reader.metadata.crop_and_scale(chip.window)) for chip in row
            )
            return
        with open_raster(first.lr_source.path, first.read_options) as lr_reader:
            for chip in row:
                assert chip.lr_source
                yield LoadedChip(chip, *chip.lr_source.read_pair(reader, lr_reader, chip.window))


def format_chip_name(image_name: str, window: Window) -> str:
    """Return the name of the chip at `window` of the image `image_name`, such as `scene.tif@480_0`."""
    return f"{image_name}@{window.top}_{window.left}"


def index_images(
    sources: Sequence[Path], excluded_directory: Path | None = None, stack: bool = False
) -> dict[str, Path]:
    """Find images and give them names that do not depend on the location of their directory.

    Args:
        sources: Image files, and directories to search recursively.
        excluded_directory: A directory not to search.
        stack: Whether the files of each directory are the bands of one image, whose path is that directory.

    Returns:
        The path of each image, by name.

    Raises:
        UsageError: `stack` is set and a source is a file that is not a product.
        SrcliError: A source does not exist, two images get the same name, or there is no image.
    """
    images: dict[str, Path] = {}
    for source in sources:
        if not source.exists():
            raise SrcliError(f"{source}: no such file or directory")
        prefix = Path(source.resolve().name if len(sources) > 1 else "")
        paths = find_images(source, excluded_directory) if source.is_dir() else [source]
        if stack:
            if not source.is_dir() and not is_product(source):
                raise UsageError(Parameter("stack"), f" takes directories of band files, and {source} is a file")
            paths = list(dict.fromkeys(path if is_product(path) else path.parent for path in paths))
        for path in paths:
            name = (prefix / path.relative_to(source)).as_posix() if path != source else source.absolute().name
            if images.setdefault(name, path) != path:
                raise SrcliError(f"{path} and {images[name]} would both be named {name}; pass their common parent")
    if not images:
        raise SrcliError(f"there are no images in {', '.join(map(str, sources))}")
    return images


def list_chips(
    images: dict[str, Path], chip_size: int, on_skip: SkipCallback, read_options: ReadOptions = DEFAULT_READ_OPTIONS
) -> list[Chip]:
    """Split images into chips. An image that Pillow decodes is one chip, because it is decoded whole.

    Args:
        images: Image paths by name.
        chip_size: The maximum height and width of a chip, in pixels.
        on_skip: Called with the error of each image that is unreadable, too small or only categorical.
        read_options: How to read the images.

    Returns:
        The chips that are at least `MIN_CHIP_SIZE` pixels high and wide.
    """

    def list_image_chips(name: str) -> list[Chip]:
        path = images[name]
        with prefix_errors(path), open_raster(path, read_options) as reader:
            check_processed_size(reader.stored_metadata.height, reader.stored_metadata.width, "crop it")
            metadata, files = reader.metadata, tuple(reader.files)
            if not any(band.is_continuous for band in metadata.output_metadata.bands):
                raise SrcliError(
                    "has only categorical bands; pass ", Parameter("labels", False), " to treat them as continuous"
                )
            chips = [whole := Chip(path, name, metadata.window, len(metadata.bands), read_options, files=files)]
            if max(metadata.height, metadata.width) > chip_size and not isinstance(reader, PillowReader):
                windows = metadata.window.subdivide(chip_size)
                chips = [replace(whole, name=format_chip_name(name, window), window=window) for window in windows]
            chips = [chip for chip in chips if min(chip.window.height, chip.window.width) >= MIN_CHIP_SIZE]
            if not chips:
                raise SrcliError(f"is smaller than {MIN_CHIP_SIZE} x {MIN_CHIP_SIZE} pixels")
        return chips

    return [chip for chips in map_skipping_errors(list_image_chips, images, on_skip) for chip in chips]


def map_skipping_errors[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], on_skip: SkipCallback, thread_count: int = 0
) -> Iterator[Result]:
    """Apply a function to items in parallel, skipping those for which it raises `SrcliError`.

    Args:
        function: Called with each item.
        items: The items.
        on_skip: Called with each error.
        thread_count: The number of threads; 0 for one per core.

    Yields:
        The results of `function`, in the order of `items`.

    Raises:
        FatalError: `function` raised it.
    """

    def capture_error(item: Item) -> Result | SrcliError:
        try:
            return function(item)
        except FatalError:
            raise
        except SrcliError as error:
            return error

    for outcome in map_in_order(capture_error, items, thread_count or count_usable_cores()):
        if isinstance(outcome, SrcliError):
            on_skip(outcome)
        else:
            yield outcome


def map_scenes[Result](
    function: Callable[[str], Result], names: list[str], on_skip: SkipCallback, thread_count: int = 0
) -> Iterator[Result]:
    """Return `map_skipping_errors(function, names, on_skip, thread_count)`, unless `names` has only one scene.

    That scene's error is raised, because skipping it would hide the cause behind an error that there is no imagery.
    """
    return map_skipping_errors(function, names, on_skip, thread_count) if len(names) > 1 else map(function, names)


def select_lossless_format(raster: RasterData, metadata: RasterMetadata) -> Format:
    """Return PNG if it can store all of `raster` and `metadata`, and otherwise GeoTIFF."""
    has_only_pixels = not metadata.georeference and metadata.nodata is None and raster.full_mask.all()
    return PNG if has_only_pixels and metadata.dtype == np.uint8 and len(metadata.bands) in (1, 3) else GEOTIFF


def write_chip(path: Path, raster: RasterData, metadata: RasterMetadata) -> None:
    """Write a chip losslessly.

    Undeclared nodata pixels get a mask, because a chip may contain too few of them for detection.

    Args:
        path: The output file. Its suffix selects PNG or GeoTIFF.
        raster: The pixels.
        metadata: Their metadata.

    Raises:
        FatalError: The file cannot be written.
    """
    if metadata.nodata is None and all(band.is_continuous for band in metadata.bands) and not raster.full_mask.all():
        metadata = replace(
            metadata, has_mask=metadata.has_mask or bool((raster.full_mask == raster.full_mask[0]).all())
        )
    try:
        write_image(path, PNG if path.suffix == PNG.suffixes[0] else GEOTIFF, raster, metadata)
    except (SrcliError, OSError) as error:
        raise FatalError(f"{path}: {error}") from error
