"""Checks a request's body against the model, and turns it into work for engines."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from warmkv.deployments.api.chat_choice import ChatChoice
from warmkv.deployments.api.choice import Choice
from warmkv.deployments.api.completion_choice import CompletionChoice
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.schemas import (
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    GenerationBody,
    Sampling,
    TokenizeBody,
    Tool,
)
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.errors import ContextLengthError, RequestError
from warmkv.engine.frontend.answer import Answer
from warmkv.engine.frontend.arguments import Schema
from warmkv.engine.frontend.chat_template import ChatTemplate
from warmkv.engine.frontend.reply_formats import THINK, TOOL_FORMATS, Thoughts
from warmkv.engine.frontend.reply_grammar import Calls, Thinking, reply_grammar
from warmkv.engine.frontend.reply_parser import ReplyParser
from warmkv.engine.frontend.requests import (
    choice_requests,
    sampling_defaults,
    token_array,
)
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.kv.namespace import cache_namespace
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Request, TokenLimits
from warmkv.engine.scheduler.sampling_params import SamplingParams

MAX_LOGPROB_ENTRIES = 2**22  # in one response
MAX_TOKENIZED = 2**21  # characters to /tokenize, and tokens to /detokenize


@dataclass(frozen=True)
class Job:
    model: str
    body: GenerationBody
    choices: list[Choice]  # `body.n` for the first prompt, then for the second, and so on


class ServedModel:
    """Its methods compute for as long as the text is long, so a server calls them on threads."""

    def __init__(
        self, settings: ApiSettings, spec: ModelSpec, limits: Callable[[], TokenLimits]
    ) -> None:
        self.name = settings.model_name
        self.limits = limits
        self._max_streams = settings.max_streams_per_request
        self._defaults = sampling_defaults(spec)
        self._tokenizer = Tokenizer(spec)
        self.grammars = self._tokenizer.grammars
        self._template = ChatTemplate(self._tokenizer, settings.chat_template)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"This server has the model {self.name!r}, not {name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def chat(self, body: ChatBody, outcome: Outcome) -> Job:
        if body.echo:
            raise RequestError("echo is supported for completions only.", "echo")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self._check_streams(body.n)
        text = self._render(body)
        calls, thinking = self._allowed_calls(body), self._thinking(body, text)
        thoughts = self._template.thoughts
        must_call = calls is not None and body.tool_choice != "auto"
        schema = None if must_call else _schema(body)
        grammar = None
        if must_call or schema is not None:
            grammar = self._grammar(outcome.tenant, schema, calls, thinking, thoughts)
        params = self._params(
            body,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            stop=None if must_call else body.stop,  # or a call might not fit its schema
        )
        if params.max_tokens is None and params.logprobs is not None:
            most = MAX_LOGPROB_ENTRIES // (params.n * (1 + params.logprobs))
            params = replace(params, max_tokens=max(most, params.min_tokens))
        try:
            prompt = self._encode(text, body.add_special_tokens)
            requests = self._requests(body, outcome, [prompt], params, grammar)
        except RequestError as error:
            error.param = "messages" if error.param == "prompt" else error.param
            raise
        choices: list[Choice] = []
        markers = self._tokenizer.control_tokens(
            thoughts.markers + (calls.tool_format.markers if calls else "")
        )
        for request in requests:
            parser = ReplyParser(
                thoughts=thoughts,
                thinking=thinking == "begun",
                tool_format=calls.tool_format if calls else None,
                tools=calls.parameters if calls else None,
                parallel_calls=body.parallel_tool_calls,
            )
            answer = Answer(self._tokenizer, params, markers)
            choices.append(ChatChoice(len(choices), request, answer, self._tokenizer, parser))
        return Job(self.name, body, choices)

    def completion(self, body: CompletionBody, outcome: Outcome) -> Job:
        is_one = isinstance(body.prompt, str) or not body.prompt or type(body.prompt[0]) is int
        given = cast("list[str | list[int]]", [body.prompt] if is_one else body.prompt)
        default_length = max(SamplingParams.max_tokens or 0, body.min_tokens)
        params = self._params(
            body,
            max_tokens=default_length if body.max_tokens is None else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        self._check_streams(len(given) * body.n)
        schema = _schema(body)
        grammar = None if schema is None else self._grammar(outcome.tenant, schema, None, "never")
        prompts = [
            self._encode(one, body.add_special_tokens) if isinstance(one, str) else token_array(one)
            for one in given
        ]
        choices: list[Choice] = []
        for index, request in enumerate(self._requests(body, outcome, prompts, params, grammar)):
            echo = None
            if body.echo:
                prompt = given[index // body.n]
                echo = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
            answer = Answer(self._tokenizer, params)
            choices.append(CompletionChoice(index, request, answer, self._tokenizer, echo))
        return Job(self.name, body, choices)

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (not body.messages):
            raise RequestError("Send either prompt or messages.", "prompt")
        text = self._render(body) if body.prompt is None else body.prompt
        if len(text) > MAX_TOKENIZED:
            param = "messages" if body.messages else "prompt"
            raise RequestError(f"The text must have at most {MAX_TOKENIZED} characters.", param)
        special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        # Clients count tokens to learn how much to cut, so the context length is no limit here.
        tokens = self._tokenizer.encode(text, add_special_tokens=special, limit=MAX_TOKENIZED)
        length = self.limits().max_model_len
        return {"count": len(tokens), "max_model_len": length, "tokens": tokens.tolist()}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        size = len(self._tokenizer.token_bytes)
        if len(body.tokens) > MAX_TOKENIZED:
            raise RequestError(f"tokens must have at most {MAX_TOKENIZED} entries.", "tokens")
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < size:
            raise RequestError(f"Token ids must be from 0 to {size - 1}.", "tokens")
        return {"prompt": self._tokenizer.decode(body.tokens)}

    def _check_streams(self, streams: int) -> None:
        if streams > self._max_streams:
            raise RequestError(f"Prompts times n must not exceed {self._max_streams}.", "n")

    def _render(self, body: Conversation) -> str:
        return self._template.render(
            [message.model_dump(exclude_none=True) for message in body.messages],
            tools=[tool.model_dump(exclude_none=True) for tool in body.tools],
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            variables=body.chat_template_kwargs,
        )

    def _encode(self, text: str, add_special_tokens: bool) -> array[int]:
        limit = self.limits().max_model_len
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, limit=limit)

    def _params(self, body: GenerationBody, **overrides: Any) -> SamplingParams:
        given = body.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        return SamplingParams(**self._defaults | given | overrides)

    def _allowed_calls(self, body: ChatBody) -> Calls | None:
        parameters = {tool.function.name: tool.function.parameters for tool in body.tools}
        if len(parameters) < len(body.tools):
            raise RequestError("Two tools have the same name.", "tools")
        choice = body.tool_choice
        if choice == "none" or (choice == "auto" and not parameters):
            return None
        if isinstance(choice, Tool):
            parameters = {n: p for n, p in parameters.items() if n == choice.function.name}
        if not parameters:
            raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
        if self._template.tool_format is None:
            known = ", ".join(dict.fromkeys(it.name for it in TOOL_FORMATS))
            message = f"This chat template's tool calls are in none of the known formats: {known}."
            raise RequestError(message, "tools")
        parallel = body.parallel_tool_calls and not isinstance(choice, Tool)
        return Calls(self._template.tool_format, parameters, parallel)

    def _thinking(self, body: ChatBody, prompt: str) -> Thinking:
        end, thoughts = prompt.rstrip(), self._template.thoughts
        if end.endswith(thoughts.opener):
            return "begun"
        is_over = end.endswith(thoughts.closer) or body.continue_final_message
        return "optional" if self._template.may_think and not is_over else "never"

    def _grammar(
        self,
        tenant: str,
        schema: Schema | None,
        calls: Calls | None,
        thinking: Thinking,
        thoughts: Thoughts = THINK,
    ) -> str:
        try:
            grammar = reply_grammar(self._tokenizer, schema, calls, thinking, thoughts)
            self.grammars(grammar, tenant)
        except RecursionError:
            raise RequestError("tools: A schema has too long a chain of $refs.", "tools") from None
        except RequestError as error:
            param = "tools" if schema is None else "response_format"
            raise RequestError(f"{param}: {error}", param) from None
        return grammar

    def _requests(
        self,
        body: GenerationBody,
        outcome: Outcome,
        prompts: list[array[int]],
        params: SamplingParams,
        grammar: str | None,
    ) -> list[Request]:
        if grammar and params.min_tokens:  # a grammar may allow nothing but the end
            raise RequestError("min_tokens cannot be used with a schema.", "min_tokens")
        limits, requests = self.limits(), []
        prediction = None
        if body.prediction:
            prediction = self._tokenizer.beginning(body.prediction.text, limits.max_model_len)
        for index, prompt in enumerate(prompts):
            request = Request(
                id=f"{outcome.id}-{index}",
                prompt=prompt,
                params=params,
                response=outcome.id,
                tenant=outcome.tenant,
                namespace=cache_namespace(outcome.tenant, body.cache_salt),
                grammar=grammar,
                prediction=prediction,
            )
            limits.check(request)
            _check_room(body, len(prompt), limits.max_model_len)
            requests += choice_requests(request)
        _check_logprobs_size(requests)
        return requests


def _schema(body: GenerationBody) -> Schema | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise RequestError("response_format.json_schema is missing.", "response_format")
    return wanted.json_schema.schema_


def _check_room(body: GenerationBody, prompt_length: int, max_model_len: int) -> None:
    """Only a length that the client itself has asked for is refused. A default is cut short."""
    names = ["max_completion_tokens", "max_tokens", "min_tokens"]
    name = next((name for name in names if getattr(body, name, None)), None)
    if name and prompt_length + getattr(body, name) > max_model_len:
        raise ContextLengthError(
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"{prompt_length} and {name} asks for {getattr(body, name)} more.",
            name,
        )


def _check_logprobs_size(requests: list[Request]) -> None:
    params = requests[0].params
    if params.logprobs is None:
        return
    assert params.max_tokens is not None
    positions = len(requests) * params.max_tokens
    if params.prompt_logprobs is not None:
        positions += sum(len(request.prompt) for request in requests)
    if (entries := positions * (1 + params.logprobs)) > MAX_LOGPROB_ENTRIES:
        raise RequestError(
            f"The response could hold {entries} logprobs; the limit is {MAX_LOGPROB_ENTRIES}. "
            "Ask for fewer alternatives, choices or tokens.",
            "logprobs",
        )
