"""Lets a command line that was written for `vllm serve` start this server.

Each of vLLM's flags is translated, or has no effect and says so, or is refused with the reason.
"""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from warmkv.cli.vllm_spellings import is_model, notice
from warmkv.deployments.api.settings import API_KEYS_VARIABLE, PLAIN_KEYS_VARIABLE
from warmkv.engine.errors import StartupError
from warmkv.engine.paths import expanded

_AUTOMATIC = "the formats of tool calls and reasoning follow from the chat template"
_LOGS = "each request logs one line, without its text"
_TEXT_ONLY = "this server loads only a checkpoint's language model"
_SNAPSHOTS = "a recurrent state is always cached, at the places where reuse is likely"
_FULL_STATE = "a recurrent state is always float32"
_ONE_GPU = "a model runs on one GPU. For more GPUs, use --data-parallel-size or --max-replicas"

_NO_EFFECT_SWITCHES = {
    "trust-remote-code": "no checkpoint's code is ever run",
    "enable-auto-tool-choice": "tool calls are always parsed",
    "enable-reasoning": "reasoning is always parsed",
    "enable-chunked-prefill": "long prompts are always computed in chunks",
    "enable-prompt-tokens-details": "usage always has cached_tokens",
    "fully-sharded-loras": "a model runs on one GPU",
    "enforce-eager": "a GPU's decode steps are always CUDA graphs",
    "async-scheduling": "a GPU's steps always overlap",
    "disable-custom-all-reduce": "replicas share no computation",
    "language-model-only": _TEXT_ONLY,
    "disable-log-requests": _LOGS,
    "enable-log-requests": _LOGS,
    "disable-log-stats": _LOGS,
    "disable-uvicorn-access-log": _LOGS,
    "disable-fastapi-docs": "there are no such pages, only /openapi.json",
    "enable-request-id-headers": "every response has x-request-id",
}
_NO_EFFECT = {
    "tool-call-parser": _AUTOMATIC,
    "reasoning-parser": _AUTOMATIC,
    "chat-template-content-format": "a template always gets a message's content as text",
    "seed": "a request's own seed decides its answer",
    "swap-space": "a preempted request is recomputed. For KV beyond the pool, see --kv-store-dir",
    "scheduling-policy": "a request's priority always counts, within its tenant",
    "max-cpu-loras": "an adapter beyond --max-loras is read from its files again",
    "lora-dtype": "adapters have the precision of the model",
    "mamba-cache-mode": _SNAPSHOTS,
    "mamba-block-size": _SNAPSHOTS,
    "mamba-cache-dtype": _FULL_STATE,
    "mamba-ssm-cache-dtype": _FULL_STATE,
    "max-logprobs": "the limit is always 20",
    "guided-decoding-backend": "grammars are always llguidance's",
    "structured-outputs-config": "grammars are always llguidance's",
    "prefix-caching-hash-algo": "a hit is proved by its tokens, not by its hash",
    "distributed-executor-backend": "replicas are always Ray's",
    "compilation-config": "torch.compile is not used",
    "optimization-level": "torch.compile is not used",
    "limit-mm-per-prompt": _TEXT_ONLY,
    "uvicorn-log-level": _LOGS,
    "max-log-len": _LOGS,
    "collect-detailed-traces": "every trace has the same spans",
    "allowed-methods": "an allowed origin may use every method",
    "allowed-headers": "an allowed origin may send every header",
}
_ONLY = {  # the values that ask for what this server does, and why there are no others
    "tensor-parallel-size": (("1",), _ONE_GPU),
    "pipeline-parallel-size": (("1",), _ONE_GPU),
    "cpu-offload-gb": (("0",), "a model's weights must fit on its device"),
    "load-format": (("auto", "safetensors"), "only safetensors files are read"),
    "config-format": (("auto", "hf"), "only config.json is read"),
    "tokenizer-mode": (("auto", "hf"), "only tokenizer.json is read"),
    "generation-config": (("auto",), "defaults always come from generation_config.json"),
    "runner": (("auto", "generate"), "this server only generates"),
    "task": (("auto", "generate"), "this server only generates"),
}
_REFUSED = {
    "tokenizer": "the tokenizer is always the model's own",
    "hf-overrides": "copy the model's folder and edit its config.json",
    "rope-scaling": "copy the model's folder and add rope_scaling to its config.json",
    "override-generation-config": "copy the model's folder and edit its generation_config.json",
    "enable-expert-parallel": _ONE_GPU,
    "enable-sleep-mode": "use --min-replicas 0, which frees a GPU when it is idle",
    "kv-transfer-config": "replicas exchange KV by themselves. See also --kv-store-dir",
    "kv-cache-memory-bytes": "size the pool with --kv-cache-tokens or --gpu-memory-utilization",
    "no-enable-chunked-prefill": "long prompts are always computed in chunks",
    "ssl-keyfile": "put a proxy that speaks TLS in front",
    "ssl-certfile": "put a proxy that speaks TLS in front",
    "uds": "Ray's proxy listens on a TCP port",
}
_TRANSLATED = (
    "data-parallel-size",
    "api-server-count",
    "download-dir",
    "otlp-traces-endpoint",
    "speculative-config",
)
_FILE_NAME = re.compile(r"(?i).*(?:[/\\].*|\.(?:txt|keys?|env|cfg|conf|ini|csv|json|toml|ya?ml))")
# Random Base64 has slashes too, but hardly ever lacks one of these three kinds of character.
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*[\d+=])[A-Za-z\d+/]{16,}=*")
_PREFIX = "vllm_"  # of the parsed flags' attributes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vllm_model", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument(
        "--served-model-name",
        nargs="+",
        dest="model_names",
        metavar="NAME",
        help="The names by which clients ask for the model. Default: the value of --model.",
    )
    parser.add_argument(
        "--api-key", nargs="+", action="extend", metavar="KEY", help="Keys that clients must send."
    )

    def add(name: str, **options: Any) -> None:
        hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        parser.add_argument(f"--{name}", dest=_PREFIX + name, **hidden, **options)

    for name in _NO_EFFECT_SWITCHES:
        add(name, action=argparse.BooleanOptionalAction)
    for name in (*_NO_EFFECT, *_ONLY, *_TRANSLATED):
        add(name)
    add("hf-token", nargs="?")
    for name in _REFUSED:
        if not name.startswith("no-"):
            add(name, nargs="*")


