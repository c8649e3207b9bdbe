"""Kills, freezes, changes and scales a fleet under load, and checks every answer and the pools.

python benchmarks/soak.py --minutes 20

A fleet on 127.0.0.1 computes with a tiny model. Eight users stream answers, and four new requests
a second show how long those wait. Each answer must equal that of the undisturbed fleet, with the
weights that it names.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
from local_fleet import MODEL, PATIENCE_S, PROXIES, LocalFleet, local_fleet, wait_until

USERS = 8
CASES = 24
PROBE_PERIOD_S = 0.25
MAX_PROBES = 64  # at once
HANG_UP_CHANCE = 0.1  # of a user, in the middle of an answer
CALM_S = 2.0  # after each fault


@dataclass
class Answer:
    """Grows as it comes, so that the start of a broken one is checked too."""

    weights: str = ""  # its system_fingerprint
    tokens: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by choice
    texts: dict[int, str] = field(default_factory=lambda: defaultdict(str))
    finish_reasons: dict[int, str | None] = field(default_factory=dict)
    usage: dict[str, int] = field(default_factory=dict)  # but for the cached tokens

    def add(self, chunk: dict[str, Any]) -> None:
        self.weights = self.weights or chunk["system_fingerprint"]
        for choice in chunk["choices"]:
            self.tokens[index := choice["index"]] += choice["token_ids"]
            self.texts[index] += choice["text"]
            self.finish_reasons[index] = choice["finish_reason"]
        self.usage |= {k: v for k, v in (chunk["usage"] or {}).items() if k.endswith("_tokens")}

    def begins(self, whole: "Answer") -> bool:
        return all(it == whole.tokens[index][: len(it)] for index, it in self.tokens.items())


class Case(NamedTuple):
    body: dict[str, Any]
    expected: dict[str, Answer]  # by the weights


@dataclass
class BrokenAnswerError(Exception):
    message: str
    proxys_status: int | None  # if the proxy answered, and no ingress


@dataclass
class Period:
    """What the clients saw from the start of one fault until the fleet was calm again."""

    name: str
    may_cut_streams: bool = False
    pause_s: float = 0.0  # the longest inside an answer
    wait_s: float = 0.0  # the longest for a first token
    refusals_at: list[float] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        line = f"{self.name:19} pause {self.pause_s:4.1f} s, wait {self.wait_s:4.1f} s"
        if times := self.refusals_at:
            line += f", port shut {times[-1] - times[0] + PROBE_PERIOD_S:.1f} s"
        return f"{line}; {_listed(self.counts)}"


class Load:
    def __init__(self, session: aiohttp.ClientSession, chance: random.Random) -> None:
        self._session, self._random = session, chance
        self.period, self.is_on = Period("undisturbed"), True
        self.totals = Counter[str]()
        # They share three prefixes. Half are sampled, and half of those have two choices.
        prefixes = [self._tokens(400) for _ in range(3)]
        bodies = [
            {"prompt": prefixes[number % 3] + self._tokens(200), "max_tokens": 120}
            | {"temperature": number % 2, "seed": number, "n": 2 if number % 4 == 1 else 1}
            for number in range(CASES)
        ]
        self._cases = [Case(body, {}) for body in bodies]
        self._probe = Case({"prompt": self._tokens(8), "max_tokens": 1, "temperature": 0}, {})

    async def learn_answers(self) -> None:
        """Those of the fleet's present weights."""

        async def learn(case: Case) -> None:
            await self._ask(case.body, answer := Answer(), hangs_up=False)
            case.expected[answer.weights] = answer

        await asyncio.gather(*map(learn, [*self._cases, self._probe]))

    def allow_cuts(self) -> None:
        self.period.may_cut_streams = True

    async def use(self) -> None:
        while self.is_on:
            hangs_up = self._random.random() < HANG_UP_CHANCE
            if not await self._check(self._random.choice(self._cases), hangs_up=hangs_up):
                await asyncio.sleep(PROBE_PERIOD_S)

    async def probe(self) -> None:
        places = asyncio.Semaphore(MAX_PROBES)
        async with asyncio.TaskGroup() as group:
            while self.is_on and await places.acquire():
                task = group.create_task(self._check(self._probe))
                task.add_done_callback(lambda _: places.release())
                await asyncio.sleep(PROBE_PERIOD_S)

    async def _check(self, case: Case, *, hangs_up: bool = False) -> bool:
        answer = Answer()
        try:
            await self._ask(case.body, answer, hangs_up=hangs_up)
            verdict = "left" if hangs_up else "exact"
        except (aiohttp.ClientError, TimeoutError, BrokenAnswerError) as error:
            verdict = self._judge(error)
        expected = case.expected.get(answer.weights, Answer())
        if not (answer == expected if verdict == "exact" else answer.begins(expected)):
            verdict = "WRONG"
        self.period.counts[verdict] += 1
        self.totals[verdict] += 1
        return verdict in ("exact", "left")

    def _judge(self, error: Exception) -> str:
        status = error.proxys_status if isinstance(error, BrokenAnswerError) else None
        if not (self.period.may_cut_streams and (status or isinstance(error, aiohttp.ClientError))):
            print(f"  {self.period.name}: {error!r}", flush=True)
            return "FAILED"
        if isinstance(error, aiohttp.ClientConnectorError) or status in (404, 503):
            self.period.refusals_at.append(time.monotonic())
            return "refused"
        return "cut"

    async def _ask(self, body: dict[str, Any], answer: Answer, *, hangs_up: bool) -> None:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        body = body | options | {"model": MODEL, "ignore_eos": True, "return_token_ids": True}
        last_at = time.monotonic()
        async with self._session.post("/v1/completions", json=body) as response:
            if not response.ok:
                is_ours = response.content_type == "application/json"
                raise BrokenAnswerError(await response.text(), None if is_ours else response.status)
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    return
                if not line.startswith(b"data: "):
                    continue
                if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                    raise BrokenAnswerError(line.decode(), None)
                gap_s, last_at = time.monotonic() - last_at, time.monotonic()
                if answer.tokens:
                    self.period.pause_s = max(self.period.pause_s, gap_s)
                else:
                    self.period.wait_s = max(self.period.wait_s, gap_s)
                answer.add(chunk)
                if hangs_up and sum(map(len, answer.tokens.values())) > body["max_tokens"] // 2:
                    return
        raise aiohttp.ClientPayloadError("The stream ended before its answer.")

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(100, 49_000), k=count)


