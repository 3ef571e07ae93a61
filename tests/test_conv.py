"""Values and gradients of every convolution against dense convolution in float64."""

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    KINDS,
    Layer,
    assert_near,
    at_sites,
    check_backend,
    check_layer,
    exact,
    random_tensor,
)

import voxtile as vt
from voxtile.runtime import device as devices
from voxtile.sparse.conv import portable

HALVES = torch.float16, torch.bfloat16


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", KINDS)
def test_random_geometry(backend, kind, seed):
    dtype = (torch.float32, torch.float16, torch.float32)[seed % 3]
    layer = Layer.random(kind, seed)
    check_backend(layer, backend, dtype, 6, 10, count=60, duplicates=9 * (seed >= 4))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_dtypes(backend, kind, dtype):
    check_backend(Layer.usual(kind), backend, dtype, 32, 16, count=150)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [(1, 1), (3, 16), (4, 32), (5, 7), (18, 18), (48, 20), (64, 64), (96, 96), (131, 259)],
)
def test_channel_counts(backend, inputs, outputs, dtype):
    layer = Layer("submanifold", (9, 9), (3, 3), (1, 1), (1, 1), (1, 1))
    check_backend(layer, backend, dtype, inputs, outputs, count=140)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 128), (192, 128), (384, 256), (1024, 1024)])
def test_wide_layers(gpu, inputs, outputs, dtype):
    check_backend(Layer.usual("submanifold", 6), gpu, dtype, inputs, outputs, count=300)


@pytest.mark.parametrize("kind", KINDS)
def test_many_rows(device, with_and_without_numba, kind):
    """Enough for several chunks on the CPU, and for several spans and teams on a GPU."""
    layer = Layer(kind, (200, 160), (3, 3), (1, 1), (1, 1), (1, 1))
    check_layer(layer, device, torch.float32, 64, 72, count=40_000, duplicates=500)


@pytest.mark.parametrize(("on_windows", "groups"), [(False, 1), (False, 2), (True, 1)])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_every_portable_route(monkeypatch, no_numba, short_bands, kind, seed, on_windows, groups):
    monkeypatch.setattr(portable, "_windows_repay", lambda *_: on_windows)
    check_layer(Layer.random(kind, seed), "cpu", torch.float32, 6, 10, 200, 9 * (seed % 2), groups)


@pytest.mark.parametrize("side", [70, 140])
def test_long_sums_of_a_narrow_weight_gradient(device, with_and_without_numba, side):
    x = random_tensor(200_000, (side,) * 3, 4, device)
    weight = torch.randn(4, 3, 3, 3, 4, device=device)
    gradients = []
    for dtype in torch.float32, torch.float64:
        leaf = weight.to(dtype, copy=True).requires_grad_()
        out = vt.submanifold_conv(x.to(dtype), leaf).features
        gradients += torch.autograd.grad(out, leaf, out.detach())
    assert_near(*gradients, torch.float32, roundings=2)


def test_an_infinite_gradient_reaches_only_occupied_taps(backend):
    x = vt.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]]), (3,), 1)
    weight = torch.ones(1, 3, 1, device=backend.device, requires_grad=True)
    out = vt.submanifold_conv(x.to(backend.device), weight).features
    out.backward(out.new_tensor([[torch.inf], [2]]))
    assert weight.grad.flatten().tolist() == [2, torch.inf, torch.inf]


def test_pairs_of_several_spans(kernels, monkeypatch):
    from voxtile.sparse.rulebook import pairs

    monkeypatch.setattr(pairs, "STEP_ROWS", 32)
    monkeypatch.setattr(pairs, "MOST_SPANS", 4)
    layer = Layer("submanifold", (400,), (3,), (1,), (1,), (1,))
    check_backend(layer, kernels, torch.float16, 16, 16, count=700)


