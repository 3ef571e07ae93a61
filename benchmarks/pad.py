"""Pad and ReLU as shares of the copy rate, beside PyTorch, torch.compile and FlagGems.

python benchmarks/pad.py [peers shapes special relu host]
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from pad_cases import AWKWARD, CAUSAL, MODES, UNTUNED, VIDEO, VIDEOS, Case, variants
from report import row, run_parts
from timing import copy_time, device_time, wall_time

import voxtile as vt

TARGETS = "pad 85% (aim 92%, 1-byte types 70%), ReLU 97%, host time 20 microseconds"


def exact_results(x, grad, case):
    """The output and the gradient, one axis at a time by NumPy's index rules."""
    if case.mode == "constant":
        return F.pad(x, case.amounts), F.pad(grad, [-amount for amount in case.amounts])
    out, folded = x, grad
    mode = {"replicate": "edge", "circular": "wrap"}.get(case.mode, case.mode)
    for back, widths in enumerate(zip(case.amounts[::2], case.amounts[1::2], strict=True), 1):
        index = torch.from_numpy(np.pad(np.arange(x.shape[-back]), widths, mode)).cuda()
        out = out[(..., index, *[slice(None)] * (back - 1))]
        shape = list(folded.shape)
        shape[-back] = x.shape[-back]
        folded = folded.new_zeros(shape).index_add_(x.ndim - back, index, folded)
    return out, folded


def shares(function, x, grad, expected, backward=True):
    """Percent of the copy rate, forward and backward."""
    x = x.detach().requires_grad_(backward and x.is_floating_point())
    out = function(x)
    steps = [lambda: function(x)]
    if x.requires_grad:
        steps.append(lambda: torch.autograd.grad(out, x, grad, retain_graph=True)[0])
    if not all(torch.equal(step(), exact) for step, exact in zip(steps, expected, strict=False)):
        raise RuntimeError("wrong result")
    return [100 * copy_time(x.nbytes + out.nbytes) / device_time(step) for step in steps]


def operands(case, x=None):
    """Small integers, so that every sum is exact."""
    x = case.empty("cuda").random_(0, 8) if x is None else x
    grad = torch.empty_like(vt.pad(x, case.amounts, case.mode)).random_(0, 4)
    return x, grad, exact_results(x, grad, case)


def padder(pad, case):
    return lambda x: pad(x, case.amounts, case.mode)


def cell(values):
    return " / ".join(f"{value:.0f}" for value in values) or "-"


def peers():
    import flag_gems

    row("forward / backward", "voxtile", "PyTorch", "torch.compile", "FlagGems")
    for case in variants(VIDEO):
        if case.dtype == torch.float16 and case.mode != "symmetric":
            torch._dynamo.reset()
            theirs, given = padder(F.pad, case), operands(case)
            compiled = torch.compile(theirs, dynamic=False)
            cells = [cell(shares(f, *given)) for f in (padder(vt.pad, case), theirs, compiled)]
            try:
                row(case, *cells, cell(shares(padder(flag_gems.pad, case), *given, False)))
            except RuntimeError as error:
                row(case, *cells, error)

    def taken_over(x):
        with vt.use_kernels():
            return F.pad(x, CAUSAL, "replicate")

    given = operands(Case(VIDEO))
    for case in Case(VIDEO), Case(VIDEO, channels_last=True):
        own = shares(lambda x: flag_gems.replication_pad3d(x, CAUSAL), *operands(case), False)
        row(f"{case}: FlagGems' replication_pad3d", cell(own))
    compiled = torch.compile(vt.nn.ReplicationPad3d(CAUSAL), fullgraph=True)
    row("the first row through use_kernels", cell(shares(taken_over, *given)))
    row("the first row as a compiled module", cell(shares(compiled, *given)))


def span(results):
    columns = zip(*results, strict=True)
    return " / ".join(f"{min(column):.0f} to {max(column):.0f}" for column in columns) or "-"


def shapes():
    row("shape", "amounts", "voxtile: least to most", "PyTorch, fp16 replicate", "under 85")
    for shape, amounts in VIDEOS + AWKWARD + UNTUNED:
        results, theirs = {}, []
        for case in variants(shape, amounts):
            given = x, grad, _ = operands(case)
            results[case] = shares(padder(vt.pad, case), *given)
            axes = len(amounts) // 2
            if case == Case(shape, amounts) and axes <= 3 and grad.numel() < 2**31:
                # PyTorch wants one or two axes before the padded ones.
                flat = [t.reshape(-1, 1, *t.shape[-axes:]) for t in (x, grad)]
                theirs = shares(padder(F.pad, case), *flat, ()) if len(flat[0]) < 2**16 else []
            del given, x, grad, _
        slow = [
            f"{case.mode[:3]}{case.dtype.itemsize}{'L' * case.channels_last} {cell(result)}"
            for case, result in results.items()
            if min(result) < 85
        ]
        row(shape, amounts, span(results.values()), cell(theirs), ", ".join(slow))


