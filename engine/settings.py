"""Settings, defined once for flags, YAML and Python."""

import contextlib
import difflib
import json
import types
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypeVar, Union, get_args, get_origin

from warmkv.engine.errors import StartupError

T = TypeVar("T")

MAX_BLOCK_SIZE = 1024
MAX_THREADS = 256
MAX_ADAPTER_NAME_CHARS = 256
Texts = tuple[str, ...]  # given as a list, as a JSON list, or with commas in between
Table = dict[str, Any]  # given as a mapping, or as JSON
Tables = list[Table]
_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Texts: "a list of texts",
    Table: "a JSON object",
    Tables: "a list",
}


def setting(
    default: T, description: str, *, at_least: float | None = None, at_most: float | None = None
) -> T:
    """Declare a field of a `Settings` class."""
    metadata = {"description": description, "at_least": at_least, "at_most": at_most}
    return field(default=default, metadata=metadata)


def required_type(annotation: Any) -> Any:
    """The type of a setting when it is given: `int` for `int | None`."""
    is_optional = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation)[0] if is_optional else annotation


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks the type and range of every field that a subclass declares with `setting`."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        names = [declared.name for declared in fields(cls)]
        for name in values:
            if name not in names:
                close = difflib.get_close_matches(str(name), names, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(names)}."
                raise StartupError(f"Unknown setting {name!r}. {hint}")
        return cls(**values)

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if value is None and declared.default is None:
                continue
            if (kind := required_type(declared.type)) in (Texts, Table, Tables):
                object.__setattr__(self, declared.name, value := _collection(value, kind))
            if expected := _unmet_rule(value, kind, declared.metadata):
                raise StartupError(f"Setting {declared.name!r} must be {expected}, not {value!r}.")


def _collection(given: Any, kind: Any) -> Any:
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            given = json.loads(given)
    elif isinstance(given, str) and kind == Texts:
        given = [part.strip() for part in given.split(",") if part.strip()]
    is_texts = isinstance(given, list) and all(isinstance(it, str) for it in given)
    return tuple(given) if is_texts and kind == Texts else given


