"""What only a GPU can show: huge offsets, repeatable bits, streams, host reads and compiles."""

import gc
import warnings

import pytest
import torch
from oracle import KINDS, Layer, assert_near, check_backend, random_tensor

import voxtile as vt
from voxtile.runtime import device


def train_step(layer, x, weight, onto=None):
    """A fresh tensor's output sites, values and gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x.features, weight)]
    out = layer.run(vt.SparseTensor(leaves[0], x.coords, x.shape, 2), leaves[1], onto=onto)
    return out.coords, out.features, *torch.autograd.grad(out.features, leaves, out.features)


@pytest.mark.parametrize("sites", [7_400_000, 11_200_000])
def test_offsets_past_2_to_the_31(roomy, sites):
    half, tail = {"device": roomy.device, "dtype": torch.float16}, 1000
    coords = torch.nn.functional.pad(torch.arange(sites, device=roomy.device)[:, None], (1, 0))
    features = torch.randn(sites, 192, **half).requires_grad_()
    weight = (torch.randn(192, 3, 192, **half) / 24).requires_grad_()
    grad = torch.zeros(sites, 192, **half)
    grad[-tail + 2 :].normal_()
    out = vt.submanifold_conv(vt.SparseTensor(features, coords, (sites,), 1), weight).features
    out.backward(grad)

    twins = [t.detach().double().requires_grad_() for t in (features[-tail:], weight)]
    expected = torch.nn.functional.conv1d(twins[0].T, twins[1].transpose(1, 2), padding=1).T
    expected.backward(grad[-tail:].double())
    assert_near(out[-tail + 1 :], expected[1:].detach(), torch.float16)
    assert_near(features.grad[-tail:], twins[0].grad, torch.float16)
    assert_near(weight.grad, twins[1].grad, torch.float16)


@pytest.mark.parametrize("duplicates", [0, 5000])
@pytest.mark.parametrize(("kind", "kernel", "stride"), [("submanifold", 3, 1), ("strided", 2, 2)])
def test_same_bits_every_time(gpu, kind, kernel, stride, duplicates):
    layer = Layer(kind, (64,) * 3, (kernel,) * 3, (stride,) * 3, (0,) * 3, (1,) * 3)
    x, weight, _, _ = layer.inputs(gpu.device, torch.float16, 128, 128, 100_000, duplicates)
    weight = weight / 8
    first = train_step(layer, x, weight)
    assert all(result.isfinite().all() for result in first)
    for _ in range(20):
        assert all(map(torch.equal, train_step(layer, x, weight), first))


@pytest.mark.parametrize("kind", KINDS)
def test_large_rulebooks_match_the_portable_path(gpu, kind):
    layer = Layer.usual(kind, 120)
    x, weight, _, onto = layer.inputs("cpu", torch.float32, 4, 4, 200_000, duplicates=100)
    expected = train_step(layer, x, weight, onto)
    moved = [part and part.to(gpu.device) for part in (x, onto)]
    found = train_step(layer, moved[0], weight.to(gpu.device), moved[1])
    assert torch.equal(found[0].cpu(), expected[0])
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert_near(ours, theirs.detach().double(), torch.float32, roundings=4)


def test_site_count_causes_no_compile(gpu, monkeypatch):
    import triton

    model = vt.models.UNet(4, 3, stem=16, down=[(16, 1)], up=[(16, 1)]).to(gpu.device)

    def step(count, side):
        x = random_tensor(count, (side, side, 16), 4, gpu.device)
        model(x).features.sum().backward()

    step(500, 16)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
    for count in [17, 128, 129, 2048, *range(50_000, 150_000, 500)]:
        step(count, 100 + count % 7)
    assert not compiled
    vt.rulebook(random_tensor(9, (9, 9), 1, gpu.device), (11, 2)).input_rows  # noqa: B018
    assert compiled


def test_one_host_read_for_each_new_set_of_sites(gpu):
    model = vt.models.UNet(4, 3, stem=16, down=[(16, 1)] * 2, up=[(16, 1)] * 2).to(gpu.device)
    points = torch.rand(5000, 4, device=gpu.device)
    x = random_tensor(500, (16,) * 3, 4, gpu.device, duplicates=20)
    for make in (
        lambda: vt.SparseTensor(x.features, x.coords, x.shape, 1),
        lambda: vt.voxelize(points, 1 / 32).tensor,
    ):
        model(make()).features.sum().backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(make()).features.sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(w.message) for w in caught) == 3


def test_side_stream(gpu):
    layer = Layer.usual("strided", 30)
    x, weight, _, _ = layer.inputs(gpu.device, torch.float16, 32, 32, 9000)
    expected = train_step(layer, x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        fresh = vt.SparseTensor(torch.zeros_like(x.features), x.coords, x.shape, 2)
        vt.rulebook(fresh, 3, 2, 1)
        torch.cuda._sleep(10**8)  # a kernel on another stream would overtake the copy
        fresh.features.copy_(x.features)
        assert torch.equal(layer.run(fresh, weight).features, expected[1])


def test_device_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer = Layer.usual("strided")
    x, weight, _, _ = layer.inputs(gpu.device, torch.float16, 32, 32)
    found = train_step(layer, x.to("cuda:1"), weight.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert all(map(torch.equal, [t.to(gpu.device) for t in found], train_step(layer, x, weight)))


def test_tf32_only_when_allowed(gpu, monkeypatch):
    layer = Layer.usual("submanifold")
    x, weight, _, _ = layer.inputs(gpu.device, torch.float32, 64, 64)
    accurate = train_step(layer, x, weight)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for rough, fine in zip(train_step(layer, x, weight)[1:], accurate[1:], strict=True):
        assert 1e-5 < (rough - fine).norm() / fine.norm() < 3e-3


def test_memory_returns_to_its_baseline(gpu):
    layer = Layer.usual("strided", 12)
    x, weight, _, _ = layer.inputs(gpu.device, torch.float16, 32, 32, 500)
    # Autograd's own threads would hold on to the last gradients for a moment.
    with torch.autograd.set_multithreading_enabled(False):
        train_step(layer, x, weight)
        gc.collect()
        baseline = torch.cuda.memory_allocated()
        for count in range(200, 1200):
            if count == 700:
                with pytest.raises(ValueError, match="outside the grid"):
                    vt.SparseTensor(x.features, x.coords + 12, x.shape, 2)
            train_step(layer, layer.inputs(gpu.device, torch.float16, 32, 32, count)[0], weight)
    assert torch.cuda.memory_allocated() == baseline


@pytest.mark.parametrize("shared_memory", [49152, 101376])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_tiles_of_an_unlisted_chip(gpu, monkeypatch, dtype, shared_memory):
    monkeypatch.setattr(device, "kernel_chip", lambda _: device.Chip("sm_130", shared_memory, 20))
    check_backend(Layer.usual("submanifold"), gpu, dtype, 160, 256)
