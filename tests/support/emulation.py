"""Integer dot products in plain LLVM operations, for CPUs that lack the instructions.

As a pytest plugin (`-p tests.support.emulation`), this also makes the kernels believe in the
features that EMULATED_FEATURES lists, and so take that CPU's tile and layouts.
"""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from llvmlite import ir
from xxhash import xxh3_64_hexdigest

I32 = ir.IntType(32)


def plain_dot(builder, storage, sums, columns, row):
    """`vpdpwssd` and `vpdpbusd` in one register. The first is also `pmaddwd` and an addition."""
    bits, lanes = int(storage[3:]), sums.type.count
    terms = 32 // bits
    short, wide = (ir.VectorType(ir.IntType(it), terms * lanes) for it in (bits, 32))
    extend_columns = builder.zext if bits == 8 else builder.sext
    products = builder.mul(
        extend_columns(builder.bitcast(columns, short), wide),
        builder.sext(builder.bitcast(row, short), wide),
    )
    for term in range(terms):
        picks = ir.VectorType(I32, lanes)(list(range(term, terms * lanes, terms)))
        sums = builder.add(sums, builder.shuffle_vector(products, products, picks))
    return sums


@contextmanager
def int8_dot_products():
    """Let `w8a8` take 8-bit arithmetic on any CPU that has the 16-bit kind."""
    from warmkv.kernels.cpu.integer import dot

    real = dot._emit_dot

    def emit(builder, storage, *operands):
        is_missing = storage == "int8" and not dot.HAS_VNNI
        return (plain_dot if is_missing else real)(builder, storage, *operands)

    with (
        mock.patch.object(dot, "_emit_dot", emit),
        mock.patch("warmkv.kernels.cpu.arithmetic.HAS_VNNI", True),
    ):
        yield


def pytest_configure():
    from numba.core.registry import cpu_target

    codegen = cpu_target.target_context.codegen()
    triple, _, features = codegen.magic_tuple()
    name = f"emulated-{xxh3_64_hexdigest(Path(__file__).read_bytes())}"  # keys the disk cache
    pretended = triple, name, f"{features},{os.environ['EMULATED_FEATURES']}"
    with mock.patch.object(codegen, "magic_tuple", return_value=pretended):
        from warmkv.kernels.cpu import target
    from warmkv.kernels.cpu.integer import dot

    assert name == target.CPU_NAME, "the kernels were imported too early"
    dot._emit_dot = plain_dot
