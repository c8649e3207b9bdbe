"""Checks a request against the model, and turns it into work for engines."""

from __future__ import annotations

import copy
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from warmkv.deployments.api.choice import Choice
from warmkv.deployments.api.contract import Swaps
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.reply_rules import allowed_calls, demanded_grammar, optional_grammar
from warmkv.deployments.api.requests import Conversation, Json, Options
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.adapters.catalog import AdapterCatalog
from warmkv.engine.errors import ContextLengthError, RequestError
from warmkv.engine.frontend.answer import Answer
from warmkv.engine.frontend.chat_template import ChatTemplate
from warmkv.engine.frontend.reply_grammar import Grammar, Reply
from warmkv.engine.frontend.reply_parser import ReplyParser
from warmkv.engine.frontend.requests import (
    choice_requests,
    sampling_defaults,
    takes_snapshots,
    token_array,
    token_rules,
)
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.kv.namespace import cache_namespace
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Adapter, Request, TokenLimits
from warmkv.engine.scheduler.sampling_params import SamplingParams

MAX_LOGPROB_ENTRIES = 2**22  # in one response
MAX_TOKENIZED = 2**21  # bytes of a text that may exceed the context, and tokens to /detokenize

# Claude Code opens its system prompt with a line for Anthropic's billing, which has a hash that
# changes between conversations or even requests. Nothing after it would ever be a hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)*\n?")

Encode = Callable[..., "array[int]"]  # takes a text, `add_special_tokens` and `limit`


@dataclass(frozen=True)
class Job:
    id: str
    model: str
    tokenizer: Tokenizer
    params: SamplingParams
    choices: list[Choice]  # `params.n` for the first prompt, then for the second, and so on
    unenforced: frozenset[str]  # keywords of the request's schemas


