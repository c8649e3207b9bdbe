"""Decides which calls a chat's answer may have, and how much of it a grammar enforces."""

import contextlib
from dataclasses import replace

from warmkv.deployments.api.requests import Conversation, Options
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.chat_template import ChatTemplate
from warmkv.engine.frontend.reply_grammar import Calls, Grammar, Reply, compile_reply
from warmkv.engine.frontend.tokenizer import Tokenizer

_ANY_OBJECT = {"type": "object"}
_GIVEN_UP = frozenset({"parameters"})


def allowed_calls(chat: Conversation, template: ChatTemplate) -> Calls | None:
    choice, parameters = chat.tool_choice, {tool.name: tool.parameters for tool in chat.tools}
    if len(parameters) < len(chat.tools):
        raise RequestError("Two tools have the same name.", "tools")
    if choice.mode == "none":
        return None
    if choice.names is not None:
        if missing := choice.names - parameters.keys():
            message = f"tool_choice asks for {min(missing)!r}, which is not in tools."
            raise RequestError(message, "tool_choice")
        parameters = {name: it for name, it in parameters.items() if name in choice.names}
    if not parameters and choice.mode == "required":
        raise RequestError("tool_choice asks for a call, but allows no tool.", "tool_choice")
    return Calls(template.tool_format, parameters, choice.parallel) if parameters else None


def demanded_grammar(tokenizer: Tokenizer, reply: Reply, options: Options, tenant: str) -> Grammar:
    """For a format or a call that the client demands. What cannot be had is an error."""
    if options.sampling.get("min_tokens"):  # a grammar may allow nothing but the end
        raise RequestError("min_tokens cannot be used with a schema.", "min_tokens")
    try:
        return compile_reply(tokenizer, reply, tenant)
    except RequestError as error:
        param = options.format_field if reply.content else "tools"
        raise RequestError(f"{param}: {error}", param) from None


def optional_grammar(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    reply: Reply,
    chat: Conversation,
    options: Options,
    tenant: str,
) -> tuple[str | None, frozenset[str]]:
    """For a model that is free to call or not: a grammar, and what it leaves unenforced.

    Only what could go wrong without one gets one, and a schema that has none fails no request.
    """
    calls, choice = reply.calls, chat.tool_choice
    assert calls
    form = calls.tool_format
    strict = {it.name for it in chat.tools if it.is_strict or not template.has_own_calls}
    # Arguments in any other syntax are turned into valid JSON as they are read.
    if not (strict or choice.names is not None or (choice.needs_json and not form.arguments)):
        return None, frozenset()
    attempts = [(strict, frozenset[str]()), (set(), _GIVEN_UP)]
    for enforced, given_up in () if options.sampling.get("min_tokens") else attempts:
        parameters = {n: p if n in enforced else _ANY_OBJECT for n, p in calls.parameters.items()}
        free = replace(reply, calls=replace(calls, parameters=parameters), is_free=True)
        with contextlib.suppress(RequestError):
            grammar = compile_reply(tokenizer, free, tenant)
            return grammar.source, grammar.unenforced | given_up
    return None, _GIVEN_UP
