import itertools

import pytest
import torch

import voxtile as vt

TILES = 64, 32, 16, 8


@pytest.mark.parametrize("ragged", list(itertools.product([False, True], repeat=4)), ids=str)
def test_all_sixteen_combinations(ragged):
    m, n, k, o = (2 * tile + odd for tile, odd in zip(TILES, ragged, strict=True))
    padding = vt.TilePadding((m, n, k, o), TILES)
    assert padding.flags == ragged
    assert padding.pad == "".join(itertools.compress("MNKO", ragged))
    assert padding.grid == (2 + ragged[0], 2 + ragged[3])
    for shape, sizes, tiles in [
        (padding.a_shape, (m, k), (64, 16)),
        (padding.b0_shape, (k, n), (16, 32)),
        (padding.addend_shape, (m, n), (64, 32)),
        (padding.b1_shape, (n, o), (32, 8)),
        (padding.out_shape, (m, o), (64, 8)),
    ]:
        assert shape == vt.pad_to_multiple(torch.zeros(sizes), tiles).shape


def test_one_product_and_forced_padding():
    padding = vt.TilePadding((100, 64, 0), (64, 32, 16), pad=["n", "M"])
    assert (padding.pad, padding.flags) == ("MN", (True, True, False))
    assert (padding.out_shape, padding.b1_shape, padding.grid) == ((128, 64), None, (2, 2))
    assert {padding} == {vt.TilePadding([100, 64, 0], [64, 32, 16], "MN")}
    with pytest.raises(AttributeError):
        padding.pad = ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((1, 2), (1, 1)), "sizes must be"),
        (((1, -2, 3), (1, 1, 1)), "none negative"),
        (((1, 2.5, 3), (1, 1, 1)), "sizes must hold integers"),
        (((1, 2, 3), (1, 0, 1)), "tiles needs"),
        (((1, 2, 3), (1, 1, 1, 1)), "tiles needs"),
        (((1, 2, 3), (1, 1, 1), "O"), "letters of 'MNK'"),
        (((1, 2, 3), (1, 1, 1), True), "letters of 'MNK'"),
        (((1, 2, 3), (1, 1, 2), "M"), "leaves out K"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vt.TilePadding(*arguments)
