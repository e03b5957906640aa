"""Training and validation splits, for runs and for prepared datasets.

Format 1 runs and guided runs recompute their split when they resume, so a change to what a seed selects would move
training data into their validation set.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Protocol, Self

from srcli.data.chips import MIN_CHIP_SIZE, Chip, LoadedChip, format_chip_name, map_chips
from srcli.data.manifest import Splits
from srcli.errors import Parameter, SrcliError
from srcli.iterables import group_by
from srcli.raster.windows import Window

DEFAULT_VAL_SHARE = 0.05
MIN_IMAGES_FOR_IMAGE_SPLIT = 10
"""With fewer images than this, a run holds out single chips instead of whole images."""

WINDOW_VAL_INTERVAL = 8
"""A guided run holds out one in this many windows, or this fraction of each window's rows."""
MIN_WINDOWS_FOR_WINDOW_SPLIT = 16

ChipSplit = tuple[list[Chip], list[Chip]]
"""Training chips and validation chips."""


def split_validation(
    training: list[Chip],
    validation: list[Chip],
    *,
    seed: int,
    explicit_validation: list[Chip] | None = None,
    held_out_names: Sequence[str] | None = None,
) -> ChipSplit:
    """Choose the training and validation chips of a run.

    Args:
        training: The dataset's training chips.
        validation: The dataset's own validation chips, if it has any.
        seed: Seeds the random split, which applies if no other argument gives one.
        explicit_validation: Chips that the user named. They replace `validation`, and their files are not trained on.
        held_out_names: The names of a resumed run's validation chips, which images added since must not change.

    Returns:
        The training chips and the validation chips.

    Raises:
        SrcliError: Either list would be empty.
    """
    if explicit_validation is not None:
        paths = {chip.path.resolve() for chip in explicit_validation}
        training = [chip for chip in training + validation if chip.path.resolve() not in paths]
        validation = explicit_validation
    elif not validation:
        training, validation = (
            _restore_split(training, set(held_out_names)) if held_out_names else _split_randomly(training, seed)
        )
    if not training or not validation:
        raise SrcliError(
            "there is too little imagery to both train and validate on; add more, or name some with ", Parameter("val")
        )
    return training, validation


def extend_splits(previous: Splits, positions: dict[str, list[str]], val_share: float, seed: int) -> Splits:
    """Assign each new chip of a prepared dataset to a split.

    Existing chips keep their split, because a model may have trained on them. All chips of an image get the same
    split, unless the dataset has only one image.

    Args:
        previous: The assignments so far.
        positions: The `ManifestEntry.position` of each current chip, by source image.
        val_share: The fraction of images (or of chips, for a single image) to hold out.
        seed: Seeds the random choice.

    Returns:
        A copy of `previous` with the new assignments added.
    """
    unit_splits: dict[tuple[str, str], str | None] = {}
    chip_units = {}
    for source, source_positions in positions.items():
        assigned = previous.get(source, {})
        is_by_chip = len(set(assigned.values())) > 1 or (len(positions) == 1 and not assigned)
        for position in source_positions:
            unit = chip_units[source, position] = (source, position if is_by_chip else "")
            unit_splits[unit] = assigned.get(position) if is_by_chip else next(iter(assigned.values()), None)
    unassigned = [unit for unit, split in unit_splits.items() if split is None]
    held_out = set(_sample_validation_units(unassigned, val_share, random.Random(seed), list(unit_splits.values())))
    splits = {source: dict(assigned) for source, assigned in previous.items()}
    for (source, position), unit in chip_units.items():
        splits.setdefault(source, {})[position] = unit_splits[unit] or ("val" if unit in held_out else "train")
    return splits


class SliceableWindow(Protocol):
    """A window of pixels in memory."""

    @property
    def height(self) -> int:
        """The number of rows."""

    def slice_rows(self, start: int, stop: int) -> Self:
        """Return the rows from `start` up to `stop`."""


