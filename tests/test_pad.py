"""Padding and its gradient, bit for bit against NumPy."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from pad_oracle import (
    LAYOUTS,
    MODES,
    folded,
    padded,
    random_case,
    relaid,
    same_bits,
    small_integers,
    sources,
)

import voxtile as vt
from voxtile.padding import launches, planning, tiling, wide
from voxtile.padding.geometry import Axis
from voxtile.runtime.indexing import divisor

CAUSAL = [(0, 0), (0, 0), (2, 0), (1, 1), (1, 1)]


def check(backend, shape, pairs, modes, layout="contiguous", dtype=torch.float16, history=None):
    """`history` is an axis, and how much of it to pass as earlier frames."""
    modes = [modes] * len(shape) if isinstance(modes, str) else modes
    value = 7 if "constant" in modes else 0
    whole = torch.randn(shape, device=backend.device).to(dtype)
    axis, length = history or (0, 0)
    parts = whole.split([length, shape[axis] - length], axis)
    earlier, x = (relaid(part.clone(), layout).requires_grad_() for part in parts)
    out = vt.pad(x, pairs, modes, value, history=earlier if history else None, history_axis=axis)
    assert same_bits(out, padded(whole, pairs, modes, value))

    grad = relaid(small_integers(out.shape, dtype, backend.device), layout)
    grads = torch.autograd.grad(out, [earlier, x] if history else [x], grad)
    assert same_bits(torch.cat(grads, axis), folded(grad, shape, pairs, modes).to(dtype))


def assert_both_ran(backend, modes):
    """The gradient of a constant pad is a pad itself."""
    constant = modes == "constant" or set(modes) == {"constant"}
    backend.assert_ran("pad_tiles", "pad_tiles" if constant else "fold_tiles")
    assert backend.name == "cpu" or backend.launches.total() >= 2


@pytest.fixture
def tuned(monkeypatch):
    """Change the planner's limits, so that small tensors take the routes of huge ones."""

    def change(**limits):
        for name, limit in limits.items():
            monkeypatch.setattr(tiling if hasattr(tiling, name) else planning, name, limit)
        forget()

    def forget():
        launches.pad_launch.cache_clear()
        launches.fold_launch.cache_clear()

    yield change
    forget()


@pytest.mark.parametrize("seed", range(120))
def test_random_cases(backend, seed):
    case = random_case(seed)
    check(backend, *case)
    assert_both_ran(backend, case.modes)


@pytest.mark.parametrize("mode", MODES)
def test_every_small_pad_of_one_axis(backend, mode):
    step = 2 if backend.name == "interpreter" else 1
    for length, before, after in itertools.product(
        (1, 2, 4), range(-5, 10, step), range(-5, 10, 3)
    ):
        crops_first = mode in ("constant", "circular")
        if length + (min(before, 0) + min(after, 0) if crops_first else before + after) > 0:
            check(backend, [length], [(before, after)], mode, dtype=torch.float32)


