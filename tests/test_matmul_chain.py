import itertools
import random

import pytest
import torch
from product_oracle import STORAGES, error, exact_chain, ternary

import voxtile as vt
from voxtile.gemm import costs, portable

pytestmark = pytest.mark.usefixtures("eager_kernels")


def operands(sizes, dtype, device, batches=((), (), ()), storages=("rows",) * 3):
    m, n, k, o = sizes
    shapes = (m, k), (k, n), (n, o)
    return [
        ternary((*batch, *shape), dtype, device, storage)
        for batch, shape, storage in zip(batches, shapes, storages, strict=True)
    ]


def check(matrices, add0=(), relu=True, add1=None, needs=None):
    """The result and the gradients, which are exact while their sums stay small."""
    inputs = [*matrices, *add0, *[add1] * (add1 is not None)]
    tracked = [t.requires_grad_() for t in itertools.compress(inputs, needs or itertools.repeat(1))]
    out = vt.matmul_chain(*matrices, add0=add0, activation="relu" if relu else None, add1=add1)
    expected = exact_chain(*matrices, add0, relu, add1)
    assert out.is_contiguous() and torch.equal(out, expected)
    if tracked:
        grad = ternary(out.shape, out.dtype, out.device)
        grads = (torch.autograd.grad(y, tracked, grad) for y in (out, expected))
        for place, (found, exact) in enumerate(zip(*grads, strict=True)):
            assert torch.equal(found, exact), place


@pytest.mark.parametrize("ragged", list(itertools.product([False, True], repeat=4)), ids=str)
def test_all_sixteen_combinations(backend, ragged):
    sizes = [size - 3 * odd for size, odd in zip((128, 64, 32, 16), ragged, strict=True)]
    bias = ternary(sizes[1:2], torch.float16, backend.device)
    check(operands(sizes, torch.float16, backend.device), [bias])
    backend.assert_ran("chain_tiles", "chain_gradient_tiles")
    if backend.name != "cpu":
        assert backend.constants["chain_tiles"]["MASKS"] == ragged
        assert "product_tiles" not in backend.launches


@pytest.mark.parametrize("seed", range(40))
def test_random_batches_strides_and_addends(backend, seed):
    choose = random.Random(seed).choice
    dtype = choose([torch.float16, torch.float16, torch.float32])
    m, n, _, o = sizes = [
        choose(each) for each in ([1, 17, 72], [1, 33, 40], [1, 5, 24], [1, 7, 16])
    ]
    batches = [choose([(), (), (2,), (2, 1)]) for _ in range(3)]
    matrices = operands(sizes, dtype, backend.device, batches, [choose(STORAGES) for _ in range(3)])

    def addend(batch, columns):
        shape = choose([(), (columns,), (columns,), (m, 1), (m, columns), (*batch, 1, columns)])
        return ternary(shape, dtype, backend.device, choose(STORAGES))

    add0 = [addend(torch.broadcast_shapes(*batches[:2]), n) for _ in range(choose([0, 1, 1, 2, 3]))]
    add1 = choose([None, addend(torch.broadcast_shapes(*batches), o)])
    check(matrices, add0, choose([False, True]), add1, [choose([0, 1, 1]) for _ in range(7)])
    backend.assert_ran("chain_tiles")


