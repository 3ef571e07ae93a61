"""Networks under torch.compile give eager's results, and do not recompile for each scan."""

import copy
import pickle

import pytest
import torch
from sparse_operators import Operator
from spconv_networks import networks
from test_capture import SMALL, parts, scan
from test_fusion import randomised
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import voxtile as vt
import voxtile.spconv.pytorch as spconv

SCANS = (90, (16, 17, 18)), (120, (19, 14, 15)), (75, (13, 20, 21)), (140, (22, 12, 16))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Everything(nn.Module):
    """Each operator that changes or reads sites, and a plain norm on a level of unknown size."""

    def __init__(self):
        super().__init__()
        self.down, self.norm = vt.nn.SparseConv(4, 8, 3, 2, 1), nn.BatchNorm1d(8)
        self.up, self.linear = vt.nn.SparseConvTranspose(8, 8, 2, 2), vt.nn.Linear(8, 8)

    def forward(self, features, coords, shape):
        x = self.down(vt.SparseTensor(features, coords, shape, 2))
        x = self.linear(x.with_features(self.norm(x.features)))
        x = vt.sparse_add(vt.sparse_unpool(vt.sparse_max_pool(x, 2), 2, onto=x), x)
        x = self.up(vt.prune(x, x.coords[:, 1] % 2 == 0))
        return vt.sparse_avg_pool(x, 2).dense() + vt.global_pool(x, "max")[..., None, None, None]


def check(model, inputs, backend, training, **options):
    """Returns the number of graphs after each input."""
    model.train(training)
    twin, counter, graphs = copy.deepcopy(model), CompileCounterWithBackend(backend), []
    compiled = torch.compile(twin, backend=counter, **options)
    for arguments in inputs:
        results = []
        for each in compiled, model:
            each.zero_grad()
            with torch.set_grad_enabled(training):
                out = parts(each(*arguments))
            if training:
                (out[0] if isinstance(out, tuple) else out).sin().mean().backward()
            results.append((out, [p.grad for p in each.parameters()], list(each.buffers())))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        graphs.append(counter.frame_count)
    return graphs


def small_unet():
    return randomised(vt.models.UNet(stem_kernel=3, up=((16, 1),) * 2, **SMALL))


@pytest.mark.parametrize("training", [False, True])
def test_native_networks_are_one_graph(device, training):
    inputs = [(scan(*each, device),) for each in SCANS]
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    graphs = check(small_unet().to(device), inputs, backend, training, fullgraph=True)
    assert graphs == [1, 2, 2, 2]


@pytest.mark.parametrize("training", [False, True])
def test_every_operator_is_in_the_graph(device, training):
    scans = [scan(*each, device, batch_size=2) for each in SCANS[:3]]
    inputs = [(x.features, x.coords, x.shape) for x in scans]
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    graphs = check(Everything().to(device), inputs, backend, training, fullgraph=True)
    assert graphs == [1, 2, 2]


def test_an_inverse_layer_returns_to_the_graphs_input(device):
    layer = Operator("native inverse", 4).to(device)
    inputs = [(scan(*each, device),) for each in SCANS[:3]]
    assert check(layer, inputs, "aot_eager", True, fullgraph=True) == [1, 2, 2]


def test_every_operator_trains_on_kernels(kernels):
    x = scan(20, (8, 8, 8), kernels.device, batch_size=2)
    inputs = [(x.features, x.coords, x.shape)]
    check(Everything().to(kernels.device), inputs, "aot_eager", True, fullgraph=True)
    kernels.assert_ran("multiply_pairs", "reduce_neighbours")


def test_compiled_layers_run_our_kernels_and_share_rulebooks(kernels):
    layers = vt.nn.SubmanifoldConv(4, 16), nn.BatchNorm1d(16), vt.nn.SparseConv(16, 16, 2, 2)
    model = vt.nn.Sequential(*layers).to(kernels.device).eval()
    x = scan(40, (8, 8, 8), kernels.device)
    with torch.no_grad():
        expected = model(x)
        kernels.launches.clear()
        out = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert kernels.launches == {"gather_tiles": 2, "lay_out_weight": 2}
    assert torch.equal(out.features, expected.features)
    assert out.domain is expected.domain


def test_results_work_outside_the_graph():
    conv, x = vt.nn.SparseConv(4, 4, 2, 2), scan(40, (8, 8, 8), "cpu")
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert torch.equal(pickle.loads(pickle.dumps(compiled(x))).dense(), conv(x).dense())
        assert torch.equal(compiled(compiled(x)).dense(), conv(conv(x)).dense())
    out = compiled(scan(40, (8, 8, 8), "cpu"))
    loss = out.features.sum()
    del out
    loss.backward()  # with no tensor left that holds the sites
    assert conv.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", [vt.SparseTensor, spconv.SparseConvTensor])
def test_with_graph_breaks(device, kind, training):
    model = small_unet() if kind is vt.SparseTensor else networks(spconv).unet(up=(16, 16), **SMALL)
    inputs = [(scan(*each, device, kind),) for each in SCANS]
    graphs = check(model.to(device), inputs, "eager", training)
    assert graphs[1] == graphs[3]


def test_an_empty_scan_compiles_and_a_lone_site_is_refused_in_training():
    model = vt.nn.Sequential(vt.nn.SparseConv(4, 4, 2, 2), nn.BatchNorm1d(4)).eval()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for x in scan(0, (2, 2, 2), "cpu"), scan(8, (2, 2, 2), "cpu"):
            torch.testing.assert_close(compiled(x).features, model(x).features)
    with pytest.raises(RuntimeError, match=">= 2"):
        compiled(x)