async def soak(fleet: LocalFleet, arguments: argparse.Namespace) -> Counter[str]:
    from soak_faults import Faults  # it imports Ray

    chance = random.Random(arguments.seed)
    unfit = {
        "remove_node": not arguments.workers,
        "kill_proxy_manager": arguments.proxy == "python",
    }
    names = arguments.only or [name for name in Faults.ALL if not unfit.get(name)]
    if unknown := [name for name in names if name not in Faults.ALL or unfit.get(name)]:
        sys.exit(f"This fleet has no fault {unknown[0]!r}. See --help and soak_faults.py.")
    # Without keep-alive, every request shows whether the port is open.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_read=PATIENCE_S)
    async with aiohttp.ClientSession(fleet.url, connector=connector, timeout=timeout) as session:
        load = Load(session, chance)
        faults = Faults(fleet, arguments.ingresses, random.Random(arguments.seed), load.allow_cuts)
        faults.deploy()
        fleet.wait_until_ready()
        for _ in range(2):
            await load.learn_answers()
            await asyncio.to_thread(faults.swap_weights)
        async with asyncio.TaskGroup() as group:
            for work in (load.probe(), *(load.use() for _ in range(USERS))):
                group.create_task(work)
            load.period, started, deck = Period("undisturbed"), time.monotonic(), []
            while True:
                await asyncio.sleep(CALM_S)
                print(f"{time.monotonic() - started:5.0f} s  {load.period}", flush=True)
                if time.monotonic() - started > 60 * arguments.minutes:
                    break
                deck = deck or chance.sample(names, len(names))  # so that each gets its turn
                load.period = Period(name := deck.pop())
                await asyncio.to_thread(getattr(faults, name))
                await asyncio.to_thread(fleet.wait_until_ready)
            load.period, load.is_on = Period("ending"), False
    return load.totals


def check_pools(fleet: LocalFleet) -> None:
    from stand_ins import has_requests, is_pool_clean

    replicas, ingresses = fleet.replicas("Engine"), fleet.replicas("Ingress")
    wait_until(lambda: not any(fleet.call(it, has_requests) for it in ingresses), "requests end")
    wait_until(lambda: all(fleet.call(it, is_pool_clean) for it in replicas), "no block is held")
    print(f"The {len(replicas)} pools pass their audits, and have no block in use.")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=3.0, help="No fault begins after that.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--proxy", choices=PROXIES, default=PROXIES[0])
    parser.add_argument("--ingresses", type=int, default=2)
    parser.add_argument("--workers", type=int, default=0, help="Nodes, which remove_node needs.")
    parser.add_argument("--only", nargs="+", metavar="FAULT", help="Methods in soak_faults.py.")
    parser.add_argument("--logs", action="store_true", help="Show the fleet's.")
    arguments = parser.parse_args()
    with local_fleet(
        arguments.proxy, workers=arguments.workers, shows_logs=arguments.logs
    ) as fleet:
        totals = asyncio.run(soak(fleet, arguments))
        print(f"Answers: {_listed(totals)}.")
        check_pools(fleet)
    sys.exit(bool(totals["WRONG"] or totals["FAILED"] or not totals["exact"]))


if __name__ == "__main__":
    main()
