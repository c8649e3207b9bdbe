"""Keeps the abbreviations that release 0.1.0 accepted. Every later flag matches only in full.

argparse takes any unique prefix of a flag, so with its own matching a new flag would turn
a working command into an ambiguous one. These lists never change.
"""

_ENGINE = """
    attention-backend block-size chat-template device dtype enable-prefix-caching exact
    kv-cache-dtype kv-cache-fraction kv-cache-tokens max-model-len max-num-batched-tokens
    max-num-seqs model no-enable-prefix-caching no-exact quantization revision served-model-name
    threads
"""
_SERVE = """
    api-keys-file downscale-delay-s host ingress-replicas max-queued-requests max-replicas
    min-replicas port queue-timeout-s target-ttft-s transfer-gb-per-s transfer-max-gb
    upscale-delay-s
"""
_BENCH = """
    chart compare label model output output-tokens repeats system-tokens timeout turn-tokens turns
    users workload
"""
_SIMULATE = """
    block-size chart decode-context-ns decode-token-us downscale-delay-s hand-off-max-s jitter-s
    json kv-bytes-per-token kv-cache-tokens look-back-s max-num-batched-tokens max-num-seqs
    max-replicas measure-from-s measure-until-s min-replicas no-transfers policy
    prefill-halving-tokens prefill-tokens-per-s pull-max-s replicas report-delay-s report-period-s
    resize-at-s resize-to routers seed speed startup-s step-ms target-ttft-s transfer-gb-per-s
    transfer-latency-s transfer-max-gb transfers upscale-delay-s warmup-share
"""
_NAMES = {
    "serve": _ENGINE + _SERVE,
    "status": "watch",
    "batch": _ENGINE + "output",
    "bench": _BENCH,
    "simulate": _SIMULATE,
}
ABBREVIABLE = {
    command: [f"--{name}" for name in ["help", *names.split()]] for command, names in _NAMES.items()
}


def spell_out(command: str, arguments: list[str]) -> list[str]:
    flags = ABBREVIABLE.get(command, [])

    def in_full(argument: str) -> str:
        name, equals, value = argument.partition("=")
        matches = [flag for flag in flags if flag.startswith(name)]
        is_own_flag = name == "--api-key"  # which keeps its released meaning for a file
        return matches[0] + equals + value if len(matches) == 1 and not is_own_flag else argument

    end = arguments.index("--") if "--" in arguments else len(arguments)  # no flag follows that
    return [*map(in_full, arguments[:end]), *arguments[end:]]
