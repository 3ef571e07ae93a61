"""The gather-multiply kernel: every convolution's forward pass and input gradient."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.epilogue import Epilogue
from voxtile.runtime import device
from voxtile.runtime.indexing import LEAST_SIDE, VECTOR_BYTES, ceil_div
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.conv import configs
from voxtile.sparse.conv.operands import WeightView, aligned, aligned_channels
from voxtile.sparse.conv.weight_layout import constants_of, plan_copy
from voxtile.sparse.rulebook.tiled import TILE_ROWS, TiledTable


@triton.jit
def _sum_products(
    operands: tl.tuple,
    strides: tl.tuple,
    only: tl.tuple,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PACK: tl.constexpr,
    MIRROR: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Over a tile's taps, and over all input channels or `only` a range of them.

    It is one flat loop, which Triton pipelines. A step takes DEPTH input channels of one live tap
    or, where the input is too narrow for a product, all channels of PACK taps.
    """
    PIECES: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    rows, weight, columns, real_columns, tile_taps, tile_sources, lane, length = operands
    row_stride, slot_stride, output_stride, tap_stride, input_stride = strides
    ROWS: tl.constexpr = lane.shape[0]
    total = tl.zeros((ROWS, columns.shape[0]), tl.float32)
    for step in range((length * PIECES + PACK - 1) // PACK):
        if PACK == 1:
            slot = step // PIECES
            channel = step % PIECES * DEPTH + tl.arange(0, DEPTH)
            real = tiles.within(channel, INPUTS, DEPTH)
            tap = slot if tile_taps is None else tl.load(tile_taps + slot)
            source = tl.load(tile_sources + slot * slot_stride + lane)[:, None]
        else:
            slot = step * PACK + tl.arange(0, PACK * DEPTH) // DEPTH
            channel = tl.arange(0, PACK * DEPTH) % DEPTH
            real = slot < length
            tap = slot if tile_taps is None else tl.load(tile_taps + slot, real, other=0)
            slots = (step * PACK + tl.arange(0, PACK))[None, :]
            source = tl.load(tile_sources + slots * slot_stride + lane[:, None], slots < length)
            source = tl.broadcast_to(source[:, :, None], (ROWS, PACK, DEPTH))
            source = tl.max_constancy(tl.reshape(source, (ROWS, PACK * DEPTH)), (1, DEPTH))
        offsets = source.to(tl.int64) * row_stride + channel[None, :]
        gathered = tl.load(rows + offsets, (source >= 0) & real[None, :], other=0.0)
        if only is not None:
            gathered = tl.where(((channel >= only[0]) & (channel < only[1]))[None, :], gathered, 0)

        if MIRROR:
            tap = TAPS - 1 - tap
        weight_rows = weight + (tap * tap_stride + channel * input_stride)
        pointers = weight_rows[:, None] + columns[None, :] * output_stride
        mask = real[:, None] & real_columns[None, :]
        matrix = tl.load(pointers, mask, other=0.0)
        if PRECISION == "split":
            low = tl.load(pointers + INPUTS, mask, other=0.0)
            total = tiles.dot_split(gathered, matrix, low, total)
        else:
            total = tl.dot(gathered, matrix, total, input_precision=PRECISION)
    return total


@Kernel
def gather_tiles(
    rows: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    schedule: tl.tensor,
    tile_taps: tl.tensor,
    tile_sources: tl.tensor,
    tile_targets: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    RELU: tl.constexpr,
    MIRROR: tl.constexpr,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PACK: tl.constexpr,
    MERGED: tl.constexpr,
    MEMBER_INPUTS: tl.constexpr,
) -> None:
    """ROWS of a tile's target rows by COLUMNS output channels of one group.

    That may be MERGED of the user's groups, of MEMBER_INPUTS each, with a block-diagonal weight.

    With no `schedule`, rows come in their own order and every tap is live. `tile_sources` is then
    the plain table, and `tile_targets` holds only the row count.
    """
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    SLOT_STRIDE: tl.constexpr = 1 if schedule is None else TILE_ROWS
    place = tl.program_id(0) // (GROUPS * COLUMN_BLOCKS)
    group = tl.program_id(0) // COLUMN_BLOCKS % GROUPS
    columns = tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    rows += group * INPUTS
    weight += group.to(tl.int64) * GROUP_STRIDE
    lane = tl.arange(0, ROWS)
    if schedule is None:
        length = TAPS if place * ROWS < tl.load(tile_targets) else 0
        used = place * ROWS + lane < tl.load(tile_targets)
        targets = tl.where(used, place * ROWS + lane, -1)
        tile_sources += place.to(tl.int64) * ROWS * TAPS
        lane = tl.where(used, lane * TAPS, 0)
    else:
        lane += place % (TILE_ROWS // ROWS) * ROWS
        place //= TILE_ROWS // ROWS
        tile = tl.load(schedule + 2 * place).to(tl.int64)
        length = tl.load(schedule + 2 * place + 1)
        tile_taps += tile * TAPS
        tile_sources += tile * TAPS * TILE_ROWS
        targets = tl.load(tile_targets + tile * TILE_ROWS + lane)

    real = tiles.within(columns, OUTPUTS, COLUMNS)
    operands = rows, weight, columns, real, tile_taps, tile_sources, lane, length
    strides = GROUPS * INPUTS, SLOT_STRIDE, OUTPUT_STRIDE, TAP_STRIDE, INPUT_STRIDE
    total = _sum_products(operands, strides, None, TAPS, INPUTS, DEPTH, PACK, MIRROR, PRECISION)
    outputs, vectors = group * OUTPUTS + columns, (bias, scale, shift, mean, variance, eps)
    # An infinity or NaN may have reached other members, by way of the weight's zeros.
    if MERGED > 1 and tl.max((total != total).to(tl.int32)) > 0:
        for member in range(MERGED):
            own = member * MEMBER_INPUTS, (member + 1) * MEMBER_INPUTS
            alone = _sum_products(
                operands, strides, own, TAPS, INPUTS, DEPTH, PACK, MIRROR, PRECISION
            )
            is_own = columns // (OUTPUTS // MERGED) == member
            alone = tiles.finish(alone, outputs, real, *vectors)
            tiles.store_rows(out, alone, targets, outputs, is_own, residual, RELU, GROUPS * OUTPUTS)
    else:
        total = tiles.finish(total, outputs, real, *vectors)
        tiles.store_rows(out, total, targets, outputs, real, residual, RELU, GROUPS * OUTPUTS)


class _Choice(NamedTuple):
    most_tiles: int  # that it suits
    variant: Variant
    programs: int  # for each tile


class _Plan(NamedTuple):
    choices: list[_Choice]  # from the smallest programs up
    row_work: int  # with every tap
    is_narrow: bool  # so that following every tap costs less than packing tiles
    groups: int  # after merging
    aligns: bool
    copy: Callable[[Tensor], Tensor] | None  # of a weight that cannot serve as it lies


@cache
def _plan(
    chip: device.Chip,
    size: int,
    precision: str,
    view: WeightView,
    mirror: bool,
    relu: bool,
    is_fixed: bool,
) -> _Plan:
    layout = view.of(torch.empty(view.stored, device="meta"))
    groups, outputs, taps, member_inputs = layout.shape
    merged, groups, outputs, given_inputs = configs.merged_groups(
        size, groups, outputs, member_inputs
    )
    inputs, parts = aligned_channels(given_inputs, size), 2 if precision == "split" else 1
    is_aligned = inputs == member_inputs and layout.stride(2) * size % VECTOR_BYTES == 0
    copy = None
    # TF32 instructions cannot read a transposed operand.
    if parts > 1 or not is_aligned or (precision == "tf32" and view.is_transposed):
        layout, copy = plan_copy(layout, merged, inputs, parts)
    is_narrow, choices = groups == 1 and inputs < LEAST_SIDE, []
    for most_tiles, config in configs.gather_configs(
        chip, size, precision, inputs, outputs, is_fixed
    ):
        variant = gather_tiles.bind(
            MIRROR=mirror,
            RELU=relu,
            **constants_of(layout),
            PRECISION=precision,
            TILE_ROWS=TILE_ROWS,
            ROWS=config.rows,
            COLUMNS=config.columns,
            DEPTH=config.depth,
            PACK=configs.packed_taps(config.depth, size, taps if is_narrow else 1),
            MERGED=merged,
            MEMBER_INPUTS=member_inputs,
            num_warps=config.warps,
            num_stages=config.stages,
            maxnreg=configs.MERGED_REGISTERS if merged > 1 else None,
        )
        blocks = groups * ceil_div(outputs, config.columns)
        choices.append(_Choice(most_tiles, variant, TILE_ROWS // config.rows * blocks))
    if not is_fixed:  # so that no later row count waits for the compiler
        for choice in choices:
            choice.variant.siblings = [each.variant for each in choices if each is not choice]
    row_work = configs.row_work(size, taps * inputs * blocks * config.columns)
    return _Plan(choices, row_work, is_narrow, groups, inputs != given_inputs, copy)


def _sources(table: TiledTable, plan: _Plan) -> tuple[Tensor | None, ...]:
    """A table that layers do not share is prepared only as far as one product repays."""
    is_light = not table.is_shared and plan.row_work <= configs.PACKING_WORK
    skips_enough = table.has_idle_taps and table.taps >= configs.LEAST_SKIPPING_TAPS
    if plan.is_narrow or (is_light and not skips_enough):
        return None, None, table.neighbours, table.row_count
    is_long = not is_light and plan.row_work * table.capacity > configs.SORTING_WORK
    return table.tiles if table.is_shared or is_long else table.plain_tiles


def gather_multiply(
    rows: Tensor,
    table: TiledTable,
    mirror: bool,
    weight: Tensor,
    view: WeightView,
    epilogue: Epilogue,
) -> Tensor:
    """As the portable `gather_multiply`."""
    chip, dtype, capacity = table.chip, rows.dtype, table.capacity
    precision = device.precision(chip, dtype)
    plan = _plan(chip, dtype.itemsize, precision, view, mirror, epilogue.relu, table.is_fixed)
    rows = aligned(rows, plan.groups) if plan.aligns else rows.contiguous()
    if plan.copy is not None:
        weight = plan.copy(weight)
    sources, tile_count = _sources(table, plan), ceil_div(capacity, TILE_ROWS)
    out = rows.new_empty(capacity, view.outputs)
    for most_tiles, variant, programs in plan.choices:
        if tile_count <= most_tiles:
            variant.launch(
                tile_count * programs, (rows, weight, out, *sources, *epilogue.arguments())
            )
            break
    return out
