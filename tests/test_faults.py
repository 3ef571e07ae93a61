"""Each kind of fault, on every sparse operator and through both interfaces.

Other files judge the operators against dense oracles. Here an awkward call must match a plain one.
"""

import gc
import itertools
import threading
import weakref

import pytest
import soak
import torch
from oracle import random_coords
from sparse_operators import LOCAL, NAMES, Operator

from voxtile.runtime import device as devices
from voxtile.sparse.rulebook.sites import Sites

SHAPE = 6, 6, 6
every_operator = pytest.mark.parametrize("name", NAMES)
local_operators = pytest.mark.parametrize("name", LOCAL)


def scan(device, rows=30, channels=16, shape=SHAPE, duplicates=0, dtype=torch.float32):
    coords = random_coords(rows, shape, 2, duplicates).int()
    return torch.randn(len(coords), channels).to(device, dtype), coords.to(device), shape, 2


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@local_operators
def test_sites_whose_keys_agree_in_32_bits_stay_apart(backend, name):
    operator, place = Operator(name).to(backend.device), {"device": backend.device}
    cluster = torch.tensor([[0, 2, 2, 2], [0, 2, 2, 3], [0, 3, 4, 2]], **place)
    starts = torch.tensor([[0, 0, 0, 0], [0, 1024, 0, 0], [1, 0, 0, 0]], **place)
    features = torch.randn(3, 3, 16, **place)
    coords = (starts[:, None] + cluster).flatten(0, 1)
    near = torch.tensor([[0, 0, 0, 0], [0, 8, 0, 0], [1, 0, 0, 0]], **place)
    compact = (near[:, None] + cluster).flatten(0, 1)
    with torch.no_grad():
        found = operator(operator.tensor(features.flatten(0, 1), coords, (2048,) * 3, 2))
        expected = operator(operator.tensor(features.flatten(0, 1), compact, (16,) * 3, 2))
    assert_same_bits(found, expected)


@every_operator
def test_no_sites_give_zero_gradients(backend, name):
    out, *gradients = Operator(name).to(backend.device).train_at(*scan(backend.device, 0))
    assert len(out) == (2 if "global" in name or "dense" in name else 0)
    assert not any(each.any() for each in (out, *gradients))


@every_operator
def test_empty_samples_change_nothing(device, name):
    operator, (features, coords, *grid) = Operator(name).to(device), scan(device)
    spread = coords * coords.new_tensor([2, 1, 1, 1])
    expected = operator(operator.tensor(features, coords, *grid))
    found = operator(operator.tensor(features, spread, SHAPE, 4))
    if "global" in name or "dense" in name:
        assert len(found) == 4 and not found[1::2].any()
        found = found[::2]
    torch.testing.assert_close(found, expected)


@every_operator
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_in_every_mode(device, name, half):
    operator, given = Operator(name, 18).to(device).eval(), scan(device, channels=18)
    exact = operator.train_at(*given)
    with torch.autocast(device.type, half):
        out, *gradients = operator.train_at(*given)
        outs = [out]
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                outs.append(operator(operator.tensor(*given)))
    assert {each.dtype for each in outs} == {half if len(gradients) > 1 else torch.float32}
    assert {each.dtype for each in gradients} == {torch.float32}
    for found, expected in zip([*outs, *gradients], [exact[0]] * 2 + exact, strict=True):
        assert (found - expected).norm() <= 2 * torch.finfo(half).eps * expected.norm()


@every_operator
def test_views(device, name):
    def spaced(tensor):
        return torch.stack([tensor, tensor * 0 - 1], dim=-1)[..., 0]

    def shifted(tensor):  # contiguous, but off the alignment of wide loads
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    def transposed(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    operator, (features, coords, *grid) = Operator(name).to(device), scan(device, duplicates=3)
    expected = operator.train_at(features, coords, *grid)
    for view in spaced, shifted, transposed:
        found = operator.train_at(features, view(coords), *grid, view=view)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5)