def _unmet_rule(value: Any, kind: Any, bounds: Mapping[str, Any]) -> str | None:
    if get_origin(kind) is Literal:
        return None if value in get_args(kind) else f"one of {', '.join(get_args(kind))}"
    if type(value) is not (get_origin(kind) or kind) and (type(value), kind) != (int, float):
        return _TYPE_NAMES[kind]
    if bounds["at_least"] is not None and not value >= bounds["at_least"]:
        return f"at least {bounds['at_least']}"
    if bounds["at_most"] is not None and not value <= bounds["at_most"]:
        return f"at most {bounds['at_most']}"
    return None


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    """What one engine needs, whether it runs offline or in a replica."""

    model: str = setting(
        "HuggingFaceTB/SmolLM2-360M-Instruct", "A Hugging Face model name, or a folder."
    )
    revision: str | None = setting(None, "The model's branch, tag or commit. Default: main.")
    chat_template: str | None = setting(
        None, "A Jinja chat template, or the path of one, in place of the model's."
    )
    default_chat_template_kwargs: Table | None = setting(  # noqa: RUF009 - a field
        None, "Variables for the chat template, which a request's chat_template_kwargs override."
    )
    control_tokens_in_messages: bool = setting(
        False, "Read text such as <|im_start|> in user and tool messages as the control token."
    )
    quantization: Literal["int8", "w8a8"] | None = setting(
        None,
        "Round the weights to 8 bits as they load. w8a8 rounds activations too, where the CPU "
        "gains from it.",
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "Where the model runs. auto takes a GPU when there is one."
    )
    threads: int | None = setting(
        None,
        "Kernel threads on a CPU. Default: the available cores.",
        at_least=1,
        at_most=MAX_THREADS,
    )
    compute_dtype: Literal["auto", "int16", "float32"] = setting(
        "auto", "The arithmetic on a CPU. auto takes the fastest that the CPU has."
    )
    dtype: Literal["auto", "bfloat16", "float16"] = setting(
        "auto",
        "Precision of weights and activations on a GPU. auto follows the checkpoint, unless its "
        "family overflows in float16.",
    )
    attention_backend: Literal["auto", "triton", "flash-attn"] = setting(
        "auto", "Attention on a GPU. auto takes flash-attn when every GPU node has it."
    )
    exact: bool = setting(
        False, "Make a GPU's answers independent of cache and batch. A CPU's always are."
    )
    max_model_len: int | None = setting(
        None,
        "Most tokens in a prompt and its answer. Default: the model's limit or the KV pool, "
        "whichever is smaller.",
        at_least=2,
    )
    kv_cache_tokens: int | None = setting(
        None, "Size of the KV pool in tokens. Default: from kv_cache_fraction.", at_least=2
    )
    kv_cache_fraction: float | None = setting(
        None,
        "Size of the KV pool as a share of the memory that the model leaves free. "
        "Default: 0.25 on a CPU, 0.9 on a GPU.",
        at_least=0.001,
        at_most=1,
    )
    gpu_memory_utilization: float | None = setting(
        None,
        "On a GPU, the share of its memory that may be in use once the KV pool is made. It "
        "replaces kv_cache_fraction there.",
        at_least=0.001,
        at_most=1,
    )
    kv_cache_dtype: Literal["auto", "float16", "float32", "int8"] = setting(
        "auto",
        "Precision of the KV pool. auto is dtype on a GPU. On a CPU it is 16-bit integers, or "
        "float16 under float32 arithmetic. int8 nearly doubles the pool.",
    )
    block_size: int | None = setting(
        None,
        "Tokens in a KV block, a power of two. Default: 16, or 256 with flash-attn.",
        at_least=1,
        at_most=MAX_BLOCK_SIZE,
    )
    enable_prefix_caching: bool = setting(True, "Keep finished blocks for later requests.")
    eviction: Literal["learned", "lru"] = setting(
        "learned",
        "Which cached block goes first: the one that the traffic shows to be worth least, or the "
        "least recently used.",
    )
    kv_store_dir: str | None = setting(
        None,
        "A folder in which to keep KV beyond the pool and across restarts. It then holds what "
        "users wrote. Default: none.",
    )
    kv_store_gb: float | None = setting(
        None,
        "Most that the folder holds, for all replicas that share it. Default: 16.",
        at_least=1e-6,
        at_most=1e6,
    )
    kv_store_gb_per_day: float = setting(
        2000.0, "Most that is written to the folder in a day.", at_least=0, at_most=1e9
    )
    enable_speculation: bool | None = setting(
        None,
        "Verify guessed tokens in the same step. Default: on with a draft_model, and wherever "
        "answers are exact.",
    )
    draft_model: str | None = setting(
        None, "A small model with the same vocabulary, which guesses the next tokens."
    )
    enable_lora: bool = setting(
        False, "Make room for LoRA adapters. lora_modules and lora_dir turn it on."
    )
    lora_modules: Table | None = setting(  # noqa: RUF009 - a field
        None, "Adapters by name. Each is a folder, or a Hugging Face name."
    )
    lora_dir: str | None = setting(
        None, "A folder of adapters, each under its own folder's name. It may change at any time."
    )
    max_loras: int = setting(
        8, "Most adapters in a replica's memory, and so in one step.", at_least=1, at_most=1024
    )
    max_lora_rank: int = setting(
        64, "The greatest rank of an adapter's module.", at_least=1, at_most=512
    )
    max_num_seqs: int | None = setting(
        None, "Most requests in one step. Default: 64 on a CPU, 256 on a GPU.", at_least=1
    )
    max_num_batched_tokens: int | None = setting(
        None,
        "Most tokens in one step. Default: 384 on a CPU; on a GPU 512 to 8192, by its speed.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size and self.block_size.bit_count() != 1:
            raise StartupError(
                f"Setting 'block_size' must be a power of two, not {self.block_size}."
            )
        if self.kv_cache_tokens and self.kv_cache_fraction:
            raise StartupError("Set 'kv_cache_tokens' or 'kv_cache_fraction', not both.")
        if self.kv_cache_tokens and self.gpu_memory_utilization:
            raise StartupError("Set 'kv_cache_tokens' or 'gpu_memory_utilization', not both.")
        if self.kv_store_dir is not None and not _is_path(self.kv_store_dir):
            raise StartupError(f"Setting 'kv_store_dir' must be a path, not {self.kv_store_dir!r}.")
        if self.kv_store_gb and not self.kv_store_dir:
            raise StartupError("Setting 'kv_store_gb' needs a folder: set 'kv_store_dir'.")
        if self.kv_store_dir and not self.enable_prefix_caching:
            raise StartupError("Setting 'kv_store_dir' needs 'enable_prefix_caching'.")
        if self.lora_dir is not None and not _is_path(self.lora_dir):
            raise StartupError(f"Setting 'lora_dir' must be a path, not {self.lora_dir!r}.")
        for name, source in (self.lora_modules or {}).items():
            if not (isinstance(name, str) and is_adapter_name(name) and _is_path(source)):
                raise StartupError(
                    f"Setting 'lora_modules' must map names to folders, not {name!r} to {source!r}."
                )

    @property
    def has_adapters(self) -> bool:
        return bool(self.enable_lora or self.lora_modules or self.lora_dir)


def is_adapter_name(name: str) -> bool:
    return 0 < len(name) <= MAX_ADAPTER_NAME_CHARS and name.isprintable()


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value
