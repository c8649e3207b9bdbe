"""Times a hand-off between two engines in two Ray actors on this machine.

Usage: python benchmarks/transfers.py [settings, such as --model NAME]
"""

import argparse
import random
import time

import ray

from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.deployments.ray_compat import SERVE_NAMESPACE
from warmkv.deployments.replica.block_copier import BlockCopier
from warmkv.deployments.replica.transfers import Transfers
from warmkv.deployments.routing.report import Reporter
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import SideChannel
from warmkv.engine.engine import Engine
from warmkv.engine.frontend.step_loop import EngineLoop
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.models.config import read_spec
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.startup import load_engine

PREFIXES = 8
PREFIX_TOKENS = 4096
ROUNDS = 6


class Peer:
    async def start(self, settings: ServerSettings, spec: ModelSpec) -> None:
        loaded = load_engine(settings, spec)
        self.loop = EngineLoop(loaded.engine, print, print)
        self.copier = BlockCopier(self.loop, loaded.cache)
        reporter = Reporter(loaded.engine.scheduler, time.monotonic())
        self.transfers = Transfers(
            settings, SideChannel(), self.copier, reporter, loaded.fingerprint
        )

    async def hand_off(self, receiver: str) -> tuple[int, float]:
        """The bytes that moved, and the seconds that they took."""
        await self.loop.run(cache_new_prefixes)
        sent, start = self.transfers.blocks_sent, time.perf_counter()
        await self.transfers.hand_off([receiver])
        tokens = (self.transfers.blocks_sent - sent) * self.copier.block_size
        return tokens * self.copier.bytes_per_token, time.perf_counter() - start


def cache_new_prefixes(engine: Engine) -> None:
    """Their blocks keep whatever they held: a copy takes as long for any numbers."""
    for _ in range(PREFIXES):
        tokens = random.choices(range(1000), k=PREFIX_TOKENS)
        lease = engine.begin_import(TokenChain(tokens, engine.kv.block_size))
        assert lease is not None
        engine.kv.end_transfer(lease, written=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_setting_flags(parser, ServerSettings)
    given = given_settings(parser.parse_args(), ServerSettings)
    settings = ServerSettings.parse({"kv_cache_tokens": PREFIXES * PREFIX_TOKENS} | given)
    spec = read_spec(settings)
    ray.init(address="local", namespace=SERVE_NAMESPACE, include_dashboard=False)
    gpus = min(ray.cluster_resources().get("GPU", 0) / 2, 1)
    peers = [ray.remote(Peer).options(name=name, num_gpus=gpus).remote() for name in "ab"]
    ray.get([peer.start.remote(settings, spec) for peer in peers])
    for _ in range(ROUNDS):  # the first ones also touch the pool's memory for the first time
        size, seconds = ray.get(peers[0].hand_off.remote("b"))
        print(f"{size / 1e9:.2f} GB in {seconds:.2f} s: {size / seconds / 1e9:.2f} GB/s")


if __name__ == "__main__":
    main()
