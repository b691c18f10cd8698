"""A small vector language over LLVM IR, in which the kernels are written.

A kernel is a Python function that runs once, at compile time. Arithmetic on a `Value` emits an
instruction, `code.range` and `code.when` emit control flow, and Python's own loops unroll.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from llvmlite import ir

from intarsia_runtime.kernels.targets import Target

LANES = 16  # LLVM splits a vector into several registers where these are narrower

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
ADDRESS, VOID = ir.PointerType(), ir.VoidType()

Operand: TypeAlias = "Value | int | float"
P = TypeVar("P", bound="Pointer")


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.code.match(self, other)
        instruction = getattr(self.code.builder, on_floats if self.element == F32 else on_ints)
        return Value(self.code, instruction(left.raw, right.raw))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.code.match(self, other)
        compare = self.code.builder.fcmp_ordered if self.element == F32 else self.code.builder.icmp_signed
        return Value(self.code, compare(symbol, left.raw, right.raw))

    return apply


class Value:
    """A scalar or a vector. Scalars and Python numbers broadcast."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of numbers that are not negative
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known at compile time; use code.when")

    def to(self, element: Any) -> "Value":
        """Convert each lane."""
        if isinstance(self.element, ir.IntType) and isinstance(element, ir.IntType):
            name = "sext" if element.width > self.element.width else "trunc"
        else:
            name = {F32: "fptrunc", F16: "fpext"}.get(self.element, "sitofp")
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return Value(self.code, getattr(self.code.builder, name)(self.raw, kind))

    def bits_as(self, element: Any, lanes: int = LANES) -> "Value":
        kind = ir.VectorType(element, lanes) if lanes else element
        return Value(self.code, self.code.builder.bitcast(self.raw, kind))

    def splat(self, lanes: int = LANES) -> "Value":
        single = ir.Constant(ir.VectorType(self.element, 1), ir.Undefined)
        return Value(self.code, self.code.builder.insert_element(single, self.raw, I32(0))).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """The given lanes of this vector, counting on into `second`."""
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        other = self if second is None else second
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, order))

    def lane(self, index: int) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(index)))

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        first, second = self.code.match(if_true, if_false)
        return Value(self.code, self.code.builder.select(self.raw, first.raw, second.raw))

    def at_least(self, floor: Operand) -> "Value":
        """NaN stays NaN, here and in `at_most`."""
        return (self < floor).choose(floor, self)

    def at_most(self, ceiling: Operand) -> "Value":
        return (self > ceiling).choose(ceiling, self)

    def pinned(self) -> "Value":
        """This value, which must fit an x86 vector register, as one that LLVM cannot see through or move."""
        kind = ir.FunctionType(self.raw.type, [self.raw.type])
        return Value(self.code, self.code.builder.asm(kind, "", "=x,0", [self.raw], side_effect=True))

    def math(self, name: str, *others: Operand) -> "Value":
        """An LLVM intrinsic on floats, such as sqrt or fma."""
        suffix = f"v{self.lanes}f32" if self.lanes else "f32"
        operands = [self.code.match(self, other)[1] for other in others]
        return self.code.call(f"llvm.{name}.{suffix}", self.raw.type, self, *operands)


class Int(Value):
    """Marks a kernel's argument as a 64-bit integer."""


class Float(Value):
    """Marks a kernel's argument as a float."""


class Pointer:
    """An address of elements. Scalar integers load as 64 bits, and stores convert to the element."""

    element: ClassVar[Any]

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw

    def __add__(self, count: Operand) -> Self:
        offset = self.code.value(count).raw
        return type(self)(self.code, self.code.builder.gep(self.raw, [offset], source_etype=self.element))

    def cast(self, kind: type[P]) -> P:
        return kind(self.code, self.raw)

    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, I64))

    def is_given(self) -> Value:
        return self.address().differs(0)

    def __getitem__(self, index: Operand) -> Value:
        value = Value(self.code, self.code.builder.load((self + index).raw, typ=self.element, align=1))
        return value.to(I64) if self.element == I32 else value

    def vector(self, index: Operand = 0, lanes: int = LANES) -> Value:
        kind = ir.VectorType(self.element, lanes)
        return Value(self.code, self.code.builder.load((self + index).raw, typ=kind, align=1))

    def __setitem__(self, index: Operand, value: Value) -> None:
        stored = value if value.element == self.element else value.to(self.element)
        self.code.builder.store(stored.raw, (self + index).raw, align=1)

    def prefetch(self) -> None:
        """Start reading this line into the cache. Any address is safe."""
        read, nearest, data = (Value(self.code, I32(flag)) for flag in (0, 3, 1))
        self.code.call("llvm.prefetch.p0", VOID, self, read, nearest, data)


class Bytes(Pointer):
    element = I8


class Shorts(Pointer):
    element = I16


class Ints(Pointer):
    element = I32


class Words(Pointer):
    element = I64


class Halves(Pointer):
    element = F16


class Floats(Pointer):
    element = F32


class Variable:
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = self._code.entry.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._slot)


class Code:
    """The body of one function of 64-bit integers, which returns nothing."""

    def __init__(self, module: Any, target: Target, name: str, num_arguments: int) -> None:
        self.target = target
        self.function = ir.Function(module, ir.FunctionType(VOID, [I64] * num_arguments), name)
        self.function.attributes.add("nounwind")
        self.arguments = [Value(self, argument) for argument in self.function.args]
        self.entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.entry.position_before(self.entry.branch(self.builder.block))

    def finish(self) -> None:
        self.builder.ret_void()

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        return Value(self, F32(operand) if isinstance(operand, float) else I64(int(operand)))

    def constants(self, element: Any, numbers: Sequence[float]) -> Value:
        return Value(self, ir.Constant(ir.VectorType(element, len(numbers)), list(numbers)))

    def match(self, left: Operand, right: Operand) -> tuple[Value, Value]:
        """Both operands with one type."""
        if not isinstance(right, Value):
            left = self.value(left)
            right = Value(self, left.element(float(right) if left.element == F32 else int(right)))
        if not isinstance(left, Value):
            right, left = self.match(right, left)
        if left.lanes != right.lanes:
            return (left, right.splat(left.lanes)) if left.lanes else (left.splat(right.lanes), right)
        return left, right

    def pointer(self, kind: type[P], address: Value) -> P:
        return kind(self, self.builder.inttoptr(address.raw, ADDRESS))

    def stack(self, kind: type[P], count: int) -> P:
        slot = self.entry.alloca(kind.element, count)
        slot.align, slot.type = 64, ADDRESS
        return kind(self, slot)

    def call(self, name: str, result: Any, *arguments: Value | Pointer) -> Value:
        """Call an LLVM intrinsic."""
        module, raw = self.function.module, [argument.raw for argument in arguments]
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [argument.type for argument in raw]), name)
        return Value(self, self.builder.call(module.globals[name], raw))

    def call_address(self, address: Value, *arguments: Value | Pointer) -> None:
        raw = [argument.raw for argument in arguments]
        signature = ir.FunctionType(VOID, [argument.type for argument in raw])
        self.builder.call(self.builder.inttoptr(address.raw, signature.as_pointer()), raw)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index = Variable(self.value(start))
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def specialise(self, count: Value, most: int) -> Iterator[int]:
        """Emit the loop's body once for each `count` from 1 to `most`, so that it can unroll."""
        for known in range(most, 0, -1):
            with self.when(count.equals(known)):
                yield known
