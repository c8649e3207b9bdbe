"""How the integer tile's weights lie in memory.

A panel is LANES outputs side by side, one word each. The tile takes a *quad* at a time: four such
vectors, which is 8 inputs for 16-bit activations and 16 for 8-bit ones. For the former, a quad is
stored in fewer vectors, and each 16 bits of those hold parts of several:

| Bits | Vectors | Each 16 bits |
|---|---|---|
| 12 | 3 | A weight, above a third of the fourth vector's |
| 8 | 2 | Two weights |
| 4 | 1 | Four weights |

`small_floats` says what the 8 or 4 bits of a float weight become.

Even and odd quads form the two streams.
"""

from typing import NamedTuple

from torch import Tensor

CHUNK = 128  # inputs that are unpacked at a time, and the largest group
LEAST_GROUP = 32
QUAD = 4  # vectors


class Panels(NamedTuple):
    """Outputs are padded to whole panels, and inputs to a multiple of LEAST_GROUP."""

    values: Tensor  # [STREAMS, panels, ...]
    scales: Tensor  # [1, panels, groups, LANES]; a weight is (value - zero) * scale
    zeros: Tensor | None
    input_scales: Tensor | None  # [depth] float32; the weights of each input are times these too
    bias: Tensor  # [panels * LANES] float32
    scale_shift: int  # a scale serves 1 << scale_shift inputs
    activations: Tensor  # empty, and of the type to which they are rounded
    group_size: int  # of activations
