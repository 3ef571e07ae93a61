"""The gather-multiply kernel: every convolution's forward pass and input gradient."""

import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.epilogue import Epilogue
from voxtile.runtime import device
from voxtile.runtime.indexing import LEAST_SIDE, VECTOR_BYTES, ceil_div
from voxtile.runtime.launch import Kernel
from voxtile.sparse.conv import configs
from voxtile.sparse.conv.operands import aligned
from voxtile.sparse.rulebook.tiled import TILE_ROWS, TiledTable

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
    DEPTH: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    """One tile of target rows by COLUMNS output channels.

    The reduction is one flat loop, which Triton pipelines. A step takes DEPTH input channels of
    one live tap or, where the input is too narrow for a product, all channels of PACK taps.
    """
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    PIECES: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    place = tl.program_id(0) // COLUMN_BLOCKS
    tile = tl.load(schedule + 2 * place).to(tl.int64)
    length = tl.load(schedule + 2 * place + 1)
    columns = tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    lane = tl.arange(0, ROWS)
    tile_taps += tile * TAPS
    tile_sources += tile * TAPS * ROWS
    targets = tl.load(tile_targets + tile * ROWS + lane)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(length * PIECES, PACK)):
        if PACK == 1:
            slot = step // PIECES
            channel = step % PIECES * DEPTH + tl.arange(0, DEPTH)
            real = tiles.within(channel, INPUTS, DEPTH)
            tap = tl.load(tile_taps + slot)
            source = tl.load(tile_sources + slot * ROWS + lane)[:, None]
        else:
            slot = step * PACK + tl.arange(0, PACK * DEPTH) // DEPTH
            channel = tl.arange(0, PACK * DEPTH) % DEPTH
            real = slot < length
            tap = tl.load(tile_taps + slot, real, other=0)
            slots = (step * PACK + tl.arange(0, PACK))[None, :]
            source = tl.load(tile_sources + slots * ROWS + lane[:, None], slots < length)
            source = tl.broadcast_to(source[:, :, None], (ROWS, PACK, DEPTH))
            source = tl.max_constancy(tl.reshape(source, (ROWS, PACK * DEPTH)), (1, DEPTH))
        offsets = source.to(tl.int64) * INPUTS + channel[None, :]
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

    tiles.store_rows(
        out, total, targets, columns, bias, scale, shift, residual, RELU, OUTPUTS, COLUMNS
    )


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
    outputs, _, inputs = weight.shape
    precision = device.precision(table.chip, rows.dtype)
    if inputs != rows.shape[1] or weight.stride(1) * weight.element_size() % VECTOR_BYTES:
        weight = aligned(weight)
    if precision == "split":
        weight = _split(weight)
    elif precision == "tf32":  # TF32 instructions cannot read a transposed operand
        weight = weight.contiguous()
    config = configs.gather_config(table.chip, rows.itemsize, precision, rows.shape[1], outputs)
    packed = table.tiles
    out = rows.new_empty(table.capacity, outputs)
    gather_tiles(
        packed.schedule.shape[0] * ceil_div(outputs, config.columns),
        *(rows, weight, out, *packed),
        *epilogue.contiguous()[:4],
        RELU=epilogue.relu,
        MIRROR=mirror,
        **_layout(weight),
        PRECISION=precision,
        ROWS=TILE_ROWS,
        COLUMNS=config.columns,
        DEPTH=config.depth,
        PACK=ceil_div(LEAST_SIDE, config.depth),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return out
