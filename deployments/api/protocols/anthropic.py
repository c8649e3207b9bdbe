"""Anthropic's Messages API: its responses, events and errors."""

import secrets
from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256

from pydantic_core import from_json, to_json

from warmkv.deployments.api.choice import Choice, Delta, Usage
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.jobs import Job, ServedModel
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols.anthropic_body import CountTokensBody, MessagesBody
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.writer import Writer
from warmkv.engine.frontend.reply import Arguments, Call, Part, Reasoning, Text

VERSION_HEADER = "anthropic-version"  # which its SDKs always send

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {  # by part, the delta's type and its key
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    Arguments: ("input_json_delta", "partial_json"),
}


def prepare(model: ServedModel, body: MessagesBody, outcome: Outcome) -> "MessageWriter":
    job = model.chat(body.conversation(), body.options(), outcome)
    return MessageWriter(job, streams=body.stream)


def count_tokens(model: ServedModel, body: CountTokensBody) -> Json:
    return {"input_tokens": len(model.tokenize(body.conversation(), add_special_tokens=False))}


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "api_error"
    # Agents look for these words, and shorten their history when they see them.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    detail = {"type": _ERROR_TYPES.get(error.status, kind), "message": lead + error.message}
    return {"type": "error", "error": detail}


def model_info(card: Json) -> Json:
    """OpenAI's description of a model, with the fields that Anthropic's has."""
    return card | {
        "type": "model",
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
    }


class MessageWriter(Writer):
    def __init__(self, job: Job, *, streams: bool) -> None:
        super().__init__(job, streams=streams)
        self._blocks: list[Json] = []
        self._open: type | None = None  # the kind of part that the last block takes
        self._texts: list[str] = []  # of that block
        self._has_begun = False

    def events(self, choice: Choice, delta: Delta) -> str:
        events = []
        if not self._has_begun:
            self._has_begun = True
            usage = Usage(len(choice.request.prompt), choice.answer.cached_tokens, 0, 0)
            events.append(self._named_event("message_start", message=self._message([], usage)))
        events += map(self._add, delta.parts)
        if delta.finish_reason:
            events.append(("" if self._blocks else self._begin(Text(""))) + self._close())
        return "".join(events)

    def last_events(self, usage: Usage) -> str:
        ending = self._named_event("message_delta", delta=self._ending(), usage=_usage(usage))
        return ending + self._named_event("message_stop")

    def error_events(self, error: ApiError) -> str:
        return self._named_event("error", error=error_body(error)["error"])

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        self.events(self.job.choices[0], deltas[0])
        return self._message(self._blocks, usage) | self._ending()

    def _add(self, part: Part) -> str:
        if isinstance(part, Call):
            return self._close() + self._begin(part)
        events = "" if self._open is type(part) else self._close() + self._begin(part)
        self._texts.append(part.text)
        kind, key = _DELTAS[type(part)]
        return events + self._event("delta", delta={"type": kind, key: part.text})

    def _begin(self, part: Part) -> str:
        block: Json = {"type": "text", "text": ""}
        if isinstance(part, Reasoning):
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif isinstance(part, Call):
            call_id = f"toolu_{secrets.token_hex(12)}"
            block = {"type": "tool_use", "id": call_id, "name": part.name, "input": {}}
        self._blocks.append(block)
        self._open, self._texts = Arguments if isinstance(part, Call) else type(part), []
        return self._event("start", content_block=block)

    def _close(self) -> str:
        if self._open is None:
            return ""
        block, text, events = self._blocks[-1], "".join(self._texts), ""
        if self._open is Text:
            block["text"] = text
        elif self._open is Reasoning:
            # Clients send back only thinking that has a signature. Nothing here checks it.
            signature = b64encode(sha256(text.encode()).digest()).decode()
            block |= {"thinking": text, "signature": signature}
            events = self._event("delta", delta={"type": "signature_delta", "signature": signature})
        else:
            with suppress(ValueError):  # as its SDK reads a call that `max_tokens` has cut
                arguments = from_json(text, allow_partial=True)
                block["input"] = from_json(to_json(arguments, inf_nan_mode="null"))  # as for 1e999
        self._open = None
        return events + self._event("stop")

    def _event(self, kind: str, **fields: object) -> str:
        return self._named_event(f"content_block_{kind}", index=len(self._blocks) - 1, **fields)

    def _message(self, content: list[Json], usage: Usage) -> Json:
        return {
            "id": f"msg_{self.job.id}",
            "type": "message",
            "role": "assistant",
            "model": self.job.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _ending(self) -> Json:
        [choice] = self.job.choices
        reason, sequence = "end_turn", None
        if choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif choice.finish_reason == "length":
            is_asked = len(choice.answer.tokens) == self.job.params.max_tokens
            reason = "max_tokens" if is_asked else "model_context_window_exceeded"
        elif isinstance(choice.answer.stop_reason, str):
            reason, sequence = "stop_sequence", choice.answer.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(usage: Usage) -> Json:
    """Anthropic's three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
