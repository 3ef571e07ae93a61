"""The compiled loops that serve a CPU where Numba is installed."""

import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from oracle import KINDS, Layer, assert_near, at_sites, check_layer, exact, random_tensor

import voxtile as vt

pytest.importorskip("numba")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's OpenMP interface")

BOTH = {"gather_bands": 2, "sum_taps": 1}


def plane(kind, side):
    return Layer(kind, (side, side), (3, 3), (1, 1), (1, 1), (1, 1))


@pytest.fixture
def launches(monkeypatch):
    """Counts them, and fills their scratch memory with NaNs."""
    from voxtile.runtime.cpu_launch import CpuKernel

    counts, launch, empty = Counter(), CpuKernel.launch, torch.empty

    def counted(kernel, *args):
        counts[kernel.function.__name__] += 1
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", lambda *a, **k: empty(*a, **k).fill_(255))
            launch(kernel, *args)

    monkeypatch.setattr(CpuKernel, "launch", counted)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield counts
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"),
    [(1, 5, 1), (8, 32, 1), (24, 40, 1), (33, 17, 1), (264, 160, 1), (130, 259, 1), (48, 390, 3)],
)
@pytest.mark.parametrize("kind", KINDS)
def test_widths_around_each_block(launches, kind, inputs, outputs, groups):
    check_layer(plane(kind, 9), "cpu", torch.float32, inputs, outputs, 140, 7, groups)
    assert launches == BOTH


@pytest.mark.parametrize("kind", ["submanifold", "transposed"])
def test_several_bands_and_parts(launches, kind):
    torch.set_num_threads(2)
    check_layer(plane(kind, 300), "cpu", torch.float32, 5, 18, count=70_001)
    assert launches == BOTH


@pytest.mark.parametrize("reduction", ["max", "mean", "depthwise"])
def test_reductions_over_several_bands(launches, reduction):
    torch.set_num_threads(2)
    x = random_tensor(2 * 90 * 90, (90, 90), 19, "cpu", batch_size=2)
    weight, dense = torch.randn(19, 3, 3, 1), exact(x.dense())
    x.features.requires_grad_()
    if reduction == "depthwise":
        out = vt.sparse_conv(x, weight, groups=19)
        expected = F.conv2d(dense, weight.movedim(-1, 1).double(), groups=19)
    else:
        name = "max" if reduction == "max" else "avg"
        out = getattr(vt, f"sparse_{name}_pool")(x, 3, 1)
        expected = getattr(F, f"{name}_pool2d")(dense, 3, 1)
    grad = torch.randn_like(expected)
    expected.backward(grad)
    out.features.backward(at_sites(grad, out.coords).float())
    assert_near(out.features, at_sites(expected.detach(), out.coords), torch.float32)
    assert_near(x.features.grad, at_sites(dense.grad, x.coords), torch.float32)
    assert launches == {"reduce_bands": 3 if reduction == "max" else 2}


def test_any_number_of_threads_gives_the_same_bits(launches):
    x, layer = random_tensor(70_001, (300, 300), 16, "cpu"), vt.nn.SubmanifoldConv(16, 20, ndim=2)
    leaves, results = [x.features.requires_grad_(), layer.weight], []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        out = layer(x).features
        results.append((out, *torch.autograd.grad(out, leaves, out.detach())))
    for first, *others in zip(*results, strict=True):
        assert all(torch.equal(first, other) for other in others)
    assert launches == {name: 3 * count for name, count in BOTH.items()}


def test_storage_stays_resizable(launches):
    """FSDP frees a parameter in this way."""
    x, layer = random_tensor(30, (5, 5, 5), 4, "cpu"), vt.nn.SubmanifoldConv(4, 4)
    tensors = x.features, layer.weight, layer(x).features
    assert launches and all(tensor.untyped_storage().resizable() for tensor in tensors)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_loader_after_the_parent_used_threads(launches):
    torch.set_num_threads(2)
    x, layer = random_tensor(3000, (20,) * 3, 16, "cpu"), vt.nn.SubmanifoldConv(16, 16)
    expected = layer.requires_grad_(False)(x).features
    loader = torch.utils.data.DataLoader(
        [0],
        num_workers=1,
        collate_fn=lambda _: layer(x).features,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert launches and torch.equal(next(iter(loader)), expected)


def test_a_damaged_cache(monkeypatch, tmp_path):
    import numba

    from voxtile.runtime.cpu_launch import CpuKernel, own_job
    from voxtile.sparse.conv.cpu_gather import _Job

    def mark(block):
        own_job(block, _Job).out[0] = 7

    def marked():
        mark.__qualname__, out = "mark", torch.zeros(1)
        CpuKernel(mark).launch(_Job(*[0] * len(_Job._fields))._replace(out=out), 0)
        return out.item()

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert marked() == 7
    files = list(tmp_path.rglob("*.nb?"))
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    assert len(files) == 2 and marked() == 7


@pytest.mark.parametrize("fault", [("config.DISABLE_JIT", 1), ("version_info", None)], ids=str)
def test_an_unusable_numba_is_passed_over(monkeypatch, fault):
    import numba

    from voxtile.runtime.cpu import has_cpu_kernels

    name, value = fault
    assert has_cpu_kernels.__wrapped__()
    monkeypatch.setattr(f"numba.{name}", value or numba.version_info._replace(short=(0, 59)))
    assert not has_cpu_kernels.__wrapped__()
