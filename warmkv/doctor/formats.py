"""A weight format for each kind of checkpoint, and shapes with every option that a kernel has."""

import torch

from warmkv.kernels.checks import Shapes
from warmkv.kernels.dimensions import Heads, Recurrence
from warmkv.kernels.weights import WeightFormat

FORMATS = {
    "dense": WeightFormat(16, 0, None, True, dense_dtype=torch.bfloat16),
    "8-bit": WeightFormat(8, 128, torch.float16, False),
    "w8a8": WeightFormat(8, 128, torch.float16, False, allows_int8_inputs=True),
    "4-bit": WeightFormat(4, 128, torch.float16, False),
    "4-bit bfloat16": WeightFormat(4, 128, torch.bfloat16, False),
    "4-bit reordered": WeightFormat(4, 32, torch.float16, False, is_reordered=True),
    "FP8": WeightFormat(8, 128, torch.float32, False, encoding="e4m3"),
    "MXFP4": WeightFormat(4, 32, torch.bfloat16, True, encoding="e2m1"),
}
# Those in which checkpoints have their experts, and those in which they have other layers.
EXPERTS = ("dense", "8-bit", "4-bit", "FP8", "MXFP4")
LAYERS = tuple(name for name in FORMATS if name != "MXFP4")

PLAIN = Shapes(1024, Heads(8, 2, 128), 16)
LARGE_HEADS = Shapes(1024, Heads(4, 2, 256), 16)
WITH_OPTIONS = Shapes(
    *(1024, Heads(6, 2, 64), 16),
    windowed=True,
    qk_norm=True,
    rotated=48,
    soft_caps=True,
    sinks=True,
    branch_norms=True,
)
RECURRENCES = {
    "Gated DeltaNet": Recurrence("delta", 2, 4, 128, 128, 4),
    "Mamba-2": Recurrence("mamba2", 1, 4, 128, 64, 4),
}
GEMMA_4 = Shapes(
    *(1024, Heads(8, 2, 512), 16),
    qk_norm=True,
    branch_norms=True,
    value_norm=True,
    shares_kv=True,
    scales=True,
)