@local_operators
def test_nan_stays_near_its_site(device, name):
    """Row 0 is where a missing neighbour would be read from."""
    operator, (features, coords, _, _) = Operator(name).to(device), scan(device)
    coords[:, 1] += 8
    coords[0] = 0
    clean = operator.train_at(features, coords, (14, 6, 6), 2)
    features[0] = torch.nan
    out, grad, *_ = operator.train_at(features, coords, (14, 6, 6), 2)
    touched = out.isnan().any(1)
    assert touched[0] and int(touched.sum()) == (
        8 if "transposed" in name or "unpool" in name else 1
    )
    assert_same_bits([out[~touched], grad[1:]], [clean[0][~touched], clean[1][1:]])


@every_operator
def test_edited_coordinates_meet_no_stale_rulebook(device, name):
    operator, (features, coords, *grid) = Operator(name).to(device), scan(device)
    with torch.inference_mode():
        coords = coords.clone()
        before = operator.tensor(features, coords, *grid)
        operator(before)
        coords.copy_(scan(device)[1])
        found = operator(operator.tensor(features, coords, *grid))
        assert_same_bits(found, operator(operator.tensor(features, coords.clone(), *grid)))


@every_operator
def test_refusals_name_the_argument(device, name):
    operator, (features, coords, *grid) = Operator(name).to(device), scan(device)
    expected = operator.train_at(features, coords, *grid)
    faults = [(features, coords.float(), "coords|indices")]
    if name != "spconv pointwise":  # which, as in spconv, does not look at its sites
        faults.append((features[1:], coords, "features"))
    for *parts, argument in faults:
        with pytest.raises((TypeError, ValueError), match=argument):
            operator(operator.tensor(*parts, *grid))
    if len(expected) > 2:
        with pytest.raises(ValueError, match=r"weight.* on meta"):
            Operator(name).to("meta")(operator.tensor(features, coords, *grid))
    assert_same_bits(operator.train_at(features, coords, *grid), expected)


@pytest.mark.parametrize("interface", ["native", "spconv"])
def test_a_weight_past_the_limit_is_refused_before_it_is_allocated(interface):
    with pytest.raises(ValueError, match=r"limit is 2\*\*30"):
        Operator(f"{interface} submanifold", 2**20)


@every_operator
def test_second_derivative_is_right_or_raises(device, name):
    operator = Operator(name, 2).to(device, torch.float64)
    features, *sites = scan(device, 5, 2, (2, 2, 2), dtype=torch.float64)

    def run(rows):
        return operator(operator.tensor(rows, *sites)).square()

    try:
        assert torch.autograd.gradgradcheck(run, features.requires_grad_(), fast_mode=True)
    except RuntimeError as error:
        assert "has no second derivative" in str(error)


@every_operator
def test_sites_are_freed_without_the_garbage_collector(device, name, monkeypatch):
    made, initialise = weakref.WeakSet(), Sites.__init__
    monkeypatch.setattr(Sites, "__init__", lambda *a: (initialise(*a), made.add(a[0]))[0])
    operator = Operator(name).to(device)
    operator.train_at(*scan(device))  # the compiler leaves cycles that hold its caller's frame
    made.clear()
    gc.disable()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            operator.train_at(*scan(device, duplicates=2))
        assert not made
    finally:
        gc.enable()


@every_operator
def test_any_allocation_may_fail(device, name, monkeypatch):
    """The same tensor then works, so nothing half built was kept."""
    operator, (features, coords, *grid) = Operator(name).to(device), scan(device, duplicates=2)
    expected, left = operator.train_at(features, coords, *grid), [-1]

    def failing(allocate):
        def call(*args, **kwargs):
            left[0] -= 1
            if left[0] == 0:
                raise torch.OutOfMemoryError
            return allocate(*args, **kwargs)

        return call

    for method in "new_empty", "new_zeros", "new_full":
        monkeypatch.setattr(torch.Tensor, method, failing(getattr(torch.Tensor, method)))
    for successes in itertools.count():
        x = operator.tensor(features.requires_grad_(), coords.clone(), *grid)
        left[0] = successes + 1
        try:
            operator.train_on(x)
        except torch.OutOfMemoryError:
            assert_same_bits(operator.train_on(x), expected)
        else:
            break


