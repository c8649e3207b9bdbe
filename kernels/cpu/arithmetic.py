"""The kinds of arithmetic, and which of them this CPU does fastest."""

from enum import Enum

from warmkv.kernels.cpu.target import HAS_FMA, HAS_INTEGER_DOT, HAS_VNNI, LANES, VECTOR_UNIT


class Arithmetic(Enum):
    """What matrix multiplications round their activations to."""

    FLOAT32 = "float32"
    INT16 = "int16"  # and dense weights to 12 bits
    INT8 = "int8"  # where a matrix allows it; elsewhere as INT16

    @property
    def identity(self) -> str:
        """Equal wherever the kernels give the same bits, as VNNI and `pmaddwd` do."""
        return f"{self.value}, {LANES} lanes, {'with' if HAS_FMA else 'no'} FMA"

    @property
    def instructions(self) -> str:
        """For people."""
        if self is Arithmetic.FLOAT32:
            return VECTOR_UNIT
        return f"{VECTOR_UNIT} {'VNNI' if HAS_VNNI else 'pmaddwd'}"


def fastest(*, allows_int8: bool = False) -> Arithmetic:
    """Without VNNI, 8-bit dot products take as many instructions as 16-bit ones."""
    if not HAS_INTEGER_DOT:
        return Arithmetic.FLOAT32
    return Arithmetic.INT8 if allows_int8 and HAS_VNNI else Arithmetic.INT16
