import gc
import os
import shutil
from itertools import count

import pytest
from hypothesis.internal.conjecture import providers

# Triton reads this when it is first imported, which torch or transformers may do in any test.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")
# Tests run side by side, and torch's threads would spin while they wait for each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compilers make millions of objects that stay, and each full collection would walk them all.
gc.set_threshold(100_000, 20, 20)
# Hypothesis mixes in literals of the modules imported so far, which depend on the tests' order.
providers._get_local_constants = providers.Constants


@pytest.fixture(autouse=True)
def _same_tokens_in_any_order(monkeypatch):
    """Tokens decide block hashes, and those the false positives of a cache summary."""
    monkeypatch.setattr("tests.support.stand_in._firsts", count())