@every_operator
def test_threads_share_a_tensor(device, name):
    operator, (features, *sites) = Operator(name).to(device), scan(device, 300, shape=(9,) * 3)
    expected, results = operator.train_at(features, *sites), []
    inputs = [
        operator.tensor(features.requires_grad_(), sites[0].clone(), *sites[1:]) for _ in "abc"
    ]
    start = threading.Barrier(2, timeout=60)

    def work():
        for x in inputs:
            start.wait()
            results.append(operator.train_on(x))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for action, thread in itertools.product(["start", "join"], threads):
        getattr(thread, action)()
    assert_same_bits(results, [expected] * 6)


@pytest.mark.parametrize("name", ["native submanifold", "native inverse", "spconv inverse"])
def test_each_stream_builds_its_own_tables_once(kernels, monkeypatch, name):
    operator, (features, *sites) = Operator(name).to(kernels.device), scan(kernels.device)
    x, results, built = operator.tensor(features, *sites), [], []
    for stream in 0, 1, 0, 1:
        monkeypatch.setattr(devices, "current_stream", lambda _, stream=stream: stream)
        kernels.launches.clear()
        results.append(operator(x))
        built.append(kernels.launches["find_neighbours"])
    assert built == [built[0], built[0], 0, 0] and built[0]
    assert_same_bits(results, results[:1] * 4)


@every_operator
def test_streams_share_a_tensor(gpu, name):
    """The first stream is still asleep when the second needs the same tables."""
    operator = Operator(name).to(gpu.device)
    features, coords, *grid = scan(gpu.device, 3000, shape=(20,) * 3, duplicates=9)
    expected = operator.train_at(features, coords, *grid)
    x, results = operator.tensor(features.requires_grad_(), coords.clone(), *grid), []
    torch.cuda.synchronize()
    for cycles in 10**7, 0:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(cycles)
            results.append(operator(x))
    torch.cuda.synchronize()
    assert_same_bits(results, expected[:1] * 2)


def test_streams_share_the_indices_of_an_output(gpu):
    operator = Operator("spconv strided").to(gpu.device)
    x = operator.layer(operator.tensor(*scan(gpu.device, 3000, shape=(20,) * 3)))
    expected, seen = x._placement.located.coords.clone(), []
    torch.cuda.synchronize()
    for cycles in 10**8, 0:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(cycles)
            seen.append(x.indices.clone())
    torch.cuda.synchronize()
    assert_same_bits(seen, [expected] * 2)


@every_operator
def test_same_bits_every_time(gpu, name):
    operator = Operator(name).to(gpu.device)
    features, coords, *grid = scan(gpu.device, 100_000, shape=(48,) * 3, duplicates=5000)
    first = operator.train_at(features, coords.clone(), *grid)
    for _ in range(20):
        found = operator.train_at(features, coords.clone(), *grid)
        assert all(map(torch.equal, found, first))


@local_operators
def test_offsets_past_2_to_the_31(roomy, name):
    rows, tail, half = 11_200_000, 1000, {"device": roomy.device, "dtype": torch.float16}
    operator = Operator(name, 192, 1, (2, 2, 0)).to(**half)
    coords = torch.nn.functional.pad(torch.arange(rows, device=roomy.device)[:, None], (1, 0))
    features = torch.randn(rows, 192, **half)

    def last_rows(count):
        x = operator.tensor(features[-count:].requires_grad_(), coords[-count:], (rows,), 1)
        out = operator(x)[-tail // 4 :]
        grad, *others = torch.autograd.grad(out, [x.features, *operator.parameters()], out.detach())
        return [each.detach().float() for each in (out, grad[-tail:], *others)]

    for found, expected in zip(last_rows(rows), last_rows(tail), strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("seed", range(12))
def test_some_calls_of_the_soak(kernels, seed):
    soak.check_call(seed, kernels.device, 60, [torch.float16, torch.float32])
    assert kernels.launches
