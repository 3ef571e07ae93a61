"""Copy a weight that the gather kernel cannot read as it lies, in one launch."""

from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.runtime.indexing import ceil_div
from voxtile.runtime.launch import Kernel

BLOCK = 32


@Kernel
def lay_out_weight(
    weight: tl.tensor,
    out: tl.tensor,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    MERGED: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """To [GROUPS / MERGED, MERGED * OUTPUTS, TAPS, PARTS, WIDTH].

    Groups that merge lie on a diagonal, among zeros. Two parts are a float32's TF32 parts.
    """
    JOINED: tl.constexpr = GROUPS // MERGED
    HEIGHT: tl.constexpr = MERGED * OUTPUTS
    group, program = tl.program_id(0).to(tl.int64) % JOINED, tl.program_id(0) // JOINED
    across = tl.cdiv(WIDTH, BLOCK)
    line = (program // across * BLOCK + tl.arange(0, BLOCK))[:, None]
    tap, row = (line // HEIGHT).to(tl.int64), (line % HEIGHT).to(tl.int64)
    column = (program % across * BLOCK + tl.arange(0, BLOCK))[None, :].to(tl.int64)
    mask = tiles.within(line, TAPS * HEIGHT, BLOCK) & tiles.within(column, WIDTH, BLOCK)
    member = 0 if MERGED == 1 else row // OUTPUTS
    output, channel = row - member * OUTPUTS, column - member * INPUTS
    weight += (group * MERGED + member) * GROUP_STRIDE + tap * TAP_STRIDE
    is_given = mask & (channel >= 0) & (channel < INPUTS)
    values = tl.load(weight + output * OUTPUT_STRIDE + channel * INPUT_STRIDE, is_given, 0.0)
    place = out + ((group * HEIGHT + row) * TAPS + tap) * PARTS * WIDTH + column
    if PARTS == 2:
        values, low = tiles.split_tf32(values)
        tl.store(place + WIDTH, low, mask)
    tl.store(place, values, mask)


def constants_of(layout: Tensor) -> dict[str, int]:
    """For a view as [groups, outputs, taps, inputs]."""
    axes = "GROUP", "OUTPUT", "TAP", "INPUT"
    names = [f"{axis}S" for axis in axes] + [f"{axis}_STRIDE" for axis in axes]
    return dict(zip(names, (*layout.shape, *layout.stride()), strict=True))


def plan_copy(
    layout: Tensor, merged: int, width: int, parts: int
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The view of the copy's first part, and a function that copies a weight seen as `layout`."""
    groups, outputs, taps, _ = layout.shape
    shape = groups // merged, merged * outputs, taps, parts, width
    programs = shape[0] * ceil_div(taps * shape[1], BLOCK) * ceil_div(width, BLOCK)
    variant = lay_out_weight.bind(
        **constants_of(layout), MERGED=merged, WIDTH=width, PARTS=parts, BLOCK=BLOCK
    )

    def copy(weight: Tensor) -> Tensor:
        out = weight.new_empty(shape)
        variant.launch(programs, (weight, out))
        return out

    return layout.new_empty(shape).select(3, 0), copy
