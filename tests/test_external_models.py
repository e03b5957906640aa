"""ONNX files, spandrel's architectures and users' classes."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SAMPLE, make_imagery, read_raster, to_batch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper, save
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import srcli as library
from srcli.errors import SrcliError, UsageError
from srcli.models.card import ModelCard
from srcli.models.external import onnx
from srcli.models.loading import build_network, complete_settings, load_backend, save_network
from srcli.models.registry import find_architecture_spec, find_model

USER_MODULE_SOURCE = """
from pathlib import Path
from torch import nn
from torch.nn import functional as F
from srcli.resampling import pad_symmetric

Path("imported").touch()

class Net(nn.Module):
    def __init__(self, upscale=4, width=4):
        super().__init__()
        self.upscale = upscale
        self.body = nn.Sequential(nn.Conv2d(12, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.tail = nn.Conv2d(width, 12 * upscale**2, 1)

    def forward(self, x):
        detail = F.pixel_shuffle(self.tail(self.body(F.pixel_unshuffle(x, 2))), 2 * self.upscale)
        return F.interpolate(x, scale_factor=self.upscale) + detail / 100

class Reparameterizing(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 1)
        self.halves = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        self.weight.data = 2 * self.halves.weight.data
        return super().forward(pad_symmetric(x, 2, -1))[..., 1:-3]

class SizeDependent(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 1)

    def forward(self, x):
        return super().forward(x) + (x.shape[2] < 50 or 0)
"""


def write_graph(
    path,
    scale=2,
    bands=3,
    size=("h", "w"),
    radius=1,
    multiple=1,
    channels_last=False,
    error=0.0,
    output_bands=None,
    gain=1,
):
    """Write a graph that blurs with `radius`, upsamples by nearest neighbor, multiplies by `gain` and adds `error`."""
    taps = torch.zeros(2 * radius + 1)
    taps[0], taps[radius], taps[-1] = 0.02, 0.96, 0.02
    weight = torch.eye(output_bands or bands, bands)[..., None, None] * taps.outer(taps)
    operators = [("Transpose", [], {"perm": [0, 3, 1, 2]})] * channels_last
    operators += [("SpaceToDepth", [], {"blocksize": multiple}), ("DepthToSpace", [], {"blocksize": multiple})]
    operators += [("Conv", ["weight"], {"pads": [radius] * 4}), ("Resize", ["", "scales"], {}), ("Add", ["error"], {})]
    operators += [("Transpose", [], {"perm": [0, 2, 3, 1]})] * channels_last
    constants = {"weight": gain * weight.numpy(), "scales": [1, 1, scale, scale], "error": error}
    nodes = [
        helper.make_node(op, [f"v{i}", *inputs], [f"v{i + 1}"], **attributes)
        for i, (op, inputs, attributes) in enumerate(operators)
    ]
    shape = [1, *size, bands] if channels_last else [1, bands, *size]
    graph = helper.make_graph(
        nodes,
        "blur",
        [helper.make_tensor_value_info("v0", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(f"v{len(operators)}", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.float32(value), name) for name, value in constants.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return lambda x: F.interpolate(F.conv2d(x, weight, padding=radius), scale_factor=scale)


@pytest.mark.parametrize(
    ("properties", "halo"),
    [
        ({"scale": 5, "bands": 1, "multiple": 1}, 8),
        ({"scale": 2, "bands": 4, "multiple": 6, "radius": 14}, 16),
        ({"scale": 1, "bands": 3, "multiple": 8, "channels_last": True}, 8),
    ],
)
def test_onnx_file_is_probed_and_accepts_any_size(properties, halo):
    expected = write_graph("net.onnx", **properties)
    model = find_model("net.onnx")
    card = model.card
    assert (card.scale, card.bands, card.multiple, card.halo) == (*list(properties.values())[:3], halo)
    images = torch.rand(2, card.bands, 48, 24)
    torch.testing.assert_close(load_backend(model)(images), expected(images))
    assert load_backend(model)(images[..., :7, :1]).shape == (2, card.bands, 7 * card.scale, card.scale)


@given(st.integers(1, 70), st.integers(1, 70))
def test_fixed_size_graph_is_tiled_without_seams(height, width):
    expected = write_graph("fixed.onnx", size=(16, 24), radius=2)
    images = torch.rand(1, 3, height, width)
    result = load_backend(find_model("fixed.onnx"))(images)
    assert result.shape == (1, 3, 2 * height, 2 * width)
    torch.testing.assert_close(result[..., :-4, :-4], expected(images)[..., :-4, :-4])


def test_input_is_rescaled_for_a_graph_that_expects_0_to_255():
    expected, images = write_graph("bytes.onnx", error=0.4), torch.rand(1, 3, 9, 9)
    torch.testing.assert_close(load_backend(find_model("bytes.onnx"))(images), expected(images), atol=2e-3, rtol=0)
    assert "0 to 255" in load_backend(find_model("bytes.onnx")).notice


@pytest.mark.parametrize(("gain", "offset"), [(255, 0), (2, -1), (1 / 255, 0)])
def test_output_is_rescaled_for_a_graph_whose_ranges_differ(gain, offset):
    expected, images = write_graph("net.onnx", gain=gain, error=offset), torch.rand(1, 3, 9, 9)
    backend = load_backend(find_model("net.onnx"))
    torch.testing.assert_close(backend(images), expected(images), atol=0.02, rtol=0)
    assert "and returns" in backend.notice


def test_graph_with_an_unknown_output_range_is_rejected():
    write_graph("net.onnx", gain=4000)
    with pytest.raises(SrcliError, match="must take and return values"):
        find_model("net.onnx")


def test_unsupported_onnx_file_is_rejected_with_the_cause(srcli, monkeypatch):
    write_graph("mask.onnx", output_bands=1)
    assert "same bands" in srcli("upscale -m mask.onnx -o out.tif", SAMPLE, status=1).err
    Path("cut.onnx").write_bytes(Path("mask.onnx").read_bytes()[:99])
    assert "cannot load" in srcli("upscale -m cut.onnx -o out.tif", SAMPLE, status=1).err
    write_graph("net.onnx")
    with pytest.raises(UsageError, match="choose auto or fp32"):
        load_backend(find_model("net.onnx"), "cpu", "int8")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SrcliError, match="pip install onnxruntime"):
        onnx.import_runtime.__wrapped__()


def test_onnx_runtime_starts_with_its_telemetry_off(monkeypatch):
    Path("stub").mkdir()
    Path("stub/onnxruntime.py").write_text(
        "import os\nseen = [os.environ.get('ORT_DISABLE_TELEMETRY')]\n"
        "def disable_telemetry_events(): seen.append('disabled')"
    )
    onnx.import_runtime()
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.syspath_prepend("stub")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    assert onnx.import_runtime.__wrapped__().seen == ["1", "disabled"]
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "0"


def test_an_exported_model_gives_the_same_pixels(srcli):
    card = ModelCard("small", "drdan", 3, 12, {"blocks": 1, "width": 16}, degradation="box")
    save_network(build_network("drdan", 3, card.settings), card, Path("small.safetensors"))
    assert json.loads(srcli("export -m small.safetensors --json").out)["output"] == "small-x3.onnx"
    assert find_model("small-x3.onnx").card == card
    assert b"drdan.py" not in Path("small-x3.onnx").read_bytes()
    for name in ("small.safetensors", "small-x3.onnx"):
        srcli(f"upscale -m {name} --precision fp32 -o {name}.tif", SAMPLE)
    differences = np.abs(read_raster("small.safetensors.tif").astype(int) - read_raster("small-x3.onnx.tif"))
    assert differences.max() <= 1
    assert differences.mean() < 1e-3
    assert "--overwrite" in srcli("export -m small.safetensors", status=2).err
    assert ".onnx" in srcli("export -m small.safetensors -o small.safetensors --overwrite", status=2).err


@pytest.fixture
def user_module():
    Path("own_nets.py").write_text(USER_MODULE_SOURCE)
    yield "own_nets:Net"
    sys.modules.pop("own_nets", None)


def test_a_users_module_is_imported_only_when_the_user_names_it(user_module, srcli):
    architecture = find_architecture_spec(user_module).architecture
    settings = complete_settings(architecture, {"width": 6})
    network = build_network(architecture, 3, settings).eval()
    save_network(network, ModelCard("own", architecture, 3, 8, settings), Path("own.safetensors"))
    del sys.modules["own_nets"]
    Path("imported").unlink()
    assert f"{user_module}@own.safetensors" in srcli("upscale -m own.safetensors -o out.tif", SAMPLE, status=2).err
    with pytest.raises(UsageError, match="name it yourself"):
        build_network(user_module, 3, {})
    assert not Path("imported").exists()
    images = to_batch(make_imagery(7, 9))
    assert torch.equal(load_backend(find_model(f"{user_module}@own.safetensors"), "cpu")(images), network(images))
    loaded = library.load_network(f"{user_module}@own.safetensors")
    assert type(loaded).__name__ == "Net"
    assert loaded.state_dict().keys() == load_file("own.safetensors").keys()


def test_external_weights_load_into_the_named_class(user_module):
    module = build_network(find_architecture_spec(user_module).architecture, 3, {}).unwrapped.eval()
    torch.save({"params": module.state_dict(prefix="module."), "epoch": 3}, "external.pth")
    model, images = find_model(f"{user_module}@external.pth"), to_batch(make_imagery(8, 6))
    assert (model.card.scale, model.card.multiple) == (3, 2)
    assert torch.equal(load_backend(model, "cpu")(images), module(images))


def test_export_is_written_only_if_it_matches_at_other_sizes(user_module):
    for name in ("Reparameterizing", "SizeDependent"):
        torch.save(
            build_network(find_architecture_spec(f"own_nets:{name}").architecture, 1, {}).unwrapped.state_dict(),
            f"{name}.pth",
        )
    assert library.export(model="own_nets:Reparameterizing@Reparameterizing.pth")["largest_difference"] < 1e-6
    with pytest.raises(SrcliError, match="at other sizes"):
        library.export(model="own_nets:SizeDependent@SizeDependent.pth")
    assert [path.name for path in Path().iterdir() if path.suffix in (".onnx", ".tmp")] == ["Reparameterizing-x1.onnx"]


class ExecutablePayload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_legacy_pickle_is_rejected_with_conversion_advice():
    torch.save({"params": ExecutablePayload()}, "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(SrcliError, match="save it again"):
        find_model("old.pth")
    assert not Path("ran").exists()


def test_no_code_in_a_file_is_run():
    torch.save({"params": ExecutablePayload()}, "objects.pth")
    with pytest.raises(SrcliError, match="runs no code"):
        find_model("objects.pth")
    assert not Path("ran").exists()


def test_file_without_a_card_requires_and_uses_spandrel(monkeypatch):
    layer = torch.nn.Conv2d(1, 4, 3, padding=1, padding_mode="replicate")
    layer.weight.data, layer.bias.data = torch.eye(9)[4].view(1, 1, 3, 3).repeat(4, 1, 1, 1), torch.zeros(4)
    save_file(layer.state_dict(), "external.safetensors")
    monkeypatch.setitem(sys.modules, "spandrel", None)
    with pytest.raises(SrcliError, match="pip install spandrel"):
        find_model("external.safetensors")

    class Descriptor:
        scale, input_channels, supports_half, supports_bfloat16 = 2, 1, False, True
        size_requirements, architecture = SimpleNamespace(multiple_of=4, minimum=0), SimpleNamespace(id="Tiny")

        def load_from_state_dict(self, tensors):
            self.model = torch.nn.Conv2d(1, 4, 3, padding=1)
            self.model.load_state_dict(tensors)
            return self

        def __call__(self, image):
            assert (len(image), image.shape[2] % 4, image.shape[3] % 4) == (1, 0, 0)
            return F.pixel_shuffle(self.model(image), 2)

    spandrel_stub = SimpleNamespace(ModelLoader=Descriptor, ImageModelDescriptor=Descriptor)
    monkeypatch.setitem(sys.modules, "spandrel", spandrel_stub)
    model, images = find_model("external.safetensors"), torch.rand(2, 1, 5, 7)
    assert (model.card.architecture, model.card.bands, model.card.parameters) == ("spandrel Tiny", 1, 40)
    torch.testing.assert_close(load_backend(model, "cpu")(images), F.interpolate(images, scale_factor=2))
    with pytest.raises(UsageError, match="cannot run in fp16"):
        load_backend(model, "cpu", "fp16")
