"""A model without weights, for testing the scheduler and the pool.

It stores one number a token in the pool's blocks, and derives each result from everything that it
reads back through the block table. So a wrong, stale or overwritten block changes the answer, which
`expected_answer` computes with no blocks at all.
"""

from array import array
from collections import deque
from functools import cache
from itertools import count
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from tests.support.engines import Driver, assert_clean
from warmkv.engine.engine import Engine
from warmkv.engine.kv.hybrid.manager import HybridCacheManager
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.request import TokenLimits, TokenLogprobs
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.scheduler.sequence import ChunkResult, Fault

MODULUS = 2**61 - 1
GARBAGE = MODULUS  # stands for NaN: no token's KV equals it

_firsts = count()


class StepError(Exception):
    """A failure that a test asked for."""


def stand_in_engine(
    blocks,
    block_size,
    *,
    max_sequences=8,
    max_step_tokens=64,
    max_model_len=None,
    vocab_size=50_000,
    end_tokens=frozenset(),
    caching=True,
    overlaps=False,
    layout=None,
    **cache_options,
):
    """With a `layout`, the model is a hybrid one."""
    if layout:
        from tests.support.stand_in_hybrid import StandInHybridRunner  # which imports this

        runner = StandInHybridRunner(
            blocks, block_size, vocab_size, overlaps, layout, max_sequences
        )
        slots = runner if layout.state else None
        kv = HybridCacheManager(blocks, block_size, layout, slots, caching=caching, **cache_options)
    else:
        runner = StandInRunner(blocks, block_size, vocab_size, overlaps)
        kv = KVCacheManager(blocks, block_size, caching=caching, **cache_options)
    scheduler = Scheduler(
        kv,
        TokenLimits(vocab_size, max_model_len or kv.longest_sequence, end_tokens),
        max_sequences=max_sequences,
        max_step_tokens=max_step_tokens,
    )
    return Engine(scheduler, runner)


class StandInDriver(Driver):
    def __init__(self, blocks, block_size, **options):
        super().__init__(stand_in_engine(blocks, block_size, **options))
        self.runner = self.engine.runner

    def finish(self, *requests):
        """Drain. These requests must have their whole, right answers, and the engine be clean."""
        self.drain()
        for request in requests:
            found = self.answer(request), self.finish_reason(request)
            assert found == expected_answer(request, self.scheduler.limits)
        assert_clean(self.engine)


def distinct_tokens(length):
    """A run of tokens that shares no first block with the 40,000 before it."""
    first = next(_firsts) % 40_000
    return list(range(first, first + length))


def first_state(namespace):
    """Unlike a real model's, this KV depends on the namespace, so that a hit in another shows."""
    return xxh3_64_intdigest(namespace.encode(errors="surrogatepass")) % MODULUS


def extend_kv(kv, state, tokens):
    for token in tokens:
        state = (state * 1_000_003 + token + 1) % MODULUS
        kv.append(state)
    return kv


def true_kv(tokens, namespace):
    return extend_kv(array("Q"), first_state(namespace), tokens)


def predict(kv, seed, vocab_size):
    """The token that follows a context, and logprobs that are a digest of all of it."""
    digest = xxh3_64_intdigest(kv, seed)
    return digest % vocab_size, TokenLogprobs(-(digest >> 11), ())


def expected_prompt_logprobs(request):
    kv = true_kv(request.prompt, request.namespace)
    return [predict(kv[:length], 0, 1)[1] for length in range(1, len(kv))]


def expected_answer(request, limits):
    """The (token, logprobs) pairs that `request` has yet to produce, and its finish reason."""
    params, answer = request.params, []
    kv = true_kv([*request.prompt, *request.output], request.namespace)
    length = limits.max_model_len
    if params.max_tokens is not None:
        length = min(length, len(request.prompt) + params.max_tokens)
    while len(kv) < length:
        token, logprobs = predict(kv, request.seed, limits.vocab_size)
        answer.append((token, logprobs))
        if token in params.stop_token_ids or (token in limits.end_tokens and not params.ignore_eos):
            return answer, "stop"
        extend_kv(kv, kv[-1], [token])
    return answer, "length"