def settings_from(arguments: argparse.Namespace, others: dict[str, Any]) -> dict[str, Any]:
    """Also sets the environment's variables for those flags that are not settings.

    `others` are the settings from the config and the other flags.
    """
    flags = vars(arguments).items()
    given = {name.removeprefix(_PREFIX): it for name, it in flags if name.startswith(_PREFIX)}
    if given.get("enable-chunked-prefill") is False:
        given["no-enable-chunked-prefill"] = True
    for name, value in given.items():
        if name in _REFUSED:
            raise StartupError(f"--{name} is not supported: {_REFUSED[name]}.")
        if name in _ONLY and value not in _ONLY[name][0]:
            raise StartupError(f"--{name} {value} is not supported: {_ONLY[name][1]}.")
    for name, reason in (_NO_EFFECT_SWITCHES | _NO_EFFECT).items():
        if name in given:
            notice(f"--{name} has no effect: {reason}.")

    keys, names, model = arguments.api_key or [], arguments.model_names or [], given["model"]
    if model is None and "model" not in arguments:
        model = _take_model([keys, names], is_configured="model" in others)
    settings = _keys(keys, "api_keys_file" in others)
    if model is not None:
        if getattr(arguments, "model", model) != model:
            raise StartupError("The model is given twice: by itself, and with --model.")
        settings["model"] = model
    if names:
        settings["served_model_name"] = names[0]
    if names[1:]:
        settings["model_aliases"] = names[1:]
    if "data-parallel-size" in given:
        settings["min_replicas"] = settings["max_replicas"] = _count(given, "data-parallel-size")
    if "api-server-count" in given:
        settings["ingress_replicas"] = _count(given, "api-server-count")
    if "speculative-config" in given:
        settings |= _speculation(given["speculative-config"])
    if "download-dir" in given:
        os.environ["HF_HUB_CACHE"] = str(expanded(given["download-dir"]).absolute())
    if "otlp-traces-endpoint" in given:
        os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = given["otlp-traces-endpoint"]
        os.environ.setdefault("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")  # as in vLLM
    if given.get("hf-token"):
        os.environ["HF_TOKEN"] = given["hf-token"]
    return settings


def _take_model(lists: list[list[str]], *, is_configured: bool) -> str | None:
    """argparse gives a flag of many values all the words that follow it, the model included."""
    suspects = [values for values in lists if len(values) > 1]
    holders = [values for values in suspects if is_model(values[-1])]
    if len(holders) == 1:
        return holders[0].pop()
    if holders or (suspects and not is_configured):
        raise StartupError(
            "--api-key and --served-model-name take all the words that follow them. "
            "Name the model first, or with --model."
        )
    return None


def _count(given: dict[str, Any], name: str) -> int:
    if not (given[name].isdecimal() and int(given[name])):
        raise StartupError(f"--{name} must be a whole number of at least 1.")
    return int(given[name])


def _keys(keys: list[str], has_keys_file: bool) -> dict[str, Any]:
    """Release 0.1.0 took --api-key for an abbreviation of --api-keys-file."""
    if len(keys) == 1 and os.path.exists(os.path.expanduser(keys[0])):  # noqa: PTH110, PTH111 - a key may be no valid path
        notice("--api-key names a file, which is read as --api-keys-file. Use that flag for it.")
        return {"api_keys_file": keys[0]}
    if any(map(_is_like_a_path, keys)):  # as a key, it would be easy to guess
        raise StartupError(
            "--api-key looks like a path, but there is no such file. "
            f"If it is a key, put it in {PLAIN_KEYS_VARIABLE}."
        )
    if any(key.split() != [key] for key in keys):
        raise StartupError("--api-key is empty, or has a space in it.")
    has_others = has_keys_file or {API_KEYS_VARIABLE, PLAIN_KEYS_VARIABLE} & os.environ.keys()
    if not (keys or has_others) and (keys := os.environ.get("VLLM_API_KEY", "").split()):
        notice("Clients must send the key in VLLM_API_KEY.")
    if keys:
        os.environ[PLAIN_KEYS_VARIABLE] = " ".join(keys)
    return {}


def _is_like_a_path(key: str) -> bool:
    if _BASE64.fullmatch(key):
        return "/" in key.strip("/") and os.path.isdir(Path(key).parent)  # noqa: PTH112
    return bool(_FILE_NAME.fullmatch(key))


def _speculation(text: str) -> dict[str, Any]:
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError):
        raise StartupError("--speculative-config must be a JSON object.") from None
    method = config.get("method") or ("draft_model" if config.get("model") else "")
    if method not in ("ngram", "suffix", "draft_model"):
        raise StartupError(
            f"--speculative-config with the method {method!r} is not supported: drafts come from "
            "the text so far, or from --draft-model."
        )
    notice("--speculative-config turns speculation on. The length of drafts adapts by itself.")
    draft = {"draft_model": config.get("model")} if method == "draft_model" else {}
    return {"enable_speculation": True, **draft}
