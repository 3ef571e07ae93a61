"""Products and chains in microseconds of GPU time, beside PyTorch and torch.compile.

python benchmarks/matmul.py [products chains untuned interfaces host]
"""

import statistics
from functools import partial

import torch
from matmul_cases import (
    ALIGNED,
    BATCHED_CHAINS,
    CHAINS,
    LARGE_ODD,
    SMALLER_ODD,
    UNTUNED_CHAINS,
    Product,
    noise,
    random_products,
)
from report import row, run_parts
from timing import device_times, wall_time
from torch import nn

import voxtile as vt

TARGETS = (
    "large odd 3x (with backward 2.7x), smaller odd 1.5x, aligned 0.97x, chains 2x, "
    "batched chains 2x at 64 and 1.5x at 128, random shapes 0.9x"
)
HALVES = torch.float16, torch.bfloat16
our_chain = partial(vt.matmul_chain, activation="relu")


def plain_chain(a, b0, b1):
    return torch.relu_(a @ b0) @ b1


def best_chain(b0):
    """With cuBLASLt's ReLU epilogue or, since that takes no batch, with no ReLU at all."""
    if b0.ndim > 2:
        return lambda a, b0, b1: a @ b0 @ b1
    zeros = b0.new_zeros(b0.shape[-1])
    return lambda a, b0, b1: torch._addmm_activation(zeros, a, b0) @ b1


def check(ours, theirs):
    """Both round, and a ReLU's gradient jumps where they differ in sign."""
    bound = {torch.float16: 5e-3, torch.bfloat16: 2e-2, torch.float32: 1e-3}.get(ours.dtype, 0)
    if not (ours.float() - theirs.float()).norm() <= bound * theirs.float().norm():
        raise RuntimeError("wrong result")


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, dynamic=False)


def training(function, inputs, parameters=()):
    """A step that returns the gradients."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    grad = torch.randn_like(function(*inputs))
    return lambda grad=grad: torch.autograd.grad(function(*inputs), [*inputs, *parameters], grad)


def compare(functions, inputs, reference, backward=False):
    """The time of each function. The first is ours, and is checked against `reference`."""
    if not backward:
        check(functions[0](*inputs), reference(*inputs))
        return device_times([partial(function, *inputs) for function in functions])
    steps, grad = [training(f, inputs) for f in functions], torch.randn_like(reference(*inputs))
    for pair in zip(steps[0](grad), training(reference, inputs)(grad), strict=True):
        check(*pair)
    return device_times(steps)


def cells(times):
    return *(f"{time:.{time < 100:d}f}" for time in times), f"{times[1] / times[0]:.2f}x"


def both_halves(case, ours, peer, reference, backward=False):
    """float16 in full, and bfloat16 as a ratio."""
    half, brain = (case.operands(dtype) for dtype in HALVES)
    times = compare([ours, peer(half[1]), compiled(reference)], half, reference, backward)
    other = compare([ours, peer(brain[1])], brain, reference, backward)
    row(f"{case}{', with backward' * backward}", *cells(times), cells(other)[-1])


def products():
    row("(M, N, K)", "voxtile", "PyTorch", "torch.compile", "float16", "bfloat16")
    for cases, backward in (
        (LARGE_ODD + SMALLER_ODD + ALIGNED, False),
        (LARGE_ODD + SMALLER_ODD[:1], True),
    ):
        for case in cases:
            both_halves(case, vt.matmul, lambda _: torch.matmul, lambda a, b: a @ b, backward)


def chains():
    row("(M, K, N, O)", "voxtile", "PyTorch", "torch.compile", "float16", "bfloat16")
    for case in CHAINS + BATCHED_CHAINS:
        both_halves(case, our_chain, best_chain, plain_chain)
    for case in CHAINS:
        both_halves(case, our_chain, lambda _: plain_chain, plain_chain, True)


def untuned():
    row("50 random shapes", "geometric mean", "best", "the worst three")
    for dtype in *HALVES, torch.float32:
        ratios = []
        for case in random_products(2029, 50):
            ours, theirs = compare([vt.matmul, torch.matmul], case.operands(dtype), torch.matmul)
            ratios.append((theirs / ours, str(case)))
        worst = "; ".join(f"{ratio:.2f}x {case}" for ratio, case in sorted(ratios)[:3])
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
        row(dtype, f"{mean:.2f}x", f"{max(ratios)[0]:.2f}x", worst)

    row("float16", "voxtile", "PyTorch", "", "with backward: voxtile", "PyTorch", "")
    for case in UNTUNED_CHAINS:
        inputs = case.operands(torch.float16)
        forward = compare([our_chain, best_chain(inputs[1])], inputs, plain_chain)
        row(
            case,
            *cells(forward),
            *cells(compare([our_chain, plain_chain], inputs, plain_chain, True)),
        )

    row("other cases", "voxtile", "PyTorch", "")
    square, bias = ALIGNED[0], noise(1, 4096, dtype=torch.float16)
    fused = partial(vt.matmul, bias=bias, activation="relu"), partial(torch._addmm_activation, bias)
    for name, case, dtype, (ours, theirs) in [
        ("float16", Product(1157, 1157, 4096, 1, "a"), torch.float16, (vt.matmul, torch.matmul)),
        ("bias and ReLU, beside cuBLASLt's", square, torch.float16, fused),
        ("float32", square, torch.float32, (vt.matmul, torch.matmul)),
        ("int8", square, torch.int8, (vt.matmul, torch._int_mm)),
        ("int8", square._replace(transposed="b"), torch.int8, (vt.matmul, torch._int_mm)),
        *(("float32 chain", case, torch.float32, (our_chain, plain_chain)) for case in CHAINS),
    ]:
        row(f"{name} {case}", *cells(compare([ours, theirs], case.operands(dtype), theirs)))


def layers(*widths):
    """Our module and PyTorch's, with the same weights."""
    options = {"device": "cuda", "dtype": torch.float16}
    if len(widths) == 2:
        ours, theirs = vt.nn.Linear(*widths, **options), nn.Linear(*widths, **options)
    else:
        ours = vt.nn.MLP(*widths, **options)
        linears = nn.Linear(*widths[:2], **options), nn.Linear(*widths[1:], **options)
        theirs = nn.Sequential(linears[0], nn.ReLU(inplace=True), linears[1])
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def taken_over(layer):
    def call(x):
        with vt.use_kernels():
            return layer(x)

    return call


