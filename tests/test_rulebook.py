"""Rulebooks against a search in a dictionary, and their reuse."""

import gc
import itertools
import math
import weakref

import pytest
import torch
from oracle import Layer, random_tensor, sparse

import voxtile as vt
from voxtile.sparse.geometry import Geometry


def search(coords, layer, submanifold):
    """The output sites and shape, and both tables."""
    geometry = list(zip(layer.kernel, layer.stride, layer.padding, layer.dilation, strict=True))
    shape = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, (k, s, p, d) in zip(layer.shape, geometry, strict=True)
    ]
    taps = list(itertools.product(*map(range, layer.kernel)))
    links = {}
    for (row, (sample, *site)), (t, tap) in itertools.product(enumerate(coords), enumerate(taps)):
        axes = zip(site, tap, geometry, strict=True)
        place = [divmod(i + p - j * d, s) for i, j, (_, s, p, d) in axes]
        if all(rest == 0 and 0 <= o < n for (o, rest), n in zip(place, shape, strict=True)):
            links[row, t] = (sample, *(o for o, _ in place))
    sites = list(map(tuple, coords)) if submanifold else sorted(set(links.values()))
    rows = {site: row for row, site in enumerate(sites)}
    input_rows = [[-1] * len(taps) for _ in sites]
    output_rows = [[-1] * len(taps) for _ in coords]
    for (row, t), site in links.items():
        if site in rows:
            input_rows[rows[site]][t], output_rows[row][t] = row, rows[site]
    return list(map(list, sites)), tuple(shape), input_rows, output_rows


@pytest.mark.parametrize("seed", range(10, 18))
@pytest.mark.parametrize("kind", ["submanifold", "strided"])
def test_tables(backend, kind, seed):
    layer, submanifold = Layer.random(kind, seed), kind == "submanifold"
    x = random_tensor(40, layer.shape, 1, backend.device, batch_size=2)
    geometry = layer.kernel, layer.stride, layer.padding, layer.dilation
    book = vt.rulebook(x, *geometry, submanifold=submanifold)
    found = book.coords.tolist(), book.shape, book.input_rows.tolist(), book.output_rows.tolist()
    assert found == search(x.coords.tolist(), layer, submanifold)
    cells = torch.arange(2 * math.prod(book.shape)).view(2, *book.shape)
    assert torch.equal(book.keys.cpu(), cells[book.coords.cpu().unbind(1)])
    backend.assert_ran("find_neighbours", *([] if submanifold else ["enter_reached"]))


@pytest.mark.parametrize(
    ("kernel", "padding", "expected"),
    [
        (2, 0, [[0], [0], [1], [1], []]),
        (3, 1, [[0], [0, 1], [1], [1, 2], [2]]),
        (1, 0, [[0], [], [1], [], [2]]),
    ],
)
def test_outputs_of_one_site(backend, kernel, padding, expected):
    for position, outputs in enumerate(expected):
        x = sparse([(0, position)], [1], (5,), backend.device)
        assert vt.rulebook(x, kernel, 2, padding).coords[:, 1].tolist() == outputs


def test_strides_with_many_phases(backend):
    layer = Layer("strided", (150, 150), (40, 3), (70, 65), (5, 1), (1, 9))
    x = random_tensor(300, layer.shape, 1, backend.device)
    book = vt.rulebook(x, layer.kernel, layer.stride, layer.padding, layer.dilation)
    sites, _, input_rows, _ = search(x.coords.tolist(), layer, False)
    assert sites and (book.coords.tolist(), book.input_rows.tolist()) == (sites, input_rows)


