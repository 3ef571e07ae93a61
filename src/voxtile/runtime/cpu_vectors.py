"""A row of float32 for Numba to keep in vector registers, which its own loops cannot do."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from voxtile.runtime.cpu_launch import FEATURES

LANES = 32 if "+avx512f" in FEATURES else 16  # two registers on x86
SIDE = 8  # of a block that is transposed in registers

_INT = ir.IntType(32)
_REGISTERS, _LINE = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.FloatType(), SIDE)
# Shuffles of two lines that are one instruction each on x86.
_INTERLEAVED = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
_HALVES = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]


class _Vector(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _Vector("voxtile.vector")


@register_model(_Vector)
def _model(manager: Any, kind: Any) -> Any:
    return models.PrimitiveModel(manager, kind, _REGISTERS)


def _address(builder: Any, floats: Any, start: Any, kind: Any = _REGISTERS) -> Any:
    return builder.bitcast(builder.gep(floats, [start]), kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(order))(order))


@intrinsic
def zeros(_: Any) -> Any:
    return _VECTOR(), lambda *_: _REGISTERS(None)


@intrinsic
def load(_: Any, floats: Any, start: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.load(_address(builder, *values), align=4)

    return _VECTOR(floats, types.intp), emit


@intrinsic
def store(_: Any, floats: Any, start: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        builder.store(values[2], _address(builder, *values[:2]), align=4)

    return types.void(floats, types.intp, _VECTOR), emit


@intrinsic
def add_to(_: Any, floats: Any, start: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        address = _address(builder, *values[:2])
        builder.store(builder.fadd(builder.load(address, align=4), values[2]), address, align=4)

    return types.void(floats, types.intp, _VECTOR), emit


@intrinsic
def multiply_add(_: Any, factor: Any, vector: Any, total: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        first = builder.insert_element(_REGISTERS(None), values[0], _INT(0))
        factors = _shuffle(builder, first, first, [0] * LANES)
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _REGISTERS, factors, *values[1:])

    return _VECTOR(types.float32, _VECTOR, _VECTOR), emit


@intrinsic
def prefetch(_: Any, floats: Any, start: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        address = _address(builder, values[0], values[1], ir.IntType(8))
        to_read, into_second_cache, as_data = _INT(0), _INT(2), _INT(1)
        _call(
            builder, "llvm.prefetch.p0", ir.VoidType(), address, to_read, into_second_cache, as_data
        )

    return types.void(floats, types.intp), emit


@intrinsic
def copy_transposed(_: Any, out: Any, floats: Any, step: Any) -> Any:
    """out[j * LANES + i] = floats[i * step + j], for i and j below SIDE."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        out, floats, step = values
        starts = (builder.mul(step, step.type(i)) for i in range(SIDE))
        lines = [builder.load(_address(builder, floats, s, _LINE), align=4) for s in starts]
        for _ in range(2):
            pairs = [(lines[i], lines[i + 2]) for i in (0, 1, 4, 5)]
            lines = [_shuffle(builder, *pair, order) for pair in pairs for order in _INTERLEAVED]
        lines = [_shuffle(builder, lines[i], lines[i + 4], o) for o in _HALVES for i in range(4)]
        for j, line in enumerate(lines):
            builder.store(line, _address(builder, out, step.type(j * LANES), _LINE), align=4)

    return types.void(out, floats, types.intp), emit
