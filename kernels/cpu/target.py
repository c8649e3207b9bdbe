"""The tile's shape, from the vector unit that Numba compiles for. NUMBA_CPU_NAME can change it."""

import platform

from numba.core.registry import cpu_target

_, CPU_NAME, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(name[1:] for name in _FEATURE_LIST.split(",") if name.startswith("+"))

_IS_ARM = platform.machine() in ("aarch64", "arm64")
HAS_FMA = _IS_ARM or "fma" in FEATURES
HAS_FLOAT16 = _IS_ARM or "f16c" in FEATURES
# Whether integer dot products are as wide as the float32 tile, and so twice as fast or more.
HAS_INTEGER_DOT = ("avx512bw" if "avx512f" in FEATURES else "avx2") in FEATURES
HAS_VNNI = HAS_INTEGER_DOT and ("avx512vnni" if "avx512f" in FEATURES else "avxvnni") in FEATURES

# A tile is some rows of one vector each. The tallest fills three quarters of the registers with
# sums, and leaves the rest for a vector of weights and a broadcast input. The lower ones keep a
# few rows from paying for many.
TILE_HEIGHTS: tuple[int, ...]
if "avx512f" in FEATURES:  # 32 registers of 16 floats
    LANES, TILE_HEIGHTS = 32, (12, 8, 4, 1)
elif "avx" in FEATURES or _IS_ARM:  # 16 registers of 8 floats, or 32 of 4
    LANES, TILE_HEIGHTS = 16, (6, 4, 2, 1)
else:  # 16 registers of 4 floats
    LANES, TILE_HEIGHTS = 16, (2, 1)

_UNITS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX"}
VECTOR_UNIT = next((_UNITS[it] for it in _UNITS if it in FEATURES), "NEON" if _IS_ARM else "SSE2")

HALF = LANES // 2
TILE_ROWS = TILE_HEIGHTS[0]