@pytest.mark.parametrize(("kernel", "stride"), [(5, 2), (4, 4), (2, 3), (7, 2)])
def test_strided_tables_of_many_taps_or_classes(backend, kernel, stride):
    layer = Layer("transposed", (9,) * 3, (kernel,) * 3, (stride,) * 3, (1,) * 3, (1,) * 3)
    x = random_tensor(70, layer.shape, 1, backend.device)
    book = vt.rulebook(x, kernel, stride, 1)
    expected = torch.tensor(search(x.coords.tolist(), layer, False)[3])
    assert torch.equal(book.output_rows.cpu(), expected)
    coarse = vt.SparseTensor(book.keys[:, None].float(), book.coords, book.shape, x.batch_size)
    means = vt.sparse_unpool(coarse, kernel, stride, 1, onto=x).features.cpu()
    sums = (book.keys.cpu()[expected] * (expected >= 0)).sum(1)
    torch.testing.assert_close(means[:, 0], sums / (expected >= 0).sum(1).clamp(min=1))


def test_keys_past_32_bits(backend):
    x = sparse([(1, 2047, 2047, 2046), (0, 0, 0, 1)], [1, 1], (2048,) * 3, backend.device, 2)
    book = vt.rulebook(x, 1)
    assert book.keys.tolist() == [1, 2**34 - 2]
    assert book.input_rows.tolist() == [[1], [0]]


@pytest.mark.parametrize("side", [40, 3000, 1_000_000])
def test_reached_sites_in_grids_of_any_size(backend, side):
    """Clusters far apart fill several blocks and, in larger grids, several levels of a bitmap."""
    layer = Layer.usual("strided", side)
    centres = torch.randint(side - 4, (40, 1, 3)) + torch.randint(5, (40, 5, 3))
    coords = torch.cat([torch.randint(3, (200, 1)), centres.flatten(0, 1)], dim=1).unique(dim=0)
    coords = torch.cat([coords, torch.tensor([[3, side - 1, side - 1, side - 1]])])
    x = vt.SparseTensor(coords.float(), coords, layer.shape, 4).to(backend.device)
    book = vt.rulebook(x, 3, 2, 1)
    found = book.coords.tolist(), book.shape, book.input_rows.tolist(), book.output_rows.tolist()
    assert found == search(coords.tolist(), layer, False)
    if backend.name != "cpu":
        assert backend.launches["rank_bits"] == {40: 1, 3000: 3, 1_000_000: 7}[side]


def test_found_by_geometry(backend):
    x = random_tensor(30, (6, 6), 2, backend.device)
    weight = torch.randn(2, 3, 3, 2, device=backend.device)

    def network(x):
        fine = vt.submanifold_conv(vt.submanifold_conv(x, weight), weight)
        coarse = vt.sparse_conv(fine, weight, stride=2)
        return vt.sparse_conv_transpose(coarse, weight, stride=2, onto=x)

    assert torch.equal(network(x).coords, x.coords)
    other = x.with_features(x.features + 1)
    network(other)
    assert vt.rulebook(other, (3, 3), [2, 2]) is vt.rulebook(x, 3, 2)
    if backend.name != "cpu":
        assert (backend.launches["find_neighbours"], backend.launches["rank_bits"]) == (3, 1)


def test_geometries_do_not_share_a_rulebook(backend):
    x = sparse([(0, 0, 0, 0), (0, 1, 0, 0)], [1, 10], (4, 4, 4), backend.device)
    apart, joined = [[1], [10]], [[11], [11]]
    for kernel, dilation, expected in [
        ((1, 3, 3), 1, apart),
        ((3, 3, 3), 1, joined),
        ((3, 1, 3), 1, joined),
        ((3, 3, 3), 2, apart),
    ]:
        weight = x.features.new_ones(1, *kernel, 1)
        assert vt.submanifold_conv(x, weight, dilation=dilation).features.tolist() == expected


def test_freed_with_the_sites_without_the_garbage_collector(backend):
    x = random_tensor(20, (6, 6), 2, backend.device)
    weight = torch.randn(2, 3, 3, 2, device=backend.device, requires_grad=True)
    gc.disable()
    try:
        out = vt.sparse_conv(vt.submanifold_conv(x, weight), weight, stride=2)
        out = vt.sparse_conv_transpose(out, weight, stride=2, onto=x)
        out.features.sum().backward()
        books = [
            weakref.ref(vt.rulebook(x, 3, 2)),
            weakref.ref(vt.rulebook(x, 3, submanifold=True)),
        ]
        del x, out
        assert [book() for book in books] == [None, None]
    finally:
        gc.enable()


