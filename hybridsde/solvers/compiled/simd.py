"""Vectors of lanes for compiled code.

LLVM vectorises a loop over lanes only if it is long, and pays for checks at each entry. The filter's loops are short
and many. So in compiled code a C-ordered array of floats may take a `Block` as its last index, which reads or writes
`WIDTH` neighbouring lanes as one vector. Vectors take +, −, × and ÷ with each other and with numbers, and `maximum`
and `minimum`. The lane axis must be a multiple of `WIDTH` long, as `padded` makes it.

A *strip* is a block of `STRIP` lanes. It spans several of the processor's registers, so sums over strips do not wait
for one another.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.linking import LinkOnly

WIDTH, STRIP = 8, 64
_STACK_BLOCKS = 9
# For annotations: these exist only in compiled code.
Block = Any
Vector = Any

intrinsic: Callable[[Any], Any] = extending.intrinsic  # whose own types expect the typing context in each call
_LINKED: Any = {"pipeline_class": LinkOnly, "no_cfunc_wrapper": True}
_overload: Callable[[Any], Any] = partial(overload, jit_options=_LINKED)


def padded(rows: Array) -> Array:
    """Repeat the last of `rows`, one for each lane, until they fill whole blocks."""
    return np.concatenate([rows, np.repeat(rows[-1:], -len(rows) % WIDTH, axis=0)])


def aligned_zeros(*shape: int) -> Array:
    """Allocate zeros whose blocks each fill one line of the cache.

    A vector across two lines is far slower to write and read.
    """
    return _aligned(np.zeros(math.prod(shape) + WIDTH), shape)


def aligned_empty(*shape: int) -> Array:
    """Allocate an array as `aligned_zeros` does, and leave its values unset."""
    return _aligned(np.empty(math.prod(shape) + WIDTH), shape)


def _aligned(room: Array, shape: tuple[int, ...]) -> Array:
    size = len(room) - WIDTH
    return room[-room.ctypes.data // room.itemsize % WIDTH :][:size].reshape(shape)


class _BlockType(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"block of {width}")
        self.width = width


class _VectorType(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        super().__init__(f"vector of {width} {dtype}")
        self.dtype, self.width = dtype, width

    @property
    def in_llvm(self) -> Any:
        return ir.VectorType(ir.DoubleType() if self.dtype == types.float64 else ir.FloatType(), self.width)


register_model(_BlockType)(lambda manager, kind: models.PrimitiveModel(manager, kind, cgutils.intp_t))
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.in_llvm))


@intrinsic
def block_at(_: Any, first: Any) -> Any:
    """Return the block of the lanes from `first` on."""
    return _BlockType(WIDTH)(types.intp), lambda _context, _builder, _signature, given: given[0]


@intrinsic
def strip_at(_: Any, first: Any) -> Any:
    """Return the strip of the lanes from `first` on."""
    return _BlockType(STRIP)(types.intp), lambda _context, _builder, _signature, given: given[0]


@intrinsic
def zeros(_: Any) -> Any:
    """Return a block's vector of zeros."""
    kind = _VectorType(types.float64, WIDTH)
    return kind(), lambda *_: kind.in_llvm(None)


@intrinsic
def on_stack(_: Any, shape: Any) -> Any:
    """Allocate at most `_STACK_BLOCKS` blocks of doubles on the caller's stack. There they may become registers."""
    kind = types.Array(types.float64, len(shape), "C")

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_VectorType(types.float64, WIDTH).in_llvm, _STACK_BLOCKS))
        array, lengths = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, given[0])
        strides = [reduce(builder.mul, lengths[axis + 1 :], cgutils.intp_t(8)) for axis in range(len(lengths))]
        data = builder.bitcast(room, array.data.type)
        context.populate_array(array, data=data, shape=lengths, strides=strides, itemsize=8, meminfo=None)
        return array._getvalue()  # noqa: SLF001  (as Numba documents for its structures)

    return kind(types.UniTuple(types.intp, len(shape))), emit


