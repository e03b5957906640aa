"""The papers' baselines, and the count of multiply-adds."""

import pytest
import torch

from srcli.models.flops import count_module_multiply_adds, count_multiply_adds
from srcli.models.loading import build_network
from srcli.models.registry import find_model


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(("name", "thousands"), [("drcn", 1774), ("drrn", 297), ("memnet", 677)])
def test_pre_upsampling_baselines_have_their_published_parameter_counts(name, thousands):
    """The published figures are for luma, and count only the weights of convolutions."""
    shapes = [weight.shape for weight in build_network(name, 2, {}).parameters() if weight.ndim == 4]
    assert round(sum(shape.numel() // (3 if 3 in shape[:2] else 1) for shape in shapes) / 1000) == thousands


@pytest.mark.parametrize(("name", "thousands"), [("msrn", [5930, 6114, 6078]), ("awsrn", [1397, 1476, 1587])])
def test_post_upsampling_baselines_have_their_published_parameter_counts(name, thousands):
    """All six baselines' figures are from the AWSRN paper's table, figs/results.png in ChaofWang/AWSRN."""
    sizes = [count_parameters(build_network(name, scale, {})) / 1000 for scale in (2, 3, 4)]
    assert sizes == pytest.approx(thousands, abs=1)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("drcn", 17974), ("drrn", 6796.9), ("memnet", 2662.4), ("carn", 222.8), ("msrn", 1365.4), ("awsrn", 320.5)],
)
def test_baselines_have_their_published_multiply_adds_for_720p_at_x2(name, billions):
    total = count_module_multiply_adds(build_network(name, 2, {}), torch.zeros(1, 3, 4, 4))
    assert total / 4**2 * 640 * 360 / 1e9 == pytest.approx(billions, rel=0.005)


def test_multiply_adds_of_transposed_convolutions_and_attention():
    tokens = torch.zeros(1, 2, 5, 8)
    transposed = torch.nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2)
    assert count_module_multiply_adds(transposed, torch.zeros(1, 4, 5, 5)) == 25 * 4 * 3 * 9
    assert count_module_multiply_adds(torch.nn.Linear(8, 3), tokens) == 10 * 8 * 3
    attention = torch.nn.functional.scaled_dot_product_attention
    assert count_module_multiply_adds(lambda x: attention(x, x, x), tokens) == 2 * (2 * 5 * 5 * 8)


def test_carn_has_its_published_parameter_count_with_all_three_upsamplers():
    first, *others = (build_network("carn", scale, {}) for scale in (2, 3, 4))
    assert round((count_parameters(first) + sum(count_parameters(other.enlarge) for other in others)) / 1000) == 1592


@pytest.mark.parametrize("name", ["drcn", "drrn", "memnet", "carn", "msrn", "awsrn"])
def test_every_baseline_parameter_receives_a_gradient(name):
    torch.manual_seed(0)
    network = build_network(name, 3, {"width": 8})
    result = network(torch.rand(2, 3, 5, 4))
    result.square().mean().backward()
    assert result.shape == (2, 3, 15, 12)
    assert all(weight.grad is not None and weight.grad.any() for weight in network.parameters())


def test_multiply_adds_are_counted_for_each_input_pixel():
    block = 2 * 9 * 32 * 32 + 96 * 32 + 2
    expected = 9 * 3 * 32 + 8 * block + 9 * 32 * 128 + 4 * 9 * 32 * 3
    assert count_multiply_adds(find_model("drdan-lite", 2)) == pytest.approx(expected, abs=2)