@pytest.mark.parametrize(
    ("storages", "bias_shape"),
    [(("rows", "columns"), (24,)), (("columns", "rows"), (1, 24)), (("stepped", "columns"), ())],
)
def test_a_long_sum_is_split_among_programs(kernels, storages, bias_shape):
    matrices = operands((1001, 24, 8, 5), torch.half, kernels.device, storages=("rows", *storages))
    check(matrices, [ternary(bias_shape, torch.half, kernels.device)])
    assert (kernels.launches["chain_gradient_tiles"], kernels.launches["add_parts"]) == (2, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_the_intermediate_is_rounded_as_in_two_products(backend, monkeypatch, dtype, fused):
    backend.require(dtype)
    monkeypatch.setattr(costs, "fusion_pays", lambda *_: fused)
    shapes = (17, 5), (5, 33), (33, 7), (33,)
    *matrices, bias = (torch.randn(shape, device=backend.device).to(dtype) for shape in shapes)
    out = vt.matmul_chain(*matrices, add0=bias, activation="relu")
    # Without that rounding, the two would differ by a third of epsilon.
    bound = 5e-7 if dtype == torch.float32 else torch.finfo(dtype).eps / 10
    assert error(out, exact_chain(*matrices, [bias], True).double()) < bound
    backend.assert_ran("chain_tiles" if fused else "product_tiles")


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_special_values(backend):
    def full(shape, value):
        return torch.full(shape, value, dtype=torch.float16, device=backend.device)

    assert vt.matmul_chain(full((1, 16), 64), full((16, 16), 128), full((16, 1), 2**-10)).isposinf()
    a = full((4, 3), 1)
    a[0, 0], a[1, 1], a[2, 2] = torch.inf, torch.nan, -torch.inf
    out = vt.matmul_chain(a, full((3, 5), 1), full((5, 1), 1), activation="relu")
    assert str(out.flatten().tolist()) == "[inf, nan, 0.0, 15.0]"
    backend.assert_ran("chain_tiles")


def test_too_wide_a_chain_runs_as_two_products(backend):
    check(operands((9, 20, 300, 5), torch.float16, backend.device))
    assert not {"chain_tiles", "chain_gradient_tiles"} & set(backend.launches)
    backend.assert_ran("product_tiles")


@pytest.mark.parametrize("empty", range(4))
def test_empty_sizes(backend, empty):
    _, n, _, o = sizes = [3 * (axis != empty) for axis in range(4)]
    add0, add1 = (ternary((size,), torch.float32, backend.device) for size in (n, o))
    check(operands(sizes, torch.float32, backend.device), [add0], True, add1)


def test_the_cpu_works_in_chunks(monkeypatch):
    monkeypatch.setattr(portable, "CPU_CHUNK", 1)
    matrices = operands((2500, 6, 4, 3), torch.float32, "cpu", [(), (2,), (3, 1)])
    add0 = [ternary(shape, torch.float32, "cpu") for shape in [(2500, 1), (1, 6)]]
    check(matrices, add0, True, ternary((2, 2500, 3), torch.float32, "cpu"))


def test_the_intermediate_is_not_saved(backend):
    matrices = [t.requires_grad_() for t in operands((50, 40, 3, 2), torch.float32, backend.device)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        vt.matmul_chain(*matrices, activation="relu")
    assert saved == [t.shape for t in matrices]


def test_second_derivatives(backend):
    def layer(a, b0, b1, add0, add1):
        return vt.matmul_chain(a, b0, b1, add0=add0, activation="relu", add1=add1)

    shapes = (2, 3, 4), (4, 5), (2, 5, 2), (5,), (3, 1)
    inputs = [
        torch.randn(s, dtype=torch.float64, device=backend.device, requires_grad=True)
        for s in shapes
    ]
    assert torch.autograd.gradcheck(layer, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, inputs)


def test_equal_addends_get_gradients_of_their_own(backend):
    add0 = [torch.zeros(4, 5, device=backend.device, requires_grad=True) for _ in range(2)]
    vt.matmul_chain(
        *operands((4, 5, 3, 2), torch.float32, backend.device), add0=add0
    ).sum().backward()
    assert torch.equal(add0[0].grad, add0[1].grad)
    assert add0[0].grad.data_ptr() != add0[1].grad.data_ptr()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3), (4, 5), (5, 6)], {}, r"a is \(2, 3\).*b0 is \(4, 5\)"),
        ([(2, 3), (3, 5), (4, 6)], {}, r"a @ b0 is \(2, 5\).*b1 is \(4, 6\)"),
        ([(2, 3), (3, 5), (5,)], {}, "must be matrices"),
        ([(3,), (2, 3, 5), (5, 6)], {}, "a must be a matrix"),
        ([(2, 3), (3, 5), (5, 6)], {"add0": [torch.ones(6)]}, r"add0 is \(6,\).*\(2, 5\)"),
        ([(2, 3), (3, 5), (5, 6)], {"add0": 1.0}, "add0 must be a tensor"),
        ([(2, 3), (3, 5), (5, 6)], {"add1": torch.ones(5)}, r"add1 is \(5,\).*\(2, 6\)"),
    ],
)
def test_refusals(shapes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vt.matmul_chain(*map(torch.ones, shapes), **options)


def test_integers_are_refused():
    with pytest.raises(TypeError, match="takes floats"):
        vt.matmul_chain(*operands((2, 2, 2, 2), torch.int8, "cpu"))