class ServedModel:
    """Its methods compute for as long as the text is long, so a server calls them on threads."""

    def __init__(
        self,
        settings: ApiSettings,
        spec: ModelSpec,
        limits: Callable[[], TokenLimits],
        swaps: Swaps | None = None,
    ) -> None:
        self.name = settings.model_name
        self.names = settings.model_names
        self.adapters = AdapterCatalog(settings, spec)
        self._adapter: Adapter | None = None
        self.limits, self._swaps = limits, swaps
        self.tokenizer = Tokenizer(spec)
        self._max_streams = settings.max_streams_per_request
        self._is_caching = settings.enable_prefix_caching
        self._takes_snapshots = takes_snapshots(settings, spec)
        self._defaults = sampling_defaults(spec)
        self._template = ChatTemplate(self.tokenizer, settings)

    def with_adapter(self, adapter: Adapter) -> ServedModel:
        """The model as one request sees it, which keeps this version of the adapter to its end."""
        adapted = copy.copy(self)
        adapted.name, adapted._adapter = adapter.name, adapter
        return adapted

    def chat(self, chat: Conversation, options: Options, outcome: Outcome) -> Job:
        tokenizer, template, tenant = self.tokenizer, self._template, outcome.tenant
        params = self._params(options, prompts=1)
        if options.truncation is None:
            template.check_length(chat.messages, _listed(chat), self.limits().max_model_len)
        calls, text = allowed_calls(chat, template), self._render(chat)
        thinking = template.thinking(text, continues=chat.continue_final_message)
        reply = Reply(params.structured_outputs, calls, thinking, template.thoughts)
        if chat.tool_choice.mode == "required":
            # A stop string might cut a call short of its schema.
            reply, params = replace(reply, content=None), replace(params, stop=None)
        grammar = _NO_GRAMMAR
        if reply.content or chat.tool_choice.mode == "required":
            grammar = demanded_grammar(tokenizer, reply, options, tenant)
        elif calls:
            source, unenforced = optional_grammar(tokenizer, template, reply, chat, options, tenant)
            grammar = Grammar(source or "", unenforced)
        if params.max_tokens is None and params.logprobs is not None:
            most = MAX_LOGPROB_ENTRIES // (params.n * (1 + params.logprobs))
            params = replace(params, max_tokens=max(most, params.min_tokens))
        markers = tokenizer.control_tokens(
            reply.thoughts.markers + (calls.tool_format.markers if calls else "")
        )
        try:
            encode = self._caching(template.encode, tenant, options)
            prompt = self._prompt(text, encode, options, params)
            requests = self._requests([prompt], options, params, reply, grammar, outcome)
        except RequestError as error:
            error.param = "messages" if error.param == "prompt" else error.param
            raise
        if self._takes_snapshots and options.truncation is None:
            stable = template.stable_tokens(text, prompt, **self._template_inputs(chat))
            requests = [replace(it, stable_tokens=stable) for it in requests]
        parser = partial(_parser, reply, has_grammar=bool(grammar.source))
        choices = [
            Choice(index, it, Answer(tokenizer, params, markers), parser(), grammar.unchecked)
            for index, it in enumerate(requests)
        ]
        return Job(outcome.id, self.name, tokenizer, params, choices, grammar.unenforced)

    def completion(
        self, given: Sequence[str | Sequence[int]], options: Options, outcome: Outcome
    ) -> Job:
        tokenizer, params = self.tokenizer, self._params(options, len(given))
        reply, grammar = Reply(params.structured_outputs), _NO_GRAMMAR
        if reply.content:
            grammar = demanded_grammar(tokenizer, reply, options, outcome.tenant)
        encode = self._caching(tokenizer.encode, outcome.tenant, options)
        prompts = [self._prompt(it, encode, options, params) for it in given]
        requests = self._requests(prompts, options, params, reply, grammar, outcome)
        choices = [
            Choice(index, it, Answer(tokenizer, params), None, grammar.unchecked)
            for index, it in enumerate(requests)
        ]
        return Job(outcome.id, self.name, tokenizer, params, choices, grammar.unenforced)

    def tokenize(self, given: str | Conversation, *, add_special_tokens: bool) -> array[int]:
        """Clients count tokens to learn how much to cut, so the context length is no limit here."""
        if isinstance(given, str):
            return _encode_whole(given, self.tokenizer.encode, add_special_tokens, "prompt")
        text = self._render(given)
        return _encode_whole(text, self._template.encode, add_special_tokens, "messages")

    def _params(self, options: Options, prompts: int) -> SamplingParams:
        # Some clients always send an empty logit_bias, which must not lift the model's default.
        given = {name: it for name, it in options.sampling.items() if it != {}}
        params = SamplingParams(**self._defaults | given)
        if (streams := prompts * params.n) > self._max_streams:
            message = f"Prompts times n must not exceed {self._max_streams}, but is {streams}."
            raise RequestError(message, "n")
        return params

    def _render(self, chat: Conversation) -> str:
        return self._template.render(
            **self._template_inputs(chat),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )

    def _template_inputs(self, chat: Conversation) -> Json:
        effort = self._template.effort_variables(chat.effort) if chat.effort else {}
        return {
            "messages": [*map(_without_billing_line, chat.messages[:1]), *chat.messages[1:]],
            "tools": _listed(chat),
            "expects_calls": chat.tool_choice.mode != "none",
            "variables": effort | dict(chat.variables),
        }

    def _caching(self, encode: Encode, tenant: str, options: Options) -> Encode:
        namespace = cache_namespace(tenant, options.cache_salt)
        return partial(encode, namespace=namespace) if self._is_caching else encode

    def _prompt(
        self, given: str | Sequence[int], encode: Encode, options: Options, params: SamplingParams
    ) -> array[int]:
        limit, special = self.limits().max_model_len, options.add_special_tokens
        if not isinstance(given, str):
            tokens = token_array(given)
        elif options.truncation:
            tokens = _encode_whole(given, encode, special, "prompt")
        else:
            tokens = encode(given, add_special_tokens=special, limit=limit)
        if options.truncation is None:
            return tokens
        kept, keeps_end = options.truncation
        if kept < 0:
            kept = max(limit - (1 if params.max_tokens is None else params.max_tokens), 1)
        return tokens[-kept:] if keeps_end else tokens[:kept]

    def _requests(
        self,
        prompts: list[array[int]],
        options: Options,
        params: SamplingParams,
        reply: Reply,
        grammar: Grammar,
        outcome: Outcome,
    ) -> list[Request]:
        limits, requests, prediction = self.limits(), [], None
        if options.prediction is not None:
            prediction = self.tokenizer.beginning(options.prediction, limits.max_model_len)
        digest = self._adapter.digest if self._adapter else None
        weights = self._swaps.version if self._swaps else ""  # one for the whole response
        make_request = partial(
            Request,
            params=params,
            response=outcome.id,
            tenant=outcome.tenant,
            namespace=cache_namespace(outcome.tenant, options.cache_salt, digest),
            adapter=self._adapter,
            priority=options.priority,
            grammar=grammar.source or None,
            rules=token_rules(self.tokenizer, params, reply.thinking, reply.thoughts),
            prediction=prediction,
        )
        for index, prompt in enumerate(prompts):
            request = make_request(id=f"{outcome.id}-{index}", prompt=prompt).pinned(weights)
            limits.check(request)
            _check_room(options, len(prompt), limits.max_model_len)
            requests += choice_requests(request)
        _check_logprobs_size(requests)
        return requests


