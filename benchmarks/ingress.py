"""What the way in and out costs, in CPU time by process, with a stand-in replica.

python benchmarks/ingress.py [--proxy haproxy|python] [--only short chunks] [--seconds 8]
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from itertools import count
from typing import NamedTuple

import aiohttp
import psutil
from local_fleet import MODEL, PROXIES, LocalFleet, local_fleet

FRONT = ("ingress", "proxy", "haproxy", "haproxy manager")
WARM_UP_S = 2.0
WIDE_REPLICAS = 256

_numbers = count()
_WORDS = "time year people way day man thing world life hand part child eye place work"


class Workload(NamedTuple):
    users: int
    text: str
    max_tokens: int
    unit: str


WORKLOADS = {
    "short": Workload(32, "Say a few words.", 4, "requests"),
    "long": Workload(
        2, " ".join(random.Random(0).choices(_WORDS.split(), k=50_000)), 4, "requests"
    ),
    "chunks": Workload(64, "Go on and on.", 4000, "chunks"),
    "full": Workload(256, "Go on and on.", 4000, "chunks"),  # a GPU's batch
    "wide": Workload(32, "Say a few words.", 4, "requests"),  # last, since its replicas stay
}


class Client:
    """Counts what it has received."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.counts = Counter[str]()

    async def keep_asking(self, workload: Workload) -> None:
        while True:
            body = {
                "model": MODEL,
                "messages": [{"role": "user", "content": f"{next(_numbers)}. {workload.text}"}],
                "max_tokens": workload.max_tokens,
                "stream": True,
            }
            async with self._session.post("/v1/chat/completions", json=body) as response:
                response.raise_for_status()
                self.counts["begun"] += 1
                async for data in response.content.iter_any():
                    self.counts["chunks"] += data.count(b"data: {")
            self.counts["requests"] += 1


def cpu_seconds(processes: dict[psutil.Process, str]) -> Counter[str]:
    seconds = Counter[str]()
    for process, role in processes.items():
        if process.is_running():
            seconds[role] += sum(process.cpu_times()[:2])
    return seconds


async def measure(fleet: LocalFleet, name: str, seconds: float) -> None:
    workload, processes = WORKLOADS[name], fleet.processes()
    connector, unit = aiohttp.TCPConnector(limit=0), workload.unit
    async with aiohttp.ClientSession(fleet.url, connector=connector) as session:
        client = Client(session)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client.keep_asking(workload)) for _ in range(workload.users)]
            while client.counts["begun"] < workload.users:
                await asyncio.sleep(0.1)
            await asyncio.sleep(WARM_UP_S)
            client.counts.clear()
            before, started = cpu_seconds(processes), time.monotonic()
            await asyncio.sleep(seconds)
            used, elapsed_s = cpu_seconds(processes) - before, time.monotonic() - started
            done = client.counts[unit]
            for task in tasks:
                task.cancel()
    per_cpu_s = done / sum(used[role] for role in FRONT)
    costs = ", ".join(f"{role} {1000 * s / max(done, 1):.3g}" for role, s in used.most_common())
    print(f"{name}: {per_cpu_s:,.1f} {unit} a CPU second, at {done / elapsed_s:,.0f} a second")
    print(f"  ms each: {costs}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--proxy", choices=PROXIES, default=PROXIES[0])
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=8.0, help="For each workload.")
    arguments = parser.parse_args()
    with local_fleet(arguments.proxy) as fleet:
        from stand_ins import imagine_replicas  # it imports Ray

        fleet.deploy(
            "stand_ins:without_model",
            kv_cache_tokens=2**20,
            max_num_seqs=WORKLOADS["full"].users,
            max_num_batched_tokens=2**16,
            enable_speculation=False,
        )
        fleet.wait_until_ready()
        for name in filter(arguments.only.__contains__, WORKLOADS):
            if name == "wide":
                fleet.call(fleet.replicas("Ingress")[0], imagine_replicas, WIDE_REPLICAS - 1)
            asyncio.run(measure(fleet, name, arguments.seconds))


if __name__ == "__main__":
    main()
