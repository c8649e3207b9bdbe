"""vLLM's /tokenize and /detokenize."""

from warmkv.deployments.api.jobs import MAX_TOKENIZED, ServedModel
from warmkv.deployments.api.protocols.chat import ChatFields, ChatMessage
from warmkv.deployments.api.protocols.openai_fields import OpenAiBody
from warmkv.deployments.api.requests import Json, ToolChoice
from warmkv.deployments.api.schemas import Messages, Tokens
from warmkv.engine.errors import RequestError


class TokenizeBody(OpenAiBody, ChatFields):
    messages: Messages[ChatMessage] = []
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(OpenAiBody):
    tokens: Tokens


def tokenize(model: ServedModel, body: TokenizeBody) -> Json:
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Send either prompt or messages.", "prompt")
    special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    given = body.conversation(ToolChoice()) if body.prompt is None else body.prompt
    tokens = model.tokenize(given, add_special_tokens=special)
    length = model.limits().max_model_len
    return {"count": len(tokens), "max_model_len": length, "tokens": tokens.tolist()}


def detokenize(model: ServedModel, body: DetokenizeBody) -> Json:
    size = len(model.tokenizer.token_bytes)
    if len(body.tokens) > MAX_TOKENIZED:
        message = f"tokens has {len(body.tokens)} entries; the limit is {MAX_TOKENIZED}."
        raise RequestError(message, "tokens")
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < size:
        raise RequestError(f"Token ids must be from 0 to {size - 1}.", "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens)}
