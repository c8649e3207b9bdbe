"""Steps that serve nobody: they compile kernels and show how much memory a step takes."""

from array import array

from warmkv.engine.errors import StartupError
from warmkv.engine.kv.block import Lease
from warmkv.engine.scheduler.request import Request, TokenLimits
from warmkv.engine.scheduler.sampling_params import MAX_LOGPROBS, SamplingParams
from warmkv.engine.scheduler.sequence import Chunk, Sequence
from warmkv.engine.worker.runner import Runner

_COSTLIEST = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=MAX_LOGPROBS)


class _AllowsAll:
    def __init__(self, vocab_size: int) -> None:
        self._mask = b"\xff" * -(-vocab_size // 8)

    def allowed_tokens(self, output: "array[int]") -> bytes:
        return self._mask


def warm_up(runner: Runner, *, tokens: int, sequences: int, max_length: int) -> None:
    """Run one step, with the costliest sampling. All of its KV goes to the spare block."""
    vocab_size, block_size = runner.decoder.spec.vocab_size, runner.cache.format.block_size
    limits, constraint = TokenLimits(vocab_size, max_length), _AllowsAll(vocab_size)
    plan = []
    for index in range(sequences):
        length = min((tokens + index) // sequences, max_length)
        request = Request(id=str(index), prompt=array("i", [0]) * length, params=_COSTLIEST)
        sequence = Sequence(request, limits, block_size, constraint)
        blocks = array("i", [runner.cache.spare_block]) * -(-length // block_size)
        plan.append(Chunk(sequence, Lease(sequence.chain, blocks), 0, length, samples=True))
    for result in runner.launch(plan)():
        if result.error:
            raise StartupError(f"The model failed its warm-up. {result.error}")
