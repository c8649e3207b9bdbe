"""Synthetic traces in Mooncake's format."""

import json
import random
from itertools import count

from warmkv.deployments.simulator.trace import TracedRequest

BLOCK = 512


def chat_rows(chats, *, turns=4, seconds=120, think_s=15, seed=0):
    """Chats that share their first block, and grow by a few blocks with each turn."""
    draw, ids, rows = random.Random(seed), count(1), []
    for _ in range(chats):
        at_s, history = draw.uniform(0, seconds), [0]
        for _ in range(turns):
            history = history + [next(ids) for _ in range(draw.randint(1, 5))]
            rows.append(
                {
                    "timestamp": round(at_s * 1000),
                    "input_length": len(history) * BLOCK + draw.randint(1, BLOCK - 1),
                    "output_length": draw.randint(1, 60),
                    "hash_ids": [*history, next(ids)],
                }
            )
            at_s += draw.uniform(0.5, 1.5) * think_s
    return sorted(rows, key=lambda row: row["timestamp"])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def steady_trace(per_s, seconds, *, blocks=8, hot_blocks=0, hot_share=0.0, output=20):
    """Requests at random times, of which `hot_share` start with the same `hot_blocks`."""
    draw, ids = random.Random(0), count(hot_blocks + 1)
    trace = []
    for at_s in sorted(draw.uniform(0, seconds) for _ in range(round(per_s * seconds))):
        prefix = range(1, hot_blocks + 1) if draw.random() < hot_share else []
        own = [next(ids) for _ in range(blocks - len(prefix))]
        trace.append(TracedRequest(at_s, blocks * BLOCK - 100, output, [*prefix, *own]))
    return trace
