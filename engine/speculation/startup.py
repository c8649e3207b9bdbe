"""Builds a speculator for a loaded engine."""

import math

from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.request import TokenLimits
from warmkv.engine.speculation.budget import StepCosts
from warmkv.engine.speculation.draft import DraftSource
from warmkv.engine.speculation.grammar import GrammarSource
from warmkv.engine.speculation.lookup import LookupSource
from warmkv.engine.speculation.model import ModelSource
from warmkv.engine.speculation.speculator import DraftSpeculator
from warmkv.engine.worker.runner import Runner
from warmkv.engine.worker.warm_up import LONG_CONTEXT, plain_decodes, time_step

CLEARLY_SLOWER = 1.5  # than one row


def build_speculator(
    kv: KVCacheManager, target: Runner, draft: Runner | None = None
) -> DraftSpeculator:
    sources: list[DraftSource] = [GrammarSource(), LookupSource(keeps_history=kv.caching)]
    if draft:
        limits = TokenLimits(draft.decoder.spec.vocab_size, draft.max_length)
        step_tokens = len(draft.decoder.hidden)
        sources.append(ModelSource(kv, draft, limits, measure(draft), step_tokens))
    return DraftSpeculator(
        kv,
        sources,
        measure(target),
        vocab_size=target.decoder.spec.vocab_size,
        max_rows=target.max_rows,
        overlaps=target.overlaps,
    )


def measure(runner: Runner) -> StepCosts:
    """Time one row, enough rows to be bound by arithmetic, and those with a long context."""

    def seconds(rows: int, context: int = 1) -> float:
        return time_step(runner, plain_decodes(runner, rows, context))

    one_s, rows = seconds(1), min(12, runner.max_rows)
    while (many_s := seconds(rows)) < CLEARLY_SLOWER * one_s and rows < runner.max_rows:
        rows = min(4 * rows, runner.max_rows)
    row_s = math.sqrt(max(many_s**2 - one_s**2, 0)) / rows
    context = min(LONG_CONTEXT, runner.max_length)
    return StepCosts(one_s, row_s, max(seconds(rows, context) - many_s, 0) / (rows * context))
