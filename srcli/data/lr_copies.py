"""Detects low-resolution copies among the images of a dataset, which must not be used as references."""

from collections.abc import Iterator
from itertools import combinations, islice
from pathlib import Path

from srcli.data.lr_source import LrSource
from srcli.data.name_matching import HR_PATTERN, LR_PATTERN, group_by_base_name
from srcli.data.pairing import get_common_window, read_headers
from srcli.errors import Parameter, SrcliError, UsageError
from srcli.progress import Reporter
from srcli.raster.factory import open_raster
from srcli.raster.readers.base import ReadOptions
from srcli.raster.windows import Window

MAX_COPY_CANDIDATES = 8


def reject_lr_copies(images: dict[str, Path], read_options: ReadOptions) -> None:
    """Check that `images`, read with `read_options`, has no downsampled copies, which would be used as references.

    Raises:
        UsageError: It has such a copy.
    """
    if pair := _find_pair_by_name(images) or _find_pair_by_content(images, read_options):
        hr, lr = pair
        raise UsageError(
            f"the data has both high- and low-resolution images, such as {hr} and {lr}; pass them separately, as ",
            Parameter("data", str(hr.parent)),
            " and ",
            Parameter("coarse", str(lr.parent)),
        )


def _find_pair_by_name(images: dict[str, Path]) -> tuple[Path, Path] | None:
    """Return one of `images` with a token such as `HR` in its name and one with a token such as `LR`, or None."""
    hr, lr = ({name for name in images if pattern.search(name)} for pattern in (HR_PATTERN, LR_PATTERN))
    return (images[min(hr - lr)], images[min(lr - hr)]) if hr - lr and lr - hr else None


def _find_pair_by_content(images: dict[str, Path], read_options: ReadOptions) -> tuple[Path, Path] | None:
    candidates = islice(_find_copy_candidates(images, read_options), MAX_COPY_CANDIDATES)
    return next(((hr, lr) for hr, lr, scale in candidates if _is_lr_copy(hr, lr, scale)), None)


def _find_copy_candidates(images: dict[str, Path], read_options: ReadOptions) -> Iterator[tuple[Path, Path, int]]:
    """Yield (hr_path, lr_path, scale) for `images` with the same base name whose sizes have an integer ratio."""
    for names in islice(group_by_base_name(images), 8 * MAX_COPY_CANDIDATES):
        group = read_headers({name: images[name] for name in names[:MAX_COPY_CANDIDATES]}, read_options, Reporter())
        for hr, lr in combinations(sorted(group, key=lambda image: -image.metadata.width), 2):
            scale = round(hr.metadata.width / lr.metadata.width)
            if scale > 1 and abs(hr.metadata.height - scale * lr.metadata.height) < scale:
                yield hr.path, lr.path, scale


def _is_lr_copy(hr_path: Path, lr_path: Path, scale: int) -> bool:
    try:
        with open_raster(hr_path) as hr_reader, open_raster(lr_path) as lr_reader:
            common = get_common_window(hr_reader.metadata, lr_reader.metadata, scale)
            window = common.intersection(Window(0, 0, 1024, 1024)).scale(scale)
            return bool(LrSource(lr_path, scale, False).fit_alignment(hr_reader, lr_reader, window))
    except SrcliError:
        return False
