"""A captured model gives what the model gives, or is refused."""

import copy
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from spconv_networks import networks
from test_fusion import randomised

import voxtile as vt
import voxtile.spconv.pytorch as spconv

SMALL = {"stem": 16, "down": ((16, 1), (16, 1))}


class Rerun:
    """In place of a graph, under the interpreter: the same kernels on the same buffers."""

    def __init__(self, run, _):
        self.run, self.borrowed = run, nullcontext

    def replay(self):
        self.result = self.run()


class InOrder:
    def __init__(self, *_):
        self.working, self.join = lambda joins=True: nullcontext(), lambda: None


@pytest.fixture
def graphs(kernels, monkeypatch):
    if kernels.name == "interpreter":
        monkeypatch.setattr("voxtile.capturing.cuda.Graph", Rerun)
        monkeypatch.setattr("voxtile.capturing.cuda.Branch", InOrder)
    with torch.no_grad():
        yield kernels


def scan(rows, shape, device, kind=vt.SparseTensor, batch_size=1, channels=4, dtype=None):
    cells = torch.ones(batch_size, *shape).nonzero().int()
    cells = cells[torch.randperm(len(cells))[:rows]].to(device)
    return kind(torch.randn(len(cells), channels).to(device, dtype), cells, shape, batch_size)


def parts(out):
    if isinstance(out, vt.SparseTensor):
        return out.features, out.coords, out.shape, out.batch_size
    if isinstance(out, spconv.SparseConvTensor):
        return out.features, out.indices, out.spatial_shape, out.batch_size
    return out


def assert_same(got, expected, tolerance=2e-5):
    assert type(got) is type(expected)
    torch.testing.assert_close(parts(got), parts(expected), rtol=tolerance, atol=tolerance)


def ready(model, device):
    return randomised(model).to(device).eval()


class Between(vt.nn.SparseModule):
    """Two layers with `function` on the features between them, or on the tensor if it is `last`."""

    def __init__(self, function=None, last=None):
        super().__init__()
        self.first, self.second = vt.nn.SparseConv(4, 16, 2, 2), vt.nn.SubmanifoldConv(16, 4, 1)
        self.function, self.last = function, last

    def forward(self, x):
        x = self.first(x)
        if self.last:
            return self.last(x)
        return self.second(x.with_features(self.function(x.features)))


