"""The multi-date network: an unrolled robust regression over dates, whose result is added to a DRDAN's first features.

At each subpixel, a date's value is the surface's plus aliasing, which is linear in the cosine and sine of the date's
two detector phases (its carriers). The four coefficients are the detail above Nyquist. Each fusion block weighs the
dates by their residuals, takes a least-squares step, and refines the coefficients with convolutions.

Dates interact only through weighted sums, so any number of them works, in any order and in chunks of any size. The
fusion's tensors are channels last: (B, H, W, C), or (B, N, H, W, C) for a chunk of N dates.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srcli.errors import UsageError
from srcli.models.architectures.base import make_conv
from srcli.models.architectures.drdan import DRDAN

BAND_COUNT, SUBPIXEL_COUNT, CARRIER_COUNT = 3, 4, 4
VALUE_COUNT = BAND_COUNT * SUBPIXEL_COUNT
COEFFICIENT_COUNT = (1 + CARRIER_COUNT) * VALUE_COUNT
REFERENCE_FEATURE_COUNT, DATE_FEATURE_COUNT = 80, 32
HEAD_COUNT = 4
"""The number of groups of a date's hidden features, each of which is pooled with its own weight."""
WEIGHT_COUNTS = [BAND_COUNT, HEAD_COUNT, 1]
"""A date's weights: for each band, for each head, and one that is only counted."""
MIN_TOTAL_WEIGHT = 0.05


class DateChunk(NamedTuple):
    """The network's input for some of the dates."""

    features: Tensor
    """(B, N, H, W, DATE_FEATURE_COUNT). The first VALUE_COUNT are the differences from the reference."""
    carriers: Tensor
    """(B, N, H, W, CARRIER_COUNT, VALUE_COUNT)"""
    valid_mask: Tensor
    """(B, N, H, W, 1), 0 or 1."""


class FusionInputs(NamedTuple):
    """The network's input apart from the normalized reference itself."""

    reference_features: Tensor
    """(B, H, W, REFERENCE_FEATURE_COUNT)"""
    chunks: Iterable[DateChunk]
    """It is iterated once, and only part of each chunk is retained."""


def _convolve(layer: nn.Conv2d, features: Tensor) -> Tensor:
    """Apply `layer` to channels-last `features` with any leading axes."""
    images, is_pointwise = features.flatten(0, -4).movedim(3, 1), layer.kernel_size == (1, 1)
    # Without a dilation, a CPU's algorithm for a 1x1 kernel, and so its rounding, depends on the number of threads.
    output = F.conv2d(images, layer.weight, layer.bias, dilation=2) if images.is_cpu and is_pointwise else layer(images)
    return output.movedim(1, 3).unflatten(0, features.shape[:-3])


