"""How a caller of `LLM` chooses adapters."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from warmkv.engine.adapters.catalog import AdapterCatalog
from warmkv.engine.errors import RequestError
from warmkv.engine.scheduler.request import Adapter


@dataclass(frozen=True)
class LoRARequest:
    """An adapter that the settings need not name. The fields are vLLM's."""

    lora_name: str
    lora_int_id: int  # has no effect, since an adapter is known by its content
    lora_path: str | os.PathLike[str]  # a folder, or a Hugging Face name


Lora = LoRARequest | str | None  # a name from the settings; None for the base model
Loras = Lora | Sequence[Lora]


def choose_adapters(catalog: AdapterCatalog, loras: Loras, prompts: int) -> list[Adapter | None]:
    """One for each prompt. All of a call's prompts get the same version of an adapter."""

    @cache
    def choose(lora: Lora) -> Adapter | None:
        if lora is None:
            return None
        if isinstance(lora, LoRARequest):
            return catalog.at(lora.lora_name, os.fspath(lora.lora_path))
        if adapter := catalog.find(lora):
            return adapter
        raise RequestError(f"Neither lora_modules nor lora_dir has {lora!r}.", "lora_request")

    if isinstance(loras, str) or not isinstance(loras, Sequence):
        return [choose(loras)] * prompts
    if len(loras) != prompts:
        raise RequestError(f"There are {len(loras)} lora_request for {prompts} prompts.")
    return list(map(choose, loras))
