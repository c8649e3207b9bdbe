"""A choice in the shape of /v1/chat/completions."""

import secrets

from warmkv.deployments.api.choice import LOWEST_LOGPROB, Choice, Json
from warmkv.engine.frontend.answer import Answer, Piece
from warmkv.engine.frontend.reply_parser import CallDelta, ReplyDelta, ReplyParser
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.scheduler.request import Request


class ChatChoice(Choice):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(
        self,
        index: int,
        request: Request,
        answer: Answer,
        tokenizer: Tokenizer,
        parser: ReplyParser,
    ) -> None:
        super().__init__(index, request, answer, tokenizer)
        self._parser = parser

    def chunk(self, piece: Piece) -> Json | None:
        reply = self._parse(piece)
        delta: Json = {"role": "assistant", "content": ""} if self._is_first else {}
        if reply.reasoning:
            delta["reasoning_content"] = reply.reasoning
        if reply.content:
            delta["content"] = reply.content
        if reply.calls:
            delta["tool_calls"] = [{"index": call.index, **_call(call)} for call in reply.calls]
        if not (delta or piece.scored or piece.finish_reason):
            return None
        return self._entry("delta", delta, self._logprobs(piece))

    def whole(self, piece: Piece) -> Json:
        reply = self._parse(piece)
        message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [_call(call) for call in reply.calls]
        return self._entry("message", message, self._logprobs(piece))

    def _parse(self, piece: Piece) -> ReplyDelta:
        parser = self._parser
        reply = parser.feed(piece.text, is_last=piece.finish_reason is not None)
        has_called = piece.finish_reason == "stop" and parser.calls and not parser.in_call
        self.finish_reason = "tool_calls" if has_called else piece.finish_reason
        return reply

    def _logprobs(self, piece: Piece) -> Json | None:
        if not piece.scored:
            return None
        content = [
            self._logprob(token, logprobs.logprob)
            | {"top_logprobs": [self._logprob(*other) for other in logprobs.top]}
            for token, logprobs, _ in piece.scored
        ]
        return {"content": content, "refusal": None}

    def _logprob(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.label(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes[token]),
        }


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