def split_windows[W: SliceableWindow](windows: list[W], min_height: int) -> tuple[list[W], list[W]]:
    """Choose the training and validation windows of a guided run.

    Args:
        windows: The windows that were sampled from the training scenes.
        min_height: The fewest rows that a usable window has.

    Returns:
        The training and validation windows. If there are few, the bottom rows of each that is tall enough are held
        out; otherwise, or if none is tall enough, whole windows are.
    """
    training, validation = list(windows), []
    for index, window in enumerate(windows):
        if len(windows) < MIN_WINDOWS_FOR_WINDOW_SPLIT and window.height >= 2 * min_height:
            row = window.height - max(min_height, window.height // WINDOW_VAL_INTERVAL)
            training[index] = window.slice_rows(0, row)
            validation.append(window.slice_rows(row, window.height))
    if not validation:
        validation = training[::WINDOW_VAL_INTERVAL]
        del training[::WINDOW_VAL_INTERVAL]
    return training, validation


def _sample_validation_units[Unit](
    candidates: list[Unit], val_share: float, generator: random.Random, current_splits: Sequence[str | None] = ()
) -> list[Unit]:
    """Draw from `candidates` until `val_share` of all units are held out: at least one, but never all.

    `current_splits` has the split of every unit, None for a candidate. By default all units are candidates.
    """
    unit_count = len(current_splits or candidates)
    target_count = min(unit_count - 1, max(1, round(val_share * unit_count))) if val_share else 0
    return generator.sample(candidates, max(0, min(len(candidates), target_count - current_splits.count("val"))))


def _split_randomly(chips: Sequence[Chip], seed: int) -> ChipSplit:
    """Hold out `DEFAULT_VAL_SHARE` of `chips`, leaving valid pixels in both splits if there are any."""
    is_by_chip = len({chip.path for chip in chips}) < MIN_IMAGES_FOR_IMAGE_SPLIT
    by_unit = group_by(chips, lambda chip: chip.name if is_by_chip else chip.path)
    units, generator = list(by_unit.values()), random.Random(seed)
    drawn = _sample_validation_units(units, DEFAULT_VAL_SHARE, generator)
    others = (unit for unit in generator.sample(units, len(units)) if unit not in drawn and _has_valid_pixels(unit))
    first = next(filter(_has_valid_pixels, drawn), None)
    usable = [first, *islice(others, 1)] if first else list(islice(others, 2))
    if len(usable) == 1 and (parts := [part for chip in usable[0] for part in _subdivide_chip(chip)]) != usable[0]:
        return _split_randomly(parts, seed)
    held_out = {chip for unit in (drawn if first else usable[:1]) for chip in unit}
    return _partition_chips(chips, lambda chip: chip in held_out)


def _restore_split(chips: list[Chip], held_out_names: set[str]) -> ChipSplit:
    """Hold out the chips called `held_out_names`, subdividing the same chips that `_split_randomly` did."""
    parents = {name[:index] for name in held_out_names for index, character in enumerate(name) if character == "@"}
    while True:
        parts = [part for chip in chips for part in (_subdivide_chip(chip) if chip.name in parents else [chip])]
        if parts == chips:
            return _partition_chips(chips, lambda chip: chip.name in held_out_names)
        chips = parts


def _partition_chips(chips: Sequence[Chip], is_held_out: Callable[[Chip], bool]) -> ChipSplit:
    return [chip for chip in chips if not is_held_out(chip)], list(filter(is_held_out, chips))


def _subdivide_chip(chip: Chip) -> list[Chip]:
    """Return the four quadrants of `chip`, or `chip` alone if they would be smaller than `MIN_CHIP_SIZE`."""
    (top, left, bottom, right), step = chip.window, chip.lr_source.scale if chip.lr_source else 1
    if min(chip.window.height, chip.window.width) < 2 * MIN_CHIP_SIZE:
        return [chip]
    row, column = (top + bottom) // (2 * step) * step, (left + right) // (2 * step) * step
    ranges = product(((top, row), (row, bottom)), ((left, column), (column, right)))
    windows = (Window(rows[0], columns[0], rows[1], columns[1]) for rows, columns in ranges)
    return [replace(chip, name=format_chip_name(chip.name, window), window=window) for window in windows]


def _has_valid_pixels(chips: list[Chip]) -> bool:
    def is_usable(loaded: LoadedChip) -> bool:
        valid_mask = loaded.hr.full_mask.any(0)
        return bool(valid_mask.sum() >= min(MIN_CHIP_SIZE**2, valid_mask.size / 2))

    return any(any(map_chips(is_usable, [chip], lambda _: None, thread_count=1)) for chip in chips)
