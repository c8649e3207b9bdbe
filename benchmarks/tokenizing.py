"""CPU time from a chat request's bytes to its token ids, for a new and a returning conversation."""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

from warmkv.deployments.api import schemas
from warmkv.deployments.api.jobs import ServedModel
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols import chat
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.request import TokenLimits

PROSE = Path(__file__).parents[1] / "tests/model/data/alice.txt"
TURN_WORDS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=50_000)
    arguments = parser.parse_args()
    spec, words = read_spec(ApiSettings(model=arguments.model)), PROSE.read_text().split()
    cached, plain = (
        ServedModel(
            ApiSettings(model=arguments.model, enable_prefix_caching=is_caching),
            spec,
            lambda: TokenLimits(spec.vocab_size, 2**20),
        )
        for is_caching in (True, False)
    )
    messages: list[dict[str, str]] = []

    def add_turns(*roles: str) -> None:
        for role in roles:
            content = " ".join(random.choices(words, k=TURN_WORDS))
            messages.append({"role": role, "content": content})

    def prepare(model: ServedModel, tenant: str) -> tuple[float, int]:
        text, started = json.dumps({"messages": messages}).encode(), time.process_time()
        body = schemas.validate(chat.ChatBody, schemas.read_json(text))
        [choice] = chat.prepare(model, body, Outcome(tenant=tenant)).job.choices
        return time.process_time() - started, len(choice.request.prompt)

    add_turns("user")
    while (tokens := prepare(cached, "returning")[1]) < arguments.tokens:
        add_turns("assistant", "user")
    print(f"{tokens} tokens in {len(messages)} messages")
    seconds: dict[str, list[float]] = {"without the cache": [], "new": [], "returning": []}
    for number in range(15):
        del messages[-2:]
        add_turns("assistant", "user")
        seconds["without the cache"].append(prepare(plain, "")[0])
        seconds["new"].append(prepare(cached, str(number))[0])
        seconds["returning"].append(prepare(cached, "returning")[0])
    for name, times in seconds.items():
        print(f"{name}: {1000 * statistics.median(times):.1f} ms")


if __name__ == "__main__":
    main()