AS_IF_HUGE = {
    "LEAST_ELEMENTS_FOR_ROWS": 0,
    "LEAST_ELEMENTS_TO_TRANSPOSE": 0,
    "LEAST_TILES_IN_A_ROW": 4,
}
LARGE = {
    "rows": ([1, 32, 3, 27, 28], CAUSAL, {"COLUMN_AXES": 3}),
    "odd rows": ([61, 45, 51], [(0, 0), (1, 0), (3, 1)], {"COLUMN_AXES": 2, "RAGGED": False}),
    "long rows": ([3, 9001], [(1, 2), (3, 1)], {"ROWS": 1, "COLUMN_AXES": 1}),
    "short rows": ([3001, 3], [(0, 0), (2, 1)], {"RAGGED": True}),
    "padded rows": ([126, 1500], [(-1, 3), (1, 2)], {"COLUMN_AXES": 1, "RAGGED": False}),
    "flat": ([9001], [(700, -3)], {"ROWS": 1, "RUN": 1}),
    "vectors": ([2, 70, 9, 16], [(0, 0), (1, 2), (3, -1), (0, 0)], {"RUN": 8}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("route", LARGE)
def test_routes_of_large_tensors(kernels, tuned, route, mode):
    shape, pairs, expected = LARGE[route]
    if (route, mode) == ("flat", "replicate"):
        pairs = [(30, -3)]
    tuned(**AS_IF_HUGE)
    check(kernels, shape, pairs, mode)
    assert_both_ran(kernels, mode)
    for constants in kernels.constants.values():
        assert expected.items() <= constants.items()


@pytest.mark.parametrize("seed", range(40))
def test_random_cases_on_tiny_tiles(kernels, tuned, seed):
    """Only a tile that is small beside the tensor can lie clear of some borders."""
    rows = tiling.Config(rows=2, columns=16, store=2, own=2, warps=1)
    tiles = {"FORWARD_ROWS": rows, "BACKWARD_ROWS": rows, "ONE_ROW": rows._replace(rows=1)}
    tuned(**tiles, LEAST_ELEMENTS_FOR_ROWS=0, LEAST_TILES_IN_A_ROW=2, SECTOR_BYTES=8)
    check(kernels, *random_case(seed, rank=1 + seed % 3, lengths=[3, 7, 40 if seed % 3 < 2 else 9]))
    kernels.assert_ran("pad_tiles")


@pytest.mark.parametrize("mode", MODES)
def test_borders_bound_the_copies_of_each_index(mode):
    for length, before, after in itertools.product(range(1, 7), range(-8, 14), range(-8, 14)):
        axis = Axis(mode, length, before, after)
        if not axis.fault() and axis.size:
            shown = sources([length], [(before, after)], [mode])
            head_copies, tail_copies, head, tail, edge = axis.simplified().borders
            for index in range(length):
                at_head, at_tail = edge <= index < head, tail <= index < length - edge
                most = max(head_copies * at_head, tail_copies * at_tail, 1)
                assert (shown == index).sum() <= most, axis


@pytest.mark.parametrize("mode", MODES)
def test_large_transposed_views(kernels, tuned, mode):
    tuned(**AS_IF_HUGE)
    check(kernels, [45, 3, 70], [(2, 1), (0, 1), (-1, 3)], mode, "reversed")
    assert all(constants["OWN"] == 0 for constants in kernels.constants.values())


def test_large_tensor_with_many_padded_axes(kernels, tuned):
    tuned(**AS_IF_HUGE)
    check(kernels, [2, 2, 2, 2, 48, 48], [(1, 0), (0, 1)] * 3, "replicate")
    assert kernels.constants["fold_tiles"]["COLUMN_AXES"] == 2


@pytest.mark.parametrize("route", LARGE)
def test_64_bit_indices(kernels, tuned, route):
    tuned(**AS_IF_HUGE, INT32_LIMIT=1)
    check(kernels, *LARGE[route][:2], "reflect")
    assert kernels.constants["pad_tiles"]["LONG"] and kernels.constants["fold_tiles"]["LONG"]


@pytest.mark.parametrize("bits", [32, 64])
def test_division_by_multiplying_is_exact_up_to_the_largest_index(bits):
    top = 2 ** (bits - 1) - 1
    for value in [1, 2, 3, 7, 258, 641, 2**20 + 1, top // 2, top]:
        _, multiplier, shift = divisor(value, long=bits == 64)
        assert -top - 1 <= multiplier <= top
        for number in 0, value - 1, value, top // value * value - 1, top // value * value, top:
            high = number * (multiplier % 2**bits) >> bits
            assert (high + number) >> shift == number // value


@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize(
    "modes", [*MODES, ["constant", "constant", "replicate", "constant", "reflect"]], ids=str
)
def test_history_is_joined_in_front(backend, modes, layout):
    check(backend, [2, 8, 5, 4, 6], CAUSAL, modes, layout, history=(2, 2))
    if backend.name != "cpu":
        assert backend.launches.total() == 2


@pytest.mark.parametrize("history", [(0, 1), (1, 3), (2, 8), (2, 0), (2, 16), (-1, 5)], ids=str)
def test_history_on_any_axis(backend, history):
    check(backend, [3, 4, 16], [(0, 0), (-1, 2), (0, 0)], "circular", history=history)


@pytest.mark.parametrize(
    ("route", "history"), [("rows", (2, 2)), ("padded rows", (0, 5)), ("short rows", (1, 1))]
)
def test_history_of_large_tensors(kernels, tuned, route, history):
    tuned(**AS_IF_HUGE)
    check(kernels, *LARGE[route][:2], "constant", history=history)
    assert kernels.constants["pad_tiles"]["ROWS"] > 1


def test_history_in_another_layout(backend):
    x = torch.randn(1, 8, 3, 4, 4, device=backend.device)
    history = x[:, :, -2:]
    out = vt.nn.Pad((1, 1, 1, 1))(relaid(x, "channels last"), history)
    assert torch.equal(out, F.pad(torch.cat([history, x], 2), (1, 1, 1, 1)))
    assert out.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("mode", MODES)
def test_channels_last_is_kept(backend, mode):
    for shape, strides in ([2, 4, 5, 6], (224, 1, 32, 4)), ([1, 3, 2, 5, 6], (336, 1, 168, 24, 3)):
        x = relaid(torch.randn(shape, device=backend.device), "channels last").requires_grad_()
        out = vt.pad(x, (1, 1, 1, 1), mode)
        assert out.stride() == strides
        assert torch.autograd.grad(out, x, out)[0].stride() == x.stride()
    assert vt.pad(x.transpose(3, 4)[0, 0], (1, 1), mode).is_contiguous()


def test_expanded_input_and_gradient(backend):
    row = torch.tensor([1.0, 2.0], device=backend.device, requires_grad=True)
    out = vt.pad(row.expand(3, 4, 2), (1, 1), "reflect")
    assert out.tolist() == [[[2, 1, 2, 1]] * 4] * 3
    out.sum().backward()
    assert row.grad.tolist() == [24, 24]


def test_gradients_accumulate_in_float32(backend):
    for dtype, copies in (torch.bfloat16, 512), (torch.float16, 4096):
        if (backend.name, dtype) != ("interpreter", torch.bfloat16):
            x = torch.ones(1, 1, 2, dtype=dtype, device=backend.device, requires_grad=True)
            vt.pad(x, (copies - 1, 0), "replicate").sum().backward()
            assert x.grad.tolist() == [[[copies, 1]]]
    x = torch.ones(1, 2, dtype=torch.float16, device=backend.device, requires_grad=True)
    grad = x.new_tensor([[2048, 1, 1, 1, 1, 5]])
    assert torch.autograd.grad(vt.pad(x, (4, 0), "replicate"), x, grad)[0].tolist() == [[2052, 5]]
    backend.assert_ran("fold_tiles")


@pytest.fixture
def split_axes(monkeypatch):
    """The axes whose ends were summed apart. A small tensor counts as large."""
    axes = []

    def recorded(*arguments):
        axes.append(arguments[-1])
        return wide.fold_ends_apart(*arguments)

    monkeypatch.setattr("voxtile.padding.paths.fold_ends_apart", recorded)
    monkeypatch.setattr(wide, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(wide, "LEAST_INNER_LENGTH", 1)
    wide.wide_axis.cache_clear()
    yield axes
    wide.wide_axis.cache_clear()


@pytest.mark.parametrize(
    ("shape", "pairs", "modes", "layout", "axes"),
    [
        ([5], [(9, 0)], "replicate", "contiguous", [0]),
        ([3, 4, 2], [(0, 0), (7, 2), (1, 8)], "replicate", "contiguous", [2, 2]),
        ([5, 6], [(3, 1), (0, 7)], ["reflect", "replicate"], "contiguous", [1]),
        ([5, 6], [(2, -1), (7, 7)], ["constant", "replicate"], "contiguous", [1]),
        ([4, 2], [(0, 520), (-1, 1)], "replicate", "contiguous", [0]),
        ([1, 2, 3, 4], [(0, 0), (0, 0), (20, 1), (2, 30)], "replicate", "channels last", [3, 3]),
        ([2049], [(0, 7)], "replicate", "contiguous", []),
        ([2, 1], [(1, 1), (9, 9)], "replicate", "contiguous", []),
        ([2, 4], [(1, 1), (-1, 9)], "replicate", "contiguous", []),
    ],
)
def test_wide_replicate_borders(kernels, split_axes, shape, pairs, modes, layout, axes):
    check(kernels, shape, pairs, modes, layout)
    assert split_axes == axes
    assert kernels.launches.total() >= 2


def test_wide_borders_have_a_second_derivative(kernels, split_axes):
    x = torch.randn(1, 2, dtype=torch.float64, device=kernels.device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: vt.pad(x, (7, 1), "replicate").square(), x)
    assert split_axes


def test_wide_borders_round_once(kernels, split_axes):
    x = torch.ones(2, 2, dtype=torch.float16, device=kernels.device, requires_grad=True)
    grad = x.new_zeros(3, 9)
    grad[0, 0], grad[0, 1], grad[1, 0] = 2048, 1, 1
    (folded,) = torch.autograd.grad(vt.pad(x, [(1, 0), (7, 0)], "replicate"), x, grad)
    assert folded.tolist() == [[2050, 0], [0, 0]] and split_axes == [1]


@pytest.mark.parametrize("mode", MODES)
def test_very_wide_pads_take_no_time(device, mode):
    x = torch.ones(2, 2, 2, device=device, requires_grad=True)
    vt.pad(x, [(80, 80)] * 3, mode).sum().backward()
    assert x.grad.sum() == (8 if mode == "constant" else 162**3)
    if mode not in ("constant", "circular"):
        far = vt.pad(torch.arange(3, device=device), (-(12 * 10**11), 12 * 10**11), mode)
        assert far.tolist() == ([2, 2, 2] if mode == "replicate" else [0, 1, 2])


@pytest.mark.parametrize("mode", MODES)
def test_second_derivatives(backend, mode):
    x, history = torch.randn(2, 2, 3, dtype=torch.float64, device=backend.device).unbind()
    inputs = [x, history, *[x.new_tensor(0.5)] * (mode == "constant")]

    def cubed(x, history, value=0):
        return vt.pad(x, (2, -1, 1, 1), mode, value, history=history, history_axis=0) ** 3

    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(cubed, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(cubed, inputs, fast_mode=True)
    assert_both_ran(backend, mode)


def test_helpers_and_modules(backend):
    x = torch.randn(2, 3, 4, 5, 6, device=backend.device)
    six = (1, 2, 0, 1, 2, 0)
    assert torch.equal(vt.replication_pad3d(x, six), F.pad(x, six, "replicate"))
    assert torch.equal(vt.nn.ReplicationPad3d(2)(x[0]), torch.nn.ReplicationPad3d(2)(x[0]))
    assert torch.equal(
        vt.pad_to_multiple(x, (3, None, 4), 9), F.pad(x, (0, 2, 0, 0, 0, 2), value=9)
    )
    assert torch.equal(
        vt.nn.PadToMultiple(4, mode="reflect")(x[0, 0]), F.pad(x[0, 0], (0, 2), "reflect")
    )
    unchanged = vt.pad_to_multiple(x, (5, 3))
    assert torch.equal(unchanged, x) and unchanged.data_ptr() != x.data_ptr()
    mixed = vt.nn.Pad((1, 0, 0, 2), ("circular", "replicate"))(x[0, 0])
    assert torch.equal(mixed, F.pad(F.pad(x[0, 0], (1, 0), "circular"), (0, 0, 0, 2), "replicate"))
    backend.assert_ran("pad_tiles")
