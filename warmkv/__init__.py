"""WarmKV: an LLM inference server whose prefix cache never leaks, stalls or changes an answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warmkv.engine.core.sampling_params import SamplingParams
    from warmkv.engine.llm import LLM
    from warmkv.engine.text.outputs import CompletionOutput, Logprob, RequestOutput

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams"]

# Imported at first use: every command and Ray process imports this package, and few need torch.
_MODULES = {
    "LLM": "warmkv.engine.llm",
    "CompletionOutput": "warmkv.engine.text.outputs",
    "Logprob": "warmkv.engine.text.outputs",
    "RequestOutput": "warmkv.engine.text.outputs",
    "SamplingParams": "warmkv.engine.core.sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'warmkv' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
