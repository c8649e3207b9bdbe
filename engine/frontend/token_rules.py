"""`TokenRules` as masks. Each follows from the answer so far, so any replica can take it over."""

from __future__ import annotations

import codecs
from array import array
from collections.abc import Callable, Iterable
from functools import reduce
from operator import and_

from warmkv.engine.frontend.grammar import GrammarCompiler
from warmkv.engine.scheduler.request import Request, ThinkingBudget, TokenLimits, TokenRules
from warmkv.engine.scheduler.sequence import Constraint


def constraint_of(
    request: Request, grammars: GrammarCompiler, limits: TokenLimits
) -> Constraint | None:
    """May take long, so call it on a thread."""
    grammar = None if request.grammar is None else grammars(request.grammar, request.tenant)
    if request.rules is None:
        return grammar
    budget = request.rules.thinking
    closer = _Closer(budget, grammars.vocabulary.decode_bytes) if budget else None
    return _RuleConstraint(request, request.rules, limits, grammar, closer)


class _RuleConstraint:
    """A mask is one integer here, whose bit `t` allows token `t`."""

    def __init__(
        self,
        request: Request,
        rules: TokenRules,
        limits: TokenLimits,
        grammar: Constraint | None,
        closer: _Closer | None,
    ) -> None:
        self._grammar, self._closer = grammar, closer
        self._mask_bytes = -(-limits.vocab_size // 8)
        self._allowed = self._vocabulary = (1 << limits.vocab_size) - 1
        if rules.allowed is not None:
            self._allowed &= int.from_bytes(rules.allowed, "little")
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for run in rules.banned:
            self._banned_after.setdefault(run[:-1], []).append(run[-1])
        self._lengths = set(map(len, self._banned_after))
        self._min_tokens = request.params.min_tokens
        self._stops = _bits(limits.stop_tokens(request.params))

    def allowed_tokens(self, output: array[int], draft: tuple[int, ...]) -> bytes:
        tokens = output + array("i", draft)
        masks = {"allowed_token_ids": self._allowed}
        ends = (tuple(tokens[len(tokens) - it :]) for it in self._lengths if it <= len(tokens))
        if banned := _bits(token for end in ends for token in self._banned_after.get(end, ())):
            masks["bad_words"] = ~banned
        if len(tokens) < self._min_tokens:
            masks["min_tokens"] = ~self._stops
        if self._closer and (forced := self._closer.next_token(tokens, len(output))) is not None:
            masks = {"thinking_token_budget": 1 << forced}
        if self._grammar:
            by_grammar = self._grammar.allowed_tokens(output, draft)
            masks["the schema or grammar"] = int.from_bytes(by_grammar, "little")
        if not (mask := reduce(and_, masks.values())):
            causes = " and ".join(name for name, it in masks.items() if self._vocabulary & ~it)
            raise ValueError(f"The answer has no token to go on with, because of {causes}.")
        return mask.to_bytes(self._mask_bytes, "little")


class _Closer:
    """Ends the reasoning at the first boundary of characters from its budget on."""

    def __init__(self, budget: ThinkingBudget, decode: Callable[[list[int]], bytes]) -> None:
        self._budget, self._decode, self._markers = budget, decode, dict(budget.markers)
        self._start = budget.tokens  # the closer begins no earlier
        self._is_over = False

    def next_token(self, tokens: array[int], certain: int) -> int | None:
        """Those of `tokens` past the first `certain` are a draft, which settles nothing."""
        budget = self._budget
        for start in () if self._is_over else range(self._start, len(tokens) + 1):
            text = b"".join(self._markers.get(it) or self._decode([it]) for it in tokens[:start])
            is_reasoning = text.lstrip().startswith(budget.opener) and budget.closer not in text
            if is_reasoning and _ends_within_a_character(text):
                self._start += start <= certain
                continue
            if is_reasoning and len(tokens) - start < len(budget.closing):
                return budget.closing[len(tokens) - start]
            self._is_over = start <= certain and not (
                is_reasoning and certain - start < len(budget.closing)
            )
            break
        return None


def _ends_within_a_character(text: bytes) -> bool:
    _, decoded_bytes = codecs.utf_8_decode(text[-4:], "ignore", False)
    return decoded_bytes < len(text[-4:])


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))
