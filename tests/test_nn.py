"""Modules and the reference networks."""

import copy

import pytest
import torch
from oracle import assert_near, at_sites, random_tensor

import voxtile as vt


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (vt.nn.SubmanifoldConv, torch.nn.Conv2d, {"dilation": 2}),
        (vt.nn.SparseConv, torch.nn.Conv2d, {"stride": (2, 1), "padding": 1, "groups": 2}),
        (vt.nn.SparseConvTranspose, torch.nn.ConvTranspose2d, {"stride": 2, "output_padding": 1}),
        (vt.nn.SparseInverseConv, torch.nn.ConvTranspose2d, {"dilation": (1, 2)}),
    ],
)
def test_layer_matches_its_dense_twin(backend, ours, theirs, options):
    x = random_tensor(12, (5, 6), 4, backend.device)
    layer = ours(4, 6, 3, ndim=2, device=backend.device, **options)
    twin = theirs(4, 6, 3, **options | {"padding": layer.padding})
    twin.weight.data = layer.weight.data.movedim(-1, int(theirs is torch.nn.Conv2d))
    twin.bias.data = layer.bias.data
    onto = [random_tensor(30, (7, 10), 1, backend.device)] * (ours is vt.nn.SparseInverseConv)
    out = layer(x, *onto, relu=True)
    expected = at_sites(twin.double()(x.dense().double()).relu(), out.coords)
    assert_near(out.features, expected.detach(), torch.float32)
    backend.assert_ran("gather_tiles")


def test_sequential_gives_plain_modules_the_features():
    x = random_tensor(20, (4, 4, 4), 3, "cpu")
    conv, norm = vt.nn.SubmanifoldConv(3, 5), torch.nn.BatchNorm1d(5)
    model = vt.nn.Sequential(conv, vt.nn.Sequential(norm, torch.nn.ReLU()))
    assert torch.equal(model(x).features, norm(conv(x).features).relu())
    assert torch.equal(model[:1](x).features, conv(x).features)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"groups": 3}, "multiples of groups"), ({"ndim": 5}, "ndim"), ({"kernel_size": 2}, "odd")],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        vt.nn.SubmanifoldConv(4, 4, **options)


@pytest.mark.parametrize(
    ("network", "convolutions", "parameters"),
    [(vt.models.UNet, 60, 39_149_844), (vt.models.Encoder, 21, 2_694_880)],
)
def test_sizes_of_the_reference_networks(network, convolutions, parameters):
    weights = list(network().parameters())
    assert sum(weight.dim() == 5 for weight in weights) == convolutions
    assert sum(weight.numel() for weight in weights) == parameters


def test_encoder_shape():
    out = vt.models.Encoder().eval()(random_tensor(50, (41, 160, 144), 4, "cpu"))
    assert out.dense().shape == (1, 128, 2, 20, 18)


def test_unet_trains_as_in_float64(backend):
    model = vt.models.UNet(3, 5, stem=16, stem_kernel=3, down=[(16, 1)], up=[(16, 1)])
    x = random_tensor(60, (6, 6, 5), 3, "cpu", batch_size=2, duplicates=4)
    results = []
    for place in ("cpu", torch.float64), (backend.device, torch.float32):
        twin = copy.deepcopy(model).to(*place)
        out = twin(x.to(*place))
        assert torch.equal(out.coords.cpu(), x.coords)
        out.features.square().sum().backward()
        results.append([out.features.detach(), *(p.grad for p in twin.parameters())])
    for exact, found in zip(*results, strict=True):
        assert_near(found, exact, torch.float32, roundings=20)
    backend.assert_ran("gather_tiles", "multiply_pairs")


@pytest.mark.parametrize("network", [vt.models.UNet, vt.models.Encoder])
def test_reference_network_on_a_real_scan(gpu, scans, network):
    x = vt.voxelize(vt.read_points(scans / "kitti.bin", columns=4), 0.2).tensor
    model = network().requires_grad_(False)
    expected = model(x)
    found = model.to(gpu.device)(x.to(gpu.device))
    assert torch.equal(found.coords.cpu(), expected.coords)
    assert_near(found.features, expected.features.double(), torch.float32, roundings=100)


def test_under_torch_compile(backend):
    block = vt.models.blocks.ResidualBlock(4, 16)
    model = vt.nn.Sequential(block, vt.nn.SparseConv(16, 16, 2, 2)).to(backend.device).eval()

    def run(features, coords):
        return model(vt.SparseTensor(features, coords, (8, 8, 8), 1)).dense()

    compiled = torch.compile(run, backend="aot_eager")
    for count in 100, 137:
        x = random_tensor(count, (8, 8, 8), 4, backend.device)
        torch.testing.assert_close(compiled(x.features, x.coords), run(x.features, x.coords))
    backend.assert_ran("gather_tiles")
