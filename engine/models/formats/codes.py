"""What the formats share: groups of inputs, and codes packed into int32 words."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from warmkv.engine.errors import StartupError
from warmkv.engine.models.options import unsupported
from warmkv.kernels.weights import Quantized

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


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Spread the codes of each row's words, or bytes, from the lowest bits on."""
    packed = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return packed
    wide = packed.short()
    return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def unpack_columns(words: Tensor, bits: int, slots: Sequence[int] | None = None) -> Tensor:
    """From `[rows, words]` to `[codes, rows]`. A word's code `i` is in its `slots[i]`."""
    per_word, (rows, width) = 32 // bits, words.shape
    by_slot = words.T.flatten().contiguous().view(torch.uint8).view(width, rows, 4).mT.contiguous()
    codes = torch.empty(width, per_word, rows, dtype=torch.uint8)
    for place, slot in enumerate(slots or range(per_word)):
        byte, shift = divmod(slot * bits, 8)
        torch.bitwise_and(by_slot[:, byte] >> shift, 2**bits - 1, out=codes[:, place])
    return codes.flatten(0, 1)


def in_groups(weight: Quantized, groups: Tensor, name: str) -> Quantized:
    """Bring together the inputs of each group, where `groups` says which that is for each."""
    groups, order = groups.sort(stable=True)
    if not torch.equal(groups, torch.arange(len(groups), dtype=groups.dtype) // weight.group_size):
        raise StartupError(f"Tensor {name!r} does not give groups of {weight.group_size} inputs.")
    if torch.equal(order, torch.arange(len(order))):
        return weight
    codes = weight.codes.gather(1, order.expand(weight.shape))
    return replace(weight, codes=codes, input_order=order.int())
