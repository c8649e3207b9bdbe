"""Rewrites vLLM's spellings of flags, and its values for them, before argparse sees them."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-O": "--compilation-config",
    "-q": "--quantization",
}
_FROM_CHECKPOINT = (
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "fp8",
    "compressed-tensors",
    "mxfp4",
)
_LENGTHS = ("--max-model-len", "--max-num-batched-tokens")
_FACTORS = {"k": 1000, "m": 1000**2, "K": 1024, "M": 1024**2}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)


def respell(arguments: list[str]) -> list[str]:
    respelled: list[str] = []
    for word in _plain_words(arguments):
        flag = respelled[-1] if respelled else ""
        if flag in _VALUES or flag in _LENGTHS:
            respelled[-1:] = _VALUES.get(flag, _length)(flag, word)
        else:
            respelled.append(word)
    return respelled


def is_model(word: str) -> bool:
    """Whether it is a folder, or has the shape of a name on the hub."""
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", word)) or os.path.isdir(os.path.expanduser(word))  # noqa: PTH111, PTH112 - it may be no valid path


def notice(message: str) -> None:
    print(f"warmkv: {message}", file=sys.stderr)


def _plain_words(arguments: list[str]) -> Iterator[str]:
    """With long names and dashes. `--flag.a.b 1` becomes `--flag {"a": {"b": 1}}`."""
    words, tables = iter(arguments), dict[str, dict[str, Any]]()
    for word in words:
        if not (parts := _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word))):
            yield word
            continue
        name, keys, value = parts.groups()
        name = name.replace("_", "-") if name.startswith("--") else _SHORT.get(name, name)
        if keys:  # argparse keeps a flag's last value, which has all the keys
            table = tables.setdefault(name, {})
            _put(table, keys.split(".")[1:], next(words, "") if value is None else value)
            value = json.dumps(table)
        if value is None:
            yield name
        else:
            yield from [name, value] if name in (*_VALUES, *_LENGTHS) else [f"{name}={value}"]


def _put(table: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        table = table[key]
    table[keys[-1]] = text
    with suppress(ValueError):
        table[keys[-1]] = json.loads(text)


def _length(flag: str, value: str) -> list[str]:
    if value in ("-1", "auto"):
        return []
    if scaled := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmKM])", value):
        value = str(int(float(scaled[1]) * _FACTORS[scaled[2]]))
    return [flag, value]


def _dtype(flag: str, value: str) -> list[str]:
    if value in ("float", "float32"):
        notice("--dtype float32 applies on a CPU only. A GPU computes in 16 bits.")
        return ["--compute-dtype", "float32"]
    return [flag, "float16" if value == "half" else value]


def _kv_cache_dtype(flag: str, value: str) -> list[str]:
    if value.startswith("fp8"):
        notice(f"{flag} {value} is taken as int8, with a scale for each token and head.")
        return [flag, "int8"]
    return [flag, "auto" if value == "bfloat16" else value]


def _quantization(flag: str, value: str) -> list[str]:
    if value in _FROM_CHECKPOINT:
        notice(f"{flag} {value} has no effect: a checkpoint's format is read from its config.")
        return []
    return [flag, value]


def _attention_backend(flag: str, value: str) -> list[str]:
    if value.startswith("TRITON_ATTN"):
        return [flag, "triton"]
    if value.isupper():  # vLLM brings its own flash-attn, so FLASH_ATTN must not demand the extra
        notice(f"{flag} {value} is taken as auto: flash-attn where it can be used, else Triton.")
        return [flag, "auto"]
    return [flag, value]


def _hf_token(flag: str, value: str) -> list[str]:
    """Without a token, it asks for the saved login, which is used anyway."""
    return [value] if value.startswith("-") or is_model(value) else [flag, value]


_VALUES: dict[str, Callable[[str, str], list[str]]] = {
    "--attention-backend": _attention_backend,
    "--dtype": _dtype,
    "--hf-token": _hf_token,
    "--kv-cache-dtype": _kv_cache_dtype,
    "--quantization": _quantization,
}
