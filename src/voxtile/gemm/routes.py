"""The ways to compute a product."""

from collections.abc import Iterator
from typing import NamedTuple

from voxtile.gemm.configs import Config, Skew, product_configs
from voxtile.gemm.matrices import Layout, aligned_length
from voxtile.gemm.tile_padding import TilePadding
from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import LEAST_SIDE, VECTOR_BYTES

# Sums of int8 products fit int32 up to here. Floats drift past it, as tensor cores truncate.
LONGEST_SUM = 2**17 - 1

Sizes = tuple[int, int, int]


class Problem(NamedTuple):
    chip: Chip
    itemsize: int
    precision: str
    samples: int
    sizes: Sizes  # M, N, K
    a: Layout
    b: Layout
    a_starts_aligned: bool = True
    later_passes: int = 0  # over the result, for what PyTorch's product cannot fuse
    sparse: bool = False  # the rows are a sparse tensor's, whose count changes with each call

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def is_aligned(self) -> bool:
        return self.a.is_wide and self.b.is_wide and self.sizes[1] % self.vector == 0

    @property
    def library_uses_tensor_cores(self) -> bool:
        return self.itemsize == 2 or self.precision == "tf32"

    def aligned_sizes(self) -> Sizes:
        """cuBLAS is slow unless each matrix's lines are whole loads, whatever their stride."""
        m, n, k = (aligned_length(size, self.vector) for size in self.sizes)
        if not self.a.by_columns:
            return self.sizes[0], n, k
        return m, n, k if self.b.by_columns else self.sizes[2]


class Library(NamedTuple):
    """PyTorch's product, on the operands as they are or on copies of aligned sizes."""

    on_copies: bool = False


class Tiled(NamedTuple):
    """Our kernel. An operand is first copied if it does not have the layout that is named here."""

    config: Config
    a: Layout
    b: Layout
    skew: Skew = Skew.none

    def rows_apart(self, vector: int) -> int:
        return 1 if self.skew == Skew.none else vector

    def reach(self, columns: int, vector: int) -> int:
        """The columns that tiles must cover, since skewed ones start early."""
        return columns + (vector - 1) * (self.skew == Skew.out)

    def padding(self, sizes: Sizes, vector: int) -> TilePadding:
        covered, tiles = (sizes[0], self.reach(sizes[1], vector), sizes[2]), self.config[:3]
        shifted = {Skew.none: "", Skew.a: "MK", Skew.out: "MN"}[self.skew]
        return TilePadding(covered, tiles, TilePadding(covered, tiles).pad + shifted)


Route = Library | Tiled


def _loadings(problem: Problem) -> Iterator[tuple[Layout, Layout, Skew]]:
    a, b, columns = problem.a, problem.b, problem.sizes[1]
    if problem.itemsize == 1:  # tensor cores read 8-bit operands only along K
        yield Layout.wide_rows, Layout.wide_columns, Skew.none
        return
    for of_a in dict.fromkeys([a] if problem.sparse else [a, a.widened]):
        for of_b in dict.fromkeys([b, b.widened]):
            yield of_a, of_b, Skew.none
    if columns > LEAST_SIDE:  # narrower results gain nothing from a skew
        if a == Layout.rows and problem.a_starts_aligned:
            yield a, Layout.wide_rows, Skew.a
        if columns % problem.vector and not (problem.sparse or a.by_columns):
            yield Layout.wide_rows, Layout.wide_columns, Skew.out


def candidates(problem: Problem) -> Iterator[Route]:
    """The first is what PyTorch would do, if PyTorch can serve."""
    if problem.itemsize > 1 and not problem.sparse:
        yield Library()
        if problem.library_uses_tensor_cores and not problem.is_aligned:
            yield Library(on_copies=True)
        # Only on Hopper is the kernel known to win. cuBLAS rounds to TF32, where Triton cuts.
        if not problem.chip.is_hopper or problem.precision == "tf32":
            return
        if problem.sizes[2] > LONGEST_SUM:
            return
    for a, b, skew in _loadings(problem):
        wide = b.is_wide and (a.is_wide or skew == Skew.a)
        for config in product_configs(problem.chip, problem.itemsize):
            # So many small skewed tiles run at once that their half-read lines leave the cache.
            crowded = skew != Skew.none and config.columns * problem.itemsize < 128
            if (wide or config.narrow) and not crowded:
                yield Tiled(config, a, b, skew)