class FusionBlock(nn.Module):
    """One iteration of the regression."""

    def __init__(self, width: int, date_width: int) -> None:
        """Build the layers for `width` features that all dates share, and `date_width` for each date."""
        super().__init__()
        self.context = make_conv(width, date_width, 1)
        self.date_first = make_conv(date_width + VALUE_COUNT + BAND_COUNT + 1, date_width, 3)
        self.date_second = make_conv(date_width, date_width, 3, gain=0.5)
        self.score = make_conv(date_width, sum(WEIGHT_COUNTS), 1, gain=0.1)
        self.read_coefficients = make_conv(COEFFICIENT_COUNT + HEAD_COUNT, width, 3, gain=0.7)
        self.read_statistics = make_conv(date_width + COEFFICIENT_COUNT + BAND_COUNT + 1, width, 1, gain=0.7)
        self.first = make_conv(width, width, 3)
        self.second = make_conv(width, width, 3, gain=0.5)
        self.refine = make_conv(width, COEFFICIENT_COUNT, 1, gain=0.02)

    def forward(
        self, shared: Tensor, coefficients: Tensor, hidden: list[Tensor], chunks: Sequence[DateChunk]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Run the iteration.

        Args:
            shared: The features that all dates share.
            coefficients: The current estimates of each subpixel's value, and of its aliasing for each carrier.
            hidden: Each chunk's hidden features. They are replaced one by one, which halves the peak memory.
            chunks: The dates, with only their differences as features.

        Returns:
            The new `shared` and `coefficients`, and each chunk's weights (B, N, H, W), as a mean over bands.
        """
        coefficients = coefficients + _convolve(self.refine, shared)
        context, sums, weights = _convolve(self.context, shared), list[Tensor](), []
        for index, chunk in enumerate(chunks):
            hidden[index], weight, terms = self._observe_dates(context, coefficients, hidden[index], chunk)
            sums = [total + term for total, term in zip(sums, terms, strict=True)] if sums else terms
            weights.append(weight)
        return *self._update_estimates(shared, coefficients, *sums), weights

    def _observe_dates(
        self, context: Tensor, coefficients: Tensor, hidden: Tensor, chunk: DateChunk
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the new `hidden`, the weights of `chunk`, and its weighted sums for `_update_estimates`."""
        differences, carriers, mask = chunk
        level, aliasing = coefficients.unflatten(3, (-1, VALUE_COUNT))[:, None].split([1, CARRIER_COUNT], 4)
        residuals = (differences - level[..., 0, :] - (aliasing * carriers).sum(4)) * mask
        mismatch = (residuals.square().unflatten(4, (BAND_COUNT, SUBPIXEL_COUNT)).mean(5) + 1e-4).sqrt()
        inputs = torch.cat([part.to(hidden.dtype) for part in (hidden, 2 * residuals, mismatch, mask)], 4)
        hidden = hidden + _convolve(self.date_second, (_convolve(self.date_first, inputs) + context[:, None]).relu())

        scores = _convolve(self.score, hidden).float() + 1 - 2 * mismatch.mean(4, keepdim=True)
        # A sigmoid. On a CPU the last bit of `sigmoid` itself depends on where threads split the work.
        weights = (1 + (scores / 2).tanh()) * (mask / 2)
        band_weights, head_weights, _ = weights.split(WEIGHT_COUNTS, 4)
        value_weights = band_weights.repeat_interleave(SUBPIXEL_COUNT, 4)
        pooled = (hidden.unflatten(4, (HEAD_COUNT, -1)) * head_weights[..., None]).flatten(4)
        weighted_carriers = value_weights[..., None, :] * carriers
        # A residual is mostly aliasing. Multiplied by its carrier, it returns to the frequency that it came from.
        terms = (
            weights,
            pooled,
            value_weights * residuals,
            weighted_carriers,
            weighted_carriers * residuals[..., None, :],
        )
        return hidden, band_weights.mean(4), [term.sum(1) if term.shape[1] > 1 else term[:, 0] for term in terms]

    def _update_estimates(
        self,
        shared: Tensor,
        coefficients: Tensor,
        weight_sum: Tensor,
        hidden_sum: Tensor,
        residual_sum: Tensor,
        carrier_sum: Tensor,
        product_sum: Tensor,
    ) -> tuple[Tensor, Tensor]:
        totals = weight_sum + MIN_TOTAL_WEIGHT
        band_totals, head_totals, _ = totals.split(WEIGHT_COUNTS, 3)
        value_totals = band_totals.repeat_interleave(SUBPIXEL_COUNT, 3)
        pooled = (hidden_sum.unflatten(3, (HEAD_COUNT, -1)) / head_totals[..., None]).flatten(3)
        mean, mean_carriers = residual_sum / value_totals, carrier_sum / value_totals[..., None, :]
        covariances = (product_sum / value_totals[..., None, :] - mean[..., None, :] * mean_carriers).flatten(3)
        # A carrier's variance is 1/2 over many dates, so the exact step is 2. Few dates need a shorter one.
        coefficients = coefficients + torch.cat([mean, 1.5 * covariances], 3)

        coverage = mean_carriers.unflatten(4, (BAND_COUNT, SUBPIXEL_COUNT)).mean(5).flatten(3)
        band_noise, head_noise, count_noise = (1 + totals).rsqrt().split(WEIGHT_COUNTS, 3)
        estimates = torch.cat([3 * coefficients, head_noise], 3)
        statistics = torch.cat([pooled, 6 * covariances, coverage, band_noise, count_noise], 3)
        shared = shared + _convolve(self.read_coefficients, estimates) + _convolve(self.read_statistics, statistics)
        return shared + _convolve(self.second, _convolve(self.first, shared).relu()), coefficients


class Fusion(nn.Module):
    """The front end, which reduces all dates to one feature map."""

    def __init__(self, width: int, date_width: int, block_count: int) -> None:
        """Build `block_count` blocks, with `width` shared features and `date_width` for each date."""
        super().__init__()
        self.reference_stem = make_conv(REFERENCE_FEATURE_COUNT, width, 3)
        self.date_stem = make_conv(DATE_FEATURE_COUNT, date_width, 3)
        self.blocks = nn.ModuleList(FusionBlock(width, date_width) for _ in range(block_count))
        self.project = make_conv(width, width, 1, gain=0.3)

    def forward(self, inputs: FusionInputs) -> tuple[Tensor, Tensor]:
        """Return the features (B, C, H, W) of `inputs` to add to the trunk's, and each date's weight (B, N, H, W)."""
        shared, hidden, chunks = _convolve(self.reference_stem, inputs.reference_features), [], []
        for chunk in inputs.chunks:
            hidden.append(_convolve(self.date_stem, chunk.features))
            chunks.append(chunk._replace(features=chunk.features[..., :VALUE_COUNT].contiguous()))
        coefficients = inputs.reference_features.new_zeros(*shared.shape[:3], COEFFICIENT_COUNT)
        for block in self.blocks:
            shared, coefficients, weights = block(shared, coefficients, hidden, chunks)
        return _convolve(self.project, shared).movedim(3, 1), torch.cat(weights, 1)


class MultiDate(DRDAN):
    """A DRDAN with a front end. DRDAN's backends run the trunk, given the front end's result as `extra_features`."""

    body_prefixes = (*DRDAN.body_prefixes, "fusion")

    def __init__(self, scale: int, blocks: int = 8, width: int = 32, units: int = 2, date_width: int = 24) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks in the trunk.
            width: The number of feature channels in the trunk, and shared among dates in the front end.
            units: The number of blocks in the front end.
            date_width: The number of feature channels for each date. It is rounded up to a multiple of HEAD_COUNT.
        """
        super().__init__(scale, blocks, width)
        self.fusion = Fusion(width, date_width + -date_width % HEAD_COUNT, units)

    def forward(self, x: Tensor, dates: FusionInputs | None = None) -> Tensor:
        """Return the upscaled images for the normalized reference `x` (B, 3, H, W) and its `dates`.

        Raises:
            UsageError: `dates` is missing.
        """
        if dates is None:
            raise UsageError("a multi-date network needs registered dates; run it with `upscale` or `upscale_array`")
        return self.compute_output(x, self.blocks(self.head(x - 0.5) + self.fusion(dates)[0]))
