"""How many blocks a hybrid model's windows and snapshots take, and where snapshots pay."""

from collections.abc import Iterable
from dataclasses import dataclass

LEAST_GAIN_TOKENS = 32  # a snapshot this close to the one before is not worth its room and its step
LEAST_INTERVAL_TOKENS = 2048
INTERVAL_SNAPSHOTS = 2  # the KV between two regular snapshots is at least this many times as large
LOOKAHEAD_TOKENS = 512
LONG_GAINS = 8  # a shared prefix that gains this many times the least is worth a second snapshot


@dataclass(frozen=True, kw_only=True)
class HybridLayout:
    """All in blocks. Boundary `n` is the place after a sequence's first `n` blocks."""

    window_tables: int = 0  # each takes one more block for every block of tokens in the window
    window: int = 0  # how far back from a boundary the next query reads
    state: int = 0  # for a copy of the recurrent state
    lookahead: int = 1  # of the window tables, leased ahead of a prompt's computed tokens
    least_gain: int = 1
    interval: int = 2**31

    @classmethod
    def of(
        cls, block_size: int, *, window_tables: int, window_tokens: int, state_blocks: int
    ) -> "HybridLayout":
        window = max(-(-(window_tokens - 1) // block_size), 1) if window_tables else 0
        snapshot = window * window_tables + state_blocks
        interval = max(LEAST_INTERVAL_TOKENS // block_size, INTERVAL_SNAPSHOTS * snapshot)
        return cls(
            window_tables=window_tables,
            window=window,
            state=state_blocks,
            lookahead=-(-LOOKAHEAD_TOKENS // block_size),
            least_gain=-(-LEAST_GAIN_TOKENS // block_size),
            interval=1 << (interval - 1).bit_length(),
        )

    def window_start(self, boundary: int) -> int:
        return max(boundary - self.window, 0)

    def snapshot_blocks(self, boundary: int) -> int:
        return min(boundary, self.window) * self.window_tables + self.state

    def sequence_blocks(self, blocks: int) -> int:
        """All that a sequence of so many blocks of tokens needs in order to advance."""
        return blocks + self.window_blocks(blocks)

    def window_blocks(self, blocks: int) -> int:
        """The window tables' share of that."""
        return min(blocks, self.window + self.lookahead) * self.window_tables

    def longest_sequence(self, pool_blocks: int) -> int:
        """The inverse of `sequence_blocks`."""
        past_window = pool_blocks - (self.window + self.lookahead) * self.window_tables
        return max(past_window, pool_blocks // (1 + self.window_tables))

    def snapshot_points(
        self, start: int, stop: int, likely: Iterable[int], parting: int = 0
    ) -> list[int]:
        """The boundaries for snapshots of a sequence that computes from `start` past `stop`.

        Others are `likely` to go on from some, and from that where it is `parting` from earlier
        prompts. Of two that are close, the first serves both.
        """
        regular = range(start - start % self.interval + self.interval, stop, self.interval)
        points = [start]
        for point in sorted({*likely, *regular, parting, stop}):
            if points[-1] + self.least_gain <= point <= stop:
                points.append(point)
        # Two prompts may share a few tokens more than the rest will, such as "What is".
        if parting in points and start + LONG_GAINS * self.least_gain <= parting < stop:
            points = sorted({*points, parting - 1})
        return points[1:]
