"""Writing an x86 kernel in Python, and compiling it for this processor with LLVM.

A kernel's function runs once, on `Value`s that write LLVM's assembly as they are combined. So a
plain Python loop is unrolled, and one over `Code.range` stays a loop. Nothing checks an index.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A vector's float32 values, and how many vectors the processor holds.
LANES, REGISTERS = (16, 32) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (8, 16)

Number = int | float
Argument = Tensor | Number | Sequence[int]


def is_x86() -> bool:
    """Whether this CPU is x86 with AVX2, as kernels and oneDNN's packed weights need."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def readable(x: Tensor) -> Tensor:
    """Return a tensor in a dtype that `Array.floats` reads. Only AVX-512 can mask 16 bits."""
    return x if x.dtype == torch.bfloat16 and LANES == 16 else x.float()


def _operator(integer: str, real: str = "") -> Callable[["Value", "Value | Number"], "Value"]:
    def apply(self: "Value", other: "Value | Number") -> "Value":
        name = real if self.kind == "float" else integer
        kind = "i1" if "cmp" in name else self.kind
        return self.code.value(kind, self.lanes, f"{name} {self}, {self.like(other).name}")

    return apply


@dataclass(frozen=True)
class Value:
    """A number, or a vector of them. Division is unsigned, and a comparison with NaN is false."""

    code: "Code"
    kind: str  # LLVM's name for one number's type
    lanes: int  # 0 for a number
    name: str

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __floordiv__ = _operator("mul", "fmul"), _operator("udiv")
    __mod__, __and__, __or__ = _operator("urem"), _operator("and"), _operator("or")
    __truediv__ = _operator("", "fdiv")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sgt", "fcmp ogt")
    __le__, __ge__ = _operator("icmp sle", "fcmp ole"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp one")

    def __str__(self) -> str:
        return f"{_type(self.kind, self.lanes)} {self.name}"

    def like(self, other: "Value | Number") -> "Value":
        """Return a constant or a number in this value's type and lanes."""
        if not isinstance(other, Value):
            return self.code.constant(other, self.kind, self.lanes)
        return other.repeated() if self.lanes and not other.lanes else other

    def repeated(self) -> "Value":
        """Return a vector that has this number in each lane."""
        emit, empty = self.code.value, f"{_type(self.kind, LANES)} poison"
        first = emit(self.kind, LANES, f"insertelement {empty}, {self}, i32 0")
        order = f"<{LANES} x i32> zeroinitializer"
        return emit(self.kind, LANES, f"shufflevector {first}, {empty}, {order}")

    def cast(self, how: str, kind: str) -> "Value":
        return self.code.value(kind, self.lanes, f"{how} {self} to {_type(kind, self.lanes)}")

    def where(self, holds: "Value", other: "Value | Number") -> "Value":
        """Return this value where a condition holds, and else the other."""
        return self.code.value(self.kind, self.lanes, f"select {holds}, {self}, {self.like(other)}")

    def apply(self, function: str, *others: "Value | Number") -> "Value":
        """Call one of LLVM's functions, such as `smin`, whose operands all have one type."""
        return self.code.call(self.kind, self.lanes, function, self, *map(self.like, others))

    def times_plus(self, factor: "Value | Number", addend: "Value | Number") -> "Value":
        return self.apply("fmuladd", factor, addend)

    def rectified(self, slope: "Value") -> "Value":
        """Apply a ReLU with a slope below 0. NaN stays NaN."""
        return (self * slope).where(self.like(slope).differs(0), 0).where(self < 0, self)

    def ceil_div(self, divisor: "Value | int") -> "Value":
        return (self + divisor - 1) // divisor

    def is_within(self, stop: "Value") -> "Value":
        return (self >= 0) & (self < stop)

    def bits(self) -> "Value":
        """Return a vector of conditions as the bits of one number."""
        packed = self.code.value(f"i{self.lanes}", 0, f"bitcast {self} to i{self.lanes}")
        return packed.cast("zext", "i64")


@dataclass(frozen=True)
class Array:
    """Numbers in memory. Adding to it moves its start."""

    start: Value
    kind: str

    def __add__(self, index: Value | int) -> "Array":
        code = self.start.code
        index = index if isinstance(index, Value) else code.constant(index)
        text = f"getelementptr {self.kind}, {self.start}, {index}"
        return Array(code.value("ptr", 0, text), self.kind)

    def number(self) -> Value:
        return self.start.code.value(self.kind, 0, f"load {self.kind}, {self.start}")

    def vector(self, mask: Value | None = None) -> Value:
        """Read a vector. Lanes outside the mask are 0, and their memory is not touched."""
        code = self.start.code
        zero = code.constant(0, self.kind, LANES)
        if mask:
            return code.call(self.kind, LANES, "masked.load", self.start, "i32 1", mask, zero)
        text = f"load {_type(self.kind, LANES)}, {self.start}, align 1"
        return code.value(self.kind, LANES, text)

    def prefetch(self) -> None:
        """Start to load this place into the cache. It need not exist."""
        code = self.start.code
        code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        code.lines.append(f"call void @llvm.prefetch.p0({self.start}, i32 0, i32 2, i32 1)")

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask:
            value.code.call("void", 0, "masked.store", value, self.start, "i32 1", mask)
        else:
            value.code.lines.append(f"store {value}, {self.start}, align 1")

    def floats(self, mask: Value) -> Value:
        """Read a vector of float32, from that or from bfloat16, whose kind is i16."""
        if self.kind == "float":
            return self.vector(mask)
        return (self.vector(mask).cast("zext", "i32") << 16).cast("bitcast", "float")

    def store_floats(self, value: Value, mask: Value) -> None:
        if self.kind == "i16":  # to the nearest, or the even one
            bits = value.cast("bitcast", "i32")
            value = ((bits + (bits >> 16 & 1) + 2**15 - 1) >> 16).cast("trunc", "i16")
        self.store(value, mask)


class Variable:
    """A value that a loop changes."""

    def __init__(self, first: Value) -> None:
        self._first, self._place = first, first.code.new_name()
        first.code.lines.insert(0, f"{self._place} = alloca {_type(first.kind, first.lanes)}")
        self.set(first)

    def get(self) -> Value:
        kind, lanes = self._first.kind, self._first.lanes
        return self._first.code.value(kind, lanes, f"load {_type(kind, lanes)}, ptr {self._place}")

    def set(self, value: Value) -> None:
        value.code.lines.append(f"store {value}, ptr {self._place}")


class Code:
    """The text of one kernel, which all of torch's threads run."""

    def __init__(self) -> None:
        self.lines, self.declarations = list[str](), set[str]()
        self.arguments = list[tuple[str, int]]()
        self._numbers = itertools.count()
        self.thread = self._count(0)

    def new_name(self) -> str:
        return f"%v{next(self._numbers)}"

    def value(self, kind: str, lanes: int, text: str) -> Value:
        name = self.new_name()
        self.lines.append(text if kind == "void" else f"{name} = {text}")
        return Value(self, kind, lanes, name)

    def constant(self, number: Number, kind: str = "i64", lanes: int = 0) -> Value:
        text = str(number)
        if kind == "float":
            text = "0x" + struct.pack(">d", ctypes.c_float(number).value).hex()
        return Value(self, kind, lanes, f"splat ({kind} {text})" if lanes else text)

    def call(self, kind: str, lanes: int, function: str, *operands: Value | str) -> Value:
        """Call one of LLVM's functions, in its form for the first operand that is no address."""
        first = next(v for v in operands if isinstance(v, Value) and v.kind != "ptr")
        form = f"v{first.lanes}" * bool(first.lanes) + first.kind.replace("float", "f32")
        name = f"{_type(kind, lanes)} @llvm.{function}.{form}" + ".p0" * ("masked" in function)
        types = (_type(v.kind, v.lanes) if isinstance(v, Value) else v.split()[0] for v in operands)
        self.declarations.add(f"declare {name}({', '.join(types)})")
        return self.value(kind, lanes, f"call {name}({', '.join(map(str, operands))})")

    def integers(self, name: str, count: int) -> list[Value]:
        """Return an argument that is a sequence."""
        first = len(self.arguments) + 2  # after the counts of threads and of units
        self.arguments += [(name, n) for n in range(count)]
        return [self._argument(first + n).number() for n in range(count)]

    def integer(self, name: str) -> Value:
        return self.integers(name, 1)[0]

    def real(self, name: str) -> Value:
        """Return an argument that is a `float`, in 32 bits."""
        return self.integer(name).cast("bitcast", "double").cast("fptrunc", "float")

    def array(self, name: str, kind: str = "float") -> Array:
        return Array(self.integer(name).cast("inttoptr", "ptr"), kind)

    def first_lanes(self, count: Value) -> Value:
        """Return a mask of the first `count` lanes: of none if that is negative."""
        numbers = ", ".join(f"i32 {n}" for n in range(LANES))
        return Value(self, "i32", LANES, f"<{numbers}>") < count.cast("trunc", "i32")

    def _while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Make the body of a `for` over this a loop."""
        head = self.new_name()
        self.lines += [f"br label {head}", f"{head[1:]}:"]
        for _ in self.if_(condition(), then=head):
            yield

    def if_(self, condition: Value, then: str | None = None) -> Iterator[None]:
        """Make the body of a `for` over this conditional."""
        body, end = self.new_name(), self.new_name()
        self.lines += [f"br {condition}, label {body}, label {end}", f"{body[1:]}:"]
        yield
        self.lines += [f"br label {then or end}", f"{end[1:]}:"]

    def range(self, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        """Make the body of a `for` over this a loop from 0."""
        index = Variable(self.constant(0))
        for _ in self._while(lambda: index.get() < stop):
            yield index.get()
            index.set(index.get() + step)

    def vectors(self, stop: Value, step: Value | int = LANES) -> Iterator[tuple[Value, Value]]:
        """Like `range`, with a mask of the lanes before `stop`. Only the last one costs time."""
        whole = (stop + step - LANES).apply("smax", 0) // step * step
        for at in self.range(whole, step):
            yield at, self.constant(1, "i1", LANES)
        for _ in self.if_(whole < stop):
            yield whole, self.first_lanes(stop - whole)

    def set_bits(self, word: Value) -> Iterator[Value]:
        """Like `range`, for the places of the bits that are 1."""
        bits = Variable(word)
        for _ in self._while(lambda: bits.get().differs(0)):
            yield self.call("i64", 0, "cttz", bits.get(), "i1 true")
            bits.set(bits.get() & bits.get() - 1)

    def shared_range(self, stop: Value) -> Iterator[Value]:
        """Like `range`, but each number goes to the first thread that is free."""
        unit = Variable(self._count(1))
        for _ in self._while(lambda: unit.get() < stop):
            yield unit.get()
            unit.set(self._count(1))

    def _argument(self, index: int) -> Array:
        return Array(Value(self, "ptr", 0, "%arguments"), "i64") + index

    def _count(self, index: int) -> Value:
        return self.value("i64", 0, f"atomicrmw add {self._argument(index).start}, i64 1 monotonic")


def _type(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


@functools.cache
def compiled(write: Callable[..., None], *settings: object) -> "_Kernel":
    """Return the kernel that `write(code, *settings)` writes. It takes its arguments by name."""
    write(code := Code(), *settings)
    return _Kernel(code)


class _Kernel:
    def __init__(self, code: Code) -> None:
        from llvmlite import binding as llvm  # only a CPU's worker needs it

        self._arguments = code.arguments
        width = f'"min-legal-vector-width"="{32 * LANES}"'
        head = f"define void @kernel(ptr %arguments) alignstack(64) {width} {{"
        text = "\n".join([*sorted(code.declarations), head, *code.lines, "ret void }"])
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(text)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # variables become registers
        passes.add_instruction_combine_pass()  # full masks go
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        address = self._engine.get_function_address("kernel")
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)

    def __call__(self, **arguments: Argument) -> None:
        numbers = [0, 0, *(_as_integers(arguments[name])[n] for name, n in self._arguments)]
        packed = (ctypes.c_int64 * len(numbers))(*numbers)
        if parallel := _openmp():
            parallel(self._function, packed, torch.get_num_threads(), 0)
        else:
            self._function(packed)


def _as_integers(value: Argument) -> Sequence[int]:
    if isinstance(value, Tensor):
        return [value.data_ptr()]
    if isinstance(value, float):
        return struct.unpack("q", struct.pack("d", value))
    return [value] if isinstance(value, int) else value


@functools.cache
def _openmp() -> Any:
    """Return the function that runs another on torch's own threads, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
