"""The gather-multiply kernel: every convolution's forward pass and input gradient."""

import triton
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.epilogue import Epilogue
from voxtile.runtime.launch import Kernel, ceil_div
from voxtile.sparse.conv import configs
from voxtile.sparse.conv.operands import VECTOR_BYTES, aligned
from voxtile.sparse.rulebook.tiled import TiledTable

SPLIT_BLOCK = 32


@Kernel
def split_weight(
    weight: tl.tensor,
    parts: tl.tensor,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A float32 weight's TF32 parts, as [outputs, taps, 2, inputs]."""
    program = tl.program_id(0).to(tl.int64)
    input_blocks = tl.cdiv(INPUTS, BLOCK)
    tap = program // input_blocks % TAPS
    output = (program // input_blocks // TAPS * BLOCK + tl.arange(0, BLOCK))[:, None]
    channel = (program % input_blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = tiles.within(output, OUTPUTS, BLOCK) & tiles.within(channel, INPUTS, BLOCK)
    offsets = output * OUTPUT_STRIDE + tap * TAP_STRIDE + channel * INPUT_STRIDE
    high, low = tiles.split_tf32(tl.load(weight + offsets, mask))
    place = parts + (output * TAPS + tap) * 2 * INPUTS + channel
    tl.store(place, high, mask)
    tl.store(place + INPUTS, low, mask)


@triton.jit
def _multiply(
    total: tl.tensor,
    gathered: tl.tensor,
    weight_rows: tl.tensor,
    real_rows: tl.tensor,
    columns: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    pointers = weight_rows[:, None] + columns[None, :] * OUTPUT_STRIDE
    mask = real_rows[:, None] & tiles.within(columns, OUTPUTS, WIDTH)[None, :]
    matrix = tl.load(pointers, mask, other=0.0)
    if PRECISION == "split":
        total = tiles.dot_split(gathered, matrix, tl.load(pointers + INPUTS, mask, 0.0), total)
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
    RELU: tl.constexpr,
    MIRROR: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
    DEPTH: tl.constexpr,
    PACK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """One tile of target rows by COLUMNS + TAIL output channels.

    The reduction is one flat loop, which Triton pipelines, over pieces of DEPTH input channels of
    a live tap. Each product takes PACK pieces, and each step UNROLL products.
    """
    WIDTH: tl.constexpr = COLUMNS + TAIL
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    PIECES: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    place = tl.program_id(0) // COLUMN_BLOCKS
    tile = tl.load(schedule + 2 * place).to(tl.int64)
    length = tl.load(schedule + 2 * place + 1)
    first_column = tl.program_id(0) % COLUMN_BLOCKS * WIDTH
    lane = tl.arange(0, ROWS)
    tile_taps += tile * TAPS
    tile_sources += tile * TAPS * ROWS
    targets = tl.load(tile_targets + tile * ROWS + lane)

    columns = first_column + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TAIL:
        tail_columns = first_column + COLUMNS + tl.arange(0, TAIL)
        tail_total = tl.zeros((ROWS, TAIL), tl.float32)
    for step in range(tl.cdiv(length * PIECES, PACK * UNROLL)):
        for part in tl.static_range(UNROLL):
            if PACK == 1:
                if PIECES % UNROLL == 0:
                    slot = step // (PIECES // UNROLL)
                    channel = (step % (PIECES // UNROLL) * UNROLL + part) * DEPTH + tl.arange(0, DEPTH)
                    live = True
                else:
                    piece = step * UNROLL + part
                    slot = piece // PIECES
                    channel = piece % PIECES * DEPTH + tl.arange(0, DEPTH)
                    live = slot < length
                real = tiles.within(channel, INPUTS, DEPTH)
                tap = tl.load(tile_taps + slot, live, other=0)
                source = tl.load(tile_sources + slot * ROWS + lane, live)[:, None]
                real = real & live
                offsets = source.to(tl.int64) * INPUTS + channel[None, :]
                gathered = tl.load(rows + offsets, (source >= 0) & real[None, :], other=0.0)
            else:
                first = (step * UNROLL + part) * PACK
                slots = first + tl.arange(0, PACK)
                source = tl.load(tile_sources + slots[None, :] * ROWS + lane[:, None], (slots < length)[None, :])
                source = tl.where((slots < length)[None, :], source, -1)
                source = tl.reshape(tl.broadcast_to(source[:, :, None], (ROWS, PACK, DEPTH)), (ROWS, PACK * DEPTH))
                source = tl.max_constancy(source, (1, DEPTH))
                channel = tl.arange(0, PACK * DEPTH) % DEPTH
                real = tiles.within(channel, INPUTS, DEPTH)
                offsets = source.to(tl.int64) * INPUTS + channel[None, :]
                gathered = tl.load(rows + offsets, (source >= 0) & real[None, :], other=0.0)
                slot = first + tl.arange(0, PACK * DEPTH) // DEPTH
                tap = tl.load(tile_taps + slot, slot < length, other=0)
                real = real & (slot < length)
            if MIRROR:
                tap = TAPS - 1 - tap
            weight_rows = weight + (tap * TAP_STRIDE + channel * INPUT_STRIDE)
            total = _multiply(
                total, gathered, weight_rows, real, columns,
                OUTPUTS, INPUTS, OUTPUT_STRIDE, WIDTH, PRECISION,
            )  # fmt: skip
            if TAIL:
                tail_total = _multiply(
                    tail_total, gathered, weight_rows, real, tail_columns,
                    OUTPUTS, INPUTS, OUTPUT_STRIDE, WIDTH, PRECISION,
                )  # fmt: skip

    tiles.store_with_epilogue(
        out, total, targets, columns, bias, scale, shift, residual, RELU, OUTPUTS, WIDTH
    )
    if TAIL:
        tiles.store_with_epilogue(
            out, tail_total, targets, tail_columns, bias, scale, shift, residual,
            RELU, OUTPUTS, WIDTH,
        )  # fmt: skip


def _layout(weight: Tensor) -> dict[str, int]:
    names = "OUTPUTS", "TAPS", "INPUTS", "OUTPUT_STRIDE", "TAP_STRIDE", "INPUT_STRIDE"
    return dict(zip(names, (*weight.shape, *weight.stride()), strict=True))


def _split(weight: Tensor) -> Tensor:
    """A view of the weight's high parts. Each row of low parts lies just after its high parts."""
    outputs, taps, inputs = weight.shape
    parts = weight.new_empty(outputs, taps, 2, inputs)
    programs = ceil_div(outputs, SPLIT_BLOCK) * taps * ceil_div(inputs, SPLIT_BLOCK)
    split_weight(programs, weight, parts, **_layout(weight), BLOCK=SPLIT_BLOCK)
    return parts[:, :, 0]


def gather_multiply(
    rows: Tensor, table: TiledTable, mirror: bool, weight: Tensor, epilogue: Epilogue
) -> Tensor:
    """As the portable `gather_multiply`. `weight` is contiguous, or a contiguous one transposed."""
    rows = aligned(rows)
    outputs, taps, inputs = weight.shape
    precision = configs.precision(table.chip, rows.dtype)
    if inputs != rows.shape[1] or weight.stride(1) * weight.element_size() % VECTOR_BYTES:
        weight = aligned(weight)
    if precision == "split":
        weight = _split(weight)
    elif precision == "tf32":  # TF32 instructions cannot read a transposed operand
        weight = weight.contiguous()
    config = configs.gather_config(table.chip, rows.dtype, precision, rows.shape[1], outputs, taps)
    packed = table.tiles(config.rows)
    out = rows.new_empty(table.capacity, outputs)
    gather_tiles(
        packed.schedule.shape[0] * ceil_div(outputs, config.columns + config.tail),
        *(rows, weight, out, *packed),
        *(None if part is None else part.contiguous() for part in epilogue[:4]),
        RELU=epilogue.relu,
        MIRROR=mirror,
        **_layout(weight),
        PRECISION=precision,
        ROWS=config.rows,
        COLUMNS=config.columns,
        TAIL=config.tail,
        DEPTH=config.depth,
        PACK=config.pack,
        UNROLL=config.unroll,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return out