_NO_GRAMMAR = Grammar("")


def _parser(reply: Reply, *, has_grammar: bool) -> ReplyParser:
    calls = reply.calls
    return ReplyParser(
        thoughts=reply.thoughts,
        thinking=reply.thinking == "begun",
        tool_format=calls.tool_format if calls else None,
        tools=calls.parameters if calls else None,
        parallel_calls=calls.parallel if calls else True,
        only_name_first=has_grammar,
    )


def _listed(chat: Conversation) -> list[Json]:
    return [tool.definition for tool in chat.tools if tool.is_listed]


def _without_billing_line(message: Json) -> Json:
    content = message.get("content")
    if message["role"] not in ("system", "developer") or not content:
        return message
    if isinstance(content, str):
        return message | {"content": _BILLING_LINE.sub("", content)}
    is_billing = _BILLING_LINE.fullmatch(content[0].get("text", ""))
    return message | {"content": content[1:]} if is_billing else message


def _encode_whole(text: str, encode: Encode, add_special_tokens: bool, param: str) -> array[int]:
    if (size := len(text.encode(errors="replace"))) > MAX_TOKENIZED:
        raise RequestError(f"The text has {size} bytes; the limit is {MAX_TOKENIZED}.", param)
    return encode(text, add_special_tokens=add_special_tokens, limit=MAX_TOKENIZED)


def _check_room(options: Options, prompt_length: int, max_model_len: int) -> None:
    name, length = options.promised_length or ("", 0)
    if prompt_length + length > max_model_len:
        raise ContextLengthError(
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"{prompt_length} and {name} asks for {length} more.",
            name,
        )


def _check_logprobs_size(requests: list[Request]) -> None:
    params, entries = requests[0].params, 0
    if params.logprobs is not None:
        assert params.max_tokens is not None
        entries += len(requests) * params.max_tokens * (1 + params.logprobs)
    if params.prompt_logprobs is not None:
        entries += sum(len(request.prompt) for request in requests) * (1 + params.prompt_logprobs)
    if entries > MAX_LOGPROB_ENTRIES:
        raise RequestError(
            f"The response could hold {entries} logprobs; the limit is {MAX_LOGPROB_ENTRIES}. "
            "Ask for fewer alternatives, choices or tokens.",
            "prompt_logprobs" if params.logprobs is None else "logprobs",
        )
