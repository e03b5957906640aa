"""Published scores, as (PSNR, SSIM) at x2, x3 and x4."""

from srcli.models.card import SCALES
from srcli.models.loading import ARCHITECTURES, complete_settings
from srcli.models.registry import Model

PublishedScores = tuple[float | None, float | None]
UNPUBLISHED: PublishedScores = (None, None)

PUBLISHED_CAVEAT = (
    "Published figures come from other training data, and their papers do not state every detail of the protocol "
    "or the split, so a margin over them is not a like-for-like claim."
)


def _make_x2_scores(psnr: float, ssim: float | None = None) -> tuple[PublishedScores, ...]:
    return (psnr, ssim), UNPUBLISHED, UNPUBLISHED


# A key is an architecture plus any non-default settings. NWPU and COWC are from Tables 3 to 7 of the DRDAN paper.
PUBLISHED: dict[str, dict[str, tuple[PublishedScores, ...]]] = {
    "nwpu": {
        "bicubic": ((32.760, 0.8991), (29.904, 0.8167), (28.283, 0.7524)),
        "srcnn": ((34.033, 0.9136), (30.979, 0.8400), (29.202, 0.7793)),
        "vdsr": ((34.461, 0.9196), (31.469, 0.8517), (29.625, 0.7931)),
        "lgcnet": ((34.216, 0.9162), (31.175, 0.8446), (29.349, 0.7841)),
        "lapsrn": ((34.246, 0.9169), (31.268, 0.8468), (29.677, 0.7942)),
        "edsr": ((34.509, 0.9202), (31.572, 0.8539), (29.781, 0.7972)),
        "wdsr": ((34.570, 0.9210), (31.656, 0.8558), (29.876, 0.8003)),
        "drdan": ((34.698, 0.9229), (31.757, 0.8582), (29.954, 0.8027)),
        "drdan fusion=False channel_attention=False spatial_attention=False": _make_x2_scores(34.561, 0.9210),
        "drdan channel_attention=False spatial_attention=False": _make_x2_scores(34.687, 0.9221),
        "drdan fusion=False spatial_attention=False": _make_x2_scores(34.633, 0.9220),
        "drdan fusion=False channel_attention=False": _make_x2_scores(34.639, 0.9221),
        "drdan spatial_attention=False": _make_x2_scores(34.692, 0.9227),
        "drdan channel_attention=False": _make_x2_scores(34.689, 0.9225),
        "drdan blocks=5": ((34.524, 0.9203), (31.582, 0.8538), (29.789, 0.7971)),
        "drdan blocks=10": ((34.617, 0.9218), (31.677, 0.8562), (29.890, 0.8004)),
        "drdan blocks=15": ((34.663, 0.9224), (31.721, 0.8573), (29.930, 0.8017)),
        "drdan blocks=25": ((34.718, 0.9232), (31.781, 0.8589), (29.972, 0.8034)),
    },
    "cowc": {
        "bicubic": ((32.878, 0.9180), (29.535, 0.8384), (27.722, 0.7725)),
        "srcnn": ((35.056, 0.9341), (31.142, 0.8661), (28.998, 0.8058)),
        "vdsr": ((35.819, 0.9401), (31.897, 0.8788), (29.621, 0.8220)),
        "lgcnet": ((35.433, 0.9371), (31.469, 0.8716), (29.237, 0.8123)),
        "lapsrn": ((35.486, 0.9375), (31.622, 0.8741), (29.700, 0.8236)),
        "edsr": ((35.929, 0.9408), (32.045, 0.8811), (29.853, 0.8270)),
        "wdsr": ((36.014, 0.9416), (32.178, 0.8832), (30.006, 0.8305)),
        "drdan": ((36.236, 0.9434), (32.415, 0.8870), (30.153, 0.8339)),
        "drdan fusion=False channel_attention=False spatial_attention=False": _make_x2_scores(35.971, 0.9414),
        "drdan channel_attention=False spatial_attention=False": _make_x2_scores(36.209, 0.9433),
        "drdan fusion=False spatial_attention=False": _make_x2_scores(36.149, 0.9427),
        "drdan fusion=False channel_attention=False": _make_x2_scores(36.131, 0.9427),
        "drdan spatial_attention=False": _make_x2_scores(36.234, 0.9434),
        "drdan channel_attention=False": _make_x2_scores(36.222, 0.9433),
        "drdan blocks=5": ((35.981, 0.9412), (32.086, 0.8817), (29.865, 0.8273)),
        "drdan blocks=10": ((36.120, 0.9425), (32.263, 0.8845), (30.031, 0.8311)),
        "drdan blocks=15": ((36.198, 0.9431), (32.356, 0.8860), (30.102, 0.8327)),
        "drdan blocks=25": ((36.264, 0.9437), (32.466, 0.8877), (30.187, 0.8346)),
    },
    # As the reproduction at github.com/zgaxddnhh/HAUNet-wjq quotes its paper.
    "ucmerced": {"HAUNet": ((34.46, 0.9333), (30.34, 0.8476), (28.06, 0.7726))},
    # From GAMMNet's abstract.
    "manga109": {"gammnet": _make_x2_scores(39.19)},
    "urban100": {"gammnet": (UNPUBLISHED, UNPUBLISHED, (None, 0.7926))},
}

