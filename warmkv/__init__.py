"""WarmKV: an LLM inference server whose prefix cache never leaks, stalls or changes an answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warmkv.engine.frontend.llm import LLM
    from warmkv.engine.frontend.lora_request import LoRARequest
    from warmkv.engine.frontend.outputs import CompletionOutput, Logprob, RequestOutput
    from warmkv.engine.scheduler.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

# Imported at first use: every command and Ray process imports this package, and few need torch.
_MODULES = {
    "LLM": "warmkv.engine.frontend.llm",
    "CompletionOutput": "warmkv.engine.frontend.outputs",
    "LoRARequest": "warmkv.engine.frontend.lora_request",
    "Logprob": "warmkv.engine.frontend.outputs",
    "RequestOutput": "warmkv.engine.frontend.outputs",
    "SamplingParams": "warmkv.engine.scheduler.sampling_params",
    "StructuredOutputsParams": "warmkv.engine.scheduler.sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'warmkv' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
