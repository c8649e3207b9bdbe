"""Times whole engine steps, scheduler and sampler included, as shares of the hardware's limits."""

import random
import time
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from warmkv.doctor.models import GROUP_SIZE
from warmkv.doctor.report import CheckError
from warmkv.engine.engine import Engine
from warmkv.engine.kv.namespace import cache_namespace
from warmkv.engine.models.sizes import count_parameters, state_bytes
from warmkv.engine.scheduler.request import Request, Update
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.startup import LoadedEngine

DECODE_STEPS = 32
PLAIN = SamplingParams(max_tokens=None)
FILTERED = SamplingParams(max_tokens=None, top_k=20, top_p=0.8, repetition_penalty=1.05)
HEADING = (
    "batch cached    new | prefill ms    tok/s  of rate | decode ms    tok/s  of bandwidth"
    " | filtered ms"
)


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float


class Load(NamedTuple):
    batch: int
    new: int  # prompt tokens of each sequence's own
    cached: int = 0  # before those, in whole blocks: a prefix that all share


def add_requests(engine: Engine, prompts: Iterable[list[int]], params: SamplingParams) -> None:
    """In a namespace of their own, so that they find nothing in the cache."""
    _add(engine, prompts, params, _new_namespace())


def _new_namespace() -> str:
    return cache_namespace(uuid.uuid4().hex, None)


def _add(
    engine: Engine, prompts: Iterable[list[int]], params: SamplingParams, namespace: str
) -> None:
    for prompt in prompts:
        name, tokens = uuid.uuid4().hex, array("i", prompt)
        engine.scheduler.add(Request(id=name, prompt=tokens, params=params, namespace=namespace))


def step(engine: Engine) -> list[Update]:
    updates = engine.step().updates
    if errors := [update.error for update in updates if update.error]:
        raise CheckError(errors[0])
    return updates


def drain(engine: Engine) -> list[Update]:
    updates = []
    while engine.has_work:
        updates += step(engine)
    return updates


class _Timer:
    """Runs one load, with new tokens each time after the same prefix."""

    def __init__(self, loaded: LoadedEngine, load: Load) -> None:
        self._engine, self._load = loaded.engine, load
        self._is_on_gpu = loaded.device.overlaps
        self._random, self._vocabulary = random.Random(0), range(loaded.spec.vocab_size)
        self._namespace, self._prefix = _new_namespace(), self._draw(load.cached)
        if load.cached:
            _add(self._engine, [[*self._prefix, 0]], SamplingParams(max_tokens=1), self._namespace)
            drain(self._engine)

    def prefill_s(self) -> float:
        updates: list[Update] = []
        self._add_batch(SamplingParams(max_tokens=1))
        seconds = self._seconds(lambda: updates.extend(drain(self._engine)))
        if any(update.cached_tokens != self._load.cached for update in updates):
            raise CheckError(f"The cache did not give exactly the prefix of {self._load}.")
        return seconds

    def decode(self, params: SamplingParams) -> tuple[float, float]:
        """Seconds a step with every sequence decoding, and how many tokens' KV it must read."""
        engine, (batch, _, cached) = self._engine, self._load
        self._add_batch(params)
        while len({update.request_id for update in step(engine)}) < batch:
            pass
        step_s = self._seconds(lambda: step(engine), DECODE_STEPS)
        own = sum(sequence.computed - cached for sequence in engine.scheduler.running)
        for request_id in list(engine.scheduler.sequences):
            engine.scheduler.abort(request_id)
        drain(engine)
        return step_s, cached + own - batch * DECODE_STEPS / 2

    def _draw(self, count: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=count)

    def _add_batch(self, params: SamplingParams) -> None:
        prompts = (self._prefix + self._draw(self._load.new) for _ in range(self._load.batch))
        _add(self._engine, prompts, params, self._namespace)

    def _wait(self) -> None:
        if self._is_on_gpu:
            torch.cuda.synchronize()

    def _seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        self._wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self._wait()
        return (time.perf_counter() - start) / repeats


def table(
    loaded: LoadedEngine,
    loads: Iterable[Load],
    ceilings: Ceilings,
    *,
    layer_bits: int = 16,
    dense_bits: int = 16,
) -> Iterator[str]:
    """`layer_bits` are the random weights', and `dense_bits` what the device keeps of 16."""
    spec, form, parameters = loaded.spec, loaded.cache.format, count_parameters(loaded.spec)
    layers, head = parameters.attention + parameters.active_mlp, spec.vocab_size * spec.hidden_size
    bits = dense_bits if layer_bits == 16 else layer_bits + 24 / GROUP_SIZE  # a scale and a zero
    weight_bytes = (layers * bits + head * dense_bits) / 8
    yield HEADING
    for load in loads:
        batch, new, cached = load
        name = f"{batch:5} {cached:6} {new:6} |"
        if not _fits(loaded, load):
            yield f"{name} does not fit in the pool"
            continue
        timer = _Timer(loaded, load)
        prefill_s = min(timer.prefill_s() for _ in range(3 if batch * new <= 8192 else 1))
        (step_s, context), (filtered_s, _) = timer.decode(PLAIN), timer.decode(FILTERED)
        keys = cached + new / 2  # that a new token sees, on average
        attention = 2 * keys * sum(it.heads.query * it.heads.size for it in spec.attentions)
        flops = 2 * batch * (new * (layers + attention) + head)
        kv_bytes = context * form.block_bytes / form.block_size
        step_bytes = weight_bytes + kv_bytes + batch * state_bytes(spec)
        yield (
            f"{name} {prefill_s * 1e3:10.1f} {batch * new / prefill_s:8.0f} "
            f"{flops / prefill_s / ceilings.flops_per_s:8.0%} | {step_s * 1e3:9.2f} "
            f"{batch / step_s:8.0f} {step_bytes / step_s / ceilings.bytes_per_s:13.0%}"
            f" | {filtered_s * 1e3:11.2f}"
        )


def _fits(loaded: LoadedEngine, load: Load) -> bool:
    """With no preemption. The first sequences decode for as long as the last are prefilled."""
    engine, block_size = loaded.engine, loaded.cache.format.block_size
    step_tokens = loaded.settings.max_num_batched_tokens or 1
    prefill_steps = load.batch * load.new // max(1, step_tokens - load.batch) + 4
    own = load.new + DECODE_STEPS + prefill_steps
    blocks = load.cached // block_size + load.batch * -(-own // block_size)
    return (
        blocks < engine.kv.num_blocks
        and load.batch <= engine.scheduler.max_sequences
        and load.cached + own <= engine.scheduler.limits.max_model_len
    )