# PSNR at x2 and x4, from the tables of the AWSRN and SwinIR repositories.
_NATURAL_IMAGE_PSNR = {
    "drcn": {"set5": (37.63, 31.53), "set14": (33.04, 28.02), "urban100": (30.75, 25.14), "manga109": (37.63, 28.98)},
    "drrn": {"set5": (37.74, 31.68), "set14": (33.23, 28.21), "urban100": (31.23, 25.44), "manga109": (37.92, 29.46)},
    "memnet": {"set5": (37.78, 31.74), "set14": (33.28, 28.26), "urban100": (31.31, 25.50)},
    "carn": {"set5": (37.76, 32.13), "set14": (33.52, 28.60), "urban100": (31.92, 26.07), "manga109": (38.36, 30.47)},
    "msrn": {"set5": (38.08, 32.26), "set14": (33.70, 28.63), "urban100": (32.29, 26.22), "manga109": (38.69, 30.57)},
    "awsrn": {"set5": (38.11, 32.27), "set14": (33.78, 28.69), "urban100": (32.49, 26.29), "manga109": (38.87, 30.72)},
}
for _network, _sets in _NATURAL_IMAGE_PSNR.items():
    for _set, (_x2, _x4) in _sets.items():
        PUBLISHED.setdefault(_set, {})[_network] = ((_x2, None), UNPUBLISHED, (_x4, None))

BICUBIC_LUMA_PSNR = {
    "nwpu": (32.76, 29.90, 28.28),
    "set5": (33.66, 30.39, 28.42),
    "set14": (30.28, 27.60, 26.05),
    "b100": (29.56, 27.21, 25.96),
    "urban100": (26.88, 24.46, 23.14),
    "manga109": (30.80, 26.95, 24.89),
}
"""Bicubic's published PSNR on each dataset, which verifies that a local copy has the same images."""
BICUBIC_PSNR_TOLERANCE = 0.15


def get_published_scores(
    dataset: str | None, protocol: str, scale: int, bicubic_psnr: float
) -> dict[str, PublishedScores]:
    """Look up the published scores that are comparable with a whole dataset's under bicubic degradation.

    Args:
        dataset: The dataset's name, or None.
        protocol: The protocol that was used, which must be the papers'.
        scale: The upscaling factor.
        bicubic_psnr: The measured PSNR of bicubic, which must be within `BICUBIC_PSNR_TOLERANCE` of any known value.

    Returns:
        (PSNR, SSIM) by network name; empty if none is comparable.
    """
    if not dataset or scale not in SCALES or protocol != ("rgb" if dataset == "ucmerced" else "luma"):
        return {}
    index = SCALES.index(scale)
    if dataset in BICUBIC_LUMA_PSNR and abs(bicubic_psnr - BICUBIC_LUMA_PSNR[dataset][index]) > BICUBIC_PSNR_TOLERANCE:
        return {}
    return {name: scores[index] for name, scores in PUBLISHED.get(dataset, {}).items()}


def get_published_name(model: Model) -> str | None:
    """Return the `PUBLISHED` key of `model`; None for an external model, or one trained for another degradation."""
    card = model.card
    if card.architecture not in ARCHITECTURES or card.degradation not in ("", "bicubic", "given"):
        return None
    defaults = complete_settings(card.architecture, {})
    settings = defaults | card.settings
    changes = (f"{name}={settings[name]}" for name in defaults if settings[name] != defaults[name])
    return " ".join([card.architecture, *changes])


def select_unimplemented_scores(scores: dict[str, PublishedScores]) -> dict[str, list[float | None]]:
    """Return the `scores` of networks that srcli does not implement, which have no row of their own."""
    return {name: list(values) for name, values in scores.items() if name.split()[0] not in ARCHITECTURES}
