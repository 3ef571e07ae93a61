"""Sums, concatenation, pruning and sampling against the same on dense tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_near, at_sites, exact, random_tensor, sparse, to_dense

import voxtile as vt


@pytest.mark.parametrize("duplicates", [0, 6])
@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("same_sites", [False, True])
def test_union(backend, same_sites, joins, duplicates):
    sizes = [(30, 3), (0, 3), (25, 5 if joins else 3)]
    tensors = [
        random_tensor(n, (5, 6), c, backend.device, batch_size=2, duplicates=duplicates * (n > 0))
        for n, c in sizes
    ]
    if same_sites:
        tensors[1:] = [tensors[0].with_features(torch.randn_like(tensors[0].features))]
    leaves = [x.features.requires_grad_() for x in tensors]
    out = (vt.sparse_cat if joins else vt.sparse_add)(*tensors)
    twins = [exact(leaf) for leaf in leaves]
    dense = [to_dense(t, x.coords.cpu(), (5, 6), 2) for t, x in zip(twins, tensors, strict=True)]
    coords = torch.cat([x.coords.cpu() for x in tensors]).unique(dim=0)
    values = at_sites(torch.cat(dense, 1) if joins else sum(dense), coords)
    assert torch.equal(out.coords.cpu(), coords)
    grad = torch.randn_like(out.features)
    ours = out.features, *torch.autograd.grad(out.features, leaves, grad)
    theirs = values.detach(), *torch.autograd.grad(values, twins, grad.cpu().double())
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair, torch.float32)
    backend.assert_ran("rank_bits", "reduce_neighbours")


def test_prune(backend):
    x = sparse([(1, 2), (0, 1), (0, 2), (0, 1), (0, 0)], [1, 2, 4, 8, 16], (3,), backend.device, 2)
    x.features.requires_grad_()
    out = vt.prune(x, torch.tensor([1, 1, 0, 1, 1], dtype=torch.bool, device=backend.device))
    assert out.coords.tolist() == [[1, 2], [0, 1], [0, 1], [0, 0]]
    assert out.dense().tolist() == [[[16, 10, 0]], [[0, 0, 1]]]
    assert vt.global_pool(out, "sum").tolist() == [[26], [1]]
    summed = vt.submanifold_conv(out, x.features.new_ones(1, 3, 1)).features
    assert summed.tolist() == [[1], [18], [24], [18]]
    summed.sum().backward()
    assert x.features.grad.tolist() == [[1], [2], [0], [1], [3]]


def grid_sample(dense, positions, batch):
    scaled = (2 * positions / positions.new_tensor(dense.shape[2:]) - 1).flip(1)
    grid = scaled.expand(len(dense), *[1] * (dense.dim() - 3), -1, -1)
    return F.grid_sample(dense, grid, align_corners=False).flatten(2)[batch, :, range(len(batch))]


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(7, 9), (4, 5, 6)])
def test_sampling(backend, shape, dtype, normalize):
    backend.require(dtype)
    x = random_tensor(70, shape, 5, backend.device, dtype, 2, duplicates=4 * (not normalize))
    positions = torch.rand(90, len(shape)) * (torch.tensor(shape) + 3) - 1.5
    positions = (positions * 1024).floor() / 1024 + 2**-11  # exact, and off the kinks
    leaves = x.features.requires_grad_(), positions.to(backend.device).requires_grad_()
    batch = torch.randint(2, (90,))
    out = vt.sample_voxels(x, leaves[1], batch.to(backend.device), normalize=normalize)

    twins = [exact(leaf) for leaf in leaves]
    values = grid_sample(to_dense(twins[0], x.coords.cpu(), shape, 2), twins[1], batch)
    if normalize:
        occupied = to_dense(twins[0].new_ones(70, 1), x.coords.cpu(), shape, 2)
        values = values / grid_sample(occupied, twins[1], batch).clamp(min=1e-30)
    grad = torch.randn_like(out)
    grads = torch.autograd.grad(out, leaves, grad)
    expected = torch.autograd.grad(values, twins, grad.cpu().double())
    assert_near(out, values.detach(), dtype)
    assert_near(grads[0], expected[0], dtype)
    # Dividing by a small total weight makes this gradient a difference of large terms.
    assert_near(grads[1], expected[1], dtype, roundings=100 if normalize else 1)
    backend.assert_ran("reduce_neighbours", "reduce_segments")


def test_sampling_at_centres_and_nowhere(backend):
    x = sparse([(0, 0), (0, 3), (0, 4)], [math.nan, 10, 20], (5,), backend.device)
    at = [3.5, 4.25, 5.25, 2.0, math.nan, math.inf, -math.inf, 1e30]
    positions = torch.tensor(at, device=backend.device)[:, None]
    assert vt.sample_voxels(x, positions)[:, 0].tolist() == [10, 17.5, 5, 0, 0, 0, 0, 0]
    normalized = vt.sample_voxels(x, positions, normalize=True)
    assert normalized[:, 0].tolist() == [10, 17.5, 20, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: vt.sparse_add(), ValueError, "one sparse tensor or more"),
        (lambda x: vt.sparse_add([x, x]), TypeError, r"tensors\[0\] must be a SparseTensor"),
        (lambda x: vt.sparse_add(x, x.with_features(torch.ones(3, 2))), ValueError, "channels"),
        (lambda x: vt.sparse_cat(x, vt.sparse_max_pool(x, 2)), ValueError, "has shape"),
        (lambda x: vt.sparse_cat(x, random_tensor(1, (4, 4), 1, "cpu")), ValueError, "batch_size"),
        (lambda x: vt.prune(x, torch.ones(3)), TypeError, "keep must be a bool"),
        (lambda x: vt.prune(x, torch.ones(2).bool()), ValueError, "for 3 rows"),
        (lambda x: vt.sample_voxels(x, torch.ones(1, 3)), ValueError, r"must be \[P, 2\]"),
        (lambda x: vt.sample_voxels(x, torch.ones(1, 2)), ValueError, "each position's batch"),
        (lambda x: vt.sample_voxels(x, torch.ones(1, 2), torch.tensor([2])), ValueError, "0..1"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(random_tensor(3, (4, 4), 1, "cpu", batch_size=2))
