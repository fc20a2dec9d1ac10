"""Turns a formula into a vector loop over one row.

LLVM's own vectoriser unrolls to 32 elements or more and so leaves rows of 8 or 16 to scalar code. These loops
take one 256-bit vector at a time and the rest singly, with the same rounding in both.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR_BITS = 256
_BYTE_POINTER = ir.IntType(8).as_pointer()
_I32 = ir.IntType(32)


class Simd:
    """A vector or a scalar in generated code. Arithmetic on it emits instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _emit(self, operation: str, other: "Simd") -> "Simd":
        return Simd(self.builder, getattr(self.builder, operation)(self.value, other.value))

    def _call(self, name: str, *others: "Simd") -> "Simd":
        kind = self.value.type
        operands = [self.value, *(other.value for other in others)]
        vector = isinstance(kind, ir.VectorType)
        suffix = f"v{kind.count}{kind.element.intrinsic_name}" if vector else kind.intrinsic_name
        signature = ir.FunctionType(kind, [kind] * len(operands))
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.{suffix}")
        return Simd(self.builder, self.builder.call(function, operands))

    def __add__(self, other: "Simd") -> "Simd":
        return self._emit("fadd", other)

    def __sub__(self, other: "Simd") -> "Simd":
        return self._emit("fsub", other)

    def __mul__(self, other: "Simd") -> "Simd":
        return self._emit("fmul", other)

    def __truediv__(self, other: "Simd") -> "Simd":
        return self._emit("fdiv", other)

    def __abs__(self) -> "Simd":
        return self._call("fabs")

    def sqrt(self) -> "Simd":
        return self._call("sqrt")

    def with_sign_of(self, other: "Simd") -> "Simd":
        return self._call("copysign", other)

    def constant(self, number: float) -> "Simd":
        return Simd(self.builder, ir.Constant(self.value.type, number))

    def if_at_most(self, limit: "Simd", then: "Simd", otherwise: "Simd") -> "Simd":
        test = self.builder.fcmp_ordered("<=", self.value, limit.value)
        return Simd(self.builder, self.builder.select(test, then.value, otherwise.value))


def splat(builder: Any, value: Any, kind: Any) -> Any:
    if not isinstance(kind, ir.VectorType):
        return value
    first = builder.insert_element(ir.Constant(kind, ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_I32, kind.count), 0))


def each_vector(builder: Any, width: Any, lanes: int) -> Iterator[tuple[int, Any]]:
    """Emit two loops over a row: by whole vectors, then singly. Gives the lanes and the column inside each."""
    whole = builder.and_(width, width.type(-lanes))
    for count, start, stop in ((lanes, width.type(0), whole), (1, whole, width)):
        with cgutils.for_range_slice(builder, start, stop, width.type(count)) as (column, _):
            yield count, column
            latch_of = builder.basic_block
        _keep_rolled(builder, latch_of.terminator)


def row_loop(formula: Callable[..., Sequence[Simd]]) -> Any:
    """Make `loop(numbers, width, addresses)`, which kernels can call.

    `numbers` is a tuple of floats whose type is also that of the rows. `formula(numbers, *rows)` gets one
    element of the row at each address, and what it returns is stored in the first of those rows.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        element = signature.args[0].dtype
        scalar, size = context.get_value_type(element), element.bitwidth // 8
        numbers, width = cgutils.unpack_tuple(builder, arguments[0]), arguments[1]
        rows = [builder.inttoptr(a, scalar.as_pointer()) for a in cgutils.unpack_tuple(builder, arguments[2])]
        for lanes, column in each_vector(builder, width, VECTOR_BITS // element.bitwidth):
            kind = ir.VectorType(scalar, lanes) if lanes > 1 else scalar
            constants = [Simd(builder, splat(builder, number, kind)) for number in numbers]
            places = [builder.bitcast(builder.gep(row, [column]), kind.as_pointer()) for row in rows]
            results = formula(constants, *(Simd(builder, builder.load(p, align=size)) for p in places))
            for place, result in zip(places, results, strict=False):
                builder.store(result.value, place, align=size)

    def typer(_: Any, numbers: Any, width: Any, addresses: Any) -> Any:
        return types.none(numbers, types.int64, addresses), generate

    return intrinsic(typer)


def _keep_rolled(builder: Any, latch: Any) -> None:
    """Stop LLVM from unrolling or vectorising again, which only costs compile time and branches."""
    module = builder.module
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", _I32(1)]),
    ]
    loop = ir.values.MDValue(module, hints, name=str(len(module.metadata)))
    loop.operands = (loop, *hints)
    loop.__class__ = _LoopId
    latch.set_metadata("llvm.loop", loop)


class _LoopId(ir.values.MDValue):  # type: ignore[misc]
    """A metadata node that lists itself, and so cannot be hashed by content."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def _sums_of_squares(_: Any, address: Any, width: Any, scale: Any) -> Any:
    result = types.UniTuple(scale, 8)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, stop, factor = arguments
        kind = ir.VectorType(factor.type, 8)
        row = builder.inttoptr(start, factor.type.as_pointer())
        sums = cgutils.alloca_once_value(builder, kind(0.0))
        with cgutils.for_range_slice(builder, stop.type(0), stop, stop.type(8)) as (column, _):
            place = builder.bitcast(builder.gep(row, [column]), kind.as_pointer())
            scaled = builder.fmul(builder.load(place, align=4), splat(builder, factor, kind))
            builder.store(builder.fadd(builder.load(sums), builder.fmul(scaled, scaled)), sums)
        lanes = [builder.extract_element(builder.load(sums), _I32(lane)) for lane in range(8)]
        return context.make_tuple(builder, result, lanes)

    return result(types.int64, types.int64, scale), generate


def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTE_POINTER), _I32(0), _I32(3), _I32(1)])

    return types.none(types.int64), generate


def _pointer(_: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


def _itemsize_of(_: Any, array: Any) -> Any:
    return types.int64(array), lambda *_: ir.IntType(64)(array.dtype.bitwidth // 8)


itemsize_of = intrinsic(_itemsize_of)
"""`array.itemsize`, but as a constant."""
sums_of_squares = intrinsic(_sums_of_squares)
"""`sums_of_squares(address, width, scale)` gives eight sums of `(x * scale)**2`, each of every eighth column."""
prefetch = intrinsic(_prefetch)
"""`prefetch(address)` asks for a cache line. Any address is harmless."""
pointer = intrinsic(_pointer)
"""`pointer(address, dtype)` can be indexed like an array."""
