"""Products at sizes that only a GPU can take, and the routes that real sizes get."""

import random

import pytest
import torch
import torch.nn.functional as F
from product_oracle import error, every_route, exact_chain, exact_product, forget_plans, ternary

import voxtile as vt
from voxtile.gemm import costs
from voxtile.gemm.configs import Skew
from voxtile.gemm.matrices import Layout
from voxtile.gemm.routes import Library, Problem
from voxtile.runtime.device import Chip

H100 = Chip("sm_90", 232448, 132)


def route(m, n, k, chip=H100):
    a, b = (Layout.rows if size % 8 else Layout.wide_rows for size in (k, n))
    return costs.choose(Problem(chip, 2, "ieee", 1, (m, n, k), a, b))


@pytest.fixture
def products():
    """PyTorch's settings for products, restored afterwards."""
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_tf32 = False


def test_the_routes_of_real_sizes():
    forget_plans()
    assert route(4096, 4096, 4096) == route(5, 3, 70_001) == Library()
    assert route(4095, 4097, 4093) == Library(on_copies=True)
    assert route(8192, 50257, 768).skew == Skew.out
    assert route(8192, 768, 50257).skew == route(500_000, 131, 259).skew == Skew.a
    assert route(8192, 50257, 768, Chip("sm_86", 101376, 82)) == Library(on_copies=True)


@pytest.mark.parametrize(
    "sizes", [(511, 511, 511), (4095, 4097, 4093), (100_003, 131, 259)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_training_is_accurate_and_repeatable(gpu, sizes, dtype):
    m, n, k = sizes
    a, b, grad = (torch.randn(s, device="cuda", dtype=dtype) for s in [(m, k), (k, n), (m, n)])

    def step(product, dtype):
        inputs = [t.to(dtype).requires_grad_() for t in (a.detach(), b.detach())]
        out = product(*inputs)
        return out.detach(), *torch.autograd.grad(out, inputs, grad.to(dtype))

    results = step(vt.matmul, dtype), step(torch.matmul, dtype), step(torch.matmul, torch.float64)
    for ours, theirs, exact in zip(*results, strict=True):
        assert error(ours, exact) <= 1.1 * error(theirs, exact)
    assert all(map(torch.equal, results[0], step(vt.matmul, dtype)))


def test_tf32_is_used_only_where_allowed(gpu, products):
    a, b = (torch.randn(2001, 2001, device="cuda") for _ in range(2))
    assert error(vt.matmul(a, b), a.double() @ b.double()) < 2e-6
    products.allow_tf32 = True
    assert 2e-5 < error(vt.matmul(a, b), a.double() @ b.double()) < 1e-3


@pytest.mark.parametrize("sizes", [(2**20 + 1, 24, 2048), (2**20 + 1, 2051, 19)], ids=str)
def test_offsets_past_int32(roomy, monkeypatch, eager_kernels, sizes):
    m, n, k = sizes
    a = torch.empty(m, k + 1, dtype=torch.float16, device="cuda").random_(-1, 2)
    for left in a, a[:, 1:], a[1:].view(2**10, 2**10, -1).transpose(0, 1):
        b = ternary((left.shape[-1], n), a.dtype, "cuda")
        for taken in every_route(monkeypatch, left, b, configs=slice(-1, None)):
            assert torch.equal(vt.matmul(left, b)[-2:], exact_product(left[-2:], b)), taken


def test_a_chain_past_int32(roomy):
    a = torch.empty(2**25 + 3, 64, dtype=torch.float16, device="cuda").random_(-1, 2)
    inputs = [t.requires_grad_() for t in (a, *(ternary((64, 64), a.dtype, "cuda") for _ in "01"))]
    out = vt.matmul_chain(*inputs, activation="relu")
    tail = [a[-5:].detach().requires_grad_(), *inputs[1:]]
    expected, grad = exact_chain(*tail, relu=True), torch.zeros_like(out)
    assert torch.equal(out[-5:], expected)
    grad[-5:] = 1
    found, exact = (
        torch.autograd.grad(out, inputs, grad),
        torch.autograd.grad(expected, tail, grad[-5:]),
    )
    assert all(map(torch.equal, (found[0][-5:], *found[1:]), exact))
    roomy.assert_ran("chain_tiles", "chain_gradient_tiles")


@pytest.mark.parametrize(("widths", "fused"), [((64, 256, 64), True), ((1024, 4096, 1024), False)])
def test_fusion_only_where_it_fits(gpu, widths, fused):
    layer = vt.nn.MLP(*widths, device="cuda", dtype=torch.float16)
    x = torch.randn(65536, widths[0], device="cuda", dtype=torch.float16)
    w0, c0, w1, c1 = (t.detach() for t in layer.parameters())
    exact = exact_chain(x[-999:].double(), w0.T, w1.T, [c0], True, c1)
    theirs = F.linear(F.linear(x, w0, c0).relu(), w1, c1)
    assert error(layer(x).detach()[-999:], exact) < 1.05 * error(theirs[-999:], exact)
    assert ("chain_tiles" in gpu.launches) == fused


@pytest.mark.parametrize("seed", range(150))
def test_chains_of_every_tile_shape(gpu, eager_kernels, products, seed):
    """Each mix of widths, orders and masks is other machine code, and ptxas has had faults."""
    choose = random.Random(seed).choice
    dtype = choose([torch.float16, torch.bfloat16, torch.float32])
    tf32 = dtype == torch.float32 and choose([False, True])
    products.allow_tf32 = tf32
    widths = [16, 32, 64] if dtype == torch.float32 else [16, 32, 64, 128, 128, 256]
    m, n, k, o = (
        size - choose([0, 0, 3, 8]) for size in (2048, 256, choose(widths), choose(widths))
    )
    a, b0, b1, bias, grad = (
        ternary(shape, dtype, "cuda", choose(["rows", "columns"]))
        for shape in [(m, k), (k, n), (n, o), (n,), (m, o)]
    )
    add0 = choose([[], [bias]])
    inputs = [t.requires_grad_() for t in (a, b0, b1, *add0)]
    out = vt.matmul_chain(a, b0, b1, add0=add0, activation="relu")
    expected = exact_chain(a, b0, b1, add0, True)
    assert torch.equal(out, expected)
    found, exact = (torch.autograd.grad(y, inputs, grad) for y in (out, expected))
    for ours, theirs in zip(found, exact, strict=True):
        # cuBLAS may round the parts of a long sum, where the kernel for gradients does not serve.
        slack = 0 if "chain_gradient_tiles" in gpu.launches else torch.finfo(dtype).eps
        assert error(ours, theirs.double()) <= slack
    gpu.assert_ran("chain_tiles")
