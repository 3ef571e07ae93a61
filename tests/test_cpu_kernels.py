"""The compiled loops that serve a CPU where Numba is installed."""

import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import KINDS, Layer, assert_near, at_sites, check_layer, exact, random_tensor
from torch.utils.flop_counter import FlopCounterMode

import voxtile as vt
from voxtile.sparse.geometry import Geometry

pytest.importorskip("numba")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's OpenMP interface")

BOTH = {"gather_bands": 2, "sum_taps": 1}


def plane(kind, side):
    return Layer(kind, (side, side), (3, 3), (1, 1), (1, 1), (1, 1))


def over_tables(launches):
    return {name: count for name, count in launches.items() if name in {*BOTH, "reduce_bands"}}


def without_numba(function):
    with mock.patch("voxtile.runtime.cpu.has_cpu_kernels", lambda: False):
        return function()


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
    assert over_tables(launches) == BOTH


@pytest.mark.parametrize("kind", ["submanifold", "transposed"])
def test_several_bands_and_parts(launches, kind):
    torch.set_num_threads(2)
    check_layer(plane(kind, 300), "cpu", torch.float32, 5, 18, count=70_001)
    assert over_tables(launches) == BOTH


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
    assert over_tables(launches) == {"reduce_bands": 3 if reduction == "max" else 2}


def test_any_number_of_threads_gives_the_same_bits(launches):
    x, layer = random_tensor(70_001, (300, 300), 16, "cpu"), vt.nn.SubmanifoldConv(16, 20, ndim=2)
    leaves, results = [x.features.requires_grad_(), layer.weight], []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        out = layer(x).features
        results.append((out, *torch.autograd.grad(out, leaves, out.detach())))
    for first, *others in zip(*results, strict=True):
        assert all(torch.equal(first, other) for other in others)
    assert over_tables(launches) == {name: 3 * count for name, count in BOTH.items()}


@pytest.mark.parametrize("duplicates", [0, 300])
@pytest.mark.parametrize("seed", range(8))
def test_tables_of_many_rows_match_the_binary_search(launches, seed, duplicates):
    torch.set_num_threads(2)
    layer = Layer.random("strided", seed)
    shape = [round(9000 ** (1 / len(layer.shape)))] * len(layer.shape)
    x = random_tensor(5001, shape, 1, "cpu", batch_size=2, duplicates=duplicates)
    odd = [size | 1 for size in layer.kernel]

    def tables():
        fresh = vt.SparseTensor(x.features, x.coords, shape, 2)
        books = (
            vt.rulebook(fresh, layer.kernel, layer.stride, layer.padding, layer.dilation),
            vt.rulebook(fresh, odd, dilation=layer.dilation, submanifold=True),
        )
        return [each for book in books for each in (book.coords, book.input_rows, book.output_rows)]

    launches.clear()
    expected = without_numba(tables)
    assert not launches
    torch.testing.assert_close(tables(), expected)
    assert set(launches) == {"enter_sites", "list_reached", "find_pairs"}


@pytest.mark.parametrize("watched", [0, 1])
def test_sites_made_under_a_dispatch_mode_meet_compiled_ones(launches, watched):
    tensors = random_tensor(50, (9, 9), 2, "cpu"), random_tensor(9, (4, 4), 2, "cpu")
    weight = torch.randn(2, 3, 3, 2)

    def results(fine, coarse):
        book = fine.domain.onto(coarse.domain, Geometry.of(2, 3, 2, 0, 1), False).book
        up = vt.sparse_conv_transpose(coarse, weight, stride=2, onto=fine)
        return book.input_rows, book.output_rows, up.features

    mixed, other = list(tensors), tensors[watched]
    with FlopCounterMode(display=False):
        mixed[watched] = vt.SparseTensor(other.features, other.coords, other.shape, 1)
    assert type(mixed[0].domain.sites) is not type(mixed[1].domain.sites)
    torch.testing.assert_close(results(*mixed), results(*tensors))


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_voxelizers_give_the_bits_of_the_plain_path(launches, reduce):
    torch.set_num_threads(2)
    points = torch.randn(50_001, 5) * 3
    points[::70, 1], points[1::70, 4] = torch.nan, torch.nan

    def results():
        capped = vt.voxelize_capped(points, 0.5, (-6, 6), 7, 3000)
        merged = vt.voxelize(points, 0.5, reduce=reduce).tensor.features
        return capped.points, capped.coords, capped.counts, capped.rows, merged

    torch.testing.assert_close(results(), without_numba(results), rtol=0, atol=0, equal_nan=True)
    assert launches == {"number_cells": 1, "fill_seats": 1, "reduce_pieces": 1}


def test_storage_stays_resizable(launches):
    """FSDP frees a parameter in this way."""
    x, layer = random_tensor(30, (5, 5, 5), 4, "cpu"), vt.nn.SubmanifoldConv(4, 4)
    tensors = x.features, layer.weight, layer(x).features
    assert over_tables(launches) and all(tensor.untyped_storage().resizable() for tensor in tensors)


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
    assert over_tables(launches) and torch.equal(next(iter(loader)), expected)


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
