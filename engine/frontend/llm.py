"""Offline generation in this process, with the calls that vLLM's users know."""

from __future__ import annotations

import os
import weakref
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

from torch import Tensor
from tqdm.auto import tqdm

from warmkv.engine.adapters.catalog import AdapterCatalog
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.answer import Answer, Piece
from warmkv.engine.frontend.chat_template import ChatTemplate, Message
from warmkv.engine.frontend.lora_request import Loras, choose_adapters
from warmkv.engine.frontend.object_shapes import Schema
from warmkv.engine.frontend.outputs import (
    CompletionOutput,
    RequestOutput,
    by_token,
    completion_output,
)
from warmkv.engine.frontend.reply_formats import Thinking
from warmkv.engine.frontend.reply_grammar import Reply, compile_reply
from warmkv.engine.frontend.requests import (
    choice_requests,
    sampling_defaults,
    takes_snapshots,
    token_array,
    token_rules,
)
from warmkv.engine.frontend.schema_check import schema_violation
from warmkv.engine.frontend.score_cache import ScoreCache, Scoring
from warmkv.engine.frontend.system_fingerprint import system_fingerprint
from warmkv.engine.frontend.token_rules import constraint_of
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.kv.namespace import cache_namespace
from warmkv.engine.models.config import find_successor, read_spec
from warmkv.engine.scheduler.request import Adapter, Request, Update
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine

Prompt = str | Sequence[int] | Mapping[str, Any]  # {"prompt": ...} or {"prompt_token_ids": ...}
Params = SamplingParams | Sequence[SamplingParams] | None


class _Encoded(NamedTuple):
    text: str | None
    tokens: array[int]
    thinking: Thinking = "never"
    stable_tokens: int | None = None


@dataclass
class _Choice:
    request: Request
    answer: Answer
    unchecked: Schema | None  # the whole schema, where the grammar has only a part
    scoring: Scoring | None = None
    pieces: list[Piece] = field(default_factory=list)


