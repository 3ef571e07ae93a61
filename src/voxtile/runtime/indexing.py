"""The host's share of index arithmetic: rounding, index width and division by multiplying."""

from typing import NamedTuple

# Below this, the sum of two sizes or offsets still fits in int32.
INT32_LIMIT = 2**30
VECTOR_BYTES = 16  # the widest load or store
LEAST_SIDE = 16  # of a matrix instruction


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


class Divisor(NamedTuple):
    """What `tiles.divide` needs to divide by `value` with one multiplication."""

    value: int
    multiplier: int
    shift: int


def divisor(value: int, long: bool) -> Divisor:
    """Granlund and Montgomery's method, for int64 numerators if `long` and else int32 ones."""
    bits = 64 if long else 32
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << bits) // value + 1
    signed = multiplier - (multiplier >> bits - 1 << bits)
    return Divisor(value, signed, shift)


class StridedAxis(NamedTuple):
    """An axis that several tensors share, each with its own stride."""

    size: Divisor
    strides: tuple[int, ...]


def merged_axes(shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...]) -> list[list[int]]:
    """[size, *strides] for the fewest axes, in the first tensor's order from the innermost."""
    merged: list[list[int]] = []
    for size, *steps in sorted(zip(shape, *strides, strict=True), key=lambda axis: axis[1]):
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1:]]:
            merged[-1][0] *= size
        elif size > 1:
            merged.append([size, *steps])
    return merged


def tile_side(size: int, most: int) -> int:
    """Of a product's tile that spans `size`, if one of at most `most` can."""
    return min(max(power_of_two(size), LEAST_SIDE), most)
