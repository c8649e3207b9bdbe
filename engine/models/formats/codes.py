"""What the formats share: groups of inputs, and codes packed into int32 words."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from warmkv.engine.models.options import unsupported

GROUP_STEP = 32  # the kernels' groups are multiples of this


def read_group_size(option: str, value: Any) -> int | None:
    if value == -1:
        return None
    if type(value) is not int or value < 1 or value % GROUP_STEP:
        raise unsupported(option, value, f"a multiple of {GROUP_STEP}, or -1 for whole rows")
    return value


def groups_of(inputs: int, group_size: int | None) -> tuple[int, int]:
    """How many groups a row has, and their size."""
    size = group_size or -(-inputs // GROUP_STEP) * GROUP_STEP
    return -(-inputs // size), size


def unpack_words(words: Tensor, dim: int, bits: int, slots: Iterable[int]) -> Tensor:
    """Spread each word's codes along `dim`, in the order of `slots`. Slot 0 is the lowest bits."""
    codes = [((words >> bits * slot) & (2**bits - 1)).to(torch.uint8) for slot in slots]
    return torch.stack(codes, dim + 1).flatten(dim, dim + 1)