class Row(NamedTuple):
    """All that a step knows of a chunk. Like a device, it sees nothing that changes afterwards."""

    request: object
    tokens: array  # empty when the step before samples the one input token
    start: int
    table: array
    samples: bool
    scores_prompt: bool
    is_draft: bool
    held: object = None  # what a hybrid model's lease has besides


class StandInRunner:
    """Runs a step as late as the engine allows: when its results are asked for.

    The row of a wrong draft token fails, and leaves garbage in its slot.
    """

    max_rows = 256

    def __init__(self, blocks, block_size, vocab_size, overlaps):
        self.overlaps = overlaps
        self.block_size = block_size
        self.vocab_size = vocab_size
        self.blocks = [array("Q", [GARBAGE] * block_size) for _ in range(blocks)]
        self.computed_tokens = 0
        # Set to "launch", "wait" or "row" to spoil the next step there; "row" spoils its first.
        self.next_failure = None
        self.doomed = set()  # ids of the requests that were in a spoilt step or row
        self._queue = deque()
        self._sampling = set()  # the requests for which the last launched step samples
        self._sampled = {}

    def launch(self, plan):
        failure, self.next_failure = self.next_failure, None
        if failure:
            spoilt = plan[:1] if failure == "row" else plan
            self.doomed.update(chunk.sequence.request.id for chunk in spoilt)
        if failure == "launch":
            raise StepError
        rows = [self._read(chunk) for chunk in plan]
        self._sampling = {row.request.id for row in rows if row.samples}

        @cache
        def run():
            spoilt = {None: 0, "row": 1, "wait": len(rows)}[failure]
            results = []
            for index, row in enumerate(rows):
                is_wrong = row.is_draft and results[-1].token != row.tokens[0]
                results.append(self._run(row, index < spoilt or is_wrong))
            self._sampled = {
                row.request.id: result.token for row, result in zip(rows, results, strict=True)
            }
            return results

        def wait():
            assert self._queue.popleft() is run, "steps run once each, and in order"
            results = run()
            if failure == "wait":
                raise StepError
            return results

        self._queue.append(run)
        return wait

    def run_launched(self):
        """For work that a device would queue behind the steps."""
        for run in self._queue:
            run()

    def read(self, block_ids):
        return array("Q", b"".join(map(self.blocks.__getitem__, block_ids)))

    def write(self, block_ids, kv, start):
        """Store `kv` from position `start` on."""
        blocks, size = self.blocks, self.block_size
        for position in range(start, len(kv)):
            blocks[block_ids[position // size]][position % size] = kv[position]

    def _read(self, chunk):
        sequence = chunk.sequence
        tokens = chunk.tokens
        if not tokens:
            assert sequence.request.id in self._sampling, "nothing samples this chunk's input"
            assert not sequence.reads_history, "its penalties or grammar need the last token"
        scores_prompt = sequence.prompt_logprobs is not None
        table = chunk.lease.block_ids[:]
        flags = chunk.samples, scores_prompt, bool(chunk.source)
        return Row(sequence.request, tokens, chunk.start, table, *flags)

    def _run(self, row, spoilt):
        request, tokens, start, table, samples, scores_prompt, *_ = row
        tokens = tokens or [self._sampled[request.id] or 0]
        self.computed_tokens += len(tokens)
        kv = self.read(table)
        del kv[start:]
        if spoilt:
            self._spoil(row, kv + array("Q", [GARBAGE] * len(tokens)))
            return ChunkResult(fault=Fault.NUMBERS, error="The logits are not finite.")
        extend_kv(kv, self._carried(row, kv, tokens), tokens)
        self._store(row, kv)
        result = ChunkResult()
        if samples:
            result.token, result.logprobs = predict(kv, request.seed, self.vocab_size)
        if scores_prompt:
            lengths = range(start + 1, min(len(kv) + 1, len(request.prompt)))
            result.prompt_logprobs = [predict(kv[:length], 0, 1)[1] for length in lengths]
        return result

    def _carried(self, row, kv, tokens):
        """The number from which the KV of the row's `tokens` follows."""
        return kv[-1] if row.start else first_state(row.request.namespace)

    def _store(self, row, kv):
        self.write(row.table, kv, row.start)

    def _spoil(self, row, kv):
        self._store(row, kv)