@intrinsic
def folded(_: Any, total: Any, strip: Any) -> Any:
    """Add each block of a `strip`'s vector to the vector `total` of one block."""

    def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        found = given[0]
        for first in range(0, strip.width, total.width):
            places = ir.VectorType(cgutils.int32_t, total.width)(list(range(first, first + total.width)))
            found = builder.fadd(found, builder.shuffle_vector(given[1], given[1], places), flags=_FUSED)
        return found

    return total(total, strip), emit


def _as_vector(context: Any, builder: Any, kind: Any, value: Any, wanted: _VectorType) -> Any:
    """Broadcast a number to every lane, and leave a vector as it is."""
    if kind == wanted:
        return value
    number, blank = context.cast(builder, value, kind, wanted.dtype), wanted.in_llvm(ir.Undefined)
    first = builder.insert_element(blank, number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, wanted.width)(None))


def _vector_at(array: Any, index: Any) -> _VectorType:
    return _VectorType(array.dtype, index.types[-1].width)


def _address(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    """Return the address of `array[index]`, the first two arguments. Negative indices do not wrap around."""
    kind, index_kind = signature.args[:2]
    *leading, first = cgutils.unpack_tuple(builder, given[1])
    places = [context.cast(builder, *each, types.intp) for each in zip(leading, index_kind, strict=False)]
    array = context.make_array(kind)(context, builder, given[0])
    item = cgutils.get_item_pointer(context, builder, kind, array, [*places, first])
    return builder.bitcast(item, _vector_at(kind, index_kind).in_llvm.as_pointer())


@intrinsic
def _load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_address(context, builder, signature, given), align=array.dtype.bitwidth // 8)

    return _vector_at(array, index)(array, index), emit


@intrinsic
def _store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        vector = _as_vector(context, builder, value, given[2], _vector_at(array, index))
        builder.store(vector, _address(context, builder, signature, given), align=array.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(array, index, value), emit


def _takes_block(array: Any, index: Any) -> bool:
    is_plain = isinstance(array, types.Array) and array.layout == "C" and isinstance(array.dtype, types.Float)
    is_whole = is_plain and isinstance(index, types.Tuple | types.UniTuple) and len(index) == array.ndim
    return is_whole and isinstance(index.types[-1], _BlockType)


_overload(operator.getitem)(lambda a, at: (lambda a, at: _load(a, at)) if _takes_block(a, at) else None)
_overload(operator.setitem)(lambda a, at, x: (lambda a, at, x: _store(a, at, x)) if _takes_block(a, at) else None)


def _vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)


def _lane_by_lane(instruction: Callable[[Any, Any, Any], Any], *operators: Any) -> Any:
    """Compile an elementwise function of two vectors or numbers.

    It also serves as the `operators` where one operand is a vector.
    """

    @intrinsic
    def function(_: Any, a: Any, b: Any) -> Any:
        kind = _vector_among(a, b)

        def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
            vectors = (_as_vector(context, builder, *each, kind) for each in zip((a, b), given, strict=True))
            return instruction(builder, *vectors)

        return kind(a, b), emit

    for each in operators:
        _overload(each)(lambda a, b: (lambda a, b: function(a, b)) if _vector_among(a, b) else None)
    return function


_FUSED = ["contract"]  # lets a product and a sum be one instruction
_lane_by_lane(lambda builder, a, b: builder.fadd(a, b, flags=_FUSED), operator.add, operator.iadd)
_lane_by_lane(lambda builder, a, b: builder.fsub(a, b, flags=_FUSED), operator.sub, operator.isub)
_lane_by_lane(lambda builder, a, b: builder.fmul(a, b, flags=_FUSED), operator.mul, operator.imul)
_lane_by_lane(lambda builder, a, b: builder.fdiv(a, b), operator.truediv, operator.itruediv)
# As Python's max and min: a NaN stays if it comes first.
maximum = _lane_by_lane(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = _lane_by_lane(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
