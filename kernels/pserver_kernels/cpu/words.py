"""Turns a formula on the bits of numbers into a vector loop between a row of floats and a row of 16-bit values."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import VECTOR_BITS, each_vector, splat

_HALF, _WORD, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_LANES = VECTOR_BITS // 32
Operand: TypeAlias = "Words | int"


class Words:
    """A vector of uint32 in generated code. Arithmetic on it emits instructions, and wraps around."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _operand(self, other: Operand) -> Any:
        return other.value if isinstance(other, Words) else ir.Constant(self.value.type, other)

    def _emit(self, operation: str, other: Operand) -> "Words":
        return Words(self.builder, getattr(self.builder, operation)(self.value, self._operand(other)))

    __add__ = functools.partialmethod(_emit, "add")
    __mul__ = functools.partialmethod(_emit, "mul")
    __and__ = functools.partialmethod(_emit, "and_")
    __or__ = functools.partialmethod(_emit, "or_")
    __xor__ = functools.partialmethod(_emit, "xor")
    __lshift__ = functools.partialmethod(_emit, "shl")
    __rshift__ = functools.partialmethod(_emit, "lshr")

    def if_below(self, limit: int, then: Operand, otherwise: Operand) -> "Words":
        """The words must be below 2**31."""
        test = self.builder.icmp_signed("<", self.value, self._operand(limit))
        return Words(self.builder, self.builder.select(test, self._operand(then), self._operand(otherwise)))

    def at_most(self, limit: int) -> "Words":
        return self.if_below(limit, self, limit)

    def _as_floats(self, operation: str, number: float) -> Any:
        kind = ir.VectorType(_FLOAT, self.value.type.count)
        return getattr(self.builder, operation)(self.builder.bitcast(self.value, kind), kind(number))

    def float_minus(self, number: float) -> "Words":
        """Read as float32: the bits of the difference."""
        return Words(self.builder, self.builder.bitcast(self._as_floats("fsub", number), self.value.type))

    def fixed_point(self, scale: float) -> "Words":
        """Read as float32: the whole part of the product, which must be below 2**31."""
        return Words(self.builder, self.builder.fptosi(self._as_floats("fmul", scale), self.value.type))


def _half_loop(body: Callable[..., None]) -> Any:
    """Make `loop(real, width, (floats, halves), seed)`. `real` is the floats' type; the pair are addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds = context.get_value_type(signature.args[0].dtype), _HALF
        addresses = cgutils.unpack_tuple(builder, arguments[2])
        for lanes, column in each_vector(builder, arguments[1], _LANES):
            floats, halves = (
                builder.bitcast(
                    builder.gep(builder.inttoptr(address, kind.as_pointer()), [column]),
                    ir.VectorType(kind, lanes).as_pointer(),
                )
                for address, kind in zip(addresses, kinds, strict=True)
            )
            words = ir.VectorType(_WORD, lanes)
            first, seed = (splat(builder, builder.trunc(n, _WORD), words) for n in (column, arguments[3]))
            columns = builder.add(first, words(list(range(lanes))))
            body(builder, floats, halves, Words(builder, columns), Words(builder, seed))

    def typer(_: Any, real: Any, width: Any, addresses: Any, seed: Any) -> Any:
        return types.none(real, types.int64, addresses, types.int64), generate

    return intrinsic(typer)


def widening_loop(formula: Callable[[Words], Words]) -> Any:
    """A loop that fills the floats. `formula(halves)` gives the bits of a float32. The seed is not used."""

    def body(builder: Any, floats: Any, halves: Any, columns: Words, _: Words) -> None:
        bits = formula(Words(builder, builder.zext(builder.load(halves, align=2), columns.value.type)))
        single = builder.bitcast(bits.value, ir.VectorType(_FLOAT, bits.value.type.count))
        builder.store(builder.fpext(single, floats.type.pointee), floats, align=4)

    return _half_loop(body)


def narrowing_loop(formula: Callable[[Words, Words, Words], Words]) -> Any:
    """A loop that fills the halves with `formula(bits, column, seed)`. `bits` are those of the nearest float32."""

    def body(builder: Any, floats: Any, halves: Any, columns: Words, seed: Words) -> None:
        kind = columns.value.type
        single = builder.fptrunc(builder.load(floats, align=4), ir.VectorType(_FLOAT, kind.count))
        result = formula(Words(builder, builder.bitcast(single, kind)), columns, seed)
        builder.store(builder.trunc(result.value, halves.type.pointee), halves, align=2)

    return _half_loop(body)
