"""Matches low-resolution images, and other tools' predictions, with their reference images by file name."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath

from srcli.iterables import group_by

HR_TOKENS, LR_TOKENS = r"hr|gt|hq|gtmod\d+", r"lr|lq|lrbi\w*"
SEPARATOR = r"[-_. ]"
SUFFIX_START = re.compile(rf"(?={SEPARATOR}(?!\d+(?![\dx])))|(?<!{SEPARATOR})(?=x\d+($|{SEPARATOR}))")
"""Where a suffix such as `x2` or `_IMDN_x4` may start. A bare number is no suffix: `img_2` is not `img`."""


def _compile_token_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|[-_. /])(?:{pattern})(?=$|[-_. /])", re.IGNORECASE)


HR_PATTERN, LR_PATTERN = _compile_token_pattern(HR_TOKENS), _compile_token_pattern(LR_TOKENS)
ROLE_PATTERN = _compile_token_pattern(f"{HR_TOKENS}|{LR_TOKENS}|sr")
SCALE_PATTERN = re.compile(r"x(\d+)(?=$|[-_. /])", re.IGNORECASE)


@dataclass(frozen=True)
class NameMatch:
    """A file whose name is an image's name followed by `suffix`."""

    path: Path
    suffix: str
    scales: frozenset[int]
    """The scales that its suffix and directories name."""
    shared_depth: int
    """The number of class directories that it shares with the image."""


def match_names(
    images: dict[str, Path], candidates: dict[str, Path], scale: int | None = None
) -> dict[Path, list[NameMatch]]:
    """Match files with images by name. No file matches two images, or an image in another class directory.

    Args:
        images: The reference images, by relative name.
        candidates: The files to match, by relative name.
        scale: If set, excludes files whose suffix or directory names only other scales.

    Returns:
        The matches for the path of each image.
    """
    by_key = defaultdict(list)
    for name, path in images.items():
        for key in {_normalize_stem(path.stem), _normalize_stem(path.name)}:
            by_key[key].append(name)
    is_single_directory = len({_get_class_directories(PurePosixPath(name)) for name in candidates}) == 1
    matches = defaultdict(list)
    for candidate, path in candidates.items():
        key, suffix = next((split for split in _split_stem(path.stem) if split[0] in by_key), ("", ""))
        depths = {
            name: _count_shared_directories(images[name], path) for name in by_key.get(key, ()) if images[name] != path
        }
        deepest = [name for name, depth in depths.items() if depth == max(depths.values())]
        if len(deepest) != 1:
            continue
        (name,) = deepest
        needs_shared_class = _get_class_directories(PurePosixPath(candidate)) and (
            _get_class_directories(PurePosixPath(name)) or not is_single_directory
        )
        scale_tokens = SCALE_PATTERN.findall(f"{PurePosixPath(candidate).parent}/{suffix}")
        match = NameMatch(path, suffix, frozenset(map(int, scale_tokens)), depths[name])
        if (depths[name] or not needs_shared_class) and (not scale or not match.scales or scale in match.scales):
            matches[images[name]].append(match)
    for image, image_matches in matches.items():
        max_depth = max(match.shared_depth for match in image_matches)
        matches[image] = [match for match in image_matches if match.shared_depth == max_depth]
    return _drop_suffix_outliers(matches)


def group_by_base_name(images: dict[str, Path]) -> Iterable[list[str]]:
    """Return groups of two or more `images` whose names differ only by directory, format or tokens like `_LR`."""
    groups = group_by(images, lambda name: re.sub(rf"{SEPARATOR}?x\d+$", "", _normalize_stem(images[name].stem)))
    return (group for group in groups.values() if len(group) > 1)


def _drop_suffix_outliers(matches: dict[Path, list[NameMatch]]) -> dict[Path, list[NameMatch]]:
    """Keep the `matches` whose suffix is only a scale, or else the most common suffix.

    A tool gives all its files one suffix, so `city_night` is no prediction for `city` among files named `*_IMDN`.
    """
    suffix_counts = Counter(match.suffix for image_matches in matches.values() for match in image_matches)
    max_count = max(suffix_counts.values(), default=0)
    return {
        image: [match for match in image_matches if not SCALE_PATTERN.sub("", match.suffix).strip("-_. ")]
        or [match for match in image_matches if suffix_counts[match.suffix] == max_count]
        for image, image_matches in matches.items()
    }


def fold_name(name: str) -> str:
    """Return `name` in one case and Unicode normal form. macOS stores names decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def _normalize_stem(stem: str) -> str:
    return fold_name(ROLE_PATTERN.sub("", stem).strip("-_. ") or stem)


def _split_stem(stem: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split `stem` into a name and a suffix, longest name first."""
    key = _normalize_stem(stem)
    boundaries = [len(key), *reversed([match.start() for match in SUFFIX_START.finditer(key)])]
    return ((key[:boundary], key[boundary:]) for boundary in boundaries)


def _get_class_directories(path: Path | PurePosixPath) -> tuple[str, ...]:
    """Return the directories of `path`, except those like `HR`, `LR_x2` and `X2`, which identify no image."""
    directories = map(fold_name, path.parts[:-1])
    return tuple(name for name in directories if not (ROLE_PATTERN.search(name) or SCALE_PATTERN.fullmatch(name)))


def _count_shared_directories(first: Path, second: Path) -> int:
    pairs = zip(*(reversed(_get_class_directories(path.absolute())) for path in (first, second)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
