"""Padding: each output element loads the input element that its index rules name."""

import triton
import triton.language as tl

from voxtile.padding.walking import (
    CONSTANT,
    MIRROR,
    PLAIN,
    REPLICATE,
    advance,
    everywhere,
    load_at,
    origin,
    place_tile,
    store_tile,
    target_indices,
    tile_elements,
)
from voxtile.runtime.launch import Kernel
from voxtile.tiles import divide


@triton.jit
def _source_index(index: tl.tensor, axis: tl.tuple, RULE: tl.constexpr) -> tl.tuple:
    """The input index that an output index shows, and whether it shows one."""
    shown = everywhere(index)
    if RULE == CONSTANT:
        index -= axis.before
        shown = (index >= 0) & (index < axis.length)
    elif RULE == REPLICATE:
        index = tl.minimum(tl.maximum(index - axis.before, 0), axis.length - 1)
    elif RULE != PLAIN:
        _, index = divide(index + axis.cycle.phase, axis.cycle.period)
        if RULE == MIRROR:
            index = tl.minimum(index, axis.cycle.turn - index)
        else:
            index -= tl.minimum(axis.before, 0)
    return index, shown


@Kernel
def pad_tiles(
    out: tl.tensor,
    x: tl.tensor,
    history: tl.tensor,
    fill: tl.tensor,
    fill_bits: tl.int64,
    walk: tl.tuple,
    axes: tl.tuple,
    RULES: tl.constexpr,
    COLUMN_AXES: tl.constexpr,
    JOINED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORE: tl.constexpr,
    OWN: tl.constexpr,
    RUN: tl.constexpr,
    RAGGED: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    top, first = place_tile(walk, ROWS, COLUMNS, len(axes) > COLUMN_AXES, LONG)
    row, column = tile_elements(top, first, walk, ROWS, COLUMNS, OWN)
    indices, exists = target_indices(row, column, walk, axes, COLUMN_AXES, RAGGED)
    in_x = origin(row, column)
    in_history = in_x
    for a in tl.static_range(len(axes)):
        index, shown = _source_index(indices[a], axes[a], RULES[a])
        own, in_reach = index, shown
        if a == JOINED:
            own = index - walk.history_length
            shown, in_reach = shown & (own >= 0), shown & (own < 0)
            earlier = own < 0
        in_x = advance(in_x, own, axes[a].stride, shown, a >= COLUMN_AXES)
        in_history = advance(in_history, index, axes[a].history_stride, in_reach, a >= COLUMN_AXES)

    element: tl.constexpr = out.dtype.element_ty
    if fill is None:
        word: tl.constexpr = tl.core.get_int_dtype(element.primitive_bitwidth, signed=True)
        other = fill_bits.to(word).to(element, bitcast=True)
    else:
        other = tl.load(fill)
    values = load_at(x, in_x, exists, other, RUN)
    if history is not None:
        if RUN > 1:
            earlier = earlier[:, None]
        values = tl.where(earlier, load_at(history, in_history, exists, other, RUN), values)
    store_tile(out, values, top, first, walk, ROWS, COLUMNS, STORE, OWN, RUN, RAGGED)
