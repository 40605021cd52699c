"""Vectors of lanes for compiled code.

LLVM vectorises a loop over lanes only if it is long, and pays for checks at each entry. The filter's loops are short
and many. So in compiled code a C-ordered array of doubles may take a `Block` as its last index, which reads or writes
`WIDTH` neighbouring lanes as one vector. Vectors take +, −, × and ÷ with each other and with numbers, and `maximum`
and `minimum`. The lane axis must be a multiple of `WIDTH` long, as `padded` makes it.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from hybridsde.arrays import Array

WIDTH = 8
Block = Any  # for annotations: it exists only in compiled code

intrinsic: Callable[[Any], Any] = extending.intrinsic  # whose own types expect the typing context in each call
_DOUBLES = ir.VectorType(ir.DoubleType(), WIDTH)


def padded(rows: Array) -> Array:
    """`rows`, one for each lane, with the last repeated until they fill whole blocks."""
    return np.concatenate([rows, np.repeat(rows[-1:], -len(rows) % WIDTH, axis=0)])


def aligned_zeros(*shape: int) -> Array:
    """Zeros whose blocks each fill one line of the cache. A vector across two lines is far slower to write and read."""
    size = math.prod(shape)
    room = np.zeros(size + WIDTH)
    return room[-room.ctypes.data // room.itemsize % WIDTH :][:size].reshape(shape)


class _BlockType(types.Type):
    pass


class _VectorType(types.Type):
    pass


_BLOCK, _VECTOR = _BlockType("block"), _VectorType("vector")
register_model(_BlockType)(lambda manager, kind: models.PrimitiveModel(manager, kind, cgutils.intp_t))
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _DOUBLES))


@intrinsic
def block_at(_: Any, first: Any) -> Any:
    """The block of the lanes from `first` on."""
    return _BLOCK(types.intp), lambda _context, _builder, _signature, given: given[0]


@intrinsic
def zeros(_: Any) -> Any:
    """A vector of zeros."""
    return _VECTOR(), lambda *_: _DOUBLES(None)


def _as_vector(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """A vector as it is, and a number in every lane."""
    if kind == _VECTOR:
        return value
    number, places = context.cast(builder, value, kind, types.float64), ir.VectorType(cgutils.int32_t, WIDTH)(None)
    first = builder.insert_element(_DOUBLES(ir.Undefined), number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, _DOUBLES(ir.Undefined), places)


def _address(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    """Of `array[index]`, which are the first two arguments. Negative indices do not wrap around."""
    kind, index_kind = signature.args[:2]
    *leading, first = cgutils.unpack_tuple(builder, given[1])
    places = [context.cast(builder, *each, types.intp) for each in zip(leading, index_kind, strict=False)]
    array = context.make_array(kind)(context, builder, given[0])
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, kind, array, [*places, first]), _DOUBLES.as_pointer()
    )


@intrinsic
def _load(_: Any, array: Any, index: Any) -> Any:
    return _VECTOR(array, index), lambda context, builder, *rest: builder.load(
        _address(context, builder, *rest), align=8
    )


@intrinsic
def _store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        vector = _as_vector(context, builder, signature.args[2], given[2])
        builder.store(vector, _address(context, builder, signature, given), align=8)
        return context.get_dummy_value()

    return types.none(array, index, value), emit


def _takes_block(array: Any, index: Any) -> bool:
    is_plain = isinstance(array, types.Array) and array.layout == "C" and array.dtype == types.float64
    return (
        is_plain
        and isinstance(index, types.Tuple | types.UniTuple)
        and len(index) == array.ndim
        and index.types[-1] == _BLOCK
    )


overload(operator.getitem)(lambda a, at: (lambda a, at: _load(a, at)) if _takes_block(a, at) else None)
overload(operator.setitem)(lambda a, at, x: (lambda a, at, x: _store(a, at, x)) if _takes_block(a, at) else None)


def _lane_by_lane(instruction: Callable[[Any, Any, Any], Any], *operators: Any) -> Any:
    """A compiled function of two vectors or numbers, which also serves as the `operators` where one is a vector."""

    @intrinsic
    def function(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            return instruction(
                builder, *(_as_vector(context, builder, *each) for each in zip(signature.args, given, strict=True))
            )

        return _VECTOR(a, b), emit

    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: function(a, b)) if _VECTOR in (a, b) else None)
    return function


_FUSED = ["contract"]  # lets a product and a sum be one instruction
_lane_by_lane(lambda builder, a, b: builder.fadd(a, b, flags=_FUSED), operator.add, operator.iadd)
_lane_by_lane(lambda builder, a, b: builder.fsub(a, b, flags=_FUSED), operator.sub, operator.isub)
_lane_by_lane(lambda builder, a, b: builder.fmul(a, b, flags=_FUSED), operator.mul, operator.imul)
_lane_by_lane(lambda builder, a, b: builder.fdiv(a, b), operator.truediv, operator.itruediv)
# As Python's max and min: a NaN stays if it comes first.
maximum = _lane_by_lane(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = _lane_by_lane(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
