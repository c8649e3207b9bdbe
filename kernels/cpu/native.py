"""The Numba plumbing under the kernels: raw pointers, vectors and a way to define primitives."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from warmkv.kernels.cpu.target import LANES

F = TypeVar("F", bound=Callable[..., Any])

# These exist only in compiled code, where Numba checks their use.
Pointer: TypeAlias = Any  # `+` and `[]` count elements; in a kernel's arguments, a tensor
Vector: TypeAlias = Any  # LANES floats, in as many registers as that takes
Tile: TypeAlias = Any  # a tuple of vectors, or of vectors of 32-bit words

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
BITS = {"uint4": 4, "uint8": 8, "int8": 8, "int12": 12, "int16": 16, "int32": 32}
BITS |= {"bfloat16": 16, "float16": 16, "float32": 32}
BITS |= {"e2m1": 4, "e4m3": 8, "shifted8": 8}


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, storage: str) -> None:
        self.storage = storage
        super().__init__(f"{storage}*")


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("vector")


class WordsType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("words")


VECTOR, WORDS = VectorType(), WordsType()


def _represent(numba_type: type, llvm_type: ir.Type) -> None:
    def model(manager: Any, instance: Any) -> Any:
        return models.PrimitiveModel(manager, instance, llvm_type)

    register_model(numba_type)(model)


_represent(PointerType, I8.as_pointer())
_represent(VectorType, ir.VectorType(F32, LANES))
_represent(WordsType, ir.VectorType(I32, LANES))


class Address(NamedTuple):
    """A pointer as a primitive sees it."""

    value: ir.Value
    storage: str

    def to(self, builder: ir.IRBuilder, element: ir.Type) -> ir.Value:
        return builder.bitcast(self.value, element.as_pointer())

    def plus(self, builder: ir.IRBuilder, elements: ir.Value) -> "Address":
        bits = BITS[self.storage]
        if bits % 8:  # then `elements` is even
            elements, bits = builder.ashr(elements, I64(1)), 2 * bits
        offset = builder.mul(elements, I64(bits // 8))
        return Address(builder.gep(self.value, [offset]), self.storage)


def inline(function: F) -> F:
    """Compile a helper into its callers. Without fast-math, LLVM may not reorder a sum."""
    return cast(
        F,
        numba.njit(
            forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
        )(function),
    )


def primitive(
    returns: Any, *, operators: tuple[Callable[..., Any], ...] = (), on: type = types.Type
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *arguments)`, which writes LLVM IR, callable from compiled code.

    `returns` is the result's Numba type, or a function from the arguments' types to it. `emit`
    gets a pointer as an `Address`, a tile as a list, an integer as i64 and a float as float32.
    It also stands for `operators` whose first operand is of the type `on`.
    """

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def infer(template: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
            if not isinstance(arguments[0], on):
                return None
            result = returns if isinstance(returns, types.Type) else returns(*arguments)
            return signature(result, *arguments)

        def lower(context: Any, builder: ir.IRBuilder, call: Any, values: Any) -> Any:
            pairs = zip(call.args, values, strict=True)
            result = emit(builder, *(_operand(context, builder, *pair) for pair in pairs))
            if isinstance(result, list):
                return context.make_tuple(builder, call.return_type, result)
            return context.get_dummy_value() if call.return_type == types.none else result

        for key in (emit, *operators):
            members = {"key": key, "generic": infer, "prefer_literal": True}
            infer_global(key, types.Function(type(emit.__name__, (AbstractTemplate,), members)))
            lower_builtin(key, on, types.VarArg(types.Any))(lower)
        return emit

    return register


def _operand(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, PointerType):
        return Address(value, kind.storage)
    if isinstance(kind, types.UniTuple):
        return [builder.extract_value(value, row) for row in range(kind.count)]
    if isinstance(kind, types.IntegerLiteral):
        return I64(kind.literal_value)
    if isinstance(kind, types.Integer):
        return context.cast(builder, value, kind, types.int64)
    if isinstance(kind, types.Float):
        return context.cast(builder, value, kind, types.float32)
    return value


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments)


@primitive(lambda pointer, _: pointer, operators=(operator.add, operator.iadd), on=PointerType)
def _advance(builder: ir.IRBuilder, pointer: Address, elements: ir.Value) -> ir.Value:
    return pointer.plus(builder, elements).value


@primitive(
    lambda pointer, _: types.int64 if pointer.storage == "int32" else types.float32,
    operators=(operator.getitem,),
    on=PointerType,
)
def _read(builder: ir.IRBuilder, pointer: Address, index: ir.Value) -> ir.Value:
    element = {"int32": I32, "float32": F32}[pointer.storage]
    value = builder.load(pointer.plus(builder, index).to(builder, element))
    return builder.sext(value, I64) if element is I32 else value


@primitive(lambda _, like: like)
def as_pointer_like(builder: ir.IRBuilder, pointer: Address, like: Address) -> ir.Value:
    return pointer.value


def _cast_to(storage: str) -> Callable[..., Pointer]:
    def emit(builder: ir.IRBuilder, pointer: Address) -> ir.Value:
        return pointer.value

    return primitive(PointerType(storage))(emit)


as_float32, as_int16, as_int32 = map(_cast_to, ("float32", "int16", "int32"))


@primitive(lambda pointer, _: pointer)
def moved(builder: ir.IRBuilder, pointer: Address | ir.Value, elements: ir.Value) -> ir.Value:
    """`pointer + elements`, for one that may be None."""
    return pointer.plus(builder, elements).value if isinstance(pointer, Address) else None


@primitive(types.none)
def prefetch(builder: ir.IRBuilder, pointer: Address) -> None:
    """Start a line on its way into the caches. Any address is harmless."""
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer.value, I32(0), I32(3), I32(1))


@primitive(types.none)
def prefetch_far(builder: ir.IRBuilder, pointer: Address) -> None:
    """The same, but only as far as the second-level cache."""
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer.value, I32(0), I32(2), I32(1))
