"""A small OpenAI-compatible server with a prefix cache, whose answers a test can replace."""

import json

from aiohttp import web

BLOCK_SIZE = 8


def frame(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def text_frame(text, finish_reason=None):
    return frame(choices=[{"index": 0, "text": text, "finish_reason": finish_reason}])


def usage_frame(completion_tokens, prompt_tokens=1, **more):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, **more}
    return frame(choices=[], usage=usage)


def event_stream(*frames):
    return web.Response(body=b"".join(frames), content_type="text/event-stream")


class MockOpenAI:
    def __init__(self):
        self.url = None  # set by whoever serves `app`
        self.key = None
        self.models = ["mock-model"]
        self.tokens_per_chunk = 1
        self.reports_cache = True
        self.intercept = None  # async (request, body) -> a response, or None to answer as usual
        self.bodies = []
        self._prefix_tree = {}
        self.app = web.Application(middlewares=[self._check_key])
        self.app.router.add_get("/v1/models", self._list_models)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_post("/v1/chat/completions", self._chat)

    @web.middleware
    async def _check_key(self, request, handler):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "Wrong key."}}, status=401)
        return await handler(request)

    async def _list_models(self, request):
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def _complete(self, request):
        body = await request.json()
        prompt, tokens = body["prompt"], body["max_tokens"]
        cached = self._match_and_cache(prompt)
        self.bodies.append(body)
        if self.intercept and (response := await self.intercept(request, body)) is not None:
            return response
        details = {"cached_tokens": cached} if self.reports_cache else None
        return event_stream(
            b": a comment, as proxies send\n\n",
            *(text_frame("x") for _ in range(0, tokens, self.tokens_per_chunk)),
            text_frame("", "length"),
            usage_frame(tokens, len(prompt), prompt_tokens_details=details),
            b"data: [DONE]\n\n",
        )

    async def _chat(self, request):
        """Answers with a token for each message."""
        self.bodies.append(body := await request.json())
        return event_stream(
            frame(choices=[{"delta": {"role": "assistant", "content": None}}]),
            *(frame(choices=[{"delta": {"content": "x"}}]) for _ in body["messages"]),
            frame(choices=[{"delta": {}, "finish_reason": "stop"}]),
            usage_frame(len(body["messages"])),
        )

    def _match_and_cache(self, prompt):
        """Matches whole blocks, so that random prompts never hit by chance."""
        node, cached = self._prefix_tree, 0
        for start in range(0, len(prompt), BLOCK_SIZE):
            block = tuple(prompt[start : start + BLOCK_SIZE])
            cached += len(block) if block in node else 0
            node = node.setdefault(block, {})
        return cached
