"""Steps that serve nobody: they compile kernels, and show the memory and time that a step takes."""

import timeit
from array import array
from dataclasses import replace

from warmkv.engine.errors import StartupError
from warmkv.engine.kv.hybrid.lease import HybridLease
from warmkv.engine.scheduler.adapter_slots import Slot
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.scheduler.request import Request, TokenLimits
from warmkv.engine.scheduler.sampling_params import MAX_LOGPROBS, SamplingParams
from warmkv.engine.scheduler.sequence import Chunk, Constraint, Sequence
from warmkv.engine.worker.runner import Runner

REPEATS = 3
LONG_CONTEXT = 2048
TUNING_CONTEXT = 32768  # in one decode, so that its loops are long enough for prefetching to show
PREFILL_SAMPLE_DIVISOR = 8  # that much of a step is bound by arithmetic, and delays a start little

_GREEDY = SamplingParams(temperature=0)
_COSTLIEST = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=MAX_LOGPROBS)


class _AllowsAll:
    def __init__(self, vocab_size: int) -> None:
        self._mask = b"\xff" * -(-vocab_size // 8)

    def allowed_tokens(self, output: "array[int]", draft: tuple[int, ...]) -> bytes:
        return self._mask


def warm_up(runner: Runner, *, tokens: int, sequences: int) -> None:
    """Run a step with the costliest sampling, and again with an adapter if it has room for any."""
    constraint = _AllowsAll(runner.decoder.spec.vocab_size)
    lengths = [min((tokens + index) // sequences, runner.max_length) for index in range(sequences)]
    plan = [_chunk(runner, it, _COSTLIEST, constraint) for it in lengths]
    results = runner.launch(plan)()
    if runner.has_adapters:
        plan[0].sequence.adapter_slot = Slot(0)  # it is still empty, so all its ranks are 0
        results += runner.launch(plan)()
    for result in results:
        if result.error:
            raise StartupError(f"The model failed its warm-up. {result.error}")


def run_typical_steps(runner: Runner) -> None:
    """For each range of sizes that has tiles of its own, a step that is typical of it.

    The first to reach a kernel decides its shape.
    """
    context = min(LONG_CONTEXT, runner.max_length)
    runner.run_unrecorded(plain_decodes(runner, 1, min(TUNING_CONTEXT, runner.max_length)))
    for tokens in (LONG_CONTEXT, 128, 64):
        start = max(context - min(tokens, len(runner.decoder.hidden)), 0)
        runner.run_unrecorded([replace(_chunk(runner, context, _GREEDY, None), start=start)])


def plain_decodes(runner: Runner, rows: int, context: int) -> list[Chunk]:
    return [replace(_chunk(runner, context, _GREEDY, None), start=context - 1)] * rows


def time_step(runner: Runner, plan: list[Chunk]) -> float:
    """The best of a few runs."""
    return min(timeit.repeat(lambda: runner.launch(plan)(), number=1, repeat=REPEATS))


def measure_prefill(runner: Runner) -> Rates:
    """Time a chunk at the start of a prompt, and one further on. Only the prefill rates are set."""
    step_tokens = len(runner.decoder.hidden)
    tokens = max(min(step_tokens // PREFILL_SAMPLE_DIVISOR, runner.max_length // 2), 1)
    start = min(LONG_CONTEXT, runner.max_length - tokens)
    first, later = (
        replace(_chunk(runner, at + tokens, _GREEDY, None), start=at, samples=False)
        for at in (0, start)
    )
    first_s, later_s = time_step(runner, [first]), time_step(runner, [later])
    context_s = max(later_s - first_s, 0) / (tokens * start)
    return Rates(prefill_token_s=first_s / tokens, prefill_context_s=context_s)


def _chunk(runner: Runner, length: int, params: SamplingParams, rule: Constraint | None) -> Chunk:
    """All of its KV goes to the spare blocks, and its state to the spare slot."""
    block_size = runner.cache.format.block_size
    limits = TokenLimits(runner.decoder.spec.vocab_size, runner.max_length)
    request = Request(id="warm-up", prompt=array("i", [0]) * length, params=params)
    sequence = Sequence(request, limits, block_size, rule)
    blocks = array("i", [runner.cache.spare_block]) * -(-length // block_size)
    lease = HybridLease(
        sequence.chain,
        blocks,
        window_ids=array("i", runner.cache.spare_windows) * len(blocks),
        window_stop=len(blocks),
        slot=runner.states.spare_slot if runner.states else None,
    )
    return Chunk(sequence, lease, 0, length, samples=True)
