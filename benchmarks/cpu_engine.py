"""Times the engine in this process, with no Ray and no HTTP.

Usage: python benchmarks/cpu_engine.py {single,batch,prefill,chat,context}... [--model NAME ...]
"""

import argparse
import random
import time

from warmkv import LLM, SamplingParams
from warmkv.bench.workloads import TOKEN_IDS, WORKLOADS
from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.engine.settings import EngineSettings

CONTEXTS = (100, 1000, 2000, 4000, 8000)
TIMED_TOKENS = 48


def seconds(llm: LLM, prompts: list[list[int]], output_tokens: int) -> float:
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=output_tokens)
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


def time_workload(llm: LLM, name: str) -> None:
    """As in `warmkv bench`, except that all users take each turn together."""
    workload = WORKLOADS[name]
    turns = zip(*workload.conversations(), strict=True)
    batches = ([body["prompt"] for body in turn] for turn in turns)
    total = sum(seconds(llm, prompts, workload.output_tokens) for prompts in batches)
    print(f"{name}: {total:.2f} s")


def time_contexts(llm: LLM) -> None:
    tokens = random.choices(TOKEN_IDS, k=max(CONTEXTS))
    for context in CONTEXTS:
        prompts = [tokens[:context]]
        seconds(llm, prompts, 1)  # caches the prompt
        decoding = seconds(llm, prompts, 1 + TIMED_TOKENS) - seconds(llm, prompts, 1)
        print(f"context {context:5}: {1000 * decoding / TIMED_TOKENS:.1f} ms a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=[*WORKLOADS, "context"])
    add_setting_flags(parser, EngineSettings)
    arguments = parser.parse_args()
    # Random ids make a small model repeat itself, which would flatter speculation.
    llm = LLM(**{"enable_speculation": False} | given_settings(arguments, EngineSettings))
    for name in arguments.benchmarks:
        if name == "context":
            time_contexts(llm)
        else:
            time_workload(llm, name)


if __name__ == "__main__":
    main()
