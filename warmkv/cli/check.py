"""`warmkv check`: whether a model loads and what it needs, without downloading its weights."""

import argparse
import json
from typing import Any

from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.engine.settings import EngineSettings

# On each device: the bits of a dense weight, and whether KV has scales.
_DEVICES = {"cpu": (12.25, True), "gpu": (16, False)}
_SETTINGS = ("revision", "chat_template", "quantization", "kv_cache_dtype", "max_model_len")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face model name, or a folder.")
    parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    add_setting_flags(parser, EngineSettings, only=_SETTINGS)


def run(arguments: argparse.Namespace) -> None:
    found = _inspect(EngineSettings.parse(given_settings(arguments, EngineSettings)))
    if arguments.json:
        print(json.dumps(found, indent=2))
        return
    total, active, length = found["parameters"], found["active_parameters"], found["context"]
    print(f"{found['model']} is supported, by its config and its tokenizer.")
    print(
        f"Parameters: {total / 1e9:.2f} billion"
        + f", {active / 1e9:.2f} of them active" * (active < total)
    )
    print(f"Weights:    {found['weights']}")
    print(f"Context:    {length:,} tokens")
    print(f"Tool calls: {found['tool_format'] or 'described in the system prompt'}")
    print(f"Reasoning:  {found['reasoning_format'] or 'not in its chat template'}")
    if state := found["state_bytes"]:
        print(f"State:      {state / 1e6:.1f} MB for each running request, and for each snapshot")
    for device in _DEVICES:
        weights, token = found[device]["weight_bytes"], found[device]["kv_bytes_per_token"]
        context = found[device]["context_bytes"]
        print(
            f"On a {device.upper()}:   {weights / 1e9:.2f} GB of weights, and {token / 1e3:.1f} KB "
            f"of cache a token: {context / 1e9:.2f} GB for one whole context"
        )


def _inspect(settings: EngineSettings) -> dict[str, Any]:
    # Imported late, so that --help is answered at once.
    from warmkv.engine.defaults import resolve
    from warmkv.engine.frontend.chat_template import ChatTemplate
    from warmkv.engine.frontend.tokenizer import Tokenizer
    from warmkv.engine.models import sizes
    from warmkv.engine.models.config import read_spec

    spec = read_spec(settings)
    resolve(settings, spec, "cpu")  # which refuses sizes that the kernels do not take
    template, packing = ChatTemplate(Tokenizer(spec), settings), spec.packing
    parameters, state = sizes.count_parameters(spec), sizes.state_bytes(spec)
    length = settings.max_model_len or spec.context_limit
    return {
        "model": settings.model,
        "parameters": parameters.total,
        "active_parameters": parameters.active,
        "weights": f"{packing.layout}, {packing.bits} bits" if packing else spec.dtype,
        "context": length,
        "state_bytes": state,
        "tool_format": template.tool_format.name if template.has_own_calls else None,
        "reasoning_format": template.thoughts.name if template.may_think else None,
    } | {
        device: {
            "weight_bytes": sizes.weight_bytes(spec, settings, dense_bits=dense_bits),
            "kv_bytes_per_token": sizes.kv_bytes_per_token(spec, settings, has_scales=has_scales),
            "context_bytes": state + sizes.kv_bytes(spec, settings, length, has_scales=has_scales),
        }
        for device, (dense_bits, has_scales) in _DEVICES.items()
    }
