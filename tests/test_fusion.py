"""Fused convolution, BatchNorm1d and ReLU, against PyTorch's modules in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import voxtile as vt
import voxtile.spconv.pytorch as spconv
from voxtile.models.blocks import ResidualBlock
from voxtile.spconv.tensorview import Activation

SHAPE = 7, 8, 9
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def scan(channels, device, dtype=torch.float32, rows=150):
    cells = torch.ones(1, *SHAPE).nonzero()[torch.randperm(7 * 8 * 9)[:rows]].int()
    return vt.SparseTensor(torch.randn(rows, channels), cells, SHAPE, 1).to(device, dtype)


def randomised(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
    return model


def one_by_one(model, x):
    """The oracle: each module alone, in float64 on the portable path."""
    for module in model:
        is_sparse = isinstance(module, vt.nn.SparseModule)
        x = module(x) if is_sparse else x.with_features(module(x.features))
    return x.features


def assert_near(got, expected, dtype=torch.float32):
    assert got.shape == expected.shape
    error = (got.double() - expected).norm() / expected.double().norm().clamp(min=1e-30)
    assert error <= TOLERANCES[dtype]


CONVS = {
    "submanifold": lambda: vt.nn.SubmanifoldConv(16, 24),
    "narrow": lambda: vt.nn.SubmanifoldConv(4, 24, 5),
    "strided": lambda: vt.nn.SparseConv(16, 24, 2, 2, bias=False),
    "transposed": lambda: vt.nn.SparseConvTranspose(16, 24, 2, 2),
    "pointwise": lambda: vt.nn.SubmanifoldConv(16, 24, 1),
    "depthwise": lambda: vt.nn.SubmanifoldConv(24, 24, groups=24),
    "wide depthwise": lambda: vt.nn.SubmanifoldConv(128, 128, groups=128),
    "strided depthwise": lambda: vt.nn.SparseConv(24, 24, 2, 2, groups=24),
}


def forbid(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(nn.functional, name, lambda *_, **__: pytest.fail("not fused"))


@pytest.mark.parametrize("kind", CONVS)
@torch.no_grad()
def test_evaluation_is_the_convolution_alone(kernels, monkeypatch, kind):
    conv = CONVS[kind]()
    model = vt.nn.Sequential(conv, nn.BatchNorm1d(conv.out_channels, eps=0.3), nn.ReLU())
    model = randomised(model).to(kernels.device).eval()
    x = scan(conv.in_channels, kernels.device, rows=60)
    expected = one_by_one(copy.deepcopy(model).double(), x.to(torch.float64))
    conv(x)
    kernels.launches.clear()
    conv(x)
    alone = kernels.launches.copy()
    kernels.launches.clear()
    forbid(monkeypatch, "batch_norm", "relu")
    assert_near(model(x).features, expected)
    assert kernels.launches == alone != {}


@pytest.mark.parametrize("kind", ["submanifold", "narrow", "pointwise", "depthwise"])
@torch.no_grad()
def test_evaluation_fuses_on_the_cpu(monkeypatch, with_and_without_numba, short_bands, kind):
    conv = CONVS[kind]()
    model = randomised(vt.nn.Sequential(conv, nn.BatchNorm1d(24, eps=0.3))).eval()
    x, residual = scan(conv.in_channels, "cpu"), torch.randn(150, 24)
    expected = one_by_one(copy.deepcopy(model).double(), x.to(torch.float64))
    forbid(monkeypatch, "batch_norm")
    assert_near(model(x, residual=residual, relu=True).features, (expected + residual).relu())


@pytest.mark.parametrize(
    ("dtype", "channels", "options", "residual", "relu"),
    [
        (torch.float32, 24, {}, False, True),
        (torch.float32, 300, {"momentum": 0.3}, True, True),
        (torch.float32, 5, {"affine": False}, True, False),
        (torch.float32, 16, {"track_running_stats": False}, False, False),
        (torch.float16, 96, {}, True, False),
        (torch.bfloat16, 32, {}, False, False),
    ],
)
def test_training_matches_pytorch(kernels, monkeypatch, dtype, channels, options, residual, relu):
    kernels.require(dtype)
    conv, norm = (
        vt.nn.SubmanifoldConv(16, channels, bias=False),
        nn.BatchNorm1d(channels, **options),
    )
    model = randomised(vt.nn.Sequential(conv.to(dtype), norm)).to(kernels.device)
    oracle = copy.deepcopy(model).double()
    for _ in range(2):
        x, addend = scan(16, kernels.device, dtype), scan(channels, kernels.device, dtype).features
        wide, wide_addend = x.to(torch.float64), addend.double()
        for leaf in x.features, addend, wide.features, wide_addend:
            leaf.requires_grad_()
        expected = one_by_one(oracle, wide) + wide_addend * residual
        expected = expected.relu() if relu else expected
        with monkeypatch.context() as patch:
            forbid(patch, "batch_norm")
            out = model(x, residual=addend if residual else None, relu=relu).features
        grad = torch.randn_like(out)
        out.backward(grad)
        expected.backward(grad.double())
        assert_near(out, expected, dtype)
        assert_near(x.features.grad, wide.features.grad, dtype)
        if residual:
            assert_near(addend.grad, wide_addend.grad, dtype)
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, dtype)
    for ours, theirs in zip(model.buffers(), oracle.buffers(), strict=True):
        assert_near(ours, theirs, dtype)
    kernels.assert_ran("measure_columns", "merge_moments", "finish_rows", "normalise_back")


@pytest.mark.parametrize("rows", [2, 129, 1500])
def test_statistics_survive_a_large_mean_and_an_outlier(kernels, monkeypatch, rows):
    from voxtile.sparse.norm import kernels as norm_kernels

    if kernels.name == "interpreter":  # so that programs take several tiles
        monkeypatch.setattr(norm_kernels.MOST_PARTS, "value", 4)
    else:
        rows = rows**2
    values = torch.randn(rows, 16, device=kernels.device) + 1000
    values[0, 0] = 1e6
    mean, variance = norm_kernels.statistics(values, (None, None, None, 0.0))
    expected_variance, expected_mean = torch.var_mean(values.double(), 0, correction=0)
    torch.testing.assert_close(mean.double(), expected_mean, rtol=1e-6, atol=0)
    torch.testing.assert_close(variance.double(), expected_variance, rtol=1e-3, atol=0)


class Doubled(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifted(vt.nn.SubmanifoldConv):
    def forward(self, x):
        out = super().forward(x)
        return out.with_features(out.features + 1)


def _replace(place, module):
    return lambda model: model.__setitem__(place, module)


EDITS = {
    "conv hook": lambda m: m[0].register_forward_hook(
        lambda _, __, y: y.with_features(-y.features)
    ),
    "norm hook": lambda m: m[1].register_forward_hook(lambda _, __, out: out - 1),
    "relu hook": lambda m: m[2].register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "own forward": lambda m: setattr(m[2], "forward", torch.abs),
    "norm subclass": _replace(1, Doubled(16)),
    "conv subclass": _replace(0, Shifted(16, 16)),
    "cumulative average": _replace(1, nn.BatchNorm1d(16, momentum=None)),
    "no buffers": _replace(1, nn.BatchNorm1d(16, track_running_stats=False)),
    "sync": _replace(1, nn.SyncBatchNorm(16)),
    "parametrised": lambda m: parametrize.register_parametrization(m[1], "weight", nn.Tanh()),
    "frozen buffers": lambda m: setattr(m[1], "track_running_stats", False),
    "edited data": lambda m: (m[1].running_var.data.mul_(3), m[0].weight.data.neg_()),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_edits_keep_their_meaning(kernels, edit, training):
    model = randomised(
        vt.nn.Sequential(vt.nn.SubmanifoldConv(16, 16), nn.BatchNorm1d(16), nn.ReLU())
    )
    x = scan(16, kernels.device, rows=30)
    model.to(kernels.device).train(training)(x)
    EDITS[edit](model)
    oracle = copy.deepcopy(model.to(kernels.device).train(training)).double()
    assert_near(model(x).features, one_by_one(oracle, x.to(torch.float64)))
    for ours, theirs in zip(model.buffers(), oracle.buffers(), strict=True):
        assert_near(ours, theirs)


def test_global_and_backward_hooks_see_every_module(kernels):
    model = vt.nn.Sequential(vt.nn.SubmanifoldConv(16, 16), nn.BatchNorm1d(16), nn.ReLU())
    x, seen = scan(16, kernels.device, rows=30), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model.to(kernels.device)(x)
    model[1].register_full_backward_hook(lambda module, *_: seen.append(module))
    model(x).features.sum().backward()
    assert seen == [*model, model, model[1]]


def test_one_row_and_wrong_widths_are_refused_as_pytorch_does(kernels):
    model = vt.nn.Sequential(vt.nn.SubmanifoldConv(16, 16), nn.BatchNorm1d(16)).to(kernels.device)
    with pytest.raises(ValueError, match="more than 1 value"):
        model(scan(16, kernels.device, rows=1))
    assert model(scan(16, kernels.device, rows=0)).features.shape == (0, 16)
    model[1] = nn.BatchNorm1d(8, device=kernels.device)
    with pytest.raises(RuntimeError, match="16 elements"):
        model(scan(16, kernels.device, rows=9))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("outputs", [16, 24])
@torch.no_grad()
def test_blocks_fuse_their_residual(kernels, monkeypatch, training, outputs):
    block = randomised(ResidualBlock(16, outputs)).to(kernels.device).train(training)
    x, oracle = scan(16, kernels.device, rows=40), copy.deepcopy(block).double()
    body, shortcut = (one_by_one(part, x.to(torch.float64)) for part in oracle.children())
    copy.deepcopy(block)(x)  # its rulebooks do add
    with monkeypatch.context() as patch:
        forbid(patch, "batch_norm", "relu")
        patch.setattr(torch.Tensor, "__add__", lambda *_: pytest.fail("not fused"))
        out = block(x).features
    assert_near(out, (body + shortcut).relu())
    seen = []
    block.body.register_forward_hook(lambda _, __, out: seen.append(out.features))
    block(x)
    assert_near(seen[0], body)


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_spconv_containers_fuse(kernels, monkeypatch, training):
    leaky = {"act_type": Activation.LeakyReLU, "act_alpha": 0.1}
    model = spconv.SparseSequential(
        *(spconv.SparseConv3d(16, 16, 2, 2, indice_key="down"), nn.BatchNorm1d(16), nn.ReLU()),
        *(spconv.SubMConv3d(16, 24, 1), spconv.SparseBatchNorm(24), spconv.SparseReLU()),
        *(spconv.conv.SparseConvolution(3, 24, 16, subm=True, **leaky), nn.BatchNorm1d(16)),
        *(spconv.SparseInverseConv3d(16, 16, 2, "down"), nn.ReLU()),
    )
    model, x = randomised(model).to(kernels.device).train(training), scan(16, kernels.device)
    oracle = copy.deepcopy(model).double()
    expected = oracle(spconv.SparseConvTensor(x.features.double(), x.coords, SHAPE, 1))
    forbid(monkeypatch, "batch_norm", "relu")
    out = model(spconv.SparseConvTensor(x.features, x.coords, SHAPE, 1))
    assert_near(out.features, expected.features)
