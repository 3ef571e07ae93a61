"""SparseTensor: dense forms, ownership of coordinates, and refusals."""

import copy
import pickle

import pytest
import torch
from oracle import random_coords, random_tensor, sparse, to_dense

import voxtile as vt


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(30,), (5, 6), (3, 4, 5), (2, 3, 4, 3)], ids=str)
def test_dense_round_trip(backend, shape, index):
    coords, features = random_coords(20, shape, 2).to(index), torch.randn(20, 3)
    x = vt.SparseTensor(features.to(backend.device), coords.to(backend.device), shape, 2)
    dense = x.dense()
    assert dense.is_contiguous()
    assert torch.equal(dense.cpu(), to_dense(features, coords, shape, 2))
    assert x.coords.dtype == index
    back = vt.SparseTensor.from_dense(dense)
    assert back.coords.tolist() == sorted(coords.tolist())
    assert torch.equal(back.dense(), dense)


def test_dense_sums_duplicates_and_has_gradients(backend):
    x = sparse([(0, 1), (0, 2), (0, 1)], [1, 10, 100], (3,), backend.device)
    with torch.inference_mode():
        x.dense()  # what this caches must serve training too
    x.features.requires_grad_()
    assert x.dense().tolist() == [[[0, 101, 10]]]
    x.dense().backward(torch.tensor([[[1.0, 2, 3]]], device=backend.device))
    assert x.features.grad.tolist() == [[2], [3], [2]]


def test_empty_samples_stay_in_the_dense_form(backend):
    x = sparse([(0, 1)], [5], (2,), backend.device, batch_size=3)
    assert x.dense().tolist() == [[[0, 5]], [[0, 0]], [[0, 0]]]


def test_edits_to_coords_never_reach_a_rulebook(backend):
    coords = torch.tensor([[0, 0], [0, 1]], dtype=torch.int32, device=backend.device)
    features = torch.tensor([[1.0], [10]], device=backend.device)
    weight = features.new_ones(1, 3, 1)
    x = vt.SparseTensor(features, coords, (8,), 1)
    coords[1, 1] = 5
    x.coords.zero_()
    vt.rulebook(x, 3, submanifold=True).input_rows.fill_(-1)
    assert vt.submanifold_conv(x, weight).features.tolist() == [[11], [11]]
    moved = vt.SparseTensor(features, coords, (8,), 1)
    assert vt.submanifold_conv(moved, weight).features.tolist() == [[1], [10]]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(backend, clone):
    x = random_tensor(20, (4, 4), 2, backend.device, duplicates=3)
    weight = torch.randn(2, 3, 3, 2, device=backend.device)
    expected = vt.sparse_conv(x, weight).features
    assert torch.equal(vt.sparse_conv(clone(x), weight).features, expected)


def test_to(device):
    x = random_tensor(9, (4, 4), 2, "cpu")
    moved = x.to(device, torch.float64)
    assert (moved.dtype, moved.device, moved.coords.device) == (torch.float64, device, device)
    assert torch.equal(moved.dense().cpu(), x.dense().double())


@pytest.mark.parametrize(
    "site",
    [(0, 4, 0), (0, 0, -1), (1, 0, 0), (-1, 0, 0), (1024, 0, 0), (0, 2**31 - 1, 0), (0, 2**32, 1)],
    ids=str,
)
def test_site_outside_the_grid_is_named(backend, site):
    with pytest.raises(ValueError, match=rf"coords row 1 is \({site[0]}, {site[1]}, {site[2]}\)"):
        sparse([(0, 0, 0), site, site], [1, 2, 3], (4, 4), backend.device)
    assert sparse([(0, 0, 0)], [1], (4, 4), backend.device).dense().sum() == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"coords": torch.zeros(9, 3)}, TypeError, "coords must be int32 or int64"),
        ({"coords": [[0, 0, 0]]}, TypeError, "coords must be a tensor"),
        ({"features": torch.zeros(10, 2)}, ValueError, "10 rows for 9"),
        ({"features": torch.zeros(9)}, ValueError, "features must have 2 dimensions"),
        ({"features": torch.zeros(9, 2, device="meta")}, ValueError, "features is on meta"),
        ({"shape": (4, 4, 4)}, ValueError, "coords needs 4 columns"),
        ({"shape": (4,) * 5}, ValueError, "1 to 4 axes"),
        ({"shape": (4, 4.5)}, TypeError, "shape must hold integers"),
        ({"shape": (4, 2**31)}, ValueError, r"2\*\*30"),
        ({"shape": (2**30, 2**30), "batch_size": 8}, ValueError, r"2\*\*63"),
    ],
)
def test_refusals(change, error, message):
    valid = {"features": torch.zeros(9, 2), "coords": torch.zeros(9, 3, dtype=torch.int32)}
    with pytest.raises(error, match=message):
        vt.SparseTensor(**valid | {"shape": (4, 4), "batch_size": 1} | change)
