"""The private library interfaces that srcli depends on. A failure here means that a library has changed one."""

from unittest.mock import patch

import pytest
import spandrel
import torch
from rasterio import warp
from spandrel.architectures.Compact import Compact
from torch.nn import functional as F

from srcli.models.architectures.base import convolve_without_tf32
from srcli.models.external.spandrel import TraceableDescriptor
from srcli.models.flops import MultiplyAddCounter, count_module_multiply_adds
from srcli.raster.env import GDAL_ERRORS


def test_aten_convolution_matches_the_layer():
    layer, images = torch.nn.Conv2d(3, 4, 3, padding=1), torch.rand(1, 3, 5, 6)
    with patch.object(torch.Tensor, "is_cpu", False):
        result = convolve_without_tf32(images, layer)
    torch.testing.assert_close(result, layer(images))


def test_cpu_attention_kernel_is_counted():
    def attend(tokens):
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    assert count_module_multiply_adds(attend, torch.rand(1, 1, 5, 8)) == 2 * 5 * 5 * 8


def test_counting_operations_imports_no_compiler():
    assert not hasattr(MultiplyAddCounter.__torch_dispatch__, "__wrapped__")


def test_gdal_exception_class_is_caught():
    with pytest.raises(GDAL_ERRORS):
        warp.transform("EPSG:4326", 'LOCAL_CS["site",UNIT["metre",1]]', [0], [0])


def test_spandrel_call_function_matches_the_descriptor():
    descriptor = spandrel.ModelLoader().load_from_state_dict(Compact(num_feat=4, num_conv=1, upscale=2).state_dict())
    images = torch.rand(1, 3, 6, 6)
    torch.testing.assert_close(TraceableDescriptor(descriptor)(images), descriptor(images))
