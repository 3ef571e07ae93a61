"""Pad and ReLU at sizes and in settings that only a GPU has."""

import pytest
import torch
import torch.nn.functional as F
from pad_oracle import MODES, small_integers

import voxtile as vt

CAUSAL = 1, 1, 1, 1, 2, 0


def test_only_the_output_is_past_2_31(roomy):
    x = torch.randint(256, (2**16, 32767), dtype=torch.uint8, device="cuda")
    out = vt.pad(x, (1, 1), value=7)
    assert torch.equal(out[:, 1:-1], x) and (out[:, [0, -1]] == 7).all()
    roomy.assert_ran("pad_tiles")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_video_past_2_31(roomy, layout):
    shape = 1, 128, 33, 720, 1280
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda", memory_format=layout)
    out = vt.pad(x.random_(-8, 8).requires_grad_(), CAUSAL, "replicate")
    (grad,) = torch.autograd.grad(out, x, out.detach())
    assert out.shape == (1, 128, 35, 722, 1282)
    for channel in range(128):
        alone = x[:, channel].detach().float().requires_grad_()
        expected = F.pad(alone, CAUSAL, "replicate")
        assert torch.equal(out[:, channel], expected)
        assert torch.equal(grad[:, channel], *torch.autograd.grad(expected, alone, expected))
    roomy.assert_ran("pad_tiles", "fold_tiles")


def test_one_axis_past_2_31(roomy):
    x = torch.empty(2**31 + 5, dtype=torch.float16, device="cuda").random_(-8, 8).requires_grad_()
    out = vt.pad(x, (2, 3), "reflect")
    assert torch.equal(out[2:-3], x) and torch.equal(out[-3:], x[-4:-1].flip(0))
    (grad,) = torch.autograd.grad(out, x, out.detach())
    assert torch.equal(grad[3:-4], x[3:-4]) and torch.equal(grad[-4:-1], 2 * x[-4:-1])
    del out, grad
    for view in x.detach(), x.detach()[::2]:
        assert torch.equal(vt.relu(view), torch.relu(view))
    roomy.assert_ran("pad_tiles", "fold_tiles", "relu_tiles")


@pytest.mark.parametrize(
    "shape", [(65536, 2), (1, 65536, 2), (65536, 1, 2), (700_000, 1, 1, 2)], ids=str
)
def test_more_rows_than_a_grid_axis_holds(gpu, shape):
    rows = [0, 1, 2, 0], [1, 1, 2, 2], [2, 1, 2, 1], [1, 1, 2, 2], [2, 1, 2, 1]
    x = torch.tensor([1.0, 2.0], device="cuda").expand(shape).contiguous().requires_grad_()
    for mode, row in zip(MODES, rows, strict=True):
        out = vt.pad(x, (1, 1), mode)
        assert (out == out.new_tensor(row)).all()
        assert (torch.autograd.grad(out.sum(), x)[0] == 1 + (mode != "constant")).all()


def test_no_memory_beyond_the_result(gpu):
    x = torch.randn(2, 16, 9, 64, 130, device="cuda")[..., ::2].requires_grad_()
    out = vt.pad(x, CAUSAL, "reflect")
    results = []  # autograd's thread may free a dropped one at any time
    for call in (
        lambda: vt.pad(x, CAUSAL, "symmetric", history=x[:, :, :2]),
        lambda: torch.autograd.grad(out, x, out.detach())[0],
        lambda: vt.relu(x),
    ):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        results.append(call())
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == results[-1].nbytes


def test_gradients_repeat_bit_for_bit(gpu):
    x = torch.randn(8, 32, 16, 16, 16, device="cuda", requires_grad=True)
    for amount in 3, 40:  # the second is too wide for the kernel
        out = vt.replication_pad3d(x, amount)
        grad = torch.randn_like(out)
        first, *others = (torch.autograd.grad(out, x, grad, retain_graph=True)[0] for _ in range(5))
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_large_image_with_wide_borders(gpu, dtype):
    x = torch.zeros(5, 4, 901, 1003, dtype=dtype, device="cuda", requires_grad=True)
    exact, amounts = x.detach().double().requires_grad_(), (11, 17, 3, 9)
    with torch.autocast("cuda"):
        out = vt.pad(x, amounts, "replicate")
        grad = small_integers(out.shape, dtype, "cuda")
        (folded,) = torch.autograd.grad(out, x, grad)
    (expected,) = torch.autograd.grad(F.pad(exact, amounts, "replicate"), exact, grad.double())
    assert torch.equal(folded, expected.to(dtype))
    assert gpu.launches == {"pad_tiles": 1, "fold_tiles": 2}


def test_a_graph_on_a_side_stream_reads_the_fill_on_the_device(gpu):
    x, fill = small_integers((64, 33), torch.float16, "cuda"), torch.zeros((), device="cuda")
    vt.relu(vt.pad(x, (1, 2), value=fill))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = vt.relu(vt.pad(x, (1, 2), value=fill))
    fill.fill_(3)
    x.neg_()
    graph.replay()
    assert torch.equal(out, F.pad(x, (1, 2), value=3).relu())


def test_takeover_matches_pytorch_under_autocast(gpu):
    x = torch.randn(1, 64, 8, 160, 160, dtype=torch.float16, device="cuda")
    for mode in "constant", "replicate", "reflect", "circular":
        with torch.autocast("cuda"):
            expected = F.pad(x, CAUSAL, mode)
            with vt.use_kernels():
                out = F.pad(x, CAUSAL, mode)
        assert out.dtype == expected.dtype and torch.equal(out, expected)
    assert gpu.launches == {"pad_tiles": 4}
