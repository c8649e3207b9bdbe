"""Finds out whether this process has a flash-attn that we can use. It needs no GPU."""

import importlib
import re
from types import ModuleType
from typing import NamedTuple

# As in pyproject.toml. Later sources wait for the host in the paged decode call.
SUPPORTED = "2.8 to 2.8.3"
_SUPPORTED_VERSION = re.compile(r"2\.8\.[0-3](?!\d)")
_FUNCTIONS = ("flash_attn_varlen_func", "flash_attn_with_kvcache")


class Fault(NamedTuple):
    reason: str  # it follows "flash-attn" in a sentence
    is_certain: bool = True  # or else nobody could be asked


NOT_INSTALLED = Fault("is not installed")


def find_fault() -> Fault | None:
    try:
        library = importlib.import_module("flash_attn")
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "flash_attn":
            return NOT_INSTALLED
        return Fault(f"cannot be imported ({type(error).__name__}: {error})")
    return _fault_in(library)


def _fault_in(library: ModuleType) -> Fault | None:
    version = getattr(library, "__version__", None)
    if version is None:  # flash-attn-4 adds a subpackage, and so makes the bare name importable
        return Fault(f"is not release {SUPPORTED}: another, such as flash-attn-4, has its name")
    if not _SUPPORTED_VERSION.match(str(version)):
        return Fault(f"is release {version}, not {SUPPORTED}")
    if missing := [name for name in _FUNCTIONS if not hasattr(library, name)]:
        return Fault(f"has no {missing[0]}")
    return None
