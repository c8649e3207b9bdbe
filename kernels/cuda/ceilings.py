"""What a GPU can do at best, measured in a fraction of a second."""

import time
from collections.abc import Callable

import torch

REPEATS = 10


def copy_rate(device: torch.device, size_bytes: int = 2**30) -> float:
    """Bytes a second, counting those read and those written."""
    source, target = torch.zeros(2, size_bytes, dtype=torch.uint8, device=device)
    return 2 * size_bytes / _best_seconds(lambda: target.copy_(source))


def matmul_rate(device: torch.device, side: int = 4096) -> float:
    """Operations a second in bfloat16. The numbers are random, since zeros draw less power."""
    left, right, out = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    return 2 * side**3 / _best_seconds(lambda: torch.mm(left, right.T, out=out))


def _best_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds) / REPEATS
