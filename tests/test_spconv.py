"""What projects do with spconv's interface, and the failures of spconv's that are gone."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from oracle import assert_near, random_coords
from torch import nn

import voxtile.spconv.pytorch as spconv
from voxtile.spconv import tensorview, utils
from voxtile.spconv.pytorch.utils import PointToVoxel


def line(sites, features, device, size=8, batch_size=1):
    indices = torch.tensor([s if isinstance(s, tuple) else (0, s) for s in sites], device=device)
    features = torch.tensor(features, dtype=torch.float32, device=device)[:, None]
    return spconv.SparseConvTensor(features, indices.int(), [size], batch_size)


def summing(layer, device):
    nn.init.ones_(layer.weight)
    return layer.to(device)


def values(x):
    return x.features[:, 0].tolist()


def random_input(count, device, dtype=torch.float32):
    indices = random_coords(count, (6, 6, 6), 2).int().to(device)
    return spconv.SparseConvTensor(torch.randn(count, 4).to(device, dtype), indices, (6, 6, 6), 2)


def every_family(norm=nn.Identity):
    return spconv.SparseSequential(
        spconv.SubMConv3d(4, 8, 3, indice_key="subm"),
        norm(8),
        spconv.SparseConv3d(8, 8, 2, 2, indice_key="down"),
        spconv.SparseMaxPool3d(2, 1, indice_key="pool"),
        spconv.SparseInverseConv3d(8, 8, 2, "pool"),
        spconv.SparseInverseConv3d(8, 8, 2, "down"),
        spconv.SparseAvgPool3d(2),
        spconv.SparseConvTranspose3d(8, 8, 2, 2),
        spconv.SubMConv3d(8, 3, 1),
    )


EDITS = {
    "in place": lambda x: x.indices[1, 1:].mul_(5),
    "through data": lambda x: x.indices.data[1, 1:].fill_(5),
    "through a view": lambda x: torch.from_dlpack(x.indices)[1, 1:].fill_(5),
    "assigned": lambda x: setattr(x, "indices", x.indices * 5),
    "rebound": lambda x: setattr(x.indices, "data", x.indices * 5),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("is_output", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_indices(backend, edit, is_output, mode):
    conv = summing(spconv.SubMConv1d(1, 1, 3, bias=False, indice_key="key"), backend.device)
    with mode():
        x = line([0, 1], [1, 10], backend.device)
        x = conv(spconv.SparseMaxPool1d(1)(x) if is_output else x)
        assert values(conv(x)) == [22, 22]
        EDITS[edit](x)
        out = conv(x)
        assert (values(out), out.indices.tolist()) == ([11, 11], [[0, 0], [0, 5]])
        assert out.dense().flatten().tolist() == [11, 0, 0, 0, 0, 11, 0, 0]


def test_an_edit_reaches_every_tensor_that_shares_the_indices(backend):
    conv = summing(spconv.SubMConv1d(1, 1, 3, bias=False), backend.device)
    x = line([0, 2], [1, 10], backend.device)
    indices, out = x.indices, conv(x)
    indices //= 2
    assert values(conv(out)) == [11, 11]
    assert out.indices is indices


def test_edited_shape_and_batch_size(backend):
    pool = spconv.SparseMaxPool1d(2)
    x = spconv.SparseMaxPool1d(1)(line([0, 4], [1, 10], backend.device, size=5))
    assert values(pool(x)) == [1]
    x.spatial_shape[0] = 6
    assert values(pool(x)) == [1, 10]
    x.spatial_shape, x.batch_size = np.array([4]), torch.tensor(3)
    assert pool(x).dense().tolist() == [[[1, 0]], [[0, 0]], [[0, 0]]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("size", [1, 3])
def test_edited_weights(backend, size, mode):
    conv = summing(spconv.SubMConv1d(1, 1, size, bias=False), backend.device)
    x = line([0], [1], backend.device)
    for expected, edit in [
        (1, lambda: None),
        (2, lambda: conv.weight.data.mul_(2)),
        (0, lambda: conv.weight.detach().zero_()),
        (3, lambda: setattr(conv.weight, "data", conv.weight.data + 3)),
        (4, lambda: setattr(conv, "weight", nn.Parameter(conv.weight + 1))),
    ]:
        edit()
        with mode():
            assert values(conv(x)) == [expected]


def test_rulebooks_are_shared_without_keys(kernels):
    conv, x = spconv.SubMConv3d(4, 4, 3).to(kernels.device), random_input(20, kernels.device)
    for _ in range(3):
        x = conv(spconv.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size))
    assert (kernels.launches["enter_keys"], kernels.launches["find_neighbours"]) == (1, 1)
    conv.indice_key = "key"
    x = conv(x)
    x.indices = x.indices.clone()
    conv(x)
    assert (kernels.launches["find_neighbours"], kernels.launches["gather_tiles"]) == (1, 5)


def test_indices_that_nobody_has_seen_are_not_checked(monkeypatch):
    x = spconv.SparseMaxPool3d(1)(random_input(20, "cpu"))
    monkeypatch.setattr(torch, "equal", lambda *_: pytest.fail("compared the indices"))
    assert every_family(nn.BatchNorm1d)(x).dense().shape == (2, 3, 6, 6, 6)


def test_rulebooks_are_freed_while_the_indices_live_on():
    x = random_input(20, "cpu")
    gc.disable()
    try:
        indices, out = x.indices, every_family()(x)
        domain = weakref.ref(x._placement.located.domain)
        del x, out
        assert (domain(), len(indices)) == (None, 20)
    finally:
        gc.enable()


def test_one_key_for_different_kernels(backend):
    indices = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]], device=backend.device)
    x = spconv.SparseConvTensor(indices.new_tensor([[1], [10]]).float(), indices, [4] * 3, 1)
    for kernel, expected in ((1, 3, 3), [1, 10]), (3, [11, 11]):
        x = summing(spconv.SubMConv3d(1, 1, kernel, bias=False, indice_key="key"), backend.device)(
            x
        )
        assert values(x) == expected


def test_records():
    x = random_input(20, "cpu")
    out = spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="down")(x)
    record = out.find_indice_pair("down")
    assert (x.indice_dict, out.find_indice_pair(None)) == ({}, None)
    assert record.indices is x.indices and record.out_indices is out.indices
    assert (record.spatial_shape, record.out_spatial_shape) == ([6] * 3, [3] * 3)
    assert (record.is_subm, record.ksize, record.stride) == (False, [3] * 3, [2] * 3)
    assert out.indices.tolist() == sorted(out.indices.tolist())
    assert out.replace_feature(out.features).indice_dict is out.indice_dict


def test_duplicates_and_sites_outside_the_grid(backend):
    conv = summing(spconv.SubMConv1d(1, 1, 3, bias=False), backend.device)
    assert values(conv(line([1, 1, 2], [1, 10, 100], backend.device))) == [101, 110, 101]
    sites = [-1, 0, 2**31 - 1, -(2**31), 65536, (1024, 0), (1024, 1), (-1, 0)]
    x = line(sites, [2**i for i in range(8)], backend.device)
    assert values(conv(x)) == [3, 3, 4, 8, 16, 32, 64, 128]
    assert torch.equal(conv(x).indices, x.indices)
    pooled = spconv.SparseMaxPool1d(3, 1, 1)(x)
    assert (pooled.indices.tolist(), values(pooled)) == ([[0, 0], [0, 1]], [2, 2])
    assert spconv.SparseGlobalMaxPool()(x).tolist() == [[16]]
    with pytest.raises(IndexError, match="outside"):
        x.dense()
    assert values(spconv.spatial.RemoveDuplicate()(line([3, 1, 3], [1, 2, 4], backend.device))) == [
        1,
        2,
    ]


def test_means_have_all_channels_and_true_gradients(backend):
    x = line([0, 1, (1, 2)], [1, 3, 5], backend.device, batch_size=2)
    x.features = x.features.repeat(1, 2).requires_grad_()
    assert spconv.SparseGlobalAvgPool()(x).tolist() == [[2, 2], [5, 5]]
    spconv.SparseAvgPool1d(2)(x).features.sum().backward()
    assert x.features.grad[:, 0].tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("count", [0, 1])
def test_no_rows_skip_no_module(backend, count, training):
    """The one site of the second case lies in no window."""
    indices = torch.full((count, 4), 6, device=backend.device) * torch.tensor([0, 1, 1, 1]).to(
        backend.device
    )
    x = spconv.SparseConvTensor(torch.ones(count, 4, device=backend.device), indices, [7] * 3, 1)
    model = every_family(nn.LayerNorm if count else nn.BatchNorm1d).to(backend.device)
    out = model.train(training)(x)
    out.dense().sum().backward()
    assert out.features.shape == (0, 3)
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_in_training_and_evaluation(backend, half):
    backend.require(half)
    model, x = every_family().to(backend.device), random_input(30, backend.device)
    with torch.autocast(backend.device.type, half):
        trained, evaluated = model(x).features, model.eval()(x).features
    evaluated.sum().backward()
    assert torch.equal(trained, evaluated)
    assert (evaluated.dtype, model[0].weight.grad.dtype) == (half, torch.float32)
    expected = model.double()(x.replace_feature(x.features.double())).features.detach()
    assert_near(evaluated, expected, half, roundings=3)


def test_views(backend):
    model, x = every_family().to(backend.device), random_input(30, backend.device)
    views = (part.T.contiguous().T for part in (x.features, x.indices.long()))
    strided = spconv.SparseConvTensor(*views, torch.tensor(x.spatial_shape), torch.tensor(2))
    assert torch.equal(model(strided).features, model(x).features)


def test_features_of_more_than_2_gib(roomy):
    sites, half = 6_000_000, {"device": roomy.device, "dtype": torch.float16}
    indices = nn.functional.pad(torch.arange(sites, device=roomy.device)[:, None], (1, 0)).int()
    features = torch.randn(sites, 384, **half).requires_grad_()
    model = spconv.SparseSequential(
        spconv.SubMConv1d(384, 384, 3, groups=384),
        spconv.SparseAvgPool1d(3, 1, 1),
        spconv.SparseConv1d(384, 16, 2, 2),
    ).to(**half)
    results = []
    for count in sites, 1000:
        part = features.detach()[-count:].requires_grad_()
        out = model(spconv.SparseConvTensor(part, indices[:count], [count], 1)).features[-400:]
        out.sum().backward()
        results.append((out, part.grad[-900:]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    x = spconv.SparseConvTensor(features, indices, [sites], 1)
    assert torch.equal(spconv.SparseGlobalMaxPool()(x)[0], features.amax(0))


def test_copies_and_pickles():
    down, up = (
        spconv.SparseConv3d(4, 4, 2, 2, indice_key="k"),
        spconv.SparseInverseConv3d(4, 4, 2, "k"),
    )
    with torch.no_grad():
        x = down(random_input(30, "cpu"))
        for layer, twin in copy.deepcopy((up, x)), pickle.loads(pickle.dumps((up, x))):
            assert torch.equal(layer(twin).dense(), up(x).dense())


def test_under_torch_compile():
    model = every_family(nn.BatchNorm1d)
    compiled = torch.compile(model, backend="eager")
    for count in 100, 137:
        x = random_input(count, "cpu")
        assert torch.equal(compiled(x).features, model(x).features)


def test_tensor_is_a_lenient_leaf():
    x = random_input(5, "cpu")
    assert "replace_feature" in x.__dir__()
    assert not any(hasattr(x, name) for name in ("__iter__", "__len__", "__getitem__", "keys"))
    assert (x.spatial_size, x.grid.numel(), x.benchmark_record, x.voxel_num) == (216, 0, {}, None)
    pooled = x.replace_feature(torch.ones(2, 4))
    assert spconv.SubMConv3d(4, 7, 1)(pooled).features.shape == (2, 7)
    before = x.features.clone()
    total = x
    total += x
    assert torch.equal(total.features, 2 * before) and torch.equal(x.features, before)
    assert torch.equal(x.select_by_index(torch.tensor([3])).indices, x.indices[3:4])


def test_containers():
    relu, conv = nn.ReLU(), spconv.SubMConv3d(4, 4, 3)
    model = spconv.SparseSequential(OrderedDict(first=conv), second=relu)
    model.add(spconv.Identity())
    assert (list(model._modules), len(model), model[-2]) == (["first", "second", "2"], 3, relu)
    assert not isinstance(model, nn.Sequential)
    for misuse in lambda: model[:1], lambda: spconv.SparseSequential({"first": conv}):
        with pytest.raises(TypeError):
            misuse()
    kinds = conv, spconv.SparseReLU(), spconv.SparseIdentity(), spconv.Identity(), relu
    assert list(map(spconv.modules.is_spconv_module, kinds)) == [True, True, False, False, False]
    assert not isinstance(spconv.SparseConv3d(4, 4, 3), spconv.SubMConv3d)
    spconv.assign_name_for_sparse_modules(model)
    assert conv._sparse_unique_name == "first"


def test_loader_patched_on_the_base_class(monkeypatch):
    """As mmdetection3d does."""
    seen = []
    monkeypatch.setattr(spconv.SparseModule, "_version", 2)
    monkeypatch.setattr(spconv.SparseModule, "_load_from_state_dict", lambda *a: seen.append(a[3]))
    conv = spconv.SubMConv3d(4, 4, 3)
    conv.load_state_dict(conv.state_dict())
    assert ([metadata["version"] for metadata in seen], list(conv.buffers())) == ([2], [])


def test_output_sizes():
    window = [3, 2], [2, 2], [1, 0], [2, 1]
    assert spconv.ops.get_conv_output_size(np.array([9, 7]), *window) == [4, 3]
    assert spconv.ops.get_deconv_output_size([4, 3], *window, [0, 1]) == [7, 7]


def test_fused_activation():
    x, plain = random_input(20, "cpu"), spconv.SubMConv3d(4, 4, 3)
    leaky = {"act_type": tensorview.gemm.Activation.LeakyReLU, "act_alpha": 0.1}
    fused = spconv.conv.SparseConvolution(3, 4, 4, subm=True, **leaky)
    fused.load_state_dict(plain.state_dict())
    assert torch.equal(fused(x).features, nn.functional.leaky_relu(plain(x).features, 0.1))


def test_voxel_count():
    conv = spconv.SparseConv3d(4, 4, 1, 2, record_voxel_count=True)
    most = max(len(conv(random_input(count, "cpu")).features) for count in (200, 9))
    assert conv.get_max_num_voxels().tolist() == [most]
    conv.load_state_dict({"weight": conv.weight, "bias": conv.bias})
    assert conv.get_max_num_voxels().tolist() == [0]


def test_voxelisers(backend):
    settings = [1, 1], [0, 0, 4, 3], 2, 9, 3
    points = torch.tensor([[3.5, 0.5], [0.5, 1.5], [3.0, 0.0]], device=backend.device)
    padded, coords, counts = PointToVoxel(*settings, backend.device)(points, empty_mean=True)
    assert (coords.tolist(), counts.tolist()) == ([[0, 3], [1, 0]], [2, 1])
    assert padded[:, 2].tolist() == [[3.25, 0.25], [0.5, 1.5]]
    backend.assert_ran("seat_points")
    reverse = tensorview.from_numpy(points.cpu().numpy()[::-1][:2])
    voxeliser = pickle.loads(pickle.dumps(utils.Point2VoxelCPU2d(*settings)))
    assert voxeliser.point_to_voxel(reverse)[1].numpy().tolist() == [[0, 3], [1, 0]]
    assert voxeliser.point_to_voxel(tensorview.from_numpy(np.zeros((0, 2))))[0].shape == [0, 3, 2]


def keyed(x):
    return spconv.SparseConv3d(4, 4, 2, 2, indice_key="key")(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: spconv.SparseConvTensor(x.features, x.indices, [6], 2), AssertionError, "needs"),
        (
            lambda x: spconv.SparseConvTensor(x.features, x.features, [6] * 3, 2),
            ValueError,
            "int32",
        ),
        (lambda x: spconv.SubMConv3d(5, 4, 3)(x), AssertionError, r"\[N, 5\]"),
        (lambda x: spconv.SubMConv2d(4, 4, 3)(x), ValueError, "3 kernel axes"),
        (lambda x: spconv.SparseMaxPool2d(2)(x), ValueError, "has 2 axes"),
        (lambda x: spconv.SubMConv3d(4, 4, 2)(x), ValueError, "odd kernel_size"),
        (lambda x: spconv.SubMConv3d(4, 4, 3)(x.features), TypeError, "SparseConvTensor"),
        (lambda x: keyed(x.replace_feature(x.features[:2])), ValueError, "2 rows for 9"),
        (lambda x: spconv.SparseConv3d(4, 4, 1, padding=1), AssertionError, "no padding"),
        (lambda x: keyed(keyed(x)), AssertionError, "'key' is taken"),
        (lambda x: spconv.SubMConv3d(4, 4, 3, indice_key="key")(keyed(x)), AssertionError, "taken"),
        (lambda x: spconv.SparseInverseConv3d(4, 4, 2, "key")(x), AssertionError, "no regular"),
        (lambda x: spconv.SparseInverseConv3d(4, 4, 3, "key")(keyed(x)), ValueError, "kernel_size"),
        (lambda x: PointToVoxel([1] * 3, [0, 0, 1, 1], 4, 9, 9), ValueError, "3 lower bounds"),
        (lambda x: PointToVoxel([1] * 3, [0, 0, 1], 4, 9, 9), ValueError, "3 lower bounds"),
        (lambda x: PointToVoxel([1], [0, 1], 3, 9, 9)(x.features), ValueError, r"\[N, 3\]"),
        (lambda x: utils.rbbox_iou(), NotImplementedError, "rotated boxes"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(random_input(9, "cpu"))
