"""Compares users on LoRA adapters with the same users on the base model, in one engine.

The adapters are random, on every projection. Rounds alternate between the two, so that both meet
the same machine.

Usage: python benchmarks/adapters.py [--users 32] [--adapters 8] [--model NAME ...]
"""

import argparse
import json
import math
import random
import statistics
import tempfile
import time
from array import array
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from warmkv.bench.workloads import TOKEN_IDS
from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.engine.adapters.catalog import AdapterCatalog
from warmkv.engine.engine import Engine
from warmkv.engine.kv.namespace import cache_namespace
from warmkv.engine.models.adapted_modules import all_modules
from warmkv.engine.models.config import read_spec
from warmkv.engine.models.peft_files import FILES
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Adapter, Request
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine


def save_adapter(folder: Path, spec: ModelSpec, rank: int, seed: int) -> None:
    generator, tensors = np.random.default_rng(seed), {}
    for module in all_modules(spec):
        for factor, shape in ("A", (rank, module.inputs)), ("B", (module.outputs, rank)):
            name = f"base_model.model.model.{module.name}.lora_{factor}.weight"
            tensors[name] = 0.01 * generator.standard_normal(shape, np.float32)
    folder.mkdir()
    config, weights = (folder / name for name in FILES)
    config.write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    save_file(tensors, weights)


def run_round(
    engine: Engine, users: list[Adapter | None], prompt_tokens: int, output_tokens: int
) -> tuple[float, float]:
    """The seconds of the whole round, and of its median step in which all users decode."""
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=output_tokens)
    for user, adapter in enumerate(users):
        prompt = array("i", random.choices(TOKEN_IDS, k=prompt_tokens))
        namespace = cache_namespace("", None, adapter.digest if adapter else None)
        engine.scheduler.add(
            Request(
                id=str(user), prompt=prompt, params=params, namespace=namespace, adapter=adapter
            )
        )
    total_s, decodes_s = 0.0, []
    while engine.has_work:
        started = time.perf_counter()
        step = engine.step()
        total_s += (step_s := time.perf_counter() - started)
        assert not any(update.error for update in step.updates)
        if sum(chunk.is_decode for chunk in step.plan) == len(users):
            decodes_s.append(step_s)
    # There may be no such step while adapters load, or if the answers are very short.
    return total_s, statistics.median(decodes_s or [math.nan])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"users": 32, "adapters": 8, "rank": 16, "prompt": 32, "output": 32, "rounds": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"Default: {default}.")
    add_setting_flags(parser, EngineSettings)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Random ids make a small model repeat itself, which would flatter speculation.
        own = {"enable_speculation": False, "lora_dir": folder, "max_loras": arguments.adapters}
        settings = EngineSettings.parse(own | given_settings(arguments, EngineSettings))
        spec = read_spec(settings)
        for number in range(arguments.adapters):
            save_adapter(Path(folder, str(number)), spec, arguments.rank, number)
        catalog, engine = AdapterCatalog(settings, spec), load_engine(settings, spec).engine
        adapted = [catalog.find(str(user % arguments.adapters)) for user in range(arguments.users)]
        kinds = [[None] * arguments.users, adapted]
        rounds = [
            [run_round(engine, users, arguments.prompt, arguments.output) for users in kinds]
            for _ in range(1 + arguments.rounds)
        ]
    seconds = np.array(rounds[1:])  # the first round loads the adapters
    for column, name in enumerate(["whole round", "decode step"]):
        base, adapters = 1000 * seconds[:, :, column].T
        shares = base / adapters
        print(
            f"{name}: base {np.median(base):.1f} ms, adapters {np.median(adapters):.1f} ms; "
            f"{np.median(shares):.1%} of the speed ({shares.min():.1%} to {shares.max():.1%})"
        )


if __name__ == "__main__":
    main()
