"""Decides, once for a scene, which bands share a network pass and which are regressed on the results.

A network predicts better detail from three correlated bands than from one, and worse from three uncorrelated bands.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from torch import Tensor

from srcli.errors import Parameter, SrcliError
from srcli.raster.data import Array
from srcli.raster.metadata import MAX_INDEPENDENT_BANDS, RasterMetadata
from srcli.resampling import average_neighborhood

MAX_UNEXPLAINED_FRACTION = 0.02
"""The most of a band's detail variance that its predictors may leave. `verify_regression` then tests the rest."""
MAX_PREDICTOR_GROUPS = 4
"""Each predictor's detail stays in memory and is added to every regressed band."""
MIN_CORRELATION = 0.8
"""Between the detail of any two bands in a group."""
MAX_SHARPNESS_RATIO = 1.5
MIN_GROUPED_SHARPNESS = 0.4
"""A less sharp band has been upsampled before. The networks would sharpen it within a group, but not alone."""
RIDGE = 0.01
MAX_CHUNK_BANDS = 4

WindowSampler = Callable[[], Iterable[tuple[Tensor, Array]]]
"""Returns sample windows (bands, height, width) of a scene, each with its valid-data mask."""


@dataclass(frozen=True)
class BandGroup:
    """Bands that share one network pass."""

    bands: tuple[int, ...]
    is_rgb: bool = False
    """Whether they are 8-bit red, green and blue, which need no contrast normalization."""


@dataclass(frozen=True)
class RegressedBands:
    """Bands whose detail is a linear combination of the detail that the network adds to `predictor_bands`."""

    bands: tuple[int, ...]
    predictor_bands: tuple[int, ...]
    weights: tuple[tuple[float, ...], ...]
    """One row for each of `bands`, with one coefficient for each of `predictor_bands`."""


@dataclass(frozen=True)
class BandGrouping:
    """A partition of a scene's bands."""

    groups: tuple[BandGroup, ...]
    regressed: tuple[RegressedBands, ...] = ()
    is_all_rgb: bool = False
    """Whether the scene, unselected bands included, has only 8-bit RGB, so that it needs no halo for normalization."""

    def renumber(self, indexes: Mapping[int, int]) -> "BandGrouping":
        """Return the grouping with each band index replaced by its entry in `indexes`."""

        def translate(bands: Sequence[int]) -> tuple[int, ...]:
            return tuple(indexes[band] for band in bands)

        return BandGrouping(
            tuple(BandGroup(translate(group.bands), group.is_rgb) for group in self.groups),
            tuple(RegressedBands(translate(r.bands), translate(r.predictor_bands), r.weights) for r in self.regressed),
            self.is_all_rgb,
        )


def group_bands(metadata: RasterMetadata, network_bands: int, sampler: WindowSampler) -> BandGrouping:
    """Return the grouping of a scene's bands.

    Args:
        metadata: The scene's metadata, without categorical bands.
        network_bands: The number of bands in one network pass.
        sampler: Called only if the grouping depends on the pixels.

    Raises:
        SrcliError: `network_bands` is not 1, 3 or the scene's band count.
    """
    band_count, rgb = len(metadata.bands), metadata.rgb_indexes
    if network_bands == 1:
        return BandGrouping(tuple(BandGroup((band,), band in rgb) for band in range(band_count)))
    if network_bands != 3:
        if band_count != network_bands:
            problem = f"has {band_count} continuous bands and the model takes {network_bands}"
            raise SrcliError(f"{problem}; select them with ", Parameter("bands"))
        return BandGrouping((BandGroup(tuple(range(band_count)), bool(rgb)),))
    rgb_groups = (BandGroup(rgb, is_rgb=True),) if rgb else ()
    others = [band for band in range(band_count) if band not in rgb]
    if len(others) < 2:
        return BandGrouping((*rgb_groups, *(BandGroup((band,)) for band in others)))

    # From here on, indexes are positions in `others`.
    correlation, norms, sharpness = _compute_detail_statistics(sampler(), others)
    is_equally_sharp = np.abs(np.log(sharpness / sharpness[:, None])) < np.log(MAX_SHARPNESS_RATIO)
    is_sharp = np.minimum(sharpness, sharpness[:, None]) > MIN_GROUPED_SHARPNESS
    groups = _cluster_bands(correlation * is_equally_sharp * is_sharp)
    regressed: tuple[RegressedBands, ...] = ()
    if band_count > MAX_INDEPENDENT_BANDS:
        groups, regressed = _replace_passes_by_regression(groups, correlation, norms)
    grouping = BandGrouping(tuple(map(BandGroup, groups)), regressed).renumber(dict(enumerate(others)))
    return BandGrouping((*rgb_groups, *grouping.groups), grouping.regressed)