class LLM:
    """A model and its cache, which lasts from call to call. Use it from one thread at a time.

    `settings` are those of `EngineSettings`.
    """

    def __init__(self, model: str = EngineSettings.model, **settings: Any) -> None:
        parsed = EngineSettings.parse({"model": str(model), **_with_plain_paths(settings)})
        spec = read_spec(parsed)
        self._adapters = AdapterCatalog(parsed, spec)
        self._adapters.check()
        self._tokenizer = Tokenizer(spec)
        self._template = ChatTemplate(self._tokenizer, parsed)
        self._default_params = SamplingParams(**sampling_defaults(spec))
        self._takes_snapshots = takes_snapshots(parsed, spec)
        loaded = load_engine(parsed, spec)
        if loaded.store:
            weakref.finalize(self, loaded.store.flush_and_close)  # also as the program ends
        self._engine, self._weights = loaded.engine, loaded.weights
        self._find_successor = partial(find_successor, spec, max_length=parsed.max_model_len)
        # Now, since a training loop may overwrite the folder.
        self._fingerprint = system_fingerprint(self._weights.version)
        self._limits = self._engine.scheduler.limits
        self._request_ids = count()
        self._scores = ScoreCache() if parsed.enable_prefix_caching else None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """Continue each prompt. Results come in the order of the prompts."""
        is_one = isinstance(prompts, str | Mapping) or any(type(p) is int for p in prompts[:1])
        listed = cast("Sequence[Prompt]", [prompts] if is_one else prompts)
        encoded = [self._read(prompt) for prompt in listed]
        return self._complete(encoded, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """Answer one conversation in OpenAI's format, or each of a list of them."""
        is_one = any(isinstance(first, Mapping) for first in messages[:1])
        prompts = []
        for conversation in cast("list[list[Message]]", [messages] if is_one else messages):
            if not all(isinstance(message, Mapping) for message in conversation):
                raise RequestError("Each message must be a dict with role and content.", "messages")
            text = self._template.render(
                conversation,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
            )
            template, limit = self._template, self._limits.max_model_len
            namespace = "" if self._engine.kv.caching else None
            tokens = template.encode(
                text, add_special_tokens=False, limit=limit, namespace=namespace
            )
            thinking = template.thinking(text, continues=continue_final_message)
            stable = None
            if self._takes_snapshots:
                options = {"tools": tools, "variables": chat_template_kwargs}
                stable = template.stable_tokens(text, tokens, conversation, **options)
            prompts.append(_Encoded(template.readable(text), tokens, thinking, stable))
        return self._complete(prompts, sampling_params, lora_request, use_tqdm)

    def update_weights(
        self,
        weights: str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
        revision: str | None = None,
    ) -> str:
        """Swap in a folder's or a hub model's weights, or tensors under a checkpoint's names.

        Returns their `system_fingerprint`. After a `ValueError` the old weights are unchanged.
        """
        if isinstance(weights, str | os.PathLike):
            staged = self._weights.stage(self._find_successor(os.fspath(weights), revision))
        else:
            staged = self._weights.stage(dict(weights))
        self._fingerprint = system_fingerprint(staged.version)
        try:
            self._weights.commit(staged)
        except KeyboardInterrupt:
            self._weights.commit(staged)  # or the next answers would come from half of each
            raise
        return self._fingerprint

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._tokenizer.pretrained

    def _read(self, prompt: Prompt) -> _Encoded:
        if isinstance(prompt, Mapping):
            if len(prompt) != 1 or not prompt.keys() <= {"prompt", "prompt_token_ids"}:
                raise RequestError("A dict must have prompt or prompt_token_ids alone.", "prompt")
            return self._read(*prompt.values())
        if isinstance(prompt, str):
            limit = self._limits.max_model_len
            tokens = self._tokenizer.encode(prompt, add_special_tokens=True, limit=limit)
            return _Encoded(prompt, tokens)
        return _Encoded(None, token_array(prompt))

    def _complete(
        self, prompts: list[_Encoded], params: Params, loras: Loras, use_tqdm: bool
    ) -> list[RequestOutput]:
        if not isinstance(params, Sequence):
            params = [params or self._default_params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(
                f"There are {len(params)} sampling_params for {len(prompts)} prompts."
            )
        ids = [str(next(self._request_ids)) for _ in prompts]
        adapters = choose_adapters(self._adapters, loras, len(prompts))
        groups = [self._choices(*it) for it in zip(ids, prompts, params, adapters, strict=True)]
        self._run([choice for group in groups for choice in group], use_tqdm)
        return [self._output(*parts) for parts in zip(ids, prompts, groups, strict=True)]

    def _choices(
        self, request_id: str, prompt: _Encoded, params: SamplingParams, adapter: Adapter | None
    ) -> list[_Choice]:
        tokenizer, thoughts, grammar = self._tokenizer, self._template.thoughts, None
        if params.structured_outputs:
            if params.min_tokens:  # a grammar may allow nothing but the end
                raise RequestError("min_tokens cannot be used with a schema.", "min_tokens")
            reply = Reply(params.structured_outputs, None, prompt.thinking, thoughts)
            grammar = compile_reply(tokenizer, reply)
        request = Request(
            id=request_id,
            prompt=prompt.tokens,
            stable_tokens=prompt.stable_tokens,
            params=params,
            namespace=cache_namespace("", None, adapter.digest if adapter else None),
            adapter=adapter,
            grammar=grammar.source if grammar else None,
            rules=token_rules(tokenizer, params, prompt.thinking, thoughts),
        ).pinned(self._engine.scheduler.weights)
        self._limits.check(request)
        unchecked = grammar.unchecked if grammar else None
        return [
            _Choice(it, Answer(tokenizer, params), unchecked) for it in choice_requests(request)
        ]

    def _run(self, choices: list[_Choice], use_tqdm: bool) -> None:
        scheduler = self._engine.scheduler
        unfinished = {choice.request.id: choice for choice in choices}
        try:
            for choice in choices:
                if self._scores and choice.request.scores_prompt:
                    choice.scoring = self._scores.begin(choice.request)
            waiting = choices
            with tqdm(total=len(choices), unit="answer", disable=not use_tqdm, miniters=0) as bar:
                tokens = 0
                while unfinished:
                    waiting = [choice for choice in waiting if not self._start(choice)]
                    for update in self._engine.step().updates:
                        tokens += 1
                        if update.request_id not in unfinished:
                            continue  # the step that ran ahead of its stop string
                        choice = unfinished[update.request_id]
                        self._end_scoring(choice, update)
                        choice.pieces.append(choice.answer.advance([update]))
                        if choice.answer.finish_reason:
                            scheduler.abort(update.request_id)  # it may be at a stop string
                            del unfinished[update.request_id]
                    if use_tqdm:
                        bar.set_postfix_str(f"{tokens} tokens", refresh=False)
                        bar.update(len(choices) - len(unfinished) - bar.n)
        finally:
            # After Ctrl-C, the next call starts clean.
            for request_id, choice in unfinished.items():
                scheduler.abort(request_id)
                self._end_scoring(choice, None)

    def _start(self, choice: _Choice) -> bool:
        """Unless it waits for the logprobs of a prompt that begins like its own."""
        request, scoring = choice.request, choice.scoring
        if scoring and scoring.source and not scoring.source.ended.done():
            return False
        constraint = constraint_of(request, self._tokenizer.grammars, self._limits)
        self._engine.scheduler.add(scoring.remainder(request) if scoring else request, constraint)
        return True

    def _end_scoring(self, choice: _Choice, update: Update | None) -> None:
        if self._scores and choice.scoring:
            self._scores.end(choice.scoring, update)

    def _completion(self, index: int, choice: _Choice) -> CompletionOutput:
        whole = Piece.join(choice.pieces)
        output = completion_output(self._tokenizer, index, choice.answer, whole)
        if choice.unchecked and choice.answer.has_ended_itself:
            value = whole.text.rpartition(self._template.thoughts.closer)[2]
            if violation := schema_violation(value, choice.unchecked):
                return replace(output, finish_reason="error", stop_reason=violation)
        return output

    def _output(self, request_id: str, prompt: _Encoded, group: list[_Choice]) -> RequestOutput:
        tokenizer, scores = self._tokenizer, group[0].answer.prompt_logprobs
        pairs = zip(prompt.tokens[1:], scores or (), strict=False)
        return RequestOutput(
            request_id=request_id,
            prompt=prompt.text,
            prompt_token_ids=prompt.tokens.tolist(),
            prompt_logprobs=(
                None if scores is None else [None, *(by_token(tokenizer, *pair) for pair in pairs)]
            ),
            outputs=[self._completion(index, choice) for index, choice in enumerate(group)],
            num_cached_tokens=min(choice.answer.cached_tokens for choice in group),
            system_fingerprint=self._fingerprint,
        )


def _with_plain_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_plain_paths(it) for key, it in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
