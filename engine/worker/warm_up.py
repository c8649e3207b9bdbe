"""Steps that serve nobody: they compile kernels and show how much memory a step takes."""

from array import array
from dataclasses import replace

from warmkv.engine.errors import StartupError
from warmkv.engine.kv.block import Lease
from warmkv.engine.scheduler.request import Request, TokenLimits
from warmkv.engine.scheduler.sampling_params import MAX_LOGPROBS, SamplingParams
from warmkv.engine.scheduler.sequence import Chunk, Constraint, Sequence
from warmkv.engine.worker.runner import Runner

_COSTLIEST = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=MAX_LOGPROBS)


class _AllowsAll:
    def __init__(self, vocab_size: int) -> None:
        self._mask = b"\xff" * -(-vocab_size // 8)

    def allowed_tokens(self, output: "array[int]", draft: tuple[int, ...]) -> bytes:
        return self._mask


def warm_up(runner: Runner, *, tokens: int, sequences: int) -> None:
    """Run one step, with the costliest sampling."""
    constraint = _AllowsAll(runner.decoder.spec.vocab_size)
    lengths = [min((tokens + index) // sequences, runner.max_length) for index in range(sequences)]
    for result in runner.launch([_chunk(runner, it, _COSTLIEST, constraint) for it in lengths])():
        if result.error:
            raise StartupError(f"The model failed its warm-up. {result.error}")


def plain_decodes(runner: Runner, rows: int, context: int) -> list[Chunk]:
    greedy = SamplingParams(temperature=0)
    return [replace(_chunk(runner, context, greedy, None), start=context - 1)] * rows


def _chunk(runner: Runner, length: int, params: SamplingParams, rule: Constraint | None) -> Chunk:
    """All of its KV goes to the spare block."""
    block_size = runner.cache.format.block_size
    limits = TokenLimits(runner.decoder.spec.vocab_size, runner.max_length)
    request = Request(id="warm-up", prompt=array("i", [0]) * length, params=params)
    sequence = Sequence(request, limits, block_size, rule)
    blocks = array("i", [runner.cache.spare_block]) * -(-length // block_size)
    return Chunk(sequence, Lease(sequence.chain, blocks), 0, length, samples=True)
