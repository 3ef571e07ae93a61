"""Triton helpers that all kernel families share: indices, masks, products and the epilogue."""

import triton
import triton.language as tl


@triton.jit
def divide(numerator: tl.tensor, divisor: tl.tuple) -> tl.tensor:
    """Quotient and remainder of numerators that are not negative, by an `indexing.Divisor`."""
    if numerator.dtype == tl.int64:
        unsigned = numerator.to(tl.uint64)
    else:
        unsigned = numerator.to(tl.uint32)
    high = tl.umulhi(unsigned, divisor.multiplier.to(unsigned.dtype))
    quotient = ((high + unsigned) >> divisor.shift.to(unsigned.dtype)).to(numerator.dtype)
    return quotient, numerator - quotient * divisor.value


@triton.jit
def unravel(flat: tl.tensor, axes: tl.tuple, FIRST: tl.constexpr, END: tl.constexpr) -> tl.tuple:
    """The indices on axes[FIRST:END] of flat indices. Axes come innermost first, with a `size`."""
    indices = ()  # type: tl.tuple
    for axis in tl.static_range(FIRST, END - 1):
        flat, index = divide(flat, axes[axis].size)
        indices += (index,)
    if END > FIRST:
        indices += (flat,)
    return indices


@triton.jit
def offset_at(indices: tl.tuple, axes: tl.tuple, TENSOR: tl.constexpr) -> tl.tensor:
    """Where indices on `indexing.StridedAxis` axes lead in one of the tensors that share them."""
    offset = indices[0] * axes[0].strides[TENSOR]
    for a in tl.static_range(1, len(axes)):
        offset += indices[a] * axes[a].strides[TENSOR]
    return offset


@triton.jit
def within(index: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Mask of the indices below SIZE. It folds away where tiles divide SIZE."""
    if SIZE % TILE == 0:
        mask = tl.full(index.shape, True, tl.int1)
    else:
        mask = index < SIZE
    return mask


@triton.jit
def split_tf32(values: tl.tensor) -> tl.tensor:
    """float32 values as the nearest TF32 number and the remainder."""
    bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    high = bits.to(tl.float32, bitcast=True)
    # An infinity goes whole into the remainder, which meets only the other operand's high part.
    high = tl.where(tl.abs(high) < float("inf"), high, 0.0)
    return high, values - high


@triton.jit
def dot_split(a: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ (b_high + b_low) at float32 accuracy, from three TF32 products."""
    a_high, a_low = split_tf32(a)
    product = tl.dot(a_low, b_high, input_precision="tf32")
    product = tl.dot(a_high, b_low, product, input_precision="tf32")
    product = tl.dot(a_high, b_high, product, input_precision="tf32")
    # Tensor cores truncate as they add, so the long sum stays outside them.
    return total + product


@triton.jit
def sum_parts(
    partials: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    element: tl.tensor,
    real: tl.tensor,
    size: tl.tensor,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Some elements of a split sum: rows start to end of [parts, size], in a fixed order."""
    totals = tl.zeros((STEP, element.shape[0]), tl.float32)
    for first in range(start, end, STEP):
        part = (first + tl.arange(0, STEP))[:, None]
        offsets = part.to(tl.int64) * size + element[None, :]
        totals += tl.load(partials + offsets, (part < end) & real[None, :], other=0.0)
    return tl.sum(totals, 0)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN wins, as in PyTorch."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def ties(value: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Where a value is the maximum. NaN ties with itself."""
    return (value == largest) | ((value != value) & (largest != largest))


@triton.jit
def relu(values: tl.tensor) -> tl.tensor:
    """max(values, 0) that keeps NaN."""
    if values.dtype == tl.float32:  # one instruction, which counts between two products
        return maximum(values, 0.0)
    else:
        return tl.where(values < 0, 0, values)


@triton.jit
def relu_gradient(grad: tl.tensor, result: tl.tensor) -> tl.tensor:
    """`grad` where `relu` passed its input on, as it does with NaN, and 0 elsewhere."""
    return tl.where(result <= 0, 0, grad)


@triton.jit
def finish(
    values: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.tensor,
) -> tl.tensor:
    """The epilogue's first half, which depends on the column alone. `real` masks the columns."""
    if bias is not None:
        values += tl.load(bias + columns, real).to(values.dtype)[None, :]
    if mean is not None:
        values -= tl.load(mean + columns, real).to(values.dtype)[None, :]
    if variance is not None:
        values *= tl.rsqrt(tl.load(variance + columns, real).to(values.dtype) + eps)[None, :]
    if scale is not None:
        values *= tl.load(scale + columns, real).to(values.dtype)[None, :]
    if shift is not None:
        values += tl.load(shift + columns, real).to(values.dtype)[None, :]
    return values


@triton.jit
def store_finished(
    out: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    residual: tl.tensor,
    RELU: tl.constexpr,
) -> None:
    """The epilogue's second half."""
    if residual is not None:
        values += tl.load(residual + offsets, mask).to(values.dtype)
    if RELU:
        values = relu(values)
    tl.store(out + offsets, values.to(out.dtype.element_ty), mask)


@triton.jit
def store_rows(
    out: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    residual: tl.tensor,
    RELU: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`store_finished` to any rows of a matrix of WIDTH columns. Row -1 is not stored."""
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    store_finished(out, values, offsets, (rows >= 0)[:, None] & real[None, :], residual, RELU)