def special():
    row("forward / backward", "voxtile", "PyTorch")
    for channels_last in False, True:
        cases = [Case(VIDEO, CAUSAL, mode, torch.uint8, channels_last) for mode in MODES]
        ours = span(shares(padder(vt.pad, case), *operands(case)) for case in cases)
        row(f"uint8, every mode, {channels_last=}", ours, "")

        case = Case(VIDEO, (1, 1, 1, 1), "constant", channels_last=channels_last)
        joined, grad, expected = operands(case)
        history, x = (part.clone() for part in joined.split([2, VIDEO[2] - 2], 2))
        calls = (
            partial(vt.pad, x, case.amounts, history=history),
            lambda parts=(history, x): F.pad(torch.cat(parts, 2), (1, 1, 1, 1)),
        )
        cells = [shares(lambda _, f=f: f(), joined, grad, expected, False) for f in calls]
        row(f"two frames of history, {channels_last=}", *map(cell, cells))
    for name, case, view in [
        ("bfloat16", Case(VIDEO, dtype=torch.bfloat16), lambda x: x),
        ("float64", Case(VIDEO, dtype=torch.float64), lambda x: x),
        ("a slice of the frames", Case(VIDEO), lambda x: x[:, :, 1:]),
        ("last two axes transposed", Case(VIDEO), lambda x: x.mT),
        ("replicate by 32", Case(VIDEO, (32, 32, 32, 32, 0, 0)), lambda x: x),
        ("17 MB: (8,256,16,16,16)", Case((8, 256, 16, 16, 16), (1,) * 6), lambda x: x),
    ]:
        x, grad, expected = operands(case, view(case.empty("cuda").random_(0, 8)))
        ours = shares(padder(vt.pad, case), x, grad, expected[:1])
        row(name, cell(ours), cell(shares(padder(F.pad, case), x, grad, ())))


def relu():
    import flag_gems

    row("forward / backward", "voxtile", "PyTorch", "FlagGems")
    for dtype in torch.float16, torch.float32:
        whole = torch.randn(VIDEO, device="cuda").to(dtype)
        views = {"dense": whole, "odd length": whole.flatten()[:-3], "slice": whole[..., 8:-8]}
        for name, x in {**views, "misaligned slice": whole[..., 1:-1]}.items():
            grad = torch.randn_like(x)
            expected = x.clamp(min=0), grad * (x > 0)
            cells = [shares(f, x, grad, expected) for f in (vt.relu, torch.relu)]
            # The backward pass moves three tensors, not two.
            cells = [[forward, 1.5 * backward] for forward, backward in cells]
            cells.append(shares(flag_gems.relu, x, grad, expected, False))
            row(f"{name}, {dtype}", *map(cell, cells))


def host():
    x = torch.randn(1, 2, 4, 4, 4, device="cuda")
    tracked = x.clone().requires_grad_()
    row("microseconds, without / with autograd", "voxtile", "PyTorch")
    for name, *pair in [
        *((mode, *(padder(f, Case((), mode=mode)) for f in (vt.pad, F.pad))) for mode in MODES[:4]),
        ("module", vt.nn.ReplicationPad3d(CAUSAL), torch.nn.ReplicationPad3d(CAUSAL)),
        ("relu", vt.relu, torch.relu),
    ]:
        row(name, *(cell(wall_time(partial(f, t)) for t in (x, tracked)) for f in pair))
    row("relu_", *(cell([wall_time(partial(f, x))]) for f in (vt.relu_, torch.relu_)))

    row("microseconds, inside / outside use_kernels", *MODES[:4], "x + 1")
    for channels in 1, 64, 128, 256, 384, 1024:
        x = torch.randn(1, channels, 8, 64, 64, device="cuda").half()
        steps = [*(partial(F.pad, x, CAUSAL, mode) for mode in MODES[:4]), partial(torch.add, x, 1)]
        with vt.use_kernels():
            inside = [wall_time(step, 50) for step in steps]
        outside = [wall_time(step, 50) for step in steps]
        row(f"{x.numel():,} elements", *map(cell, zip(inside, outside, strict=True)))


if __name__ == "__main__":
    run_parts(__doc__, TARGETS, [peers, shapes, special, relu, host])
