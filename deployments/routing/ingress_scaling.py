"""How many ingresses the load needs. Ray Serve averages the signal, and applies delays and bounds.

The signal is CPU time, since a count of requests says little: a long prompt costs an ingress as
much as thousands of chunks do.
"""

import math
from collections.abc import Sequence

CORES = "cores"  # the signal's name
# An ingress has one event loop, and streams stutter well before that is always busy.
TARGET_CORES = 0.6
SHRINK_BELOW_CORES = 0.4  # the gap up to the target is what prevents flapping
MAX_CORES = 2 * TARGET_CORES  # so they at most double before the new ones run


class CpuMeter:
    def __init__(self) -> None:
        self._read_at, self._cpu_s = math.inf, 0.0

    def read(self, now: float, cpu_s: float) -> float:
        """The cores in use since the last reading. The first is 0."""
        elapsed_s, used_s = now - self._read_at, cpu_s - self._cpu_s
        self._read_at, self._cpu_s = now, cpu_s
        return used_s / elapsed_s if elapsed_s > 0 else 0.0


def desired_ingresses(cores: Sequence[float], *, target: int) -> int:
    """`cores` has an entry for each ingress that has reported; `target` also counts the others."""
    total = sum(min(it, MAX_CORES) for it in cores)
    if total > target * TARGET_CORES:
        return math.ceil(total / TARGET_CORES)
    if len(cores) >= target and total < (target - 1) * SHRINK_BELOW_CORES:
        return target - 1
    return target