NETWORKS = {
    "unet": (lambda: vt.models.UNet(stem_kernel=3, up=((16, 1),) * 2, **SMALL), vt.SparseTensor),
    "spconv unet": (lambda: networks(spconv).unet(up=(16, 16), **SMALL), spconv.SparseConvTensor),
    "pools": (
        lambda: vt.nn.Sequential(
            *(
                vt.nn.MLP(4, 32, 16),
                vt.nn.SparseMaxPool(2),
                vt.nn.SubmanifoldConv(16, 16, groups=16),
            ),
            *(vt.nn.SparseAvgPool(3, 2, 1), vt.nn.SparseConvTranspose(16, 8, 2, 2), vt.nn.ReLU()),
            *(vt.nn.Linear(8, 8), vt.nn.SparseUnpool((1, 1, 2))),
        ),
        vt.SparseTensor,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_one_graph_takes_other_sites_counts_and_grids(graphs, name):
    make, kind = NETWORKS[name]
    model = ready(make(), graphs.device)
    captured = vt.capture(model, scan(40, (8, 9, 10), graphs.device, kind, 2))
    scans = scan(70, (12, 8, 9), graphs.device, kind), scan(9, (5, 5, 6), graphs.device, kind, 3)
    graphs.launches.clear()
    results = [captured(x) for x in scans]
    assert captured.captures == 1
    assert "write_header" not in graphs.launches  # so the model itself did not run
    for x, out in zip(scans, results, strict=True):
        assert_same(out, model(x))


def test_plain_norms_and_residuals_are_folded_in(graphs):
    model = ready(networks(spconv).encoder((16,)), graphs.device)
    x = scan(40, (8, 9, 10), graphs.device, spconv.SparseConvTensor)
    captured = vt.capture(model, x)
    assert [call.function.__name__ for call in captured._program.recording.calls] == ["run"] * 6
    assert_same(captured(x), model(x))


@pytest.mark.parametrize("cause", ["input rows", "reached rows", "cells"])
def test_overflow_grows_the_graph(graphs, cause):
    model = ready(
        vt.nn.Sequential(Between(torch.relu), vt.nn.SparseConv(4, 4, 2, 2)), graphs.device
    )
    block = torch.ones(1, 6, 6, 6).nonzero().int().to(graphs.device)
    features = torch.randn(216, 4, device=graphs.device)
    captured = vt.capture(model, vt.SparseTensor(features, block, (12, 12, 12), 1))
    x = {
        "input rows": lambda: scan(500, (12, 12, 12), graphs.device),
        "reached rows": lambda: vt.SparseTensor(features, 2 * block, (12, 12, 12), 1),
        "cells": lambda: vt.SparseTensor(features, block + (block > 0) * 5000, (6000,) * 3, 1),
    }[cause]()
    for _ in range(2):
        assert_same(captured(x), model(x))
        assert captured.captures == 2


def test_capacity(graphs):
    model = ready(Between(torch.relu), graphs.device)
    captured = vt.capture(model, scan(20, (9, 9, 9), graphs.device), capacity=600)
    x = scan(600, (9, 9, 9), graphs.device)
    assert_same(captured(x), model(x))
    assert (captured.captures, captured.capacity) == (1, 640)
    with pytest.raises(ValueError, match="capacity"):
        vt.capture(model, x, capacity=0)
    with pytest.raises(TypeError, match="SparseTensor"):
        captured(x.features)


@pytest.mark.parametrize("row", [None, (0, 1, 1, 1), (0, -3, 2, 99), (-1, 1, 1, 1)])
def test_empty_duplicate_and_stray_sites(graphs, row):
    layers = spconv.SubMConv3d(4, 16, 3), spconv.SparseConv3d(16, 4, 3, 2, 1)
    model = ready(spconv.SparseSequential(*layers), graphs.device)
    x = scan(30, (6, 6, 6), graphs.device, spconv.SparseConvTensor)
    captured = vt.capture(model, x)
    odd = copy.deepcopy(x)
    if row is None:
        odd = x.select_by_index(torch.arange(0, device=graphs.device))
    else:
        odd.indices[3:5] = torch.tensor(row)
        assert_same(vt.capture(model, odd)(x), model(x))
    for each in odd, x:
        assert_same(captured(each), model(each))
    assert captured.captures == 1


def _edits_a_view(f):
    f = f.clone()
    f[:, :8].mul_(2)
    f[:, 3] = 1
    return f


def _edits_after_a_norm(f):
    out = F.batch_norm(f, f.new_ones(16), f.new_ones(16))
    f.relu_()
    return out + f


ROWWISE = {
    "activations": lambda f: F.gelu(f) * F.silu(f) + F.leaky_relu(f.clone(), inplace=True).tanh(),
    "norms": lambda f: F.layer_norm(f, (16,)) + F.normalize(f) + F.rms_norm(f, (16,)),
    "linear": lambda f: F.linear(f, torch.eye(16, device=f.device), f.new_ones(16)),
    "columns": lambda f: torch.cat(f.chunk(2, 1)[::-1], -1).softmax(1) - f.amax(1, keepdim=True),
    "views": lambda f: f.view(f.shape[0], 4, -1).transpose(1, 2).reshape(f.size(0), -1),
    "edits": _edits_a_view,
    "edits later": _edits_after_a_norm,
    "casts": lambda f: torch.where(f > 0, f.double(), 0.5).float(),
    "lookup": lambda f: torch.eye(16, device=f.device)[f.argmax(1) + f[:, 0].isnan() * 99],
    "no dropout": lambda f: F.dropout(f, training=False),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_rowwise_operators(graphs, name):
    model = ready(Between(ROWWISE[name]), graphs.device)
    captured = vt.capture(model, scan(16, (8, 8, 8), graphs.device))
    x = scan(50, (9, 8, 7), graphs.device)
    assert_same(captured(x), model(x))
    assert captured.captures == 1


def _swallows(f):
    try:
        return f * float(f[:, 0].max())
    except RuntimeError:
        return f


def _unseen(f):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return f.mul_(2)


KEPT = []
REFUSED = {
    "mean": (lambda f: f - f.mean(0), "mixes rows"),
    "total": (lambda f: f / f.sum(), "mixes rows"),
    "attention": (lambda f: (f @ f.T).softmax(1) @ f, "mixes rows"),
    "softmax": (lambda f: f.softmax(-2), "mixes rows"),
    "roll": (lambda f: f.roll(1), "mixes rows"),
    "first row": (lambda f: f - f[0], "mixes rows"),
    "regrouped": (lambda f: f.view(16, -1).view(-1, 16), "mixes rows"),
    "broadcast": (lambda f: (f[:, :1] * f[:, 0]).sum(1, keepdim=True) + f, "mixes rows"),
    "batch statistics": (lambda f: F.batch_norm(f, None, None, training=True), "batch norm"),
    "slice": (lambda f: f[:5000], "slice of the rows"),
    "hidden slice": (lambda f: f[..., :5000, :], "slice of the rows"),
    "count": (lambda f: f / f.shape[0], "number of rows"),
    "length": (lambda f: f * len(f), "number of rows"),
    "branch": (lambda f: f if f.size(0) > 5000 else -f, "number of rows"),
    "made by count": (lambda f: f + f.new_ones(f.shape), "number of rows"),
    "item": (lambda f: f * f.new_ones(()).item(), "on the host"),
    "list": (lambda f: f * f.tolist()[0][0], "on the host"),
    "mask": (lambda f: f[f[:, 0] > 0], "on the host"),
    "data": (lambda f: f - f.data.mean(0), "on the host"),
    "random": (lambda f: F.dropout(f), "random"),
    "swallowed": (_swallows, "mixes rows"),
    "kept": (lambda f: KEPT.append(f) or f, "keeps a tensor"),
    "unseen": (_unseen, "outside PyTorch"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(graphs, name):
    function, reason = REFUSED[name]
    x = scan(16, (30, 30, 30), graphs.device)
    with pytest.raises(vt.CaptureError, match=reason):
        vt.capture(ready(Between(function), graphs.device), x)


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (lambda x: vt.prune(x, x.features[:, 0] > 0), "on the host"),
        (lambda x: vt.sparse_add(x, x), "sites of its own"),
        (lambda x: vt.SparseTensor(x.features, x.coords, (4, 4, 4), 1), "cannot be captured"),
        (lambda x: vt.sample_voxels(x, x.features[:, :3]), "cannot be captured"),
        (lambda x: KEPT.append(x.dense() + 1), "keeps a tensor"),
        (lambda x: object(), "returns a object"),
    ],
)
def test_refused_sparse_operators(graphs, last, reason):
    with pytest.raises(vt.CaptureError, match=reason):
        vt.capture(ready(Between(last=last), graphs.device), scan(16, (8, 8, 8), graphs.device))


def test_refused_state(graphs):
    x, calls = scan(16, (8, 8, 8), graphs.device), torch.zeros(1, device=graphs.device)
    with pytest.raises(vt.CaptureError, match="eval"):
        vt.capture(Between(torch.relu).to(graphs.device), x)
    with pytest.raises(vt.CaptureError, match="outlives"):
        vt.capture(ready(Between(lambda f: f * calls.detach()[:1].add_(1)), graphs.device), x)
    assert calls == 0


@pytest.mark.parametrize(
    ("last", "captures"),
    [
        (lambda x: {"bev": x.dense().flatten(1, 2).cumsum(-1), "x": [x.coords, None]}, [1, 2, 3]),
        (lambda x: x.features[:, : x.shape[0]] * x.shape[0], [1, 2, 2]),
        (lambda x: vt.global_pool(x, "max") + vt.global_pool(x), [1, 1, 2]),
        (lambda x: x.features - vt.global_pool(x)[x.coords[:, 0]], [1, 1, 2]),
    ],
)
def test_a_grid_that_the_model_reads_is_captured_again_when_it_changes(graphs, last, captures):
    model = ready(Between(last=last), graphs.device)
    captured = vt.capture(model, scan(30, (8, 8, 8), graphs.device, batch_size=2))
    for (batch_size, *shape), count in zip(
        [(2, 8, 8, 8), (2, 6, 8, 8), (1, 6, 8, 8)], captures, strict=True
    ):
        x = scan(45, shape, graphs.device, batch_size=batch_size)
        assert_same(captured(x), model(x))
        assert captured.captures == count


def test_spconv_indices_may_be_read_but_not_edited(graphs):
    conv = spconv.SubMConv3d(4, 4, 3).to(graphs.device)

    def model(x):
        x = spconv.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size)
        return conv(x.replace_feature(x.features + x.indices)).dense()

    def edits(x):
        x.indices[:, 1:] //= 2
        return conv(x)

    first, second = (scan(n, (6, 6, 6), graphs.device, spconv.SparseConvTensor) for n in (20, 50))
    assert_same(vt.capture(model, first)(second), model(second))
    with pytest.raises(vt.CaptureError):
        vt.capture(edits, first)


def test_changes_to_the_model_and_to_autocast_are_followed(graphs):
    model, x = ready(Between(torch.relu), graphs.device), scan(30, (8, 8, 8), graphs.device)
    captured = vt.capture(model, x)
    for captures, change in [
        (1, lambda: model.first.weight.data.neg_()),
        (2, lambda: setattr(model.first.bias, "data", model.first.bias + 1)),
        (3, lambda: setattr(model, "second", vt.nn.Linear(16, 3, device=graphs.device).eval())),
        (4, lambda: model.first.register_forward_hook(lambda _, __, y: y.to(torch.float32))),
        (5, lambda: setattr(model, "function", torch.tanh)),
    ]:
        change()
        assert_same(captured(x), model(x))
        assert captured.captures == captures
    with torch.autocast(graphs.device.type, torch.float16), torch.inference_mode():
        assert_same(captured(x), model(x), 2e-3)
    assert_same(captured(x), model(x))
    with pytest.raises(vt.CaptureError, match="eval"):
        model.train()
        captured(x)


def test_without_a_gpu_the_model_runs_as_it_is():
    model, x = Between(lambda f: f - f.mean(0)), scan(30, (8, 8, 8), "cpu")
    captured = vt.capture(model, x)
    assert torch.equal(captured(x).features, model(x).features)
    assert (captured.captures, captured.capacity) == (0, None)


def surface(seed, kind, dtype):
    """A rolling sheet of 2,000 to 60,000 voxels. Each tenth is larger, and each seventh sparser."""
    generator = torch.Generator().manual_seed(seed)
    side = int(torch.randint(45, 110, (), generator=generator)) + 3 * seed * (seed % 10 == 9)
    y, x = torch.ones(side, side).nonzero().T * (3 if seed % 7 == 6 else 1)
    z = (20 + 9 * torch.sin(x / 17 + seed) * torch.cos(y / 11)).long()
    coords = torch.stack([x * 0, z, y, x], 1)[torch.randperm(side * side, generator=generator)]
    shape = [41, *(coords.amax(0)[2:] + 20 + seed).tolist()]
    return kind(torch.randn(len(coords), 4).to("cuda", dtype), coords.int().cuda(), shape, 1)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (vt.models.UNet, vt.SparseTensor),
        (vt.models.Encoder, vt.SparseTensor),
        (networks(spconv).unet, spconv.SparseConvTensor),
        (networks(spconv).encoder, spconv.SparseConvTensor),
    ],
)
@torch.no_grad()
def test_fifty_scans_on_the_gpu(gpu, make, kind):
    model = ready(make(), gpu.device).half()
    captured = vt.capture(model, surface(0, kind, torch.float16))
    scans = [surface(seed, kind, torch.float16) for seed in range(1, 51)]
    results = [captured(x) for x in scans]
    assert 3 <= captured.captures <= 15
    oracle = copy.deepcopy(model).double()
    for x, out in zip(scans, results, strict=True):
        features, *sites = parts(x)
        expected, *expected_sites = parts(oracle(kind(features.double(), *sites)))
        torch.testing.assert_close(list(parts(out)[1:]), expected_sites, rtol=0, atol=0)
        assert (out.features - expected).norm() < 2e-3 * expected.norm()
    gpu.launches.clear()
    assert torch.equal(captured(scans[-1]).features, results[-1].features)
    assert not gpu.launches


@torch.no_grad()
def test_threads_on_their_own_streams_on_the_gpu(gpu):
    model = ready(Between(torch.relu), gpu.device)
    scans = [surface(seed, vt.SparseTensor, torch.float32) for seed in (1, 2)]
    captured, expected = vt.capture(model, scans[0], 20_000), [model(x) for x in scans]
    results = [[], []]
    torch.cuda.synchronize()

    def work(which):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[which] += [captured(scans[which]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(which,)) for which in range(2)]
    for action in "start", "join":
        for thread in threads:
            getattr(thread, action)()
    torch.cuda.synchronize()
    for outs, out in zip(results, expected, strict=True):
        assert len(outs) == 50
        for each in outs:
            assert_same(each, out)
