"""Combines several inputs into one, as `--stack` and `--mosaic` do."""

from collections.abc import Sequence
from contextlib import suppress
from os.path import realpath
from pathlib import Path

from srcli.errors import Parameter, SrcliError
from srcli.jobs.provenance import read_source_tag
from srcli.progress import Reporter
from srcli.raster.discovery import find_images, is_single_image, may_be_image
from srcli.raster.grouping import find_scenes, group_stacks
from srcli.raster.paths import get_file_name
from srcli.raster.products.band_files import select_stack_files
from srcli.raster.products.collection import list_collection_items
from srcli.raster.readers.mosaic import MosaicName

MAX_NAMED_FILES = 6


def list_images(names: Sequence[str], output: str | None = None) -> list[str]:
    """Return the files, products and STAC items that make up one combined image.

    Args:
        names: Files, products, ItemCollections and directories. Sidecars and documents are dropped.
        output: The output's path. It is left out of directories if an earlier run wrote it; otherwise it is an input.

    Raises:
        SrcliError: There is no image.
    """
    images: list[str] = []
    earlier_output = realpath(output) if output and _is_earlier_output(output) else None
    for name in names:
        if items := list_collection_items(name):
            images += items
        elif is_single_image(name) or (not Path(name).is_dir() and may_be_image(name)):
            images.append(name)
        elif Path(name).is_dir():
            images += (str(path) for path in find_images(Path(name)) if realpath(path) != earlier_output)
    if not images:
        raise SrcliError(f"there are no images in {', '.join(names[:3])}")
    return images


def list_stack_files(names: Sequence[str], reporter: Reporter, output: str | None = None) -> list[str]:
    """Return the files to stack among `list_images(names, output)`. `reporter` receives the skipped ones."""
    images = list_images(names, output)
    # A directory that holds only outputs is stacked deliberately.
    originals = [name for name in images if len(names) > 1 or not _is_earlier_output(name)]
    files = select_stack_files(originals or images, is_directory_listing=len(names) == 1)
    if skipped := [get_file_name(name) for name in images if name not in files]:
        listed = ", ".join(skipped[:MAX_NAMED_FILES]) + ", ..." * (len(skipped) > MAX_NAMED_FILES)
        reporter.log_message(f"Skipping previews, ancillary rasters, resampled copies and earlier outputs: {listed}")
    return files


def build_mosaic(names: Sequence[str], is_stacked: bool, output: str | None) -> MosaicName:
    """Return the mosaic of `list_images(names, output)`, named after the first of `names`.

    Band files are grouped into tiles by `group_band_files`, which takes `is_stacked`.
    """
    return MosaicName(names[0], group_band_files(list_images(names, output), is_stacked))


def group_band_files(images: Sequence[str], is_stacked: bool) -> list[str]:
    """Return the tiles or dates that `images` form.

    The files of each directory or scene are one stack if `is_stacked`, or if there are known band files of one scene,
    which can be neither tiles nor dates of each other.
    """
    return group_stacks(images) if is_stacked or find_scenes(images) else list(images)


def suggest_stack(names: Sequence[str], reporter: Reporter) -> None:
    """Suggest the `stack` option to `reporter` if `names` include several band files of one scene."""
    if files := next(iter(find_scenes(names).values()), None):
        reporter.log_message(
            f"{get_file_name(files[0])} and {len(files) - 1} more are bands of one scene, and each is upscaled alone; ",
            Parameter("stack", True),
            " writes them to one file, and sharpens the low-resolution ones with the others",
        )


def _is_earlier_output(path: str) -> bool:
    with suppress(SrcliError):
        return Path(path).is_file() and bool(read_source_tag(path))
    return False
