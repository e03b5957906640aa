"""The symbolic values that CPU kernels are written with. Operations on them append LLVM instructions to `BUILDER`.

A kernel's Python body runs once, so a `for` over `range` is unrolled, and one over `loop` becomes a loop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partialmethod
from typing import Any

from llvmlite import ir

INT, FLOAT, POINTER = ir.IntType(64), ir.FloatType(), ir.PointerType()
BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")

type Operand = Value | int | float


class Value:
    """A symbolic scalar or vector. Operators broadcast scalars, and integers are signed except in `>>`."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm

    def broadcast(self, lane_count: int) -> "Value":
        """Return a vector with this scalar in each of `lane_count` lanes."""
        builder, vector_type = BUILDER.get(), ir.VectorType(self.llvm.type, lane_count)
        return Value(builder.insert_element(vector_type(None), self.llvm, INT(0))).shuffle([0] * lane_count)

    def shuffle(self, indexes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Return the lanes `indexes` of this vector followed by `other`."""
        mask = ir.VectorType(ir.IntType(32), len(indexes))(list(indexes))
        return Value(BUILDER.get().shuffle_vector(self.llvm, (other or self).llvm, mask))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Return the scalar that results from applying `combine` to halves of this vector."""
        if (count := self.llvm.type.count) == 1:
            return Value(BUILDER.get().extract_element(self.llvm, INT(0)))
        return combine(self.shuffle(range(count // 2)), self.shuffle(range(count // 2, count))).reduce(combine)

    def widen(self) -> "Value":
        """Return this unsigned integer in 64 bits."""
        return Value(BUILDER.get().zext(self.llvm, INT))

    def _apply(self, integer_name: str, float_name: str, other: Operand) -> "Value":
        builder, operands = BUILDER.get(), _coerce(self, other)
        if _get_scalar_type(self) != FLOAT:
            return Value(getattr(builder, integer_name)(*operands))
        return Value(getattr(builder, float_name)(*operands, flags=["contract"]))

    def _compare(self, operator: str, other: Operand) -> "Value":
        builder = BUILDER.get()
        compare = builder.fcmp_ordered if _get_scalar_type(self) == FLOAT else builder.icmp_signed
        return Value(compare(operator, *_coerce(self, other)))

    __add__ = __radd__ = partialmethod(_apply, "add", "fadd")
    __mul__ = __rmul__ = partialmethod(_apply, "mul", "fmul")
    __sub__ = partialmethod(_apply, "sub", "fsub")
    __truediv__ = partialmethod(_apply, "", "fdiv")
    __floordiv__ = partialmethod(_apply, "sdiv", "")
    __mod__ = partialmethod(_apply, "srem", "")
    __and__ = partialmethod(_apply, "and_", "")
    __or__ = partialmethod(_apply, "or_", "")
    __lshift__ = partialmethod(_apply, "shl", "")
    __rshift__ = partialmethod(_apply, "lshr", "")
    __lt__ = partialmethod(_compare, "<")
    __ge__ = partialmethod(_compare, ">=")


class Pointer:
    """A symbolic address of elements of `element_type`."""

    def __init__(self, llvm: ir.Value, element_type: ir.Type) -> None:
        self.llvm, self.element_type = llvm, element_type

    def __add__(self, count: Operand) -> "Pointer":
        address = BUILDER.get().gep(self.llvm, [to_value(count).llvm], source_etype=self.element_type)
        return Pointer(address, self.element_type)

    def load(self, lane_count: int = 0) -> Value:
        """Return the element here, or a vector of `lane_count` elements."""
        value_type = ir.VectorType(self.element_type, lane_count) if lane_count else self.element_type
        return Value(BUILDER.get().load(self.llvm, align=1, typ=value_type))

    def store(self, value: Value) -> None:
        """Write the scalar or vector `value` here."""
        BUILDER.get().store(value.llvm, self.llvm, align=1)


class Buffer:
    """A symbolic array at `start`, of `shape`, with `strides` in elements. Indexing gives an element's address."""

    def __init__(self, start: Pointer, shape: Sequence[Any], strides: Sequence[Operand]) -> None:
        self._start, self.shape, self.strides = start, shape, strides

    def get_item(self, index: Operand) -> "Buffer":
        """Return the subarray `index` of the first axis."""
        return Buffer(self[index], self.shape[1:], self.strides[1:])

    def __getitem__(self, indexes: Operand | tuple[Operand, ...]) -> Pointer:
        pointer = self._start
        for index, stride in zip(indexes if isinstance(indexes, tuple) else [indexes], self.strides, strict=False):
            pointer += to_value(index) * stride
        return pointer


class Variable:
    """Holds a value that changes between the iterations of a `loop`."""

    def __init__(self, initial: Operand) -> None:
        value = to_value(initial)
        self._pointer = allocate(value.llvm.type)
        self.value = value

    @property
    def value(self) -> Value:
        """The current value."""
        return self._pointer.load()

    @value.setter
    def value(self, value: Value) -> None:
        self._pointer.store(value)


def allocate(element_type: ir.Type, count: int = 1) -> Pointer:
    """Return uninitialized stack memory for `count` elements of `element_type`."""
    with BUILDER.get().goto_entry_block():
        return Pointer(BUILDER.get().alloca(element_type, count), element_type)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Make the body of a `for` statement a loop over `range(start, stop, step)`, for a positive `step`."""
    builder, counter = BUILDER.get(), Variable(start)
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = counter.value
    builder.cbranch((index < stop).llvm, body, end)
    builder.position_at_end(body)
    yield index
    counter.value = index + step
    builder.branch(test)
    builder.position_at_end(end)


def to_value(operand: Operand) -> Value:
    """Return `operand`, with a Python number converted to a constant of 64-bit integer or 32-bit float type."""
    return (
        operand if isinstance(operand, Value) else Value(INT(operand) if isinstance(operand, int) else FLOAT(operand))
    )


def select(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    """Return `if_true` where `condition` holds, and otherwise `if_false`."""
    return Pointer(BUILDER.get().select(condition.llvm, if_true.llvm, if_false.llvm), if_true.element_type)


def maximum(first: Value, second: Operand) -> Value:
    """Return the larger of `first` and `second` in each lane, and `first` if either is NaN."""
    return Value(BUILDER.get().select((first < second).llvm, *reversed(_coerce(first, second))))


def minimum(first: Value, second: Operand) -> Value:
    """Return the smaller of `first` and `second` in each lane."""
    return Value(BUILDER.get().select((first < second).llvm, *_coerce(first, second)))


def exp(value: Value) -> Value:
    """Return the exponential of the scalar `value`."""
    builder = BUILDER.get()
    return Value(builder.call(builder.module.declare_intrinsic("llvm.exp", [FLOAT]), [value.llvm]))


def _get_scalar_type(value: Value) -> ir.Type:
    return getattr(value.llvm.type, "element", value.llvm.type)


def _coerce(first: Value, second: Operand) -> list[ir.Value]:
    values = first, second if isinstance(second, Value) else Value(_get_scalar_type(first)(second))
    lane_counts = [getattr(value.llvm.type, "count", 0) for value in values]
    return [
        (value if count == max(lane_counts) else value.broadcast(max(lane_counts))).llvm
        for value, count in zip(values, lane_counts, strict=True)
    ]
