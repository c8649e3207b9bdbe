"""OpenAI's Responses API: a response, and the events that build it."""

import json
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count

from pydantic_core import from_json

from warmkv.deployments.api.choice import Choice, Delta, Usage
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.jobs import Job, ServedModel
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols.openai_chunks import token_logprobs
from warmkv.deployments.api.protocols.responses_body import ResponsesBody
from warmkv.deployments.api.protocols.responses_items import (
    CUSTOM_INPUT,
    Item,
    as_listed,
    qualified,
)
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.response_store import StoredResponse
from warmkv.deployments.api.writer import Write, Writer
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.answer import ScoredToken
from warmkv.engine.frontend.reply import Arguments, Call, Part, Reasoning, Text

# Whoever has an id and the tenant's key can read the text, so it is not the id in the log.
_SECRET_BYTES = 24

Keep = Callable[[str, StoredResponse], Awaitable[bool]]  # takes an id; says whether it is stored


def prepare(
    model: ServedModel,
    body: ResponsesBody,
    outcome: Outcome,
    items: list[Item] | None = None,  # with those of earlier responses, and no references
    keep: Keep | None = None,
) -> "ResponseWriter":
    if items is None and body.previous_response_id:
        raise RequestError("Only a server has earlier responses.", "previous_response_id")
    items = body.items if items is None else items
    try:
        job = model.chat(body.conversation(items), body.options(), outcome)
    except RequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        raise
    inputs = [as_listed(it, f"item_{secrets.token_hex(12)}") for it in items if body.store and keep]
    return ResponseWriter(job, body, json.dumps(inputs).encode(), keep if body.store else None)


def response_of(item_id: str) -> str:
    """The id of the response that has this output item."""
    return f"resp_{item_id.partition('_')[2][: 2 * _SECRET_BYTES]}"


