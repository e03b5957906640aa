"""Groups image files into stacks: rasters whose bands are separate files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from srcli.iterables import group_by
from srcli.raster.archives import is_archive
from srcli.raster.paths import get_file_name, is_gdal_name
from srcli.raster.products import is_product_metadata
from srcli.raster.products.band_files import match_band_file, recognize_band_files, select_stack_files
from srcli.raster.products.collection import EmbeddedItem


class StackName(str):
    """The name of a stack, which carries the names of its band `files` so that it can be opened."""

    files: tuple[str, ...]

    def __new__(cls, name: str, files: Sequence[str]) -> Self:
        """Give the stack of `files` the `name` that messages and records show."""
        stack = super().__new__(cls, name)
        stack.files = tuple(files)
        return stack


def is_product(image: str | Path) -> bool:
    """Return whether `image`, as `find_images` lists it, is a product or another dataset of several files."""
    path = Path(image)
    return path.is_dir() or is_archive(path) or is_product_metadata(str(image)) or isinstance(image, EmbeddedItem)


def group_stacks(images: Iterable[str]) -> list[str]:
    """Return `images` as one `StackName` for each directory, or for each scene if a directory has several.

    A product is a stack already, and keeps its name.
    """
    by_kind = group_by(images, is_product)
    stacks, by_directory = by_kind.get(True, []), group_by(by_kind.get(False, []), _get_directory)
    for directory, names in by_directory.items():
        scenes = find_scenes(names)
        by_scene = {f"{directory}/{scene}.tif": files for scene, files in scenes.items()}
        groups = by_scene if len(scenes) > 1 else {directory: names}
        stacks += [StackName(name, select_stack_files(files, True)) for name, files in groups.items()]
    return stacks


def find_scenes(images: Iterable[str]) -> dict[str, list[str]]:
    """Return the known band files among `images`, for each scene that has several, by the scene's name."""
    scenes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in images:
        if match := match_band_file(get_file_name(name)):
            scenes[_get_directory(name), match["scene"]].append(name)
    return {scene: names for (_, scene), names in scenes.items() if len(recognize_band_files(names)) > 1}


def _get_directory(name: str) -> str:
    return name.partition("?")[0].rpartition("/")[0] if is_gdal_name(name) else str(Path(name).parent)