def _compute_detail_statistics(windows: Iterable[tuple[Tensor, Array]], bands: list[int]) -> tuple[Array, Array, Array]:
    """Return the correlation matrix of the high-pass detail of `bands`, and each band's detail norm and sharpness.

    Sharpness is the norm of the highest-frequency detail divided by the detail norm.
    """
    gram, high_frequency_power = np.zeros((len(bands), len(bands))), np.zeros(len(bands))
    for values, valid_mask in windows:
        if min(values.shape[1:]) > 6:
            values, is_valid = values[bands].double(), valid_mask[bands, 3:-3, 3:-3]
            means = average_neighborhood(values, (1, 2, 1, 2)), average_neighborhood(values, (1, 1))[:, 2:-2, 2:-2]
            detail, high_frequency = (
                ((values[:, 3:-3, 3:-3] - mean).numpy() * is_valid).reshape(len(bands), -1) for mean in means
            )
            gram += detail @ detail.T
            high_frequency_power += np.square(high_frequency).sum(1)
    norms = np.sqrt(gram.diagonal()).clip(1e-30)
    # Rounded, so that no decision depends on the summation order of threads.
    correlation = (gram / norms / norms[:, None]).round(6)
    return correlation, norms.astype(np.float32).astype(float), np.sqrt(high_frequency_power).clip(1e-30) / norms


def _cluster_bands(affinity: Array) -> list[tuple[int, ...]]:
    """Return groups of up to three bands, merging pairs in descending order of `affinity`."""
    groups: dict[int, tuple[int, ...]] = {band: (band,) for band in range(len(affinity))}
    pairs = np.argwhere(np.triu(affinity >= MIN_CORRELATION, 1)).tolist()
    for first, second in sorted(pairs, key=lambda pair: -affinity[*pair]):
        merged = tuple(sorted({*groups[first], *groups[second]}))
        if len(merged) <= 3 and all(affinity[pair] >= MIN_CORRELATION for pair in combinations(merged, 2)):
            groups |= dict.fromkeys(merged, merged)
    return list(dict.fromkeys(groups.values()))


def _replace_passes_by_regression(
    groups: list[tuple[int, ...]], correlation: Array, norms: Array
) -> tuple[list[tuple[int, ...]], tuple[RegressedBands, ...]]:
    """Greedily select the predictors that explain the most detail, and regress the `groups` that they fully explain.

    Returns:
        The groups that still need a network pass, and the bands of the others.
    """

    def compute_unexplained(bands: Sequence[int]) -> Array:
        return 1 - (_solve_coefficients(correlation, list(bands)) * correlation[:, bands]).sum(1)

    selected: list[tuple[int, ...]] = []
    predictors, unexplained_groups = list[int](), groups
    while unexplained_groups and len(selected) < MAX_PREDICTOR_GROUPS:
        selected.append(min(unexplained_groups, key=lambda group: compute_unexplained([*predictors, *group]).sum()))
        predictors += selected[-1]
        is_unexplained = compute_unexplained(predictors) > MAX_UNEXPLAINED_FRACTION
        unexplained_groups = [group for group in groups if group not in selected and is_unexplained[list(group)].any()]
    weights = (_solve_coefficients(correlation, predictors) * norms[:, None] / norms[predictors]).tolist()
    return selected + unexplained_groups, tuple(
        RegressedBands(group, tuple(predictors), tuple(tuple(weights[band]) for band in group))
        for group in groups
        if group not in selected + unexplained_groups
    )


def _solve_coefficients(correlation: Array, predictor_bands: list[int]) -> Array:
    """Return the ridge regression coefficients of every band's detail on that of `predictor_bands`."""
    gram = correlation[np.ix_(predictor_bands, predictor_bands)] + RIDGE * np.eye(len(predictor_bands))
    return np.linalg.solve(gram, correlation[predictor_bands]).T