def on_sites(layer, rows):
    coords = torch.arange(2 * rows, device="cuda").view(rows, 2) * torch.tensor([0, 1]).cuda()
    sites = vt.SparseTensor(torch.empty(rows, 1, device="cuda"), coords, (2 * rows,), 1)
    return lambda x: layer(sites.with_features(x)).features


def interfaces():
    names = "torch.nn", "vt.nn", "on a sparse tensor", "compiled", "torch.nn in use_kernels"
    row("rows, widths: inference / training", *names)
    for rows, *widths in (
        (8192, 768, 50257),
        (500_000, 259, 131),
        (100_000, 96, 20),
        (500_000, 64, 256, 64),
        (200_000, 128, 512, 128),
    ):
        (ours, theirs), x = layers(*widths), noise(1, rows, widths[0], dtype=torch.float16)
        calls = theirs, ours, on_sites(ours, rows), compiled(ours), taken_over(theirs)
        owners = theirs, ours, ours, ours, theirs
        with torch.no_grad():
            for call in calls:
                check(call(x), theirs(x))
            forward = device_times([partial(call, x) for call in calls])
        steps = [
            training(call, [x], list(owner.parameters()))
            for call, owner in zip(calls, owners, strict=True)
        ]
        row(
            f"{rows}, {widths}",
            *(f"{a:.0f} / {b:.0f}" for a, b in zip(forward, device_times(steps), strict=True)),
        )


def host():
    row("wall time: inference / training", "vt.nn", "torch.nn")
    for rows, *widths in (64, 64, 64), (512, 256, 256), (1000, 1003, 1001), (512, 64, 256, 64):
        x, times = noise(1, rows, widths[0], dtype=torch.float16), []
        for layer in layers(*widths):
            with torch.no_grad():
                forward = wall_time(partial(layer, x), 100)
            step = wall_time(training(layer, [x], list(layer.parameters())), 50)
            times.append(f"{forward:.0f} / {step:.0f}")
        row(f"{rows}, {widths}", *times)
    x, counts = noise(1, 9000, 131, dtype=torch.float16), iter(range(4001, 9000))
    with torch.no_grad():
        times = [wall_time(lambda f=f: f(x[: next(counts)]), 50) for f in layers(131, 259)]
    row("a new row count in each call, [131, 259]", *(f"{time:.0f}" for time in times))


if __name__ == "__main__":
    run_parts(__doc__, TARGETS, [products, chains, untuned, interfaces, host])