class ResponseWriter(Writer):
    repeats_logprobs = True

    def __init__(self, job: Job, body: ResponsesBody, inputs: bytes, keep: Keep | None) -> None:
        super().__init__(job, streams=body.stream)
        self._inputs, self._keep = inputs, keep
        self._secret = secrets.token_hex(_SECRET_BYTES)
        self._tools = {qualified(ns, it.name or ""): (ns, it) for ns, it in body.declared_tools()}
        self._response = _unanswered(f"resp_{self._secret}", job, body)
        self._response["store"] = keep is not None
        self._output: list[Json] = self._response["output"]
        self._numbers = count()
        self._has_begun = False
        self._open: type | None = None  # the kind of part that the last item takes
        self._texts: list[str] = []  # of that item
        self._logprobs: list[Json] = []  # of that item
        self._unsent = deque[ScoredToken]()
        self._text_length = 0  # of all messages

    def events(self, choice: Choice, delta: Delta) -> str:
        events: list[str] = []
        if not self._has_begun:
            self._has_begun = True
            events += (
                self._event(it, response=self._response) for it in ("created", "in_progress")
            )
        self._unsent += delta.text_scored
        events += map(self._add, delta.parts)
        if delta.finish_reason:
            events.append("" if self._output else self._begin(Text("")))
            is_cut = delta.finish_reason == "length" or choice.is_in_call
            events.append(self._close("incomplete" if is_cut else "completed"))
        return "".join(events)

    def last_events(self, usage: Usage) -> str:
        return self._event(self._response["status"], response=self._response)

    def error_events(self, error: ApiError) -> str:
        """The SDK raises on the first. Agents with a parser of their own need the second."""
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        failed = {
            "status": "failed",
            "store": False,
            "error": {"code": code, "message": error.message},
        }
        fields = {"code": error.code, "message": error.message, "param": error.param}
        events = self._named_event(
            "error", sequence_number=next(self._numbers), **fields, **error.body
        )
        return events + self._event("failed", response=self._response | failed)

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        self.events(self.job.choices[0], deltas[0])
        return self._response  # which `keep` completes

    async def keep(self, usage: Usage, write: Write) -> None:
        response = self._response
        response |= {
            "status": "completed",
            "completed_at": int(time.time()),
            "usage": _usage(usage),
        }
        if self.job.choices[0].finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            response |= {
                "status": "incomplete",
                "completed_at": None,
                "incomplete_details": details,
            }
        if self._keep:
            text = await write(partial(self.encode, response))
            stored = StoredResponse(text.encode(), self._inputs)
            response["store"] = await self._keep(response["id"], stored)

    def _add(self, part: Part) -> str:
        if isinstance(part, Call):
            return self._close() + self._begin(part)
        events = "" if self._open is type(part) else self._close() + self._begin(part)
        self._texts.append(part.text)
        match self._output[-1]["type"]:
            case "message":
                logprobs = self._take_logprobs(part.text)
                events += self._of_part("output_text.delta", delta=part.text, logprobs=logprobs)
            case "reasoning":
                events += self._of_part("reasoning_text.delta", delta=part.text)
            case "function_call":
                events += self._of_item("function_call_arguments.delta", delta=part.text)
        return events

    def _begin(self, part: Part) -> str:
        item: Json
        if isinstance(part, Call):
            namespace, tool = self._tools[part.name]
            prefix, item = "fc", {"type": "function_call", "arguments": ""}
            if tool.type == "custom":
                prefix, item = "ctc", {"type": "custom_tool_call", "input": ""}
            item |= {"call_id": f"call_{secrets.token_hex(12)}", "name": tool.name}
            item |= {"namespace": namespace} if namespace else {}
        elif isinstance(part, Reasoning):
            prefix, item = "rs", {"type": "reasoning", "summary": [], "content": []}
        else:
            prefix, item = "msg", {"type": "message", "role": "assistant", "content": []}
        index = len(self._output)
        self._output.append(
            {"id": f"{prefix}_{self._secret}{index:x}", "status": "in_progress"} | item
        )
        self._open = Arguments if isinstance(part, Call) else type(part)
        self._texts, self._logprobs = [], []
        events = self._event("output_item.added", output_index=index, item=self._output[-1])
        if "content" in item:
            events += self._of_part("content_part.added", part=self._part(""))
        return events

    def _close(self, status: str = "completed") -> str:
        if self._open is None:
            return ""
        item, text = self._output[-1], "".join(self._texts)
        match item["type"]:
            case "function_call":
                item["arguments"] = text
                events = self._of_item(
                    "function_call_arguments.done", name=item["name"], arguments=text
                )
            case "custom_tool_call":
                item["input"] = text = _custom_input(text)
                events = self._of_item("custom_tool_call_input.delta", delta=text)
                events += self._of_item("custom_tool_call_input.done", input=text)
            case kind:
                if kind == "message":
                    events = self._of_part("output_text.done", text=text, logprobs=self._logprobs)
                else:
                    events = self._of_part("reasoning_text.done", text=text)
                item["content"] = [self._part(text)]
                events += self._of_part("content_part.done", part=item["content"][0])
        item["status"], self._open = status, None
        return events + self._event(
            "output_item.done", output_index=len(self._output) - 1, item=item
        )

    def _take_logprobs(self, text: str) -> list[Json]:
        self._text_length += len(text)
        scored = []
        while self._unsent and self._unsent[0].offset < self._text_length:
            scored.append(self._unsent.popleft())
        logprobs = token_logprobs(self.job.tokenizer, scored)
        self._logprobs += logprobs
        return logprobs

    def _part(self, text: str) -> Json:
        if self._open is Reasoning:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _of_part(self, kind: str, **fields: object) -> str:
        return self._of_item(kind, content_index=0, **fields)

    def _of_item(self, kind: str, **fields: object) -> str:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        if not self.streams:
            return ""
        return self._named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _unanswered(response_id: str, job: Job, body: ResponsesBody) -> Json:
    given = body.model_dump(
        include={"tools", "text", "reasoning"}, exclude_none=True, by_alias=True
    ) | body.model_dump(include={"tool_choice"}, exclude_unset=True)
    if not isinstance(choice := body.tool_choice, str) and choice.type == "allowed_tools":
        given["tool_choice"] = {"mode": choice.mode, "tools": []} | given["tool_choice"]
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": job.model,
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": body.max_output_tokens,
        "temperature": job.params.temperature,
        "top_p": job.params.top_p,
        "tool_choice": "auto",
        "parallel_tool_calls": body.parallel_tool_calls,
        "truncation": "disabled",
        "metadata": body.metadata,
    } | given


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _custom_input(arguments: str) -> str:
    with suppress(ValueError):
        given = from_json(arguments, allow_partial="trailing-strings").get(CUSTOM_INPUT, "")
        return given if isinstance(given, str) else arguments
    return arguments
