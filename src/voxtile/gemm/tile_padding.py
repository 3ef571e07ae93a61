"""Which sizes of a product its tiles do not divide, and what follows from that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from voxtile.arguments import integers
from voxtile.runtime.indexing import ceil_div, round_up

AXES = "MNKO"
Shape = tuple[int, int]


@dataclass(frozen=True, init=False)
class TilePadding:
    """Tile padding of (A [M, K] @ B0 [K, N]) @ B1 [N, O], or of A @ B0 alone.

    `sizes` and `tiles` are (M, N, K, O), or (M, N, K) for one product. `pad` names the padded
    sizes, as in "MK". By default they are those that their tiles do not divide. It may name more.
    """

    sizes: tuple[int, ...]
    tiles: tuple[int, ...]
    pad: str

    def __init__(
        self, sizes: Sequence[int], tiles: Sequence[int], pad: Iterable[str] | None = None
    ) -> None:
        sizes, tiles = integers("sizes", sizes), integers("tiles", tiles)
        if len(sizes) not in (3, 4) or min(sizes) < 0:
            raise ValueError(f"sizes must be (M, N, K) or (M, N, K, O), none negative, got {sizes}")
        if len(tiles) != len(sizes) or min(tiles) < 1:
            raise ValueError(f"tiles needs a positive size for each of {sizes}, got {tiles}")
        axes = AXES[: len(sizes)]
        ragged = [axis for axis, size, tile in zip(axes, sizes, tiles, strict=True) if size % tile]
        if not isinstance(pad, Iterable | None):
            raise TypeError(f"pad must hold letters of {axes!r}, got {pad!r}")
        named = ragged if pad is None else [str(axis).upper() for axis in pad]
        if not set(named) <= set(axes):
            raise ValueError(f"pad must hold letters of {axes!r}, got {pad!r}")
        for axis, size, tile in zip(axes, sizes, tiles, strict=True):
            if axis in ragged and axis not in named:
                raise ValueError(f"pad leaves out {axis}, but tiles of {tile} do not divide {size}")
        padded = "".join(axis for axis in axes if axis in named)
        self.__dict__.update(sizes=sizes, tiles=tiles, pad=padded)

    @property
    def flags(self) -> tuple[bool, ...]:
        """For each size, whether it is padded. A kernel masks those, and no others."""
        return tuple(axis in self.pad for axis in AXES[: len(self.sizes)])

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(map(round_up, self.sizes, self.tiles))

    def _shape(self, rows: str, columns: str) -> Shape:
        return self.padded[AXES.index(rows)], self.padded[AXES.index(columns)]

    @property
    def a_shape(self) -> Shape:
        return self._shape("M", "K")

    @property
    def b0_shape(self) -> Shape:
        return self._shape("K", "N")

    @property
    def addend_shape(self) -> Shape:
        """Of the first product, and of what is added to it."""
        return self._shape("M", "N")

    @property
    def b1_shape(self) -> Shape | None:
        return self._shape("N", "O") if len(self.sizes) == 4 else None

    @property
    def out_shape(self) -> Shape:
        return self._shape("M", "O" if len(self.sizes) == 4 else "N")

    @property
    def grid(self) -> Shape:
        """Tiles down and across the output. One program computes each, in each batch."""
        across = self.tiles[3 if len(self.sizes) == 4 else 1]
        return ceil_div(self.sizes[0], self.tiles[0]), self.out_shape[1] // across
