"""The HTTP API on a loopback port without Ray, and a fleet that says what it is told to."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import uvicorn

from warmkv.deployments.api.catalog import Catalog, Target
from warmkv.deployments.api.contract import Delivery
from warmkv.deployments.api.routes import build_api
from warmkv.deployments.ingress.admission import AdmissionQueue
from warmkv.engine.scheduler.request import TokenLogprobs, Update

DEADLINE_S = 120

# SmolLM2's turns, with tools in the Hermes format.
HERMES_TEMPLATE = """\
{%- if tools %}<|im_start|>system
You can call these tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Write <tool_call>{"name": ..., "arguments": ...}</tool_call> for it.<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ prefill }}{% endif %}"""

LLAMA3_TEMPLATE = """\
{{ bos_token }}
{%- if tools %}Call one of {{ tools | tojson }} as {"name": ..., "parameters": ...}.{% endif %}
{%- for message in messages %}[{{ message.role }}]{{ message.content }}
{%- if message.tool_calls | length > 1 %}{{ raise_exception("One call a turn.") }}{% endif %}
{%- for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
{%- endfor %}[assistant]"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}, "metric": {"type": "boolean"}},
            "required": ["city", "metric"],
            "additionalProperties": False,
        },
    },
}


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


class ScriptedFleet:
    """Answers with `script`: tokens, one to an update, up to an exception if there is one."""

    def __init__(self):
        self.script = []
        self.requests = []
        self.open_streams = 0
        self.health = None
        self.queue = AdmissionQueue(512)

    def refusal(self, tenant, *, ahead):
        return self.queue.refusal(tenant, ahead)

    async def stream(self, request):
        self.requests.append(request)
        self.open_streams += 1
        try:
            for count, token in enumerate(self.script, 1):
                await asyncio.sleep(0)
                if isinstance(token, Exception):
                    raise token
                reason = "length" if count == request.params.max_tokens else None
                reason = "stop" if count == len(self.script) else reason
                update = Update(request.id, 0, token, finish_reason=reason)
                if request.params.logprobs is not None:
                    update.logprobs = TokenLogprobs(-count, ())
                yield Delivery("scripted", [update])
                if reason:
                    return
        finally:
            self.open_streams -= 1

    async def check_health(self):
        if self.health:
            raise self.health


class ApiServer:
    """`client` is the official SDK. `post` and `connect` are for what it would never send."""

    def __init__(self, port, fleet, model, key):
        self.port, self.fleet, self.model, self.key = port, fleet, model, key
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def last_prompt(self):
        """Of a scripted fleet, as text."""
        tokens = self.fleet.requests[-1].prompt.tolist()
        return self.post("/detokenize", {"tokens": tokens})[1]["prompt"]

    def chat(self, messages, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model=self.model, messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=self.model, prompt=prompt, **fields)

    def fetch(self, path, body=None, *, key=None, headers=(), method=None):
        """The status, headers and text of a response."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        credentials = {} if key == "" else {"Authorization": f"Bearer {key or self.key}"}
        request = Request(self.url + path, data, credentials | dict(headers), method=method)
        try:
            response = urlopen(request, timeout=DEADLINE_S)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def post(self, path, body, **options):
        status, _, text = self.fetch(path, body, **options)
        return status, json.loads(text)

    def connect(self, path, body, *, length=None):
        """A socket on which a request has been sent and nothing read."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), DEADLINE_S)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {self.key}\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        return connection


@contextlib.contextmanager
def serve_api(settings, spec, limits, make_fleet=ScriptedFleet, *, key="none"):
    """`make_fleet` runs on the server's event loop."""
    loop = asyncio.new_event_loop()

    async def make():
        return make_fleet()

    fleet = loop.run_until_complete(make())
    swaps = getattr(fleet, "swaps", None)
    target = Target.load(settings, spec, lambda: limits, fleet, swaps=swaps)
    app = build_api(settings, Catalog([target]))
    # By default it would close an idle connection just when the client's pool gives one up.
    quiet = {"log_config": None, "access_log": False}
    server = uvicorn.Server(uvicorn.Config(app, ws="none", timeout_keep_alive=3600, **quiet))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        api = ApiServer(listener.getsockname()[1], fleet, settings.model_name, key)
        thread = threading.Thread(
            target=loop.run_until_complete, args=[server.serve([listener])], daemon=True
        )
        thread.start()
        try:
            yield api
        finally:
            api.client.close()
            if hasattr(fleet, "engine"):
                fleet.engine.loop.close()
            server.should_exit = True
            thread.join(DEADLINE_S)
            loop.close()


def join_chat(chunks):
    """What a client makes of one streamed choice: reasoning, content, calls, finish reason."""
    choices = [choice for chunk in chunks for choice in chunk.choices]
    calls = {}
    for choice in choices:
        for call in choice.delta.tool_calls or ():
            name, arguments = calls.get(call.index, ("", ""))
            assert (call.id is None) == (call.index in calls), "a call's id comes once, and first"
            calls[call.index] = (
                name + (call.function.name or ""),
                arguments + call.function.arguments,
            )
    [finish_reason] = [choice.finish_reason for choice in choices if choice.finish_reason]
    return (
        "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices),
        "".join(choice.delta.content or "" for choice in choices),
        list(calls.values()),
        finish_reason,
    )


def chat_both_ways(api, messages, **fields):
    """Asserts that the streamed reply equals the whole one. Returns it as `join_chat` does."""
    [choice] = api.chat(messages, **fields).choices
    message = choice.message
    whole = (
        getattr(message, "reasoning_content", ""),
        message.content or "",
        [(call.function.name, call.function.arguments) for call in message.tool_calls or ()],
        choice.finish_reason,
    )
    assert join_chat(api.chat(messages, stream=True, **fields)) == whole
    return whole
