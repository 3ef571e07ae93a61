"""The gather-multiply kernel: every convolution's forward pass and input gradient."""

from functools import cache

import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.epilogue import Epilogue
from voxtile.runtime import device
from voxtile.runtime.indexing import LEAST_SIDE, VECTOR_BYTES, ceil_div
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.conv import configs
from voxtile.sparse.conv.operands import aligned
from voxtile.sparse.rulebook.tiled import TILE_ROWS, TiledTable

SPLIT_BLOCK = 32


@Kernel
def split_weight(
    weight: tl.tensor,
    parts: tl.tensor,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A float32 weight's TF32 parts, as [groups, outputs, taps, 2, inputs]."""
    group, program = tl.program_id(0) % GROUPS, tl.program_id(0).to(tl.int64) // GROUPS
    weight += group * GROUP_STRIDE
    input_blocks = tl.cdiv(INPUTS, BLOCK)
    tap = program // input_blocks % TAPS
    output = (program // input_blocks // TAPS * BLOCK + tl.arange(0, BLOCK))[:, None]
    channel = (program % input_blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = tiles.within(output, OUTPUTS, BLOCK) & tiles.within(channel, INPUTS, BLOCK)
    offsets = output * OUTPUT_STRIDE + tap * TAP_STRIDE + channel * INPUT_STRIDE
    high, low = tiles.split_tf32(tl.load(weight + offsets, mask))
    place = parts + ((group * OUTPUTS + output) * TAPS + tap) * 2 * INPUTS + channel
    tl.store(place, high, mask)
    tl.store(place + INPUTS, low, mask)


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    """One tile of target rows by COLUMNS output channels of one group.

    The reduction is one flat loop, which Triton pipelines. A step takes DEPTH input channels of
    one live tap or, where the input is too narrow for a product, all channels of PACK taps.

    With no `schedule`, rows come in their own order and every tap is live. `tile_sources` is then
    the plain table, and `tile_targets` holds only the row count.
    """
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    PIECES: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    SLOT_STRIDE: tl.constexpr = 1 if schedule is None else ROWS
    place = tl.program_id(0) // (GROUPS * COLUMN_BLOCKS)
    group = tl.program_id(0) // COLUMN_BLOCKS % GROUPS
    columns = tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    rows += group * INPUTS
    weight += group.to(tl.int64) * GROUP_STRIDE
    lane = tl.arange(0, ROWS)
    if schedule is None:
        length = TAPS
        used = place * ROWS + lane < tl.load(tile_targets)
        targets = tl.where(used, place * ROWS + lane, -1)
        tile_sources += place.to(tl.int64) * ROWS * TAPS
        lane = tl.where(used, lane * TAPS, 0)
    else:
        tile = tl.load(schedule + 2 * place).to(tl.int64)
        length = tl.load(schedule + 2 * place + 1)
        tile_taps += tile * TAPS
        tile_sources += tile * TAPS * ROWS
        targets = tl.load(tile_targets + tile * ROWS + lane)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range((length * PIECES + PACK - 1) // PACK):
        if PACK == 1:
            slot = step // PIECES
            channel = step % PIECES * DEPTH + tl.arange(0, DEPTH)
            real = tiles.within(channel, INPUTS, DEPTH)
            tap = slot if schedule is None else tl.load(tile_taps + slot)
            source = tl.load(tile_sources + slot * SLOT_STRIDE + lane)[:, None]
        else:
            slot = step * PACK + tl.arange(0, PACK * DEPTH) // DEPTH
            channel = tl.arange(0, PACK * DEPTH) % DEPTH
            real = slot < length
            tap = slot if schedule is None else tl.load(tile_taps + slot, real, other=0)
            slots = (step * PACK + tl.arange(0, PACK))[None, :]
            source = tl.load(tile_sources + slots * SLOT_STRIDE + lane[:, None], slots < length)
            source = tl.broadcast_to(source[:, :, None], (ROWS, PACK, DEPTH))
            source = tl.max_constancy(tl.reshape(source, (ROWS, PACK * DEPTH)), (1, DEPTH))
        offsets = source.to(tl.int64) * (GROUPS * INPUTS) + channel[None, :]
        gathered = tl.load(rows + offsets, (source >= 0) & real[None, :], other=0.0)

        if MIRROR:
            tap = TAPS - 1 - tap
        weight_rows = weight + (tap * TAP_STRIDE + channel * INPUT_STRIDE)
        pointers = weight_rows[:, None] + columns[None, :] * OUTPUT_STRIDE
        mask = real[:, None] & tiles.within(columns, OUTPUTS, COLUMNS)[None, :]
        matrix = tl.load(pointers, mask, other=0.0)
        if PRECISION == "split":
            low = tl.load(pointers + INPUTS, mask, other=0.0)
            total = tiles.dot_split(gathered, matrix, low, total)
        else:
            total = tl.dot(gathered, matrix, total, input_precision=PRECISION)

    real = tiles.within(columns, OUTPUTS, COLUMNS)
    columns += group * OUTPUTS
    tiles.store_rows(
        out, total, targets, columns, real, bias, scale, shift, residual, RELU, GROUPS * OUTPUTS
    )


def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> dict[str, int]:
    axes = "GROUP", "OUTPUT", "TAP", "INPUT"
    names = [f"{axis}S" for axis in axes] + [f"{axis}_STRIDE" for axis in axes]
    return dict(zip(names, (*shape, *strides), strict=True))


@cache
def _split_plan(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Variant, int]:
    groups, outputs, taps, inputs = shape
    programs = groups * ceil_div(outputs, SPLIT_BLOCK) * taps * ceil_div(inputs, SPLIT_BLOCK)
    return split_weight.bind(**_layout(shape, strides), BLOCK=SPLIT_BLOCK), programs


def _split(weight: Tensor) -> Tensor:
    """A view of the weight's high parts. Each row of low parts lies just after its high parts."""
    shape = weight.shape
    parts = weight.new_empty(*shape[:3], 2, shape[3])
    variant, programs = _split_plan(shape, weight.stride())
    variant.launch(programs, (weight, parts))
    return parts.select(3, 0)


@cache
def _plan(
    chip: device.Chip,
    size: int,
    precision: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    mirror: bool,
    relu: bool,
) -> tuple[Variant, int, int]:
    """The kernel, its programs for each tile of rows, and the work of a row with every tap."""
    groups, outputs, taps, inputs = shape
    config = configs.gather_config(chip, size, precision, inputs, outputs)
    variant = gather_tiles.bind(
        RELU=relu,
        MIRROR=mirror,
        **_layout(shape, strides),
        PRECISION=precision,
        ROWS=TILE_ROWS,
        COLUMNS=config.columns,
        DEPTH=config.depth,
        PACK=ceil_div(LEAST_SIDE, config.depth),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    blocks = groups * ceil_div(outputs, config.columns)
    return variant, blocks, configs.row_work(size, taps * inputs * blocks * config.columns)


def _sources(table: TiledTable, row_work: int) -> tuple[Tensor | None, ...]:
    """A table that layers do not share is prepared only as far as one product repays."""
    if not table.is_shared and row_work <= configs.PACKING_WORK:
        return None, None, table.neighbours, table.row_count
    is_sorted = table.is_shared or row_work * table.capacity > configs.SORTING_WORK
    return table.tiles if is_sorted else table.plain_tiles


def gather_multiply(
    rows: Tensor, table: TiledTable, mirror: bool, weight: Tensor, epilogue: Epilogue
) -> Tensor:
    """As the portable `gather_multiply`. `weight` is contiguous, or a contiguous one transposed."""
    groups, outputs, _, inputs = weight.shape
    rows, size = aligned(rows, groups), rows.itemsize
    precision = device.precision(table.chip, rows.dtype)
    if groups * inputs != rows.shape[1] or weight.stride(2) * size % VECTOR_BYTES:
        weight = aligned(weight)
    if precision == "split":
        weight = _split(weight)
    elif precision == "tf32":  # TF32 instructions cannot read a transposed operand
        weight = weight.contiguous()
    variant, blocks, row_work = _plan(
        table.chip, size, precision, weight.shape, weight.stride(), mirror, epilogue.relu
    )
    sources = _sources(table, row_work)
    out = rows.new_empty(table.capacity, groups * outputs)
    variant.launch(
        ceil_div(table.capacity, TILE_ROWS) * blocks,
        (rows, weight, out, *sources, *epilogue.contiguous()[:4]),
    )
    return out
