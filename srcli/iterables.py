"""Grouping and sampling of items in memory."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from statistics import fmean


def group_by[Item, Key](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return `items` by their `get_key`, in order. Unlike for `itertools.groupby`, a group need not be consecutive."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def average_by_key[Key](items: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    """Return the mean value of each key in the (key, value) `items`."""
    return {key: fmean(value for _, value in group) for key, group in group_by(items, itemgetter(0)).items()}


def select_evenly[Item](items: Sequence[Item], limit: int | None) -> list[Item]:
    """Return up to `limit` evenly spaced `items`, or all of them if `limit` is None."""
    count = min(limit or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]
