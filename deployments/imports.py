"""Imports transformers in the server's processes that need its configs or tokenizers alone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.settings import EngineSettings
from warmkv.gc_pause import collector_paused


@contextmanager
def without_torch() -> Iterator[None]:
    """transformers imports much of torch whenever it finds it, which takes seconds.

    It looks only once. So after this, it can load no model in this process.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    loaded = sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        with collector_paused():
            yield
    finally:
        if loaded is None:
            del sys.modules["torch"]


def read_spec_without_torch(settings: EngineSettings) -> ModelSpec:
    with without_torch():
        from warmkv.engine.models.config import read_spec

    return read_spec(settings)
