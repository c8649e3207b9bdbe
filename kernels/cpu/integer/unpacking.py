"""Turns a stored quad into its four vectors, in registers. `layout` describes the formats."""

from llvmlite import ir
from numba import types

from warmkv.kernels.cpu.integer.dot import emit_dots, emit_load_words
from warmkv.kernels.cpu.integer.layout import CHUNK, QUAD
from warmkv.kernels.cpu.native import F32, I8, I16, I32, I64, Address, call_llvm, primitive
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.cpu.tile import Rows


def _words_on(builder: ir.IRBuilder, pointer: Address, words: int) -> Address:
    return Address(builder.gep(pointer.value, [I64(4 * words)]), pointer.storage)


def _halves_of_rank(builder: ir.IRBuilder, ranks: ir.Value) -> ir.Value:
    """Byte by byte: 12 more than twice the e2m1 number that has this place among the fifteen.

    Those are 0, 4, 6, 8, 9, ... 15, 16, 18, 20, 24.
    """
    small = ir.VectorType(I8, 4 * LANES)
    rank = builder.bitcast(ranks, small)

    def apply(name: str, operand: int) -> ir.Value:
        return call_llvm(builder, f"llvm.{name}.v{small.count}i8", small, rank, small(operand))

    outer = builder.add(apply("umin", 1), apply("usub.sat", 13))
    inner = builder.add(apply("umin", 3), apply("usub.sat", 11))
    return builder.add(builder.add(rank, inner), builder.add(outer, outer))


def _emit_quad(builder: ir.IRBuilder, quad: Address, activations: str) -> list[ir.Value]:
    words, shorts = ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES)

    def stored(count: int) -> list[ir.Value]:
        places = (_words_on(builder, quad, i * LANES) for i in range(count))
        return [builder.bitcast(emit_load_words(builder, place), shorts) for place in places]

    def field(vector: ir.Value, at: int, bits: int) -> ir.Value:
        return builder.and_(builder.lshr(vector, shorts(at)), shorts(2**bits - 1))

    if activations == "int8":
        vectors = stored(QUAD)
    elif quad.storage == "uint4":
        vectors = [field(it, at, 4) for it in stored(1) for at in (0, 4, 8, 12)]
    elif quad.storage == "uint8":
        vectors = [field(it, at, 8) for it in stored(2) for at in (0, 8)]
    elif quad.storage == "shifted8":
        placed = [(it, at) for it in stored(2) for at in (0, 8)]
        mantissas = (builder.ashr(builder.shl(it, shorts(8 - at)), shorts(11)) for it, at in placed)
        shifts = (field(it, at, 3) for it, at in placed)
        vectors = list(map(builder.shl, mantissas, shifts))
    elif quad.storage == "e2m1":
        ranks = [
            builder.and_(builder.lshr(*stored(1), shorts(at)), shorts(0x0F0F)) for at in (0, 4)
        ]
        both = [builder.bitcast(_halves_of_rank(builder, it), shorts) for it in ranks]
        vectors = [builder.sub(field(it, at, 8), shorts(12)) for at in (0, 8) for it in both]
    else:
        a, b, c = stored(3)
        high = builder.ashr(builder.shl(a, shorts(12)), shorts(4))
        low = builder.or_(builder.shl(field(b, 0, 4), shorts(4)), field(c, 0, 4))
        vectors = [*(builder.ashr(it, shorts(4)) for it in (a, b, c)), builder.or_(high, low)]
    return [builder.bitcast(vector, words) for vector in vectors]


@primitive(lambda tile, *_: tile)
def add_quad(builder: ir.IRBuilder, tile: Rows, x: Address, quad: Address) -> Rows:
    """Add the dot products of a quad with each row of `x`, whose rows are CHUNK apart."""
    for word, columns in enumerate(_emit_quad(builder, quad, x.storage)):
        tile = emit_dots(builder, tile, _words_on(builder, x, word), I64(CHUNK), columns)
    return tile


@primitive(types.none)
def unpack_quad(builder: ir.IRBuilder, out: Address, quad: Address, activations: Address) -> None:
    """Store a quad's four vectors in full. Its weights become as wide as `activations`."""
    for index, vector in enumerate(_emit_quad(builder, quad, activations.storage)):
        place = _words_on(builder, out, index * LANES)
        builder.store(vector, place.to(builder, vector.type), align=1)


@primitive(types.float32)
def code_at(builder: ir.IRBuilder, pointer: Address) -> ir.Value:
    """One unpacked weight. In 8 bits it is unsigned."""
    if pointer.storage == "int8":
        return builder.uitofp(builder.load(pointer.to(builder, I8)), F32)
    return builder.sitofp(builder.load(pointer.to(builder, I16)), F32)