def test_rows_past_the_count_on_the_device_are_ignored(kernels):
    from voxtile.sparse.rulebook.domain import Domain

    whole = random_tensor(150, (16, 16), 4, kernels.device)
    part = vt.SparseTensor(whole.features[:70], whole.coords[:70], whole.shape, 1)
    buffer = vt.SparseTensor.on(Domain.trusted(whole.coords.int(), (1, 16, 16)), whole.features)
    buffer.domain.sites.header[0] = 70
    weight = torch.randn(4, 3, 3, 4, device=kernels.device)
    for conv in vt.submanifold_conv, vt.sparse_conv:
        expected = conv(part, weight).features
        torch.testing.assert_close(conv(buffer, weight).features[: len(expected)], expected)


def test_tiles_hold_little_but_needed_work(kernels):
    """Rows of a sphere's surface, shuffled. Unsorted, nearly every tile would use every tap."""
    side = 20 if kernels.name == "interpreter" else 60
    offsets = torch.cartesian_prod(*[torch.arange(side)] * 3) - side / 2 + 0.5
    shell = ((offsets.norm(dim=1) - side / 2 + 1).abs() < 0.3).view(1, 1, side, side, side)
    coords = shell[:, 0].nonzero()
    coords = coords[torch.randperm(len(coords))].to(kernels.device)
    x = vt.SparseTensor(coords.float(), coords, (side,) * 3, 1)
    table = vt.rulebook(x, 3, submanifold=True).to_coarse
    tiles, lengths = table.tiles.schedule.T.tolist()
    assert sorted(tiles) == list(range(len(tiles)))
    assert lengths == sorted(lengths, reverse=True)
    assert sum(lengths) < 0.9 * 27 * len(tiles)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kernel_size": 0}, ValueError, "kernel_size must lie in"),
        ({"kernel_size": 100}, ValueError, "more than 4096 taps"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "kernel_size needs one value or 2"),
        ({"kernel_size": 2, "submanifold": True}, ValueError, "odd kernel_size"),
        ({"stride": 2, "submanifold": True}, ValueError, "stride 1"),
        ({"stride": 0}, ValueError, "stride must lie in"),
        ({"padding": -1}, ValueError, "padding must lie in"),
        ({"dilation": 1.5}, TypeError, "dilation must hold integers"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        vt.rulebook(random_tensor(3, (4, 4), 1, "cpu"), **{"kernel_size": 3} | arguments)


@pytest.mark.parametrize("digits", [1, 2])
def test_row_order_is_a_stable_sort_that_groups_equal_masks(kernels, monkeypatch, digits):
    from voxtile.sparse.rulebook import row_order

    rows = 300_001 if kernels.name == "gpu" else 4500
    monkeypatch.setattr(row_order, "TWO_DIGIT_ROWS", 0 if digits == 2 else rows + 1)
    # With its ends occupied, a row's key holds its other taps: 9 in one digit and 20 in two.
    taps = 9 if digits == 1 else 19
    masks = (
        torch.randint(2**taps, (1, rows), dtype=torch.int32) | 1 | 1 << taps // 2 | 1 << taps - 1
    )
    key = torch.zeros(rows, dtype=torch.int64) + 3
    for tap in set(range(taps)) - {taps // 2}:
        key = key << 1 | masks[0] >> tap & 1
    rank = key.clone()
    for shift in range(1, taps + 1):
        rank ^= key >> shift
    order = row_order.sort_rows(masks.to(kernels.device), Geometry.centred(1, taps, 1))
    assert torch.equal(order.cpu().long(), rank.argsort(stable=True))
    kernels.assert_ran("order_keys", "count_digits", "place_rows")