@pytest.mark.parametrize("size", [1, 5])
def test_pointwise_and_stem_kernels(backend, size):
    layer = Layer("submanifold", (6,) * 3, (size,) * 3, (1,) * 3, (size // 2,) * 3, (1,) * 3)
    check_backend(layer, backend, torch.float16, 4, 32, duplicates=5)


@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck(device, kind):
    layer = Layer.usual(kind, 3)
    x, weight, bias, onto = layer.inputs(device, torch.float64, 2, 2, count=5, duplicates=2)

    def run(features, weight, bias):
        return layer.run(x.with_features(features), weight, bias, onto).features

    assert torch.autograd.gradcheck(run, [t.requires_grad_() for t in (x.features, weight, bias)])


def test_second_derivative_raises(backend):
    x, weight, _, _ = Layer.usual("submanifold").inputs(backend.device, torch.float64, 2, 2, 5)
    out = vt.submanifold_conv(x, weight.requires_grad_()).features
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(out.sum(), weight, create_graph=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("learn_scale", [False, True])
def test_epilogue(backend, learn_scale, dtype):
    layer = Layer.usual("submanifold")
    x, weight, bias, _ = layer.inputs(backend.device, dtype, 16, 24)
    scale, shift = torch.randn(2, 24, device=backend.device)
    residual = torch.randn(90, 24).to(backend.device, dtype)
    leaves = [x.features, weight, bias, shift, residual, scale][: 5 + learn_scale]
    for leaf in leaves:
        leaf.requires_grad_()
    fused = {"scale": scale, "shift": shift, "residual": residual, "relu": True}
    out = vt.submanifold_conv(x, weight, bias, **fused).features
    grad = torch.randn_like(out)

    twins = [exact(t) for t in (x.features, weight, bias, shift, residual, scale)]
    product, _ = layer.expected(twins[0], x.coords.cpu(), 2, twins[1])
    values = torch.relu((product + twins[2]) * twins[5] + twins[3] + twins[4])
    expected = torch.autograd.grad(values, twins[: len(leaves)], grad.cpu().double())
    assert_near(out, values.detach(), dtype)
    for ours, theirs in zip(torch.autograd.grad(out, leaves, grad), expected, strict=True):
        assert_near(ours, theirs, dtype)
    backend.assert_ran("gather_tiles")


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"),
    [
        *[(8, 8, 8), (3, 3, 3), (264, 264, 264)],  # depthwise
        *[(2, 8, 8), (3, 3, 6), (3, 9, 3), (16, 64, 64), (24, 72, 120)],  # merged
        *[(2, 64, 40), (2, 36, 272), (17, 68, 17)],
    ],
)
def test_groups(backend, groups, inputs, outputs, dtype):
    layer = Layer("submanifold", (9, 9), (3, 3), (1, 1), (1, 1), (1, 1))
    check_backend(layer, backend, dtype, inputs, outputs, count=70, groups=groups)


@pytest.mark.parametrize("groups", [2, 6])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_groups_in_random_geometry(backend, kind, seed, groups):
    layer = Layer.random(kind, seed + 20)
    check_backend(layer, backend, torch.float32, 6, 6, count=30, duplicates=5, groups=groups)


@pytest.mark.parametrize("duplicates", [0, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_wide_depthwise(backend, kind, duplicates):
    layer = Layer(kind, (7, 7), (5, 7), (1, 1), (2, 3), (1, 1))
    layer = layer if kind == "submanifold" else Layer(kind, (4, 4), (3, 3), *[(1, 1)] * 3)
    check_backend(layer, backend, torch.float32, 256, 256, 15, duplicates, groups=256)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [16, 32, 64, 96, 128, 256, 384, 512])
def test_depthwise_widths(gpu, channels, dtype):
    layer = Layer.usual("submanifold", 6)
    check_backend(layer, gpu, dtype, channels, channels, count=301, groups=channels)


@pytest.mark.parametrize("size", [1, 5])
def test_depthwise_kernel_sizes(backend, size):
    layer = Layer("submanifold", (5,) * 3, (size,) * 3, (1,) * 3, (size // 2,) * 3, (1,) * 3)
    check_backend(layer, backend, torch.float16, 8, 8, count=40, duplicates=5, groups=8)


@pytest.mark.parametrize(("channels", "groups"), [(8, 2), (8, 8), (128, 128)])
def test_groups_fuse_the_epilogue_and_keep_apart(backend, channels, groups):
    x = random_tensor(40, (5, 5), channels, backend.device, batch_size=2)
    x.features[0, 0] = torch.nan
    weight = torch.randn(channels, 3, 3, channels // groups, device=backend.device)
    bias, scale, shift = torch.randn(3, channels, device=backend.device)
    fused = {"scale": scale, "shift": shift, "residual": x.features, "relu": True}
    out = vt.submanifold_conv(x, weight, bias, groups=groups, **fused).features
    operands = x.dense().double(), weight.movedim(-1, 1).double(), bias.double()
    product = at_sites(F.conv2d(*operands, padding=1, groups=groups), x.coords)
    expected = torch.relu(product * scale + shift + x.features)
    assert out[0, 0].isnan()
    assert_near(out[:, channels // groups :], expected[:, channels // groups :], torch.float32)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(2, 1, 3), (6, 3, 2), (8, 8, 16)])
def test_special_values_stay_in_their_groups(backend, groups, inputs, outputs, dtype):
    x = random_tensor(140, (400,), groups * inputs, backend.device, dtype)
    rows = x.features.random_(-2, 3)
    weight = rows.new_empty(groups * outputs, 3, inputs).random_(1, 3)
    grad = rows.new_empty(len(rows), groups * outputs).random_(1, 3)
    rows[5, 0], rows[77, -1], grad[9, -1] = torch.inf, torch.nan, -torch.inf
    leaves = rows.requires_grad_(), weight.requires_grad_()
    out = vt.submanifold_conv(x, weight, groups=groups).features
    twins = [exact(leaf) for leaf in leaves]
    places = x.coords[:, 1].cpu()
    targets, sources = ((places - places[:, None]).abs() <= 1).nonzero().T
    taps = twins[1].unflatten(0, (groups, -1))[:, :, places[sources] - places[targets] + 1]
    terms = taps.movedim(2, 0) * twins[0][sources].unflatten(1, (groups, 1, -1))
    expected = terms.new_zeros(out.shape).index_add(0, targets, terms.sum(3).flatten(1))
    found = out, *torch.autograd.grad(out, leaves, grad)
    wanted = expected, *torch.autograd.grad(expected, twins, grad.cpu().double())
    for ours, theirs in zip(found[:2], wanted, strict=False):
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=0, equal_nan=True)
    is_finite = wanted[2].isfinite()  # split float32 products may turn an infinity into NaN
    assert torch.equal(found[2].isfinite().cpu(), is_finite)
    assert torch.equal(found[2].cpu().double()[is_finite], wanted[2][is_finite])
    backend.assert_ran("gather_tiles", "multiply_pairs")


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize(
    ("channels", "sorting_work", "steps"),
    [(16, 0, set()), (96, 2**36, {"pack_tiles"}), (96, 0, {"pack_tiles", "order_keys"})],
)
def test_only_costly_layers_pack_and_sort(
    kernels, monkeypatch, kind, channels, sorting_work, steps
):
    monkeypatch.setattr("voxtile.sparse.conv.configs.SORTING_WORK", sorting_work)
    layer = Layer(kind, (19, 19), (3, 3), (2, 2), (1, 1), (1, 1))
    check_layer(layer, kernels.device, torch.float32, channels, channels, count=9)
    kernels.launches.clear()  # the first costly layer always sorts, to compile that
    check_backend(layer, kernels, torch.float32, channels, channels, count=140)
    assert kernels.launches.keys() & {"pack_tiles", "order_keys"} == steps


def test_a_light_transposed_layer_skips_idle_taps(kernels):
    layer = Layer.usual("transposed")
    check_backend(layer, kernels, torch.float16, 16, 16, count=12)
    x, weight, _, _ = layer.inputs(kernels.device, torch.float16, 16, 16, 12)
    kernels.launches.clear()
    layer.run(x, weight)
    assert kernels.launches.keys() & {"pack_tiles", "order_keys"} == {"pack_tiles"}


def test_transposed_matches_torch(backend):
    x = random_tensor(20, (4, 3, 5), 4, backend.device)
    weight = torch.randn(6, 3, 2, 3, 4, device=backend.device)
    geometry = {"stride": (2, 2, 1), "padding": (1, 0, 1), "dilation": (1, 2, 2)}
    out = vt.sparse_conv_transpose(x, weight, **geometry)
    expected = F.conv_transpose3d(x.dense().double(), weight.movedim(-1, 0).double(), **geometry)
    assert_near(out.dense(), expected, torch.float32)


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("half_features", [False, True])
def test_autocast(backend, half, half_features):
    backend.require(half)
    layer = Layer.usual("submanifold")
    x, weight, bias, _ = layer.inputs(backend.device, torch.float32, 18, 18, count=100)
    x = x.to(half) if half_features else x
    with torch.autocast(backend.device.type, half):
        trained = vt.submanifold_conv(x, weight.requires_grad_(), bias).features
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert torch.equal(vt.submanifold_conv(x, weight, bias).features, trained)
        trained.sum().backward()

    twin = exact(weight.to(half))
    values, _ = layer.expected(exact(x.features.to(half)), x.coords.cpu(), 2, twin)
    assert (trained.dtype, weight.grad.dtype) == (half, torch.float32)
    assert_near(trained, values.detach() + bias.cpu(), half)
    assert_near(weight.grad, torch.autograd.grad(values.sum(), twin)[0], half)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["submanifold", "strided"])
def test_every_size_of_program(kernels, monkeypatch, kind, dtype):
    from voxtile.sparse.conv import configs, gather_kernel

    chip, layer = devices.kernel_chip(kernels.device), Layer(kind, (200,), (3,), (1,), (1,), (1,))
    form = chip, dtype.itemsize, devices.precision(chip, dtype), 128, 256
    monkeypatch.setattr(gather_kernel, "_plan", gather_kernel._plan.__wrapped__)
    for _, config in configs.gather_configs(*form, is_fixed=True):
        monkeypatch.setattr(configs, "gather_configs", lambda *_, config=config: [(99, config)])
        check_backend(layer, kernels, dtype, 128, 256, count=140)
        assert kernels.constants["gather_tiles"]["COLUMNS"] == config.columns
