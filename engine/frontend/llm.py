"""Offline generation in this process, with the calls that vLLM's users know."""

from __future__ import annotations

import os
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, cast

from tqdm.auto import tqdm

from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.answer import Answer, Piece
from warmkv.engine.frontend.chat_template import ChatTemplate, Message
from warmkv.engine.frontend.outputs import RequestOutput, by_token, completion_output
from warmkv.engine.frontend.requests import choice_requests, sampling_defaults, token_array
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.request import Request
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine

Prompt = str | Sequence[int] | Mapping[str, Any]  # {"prompt": ...} or {"prompt_token_ids": ...}
Params = SamplingParams | Sequence[SamplingParams] | None


class _Encoded(NamedTuple):
    text: str | None
    tokens: array[int]


@dataclass
class _Choice:
    request: Request
    answer: Answer
    pieces: list[Piece] = field(default_factory=list)


class LLM:
    """A model and its cache, which lasts from call to call. Use it from one thread at a time.

    `settings` are those of `EngineSettings`.
    """

    def __init__(self, model: str = EngineSettings.model, **settings: Any) -> None:
        if isinstance(folder := settings.get("kv_store_dir"), os.PathLike):
            settings["kv_store_dir"] = os.fspath(folder)
        parsed = EngineSettings.parse({"model": str(model), **settings})
        spec = read_spec(parsed)
        self._tokenizer = Tokenizer(spec)
        self._template = ChatTemplate(self._tokenizer, parsed.chat_template)
        self._default_params = SamplingParams(**sampling_defaults(spec))
        loaded = load_engine(parsed, spec)
        if loaded.store:
            weakref.finalize(self, loaded.store.flush_and_close)  # also as the program ends
        self._engine = loaded.engine
        self._limits = self._engine.scheduler.limits
        self._request_ids = count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt. Results come in the order of the prompts."""
        is_one = isinstance(prompts, str | Mapping) or any(type(p) is int for p in prompts[:1])
        listed = cast("Sequence[Prompt]", [prompts] if is_one else prompts)
        return self._complete([self._read(prompt) for prompt in listed], sampling_params, use_tqdm)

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
            prompts.append(self._encode(text, add_special_tokens=False))
        return self._complete(prompts, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._tokenizer.pretrained

    def _read(self, prompt: Prompt) -> _Encoded:
        if isinstance(prompt, Mapping):
            if len(prompt) != 1 or not prompt.keys() <= {"prompt", "prompt_token_ids"}:
                raise RequestError("A dict must have prompt or prompt_token_ids alone.", "prompt")
            return self._read(*prompt.values())
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True)
        return _Encoded(None, token_array(prompt))

    def _encode(self, text: str, *, add_special_tokens: bool) -> _Encoded:
        limit = self._limits.max_model_len
        tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, limit=limit)
        return _Encoded(text, tokens)

    def _complete(
        self, prompts: list[_Encoded], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        if not isinstance(params, Sequence):
            params = [params or self._default_params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(
                f"There are {len(params)} sampling_params for {len(prompts)} prompts."
            )
        requests = [
            Request(id=str(next(self._request_ids)), prompt=prompt.tokens, params=own)
            for prompt, own in zip(prompts, params, strict=True)
        ]
        groups = [
            [_Choice(one, Answer(self._tokenizer, whole.params)) for one in choice_requests(whole)]
            for whole in requests
        ]
        self._run([choice for group in groups for choice in group], use_tqdm)
        return [self._output(*parts) for parts in zip(requests, prompts, groups, strict=True)]

    def _run(self, choices: list[_Choice], use_tqdm: bool) -> None:
        scheduler = self._engine.scheduler
        unfinished = {choice.request.id: choice for choice in choices}
        try:
            for choice in choices:
                scheduler.add(choice.request)
            with tqdm(total=len(choices), unit="answer", disable=not use_tqdm, miniters=0) as bar:
                tokens = 0
                while unfinished:
                    for update in self._engine.step().updates:
                        tokens += 1
                        if update.request_id not in unfinished:
                            continue  # the step that ran ahead of its stop string
                        choice = unfinished[update.request_id]
                        choice.pieces.append(choice.answer.advance([update]))
                        if choice.answer.finish_reason:
                            scheduler.abort(update.request_id)  # it may be at a stop string
                            del unfinished[update.request_id]
                    if use_tqdm:
                        bar.set_postfix_str(f"{tokens} tokens", refresh=False)
                        bar.update(len(choices) - len(unfinished) - bar.n)
        finally:
            # After Ctrl-C or a bad prompt, the next call starts clean.
            for request_id in unfinished:
                scheduler.abort(request_id)

    def _output(self, request: Request, prompt: _Encoded, group: list[_Choice]) -> RequestOutput:
        tokenizer, scores = self._tokenizer, group[0].answer.prompt_logprobs
        pairs = zip(prompt.tokens[1:], scores or (), strict=False)
        return RequestOutput(
            request_id=request.id,
            prompt=prompt.text,
            prompt_token_ids=prompt.tokens.tolist(),
            prompt_logprobs=(
                None if scores is None else [None, *(by_token(tokenizer, *pair) for pair in pairs)]
            ),
            outputs=[
                completion_output(tokenizer, index, choice.answer, Piece.join(choice.pieces))
                for index, choice in enumerate(group)
            ],
            num_cached_tokens=min(choice.answer.cached_tokens for choice in group),
        )
