"""The device's copy of each sequence's distinct tokens."""

import random
from array import array
from types import SimpleNamespace

import numpy as np
import torch

from warmkv.engine.worker.history import History
from warmkv.engine.worker.seen_tokens import SeenTokens
from warmkv.kernels.reference import ReferenceKernels


class Device:
    kernels = ReferenceKernels()
    uploaded = 0

    def upload(self, values):
        self.uploaded += values.size
        return torch.from_numpy(np.ascontiguousarray(values))


def history_of(prompt):
    tokens = array("i", prompt)
    return History(SimpleNamespace(tokens=tokens, request=SimpleNamespace(prompt=prompt))), tokens


def test_sequences_that_take_turns_in_too_few_rows_each_find_their_own_tokens():
    rng, seen = random.Random(0), SeenTokens(Device(), rows=3, most_distinct=50)
    sequences = [history_of(rng.choices(range(50), k=1 + 4 * n)) for n in range(5)]
    for _ in range(200):
        sequences[rng.randrange(5)] = history_of(rng.choices(range(50), k=9))
        step = rng.choices(sequences, k=3)  # a draft's rows have the same sequence
        for history, tokens in step:
            tokens.append(rng.randrange(50))
            history.catch_up()
        rows = seen.of([history for history, _ in step]).tolist()
        assert [set(row) for row in rows] == [set(tokens) for _, tokens in step]


def test_a_step_sends_only_what_is_new():
    seen = SeenTokens(device := Device(), rows=2, most_distinct=5000)
    history, tokens = history_of(list(range(4000)))
    seen.of([history])
    tokens.append(4500)
    history.catch_up()
    device.uploaded = 0
    assert seen.of([history])[0, -1] == 4500
    assert device.uploaded < 10
