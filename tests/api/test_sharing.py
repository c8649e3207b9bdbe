"""Keys, tenants and logs."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.api import DEADLINE_S, ScriptedFleet, user, wait_until
from warmkv.deployments.api import body_reader, generation
from warmkv.deployments.api.catalog import Catalog, Target
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.routes import build_api
from warmkv.deployments.api.settings import API_KEYS_VARIABLE, ApiSettings
from warmkv.engine.errors import StartupError
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.request import TokenLimits


def load_keys(folder, contents):
    (folder / "keys").write_bytes(contents)
    return ApiKeys.load(ApiSettings(api_keys_file=str(folder / "keys")))


def test_only_health_the_version_and_the_description_are_open(tiny):
    paths = tiny.post("/openapi.json", None, key="")[1]["paths"]
    assert len(paths) == 14
    for path, methods in paths.items():
        for key in ("", "key-of-alic", "key-of-alicé"):
            status, headers, _ = tiny.fetch(path, {} if "post" in methods else None, key=key)
            assert status == (200 if path in ("/health", "/version") else 401)
            assert headers["x-request-id"]


def test_a_tenant_hits_only_its_own_prompts_whatever_salt_it_sends(tiny):
    def cached(key, salt=None):
        body = {"prompt": list(range(100, 140)), "max_tokens": 1, "cache_salt": salt}
        usage = tiny.post("/v1/completions", body, key=key)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("key-of-alice"), cached("key-of-alice")] == [0, 32]
    for salt in (None, "alice", '["alice", null]'):
        assert cached("key-of-bob", salt) == 0
    assert [cached("key-of-alice", "alice"), cached("key-of-alice", "alice")] == [0, 32]


def test_one_tenants_flood_does_not_starve_another(tiny):
    def unfinished():
        return tiny.fleet.engine.loop.call(lambda engine: len(engine.scheduler.sequences)).result()

    flood = {"prompt": [[9], [10]], "n": 128, "max_tokens": 1000, "ignore_eos": True}
    with tiny.connect("/v1/completions", flood):
        wait_until(lambda: unfinished() == 256)
        assert tiny.post("/v1/completions", {"prompt": "Hi"}, key="key-of-bob")[0] == 200
        assert unfinished() > 128


@pytest.mark.parametrize(
    ("prompt", "other"),
    [("slow", {"key": "key-of-bob"}), ("slow" + " " * body_reader.SHORT_BODY_BYTES, {})],
    ids=["another tenant", "a short prompt of the same tenant"],
)
def test_slow_tokenizing_does_not_hold_up(tiny, monkeypatch, prompt, other):
    entered, release, encode = threading.Semaphore(0), threading.Event(), Tokenizer.encode

    def slow_encode(self, text, **options):
        if text == prompt:
            entered.release()
            assert release.wait(DEADLINE_S)
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(40) as pool:  # more than asyncio ever has
        flood = [pool.submit(tiny.post, "/tokenize", {"prompt": prompt}) for _ in range(40)]
        try:
            assert entered.acquire(timeout=DEADLINE_S)
            assert tiny.post("/v1/completions", {"prompt": "Hi"}, **other)[0] == 200
            assert not any(future.done() for future in flood)
        finally:
            release.set()
    assert all(future.result()[0] == 200 for future in flood)


def test_slow_checks_of_answers_do_not_hold_up_another_tenant(tiny, monkeypatch):
    entered, release = threading.Semaphore(0), threading.Event()

    def slow_check(answer, schema):
        if schema["title"] == "slow":
            entered.release()
            release.wait()

    def complete(title, n, key):
        schema = {"title": title, "type": "boolean", "not": {"const": 1}}
        return tiny.post("/v1/completions", {"prompt": "a", "n": n, "guided_json": schema}, key=key)

    monkeypatch.setattr(generation, "schema_violation", slow_check)
    with ThreadPoolExecutor(1) as pool:
        flood = pool.submit(complete, "slow", 40, "key-of-alice")  # more than asyncio has threads
        try:
            assert entered.acquire(timeout=DEADLINE_S)
            loop = tiny.fleet.engine.loop
            wait_until(lambda: not loop.call(lambda engine: engine.has_work).result())
            assert complete("quick", 1, "key-of-bob")[0] == 200
        finally:
            release.set()
    assert flood.result()[0] == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi " * 50, "prompt_logprobs": 20, "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "top_logprobs": 20, "max_output_tokens": 100}),
    ],
)
def test_many_logprobs_are_encoded_off_the_event_loop(tiny, monkeypatch, path, body, stream):
    """Nor by the encoder in C, which would keep the GIL on any thread."""
    iterencode, held_up, elsewhere = json.JSONEncoder.iterencode, [], []

    def watched(self, data, _one_shot=False):
        parts = list(iterencode(self, data, _one_shot))
        if "".join(parts).count('"logprob"') > generation.MAX_INLINE_LOGPROBS:
            (held_up if _one_shot or asyncio._get_running_loop() else elsewhere).append(data)
        return parts

    monkeypatch.setattr(json.JSONEncoder, "iterencode", watched)
    letters = {"allowed_token_ids": list(range(105, 130))}
    assert tiny.fetch(path, body | letters | {"stream": stream})[0] == 200
    assert (len(held_up), bool(elsewhere)) == (0, True)


def test_bodies_that_wait_to_be_read_are_bounded(tiny, monkeypatch):
    monkeypatch.setattr(body_reader, "MAX_UNPROCESSED_BODIES", 1)
    monkeypatch.setattr(body_reader, "STALLED_S", DEADLINE_S)

    def status():
        return tiny.post("/tokenize", {"prompt": "a"})[0]

    with tiny.connect("/tokenize", {"prompt": "a"}, length=1000):  # the rest never comes
        wait_until(lambda: status() == 429)
    wait_until(lambda: status() == 200)


async def test_abandoned_tokenizing_holds_up_no_other_tenant(tiny_settings, monkeypatch):
    """Ray, unlike uvicorn, cancels a request whose client has left. Its thread runs on."""
    spec, release, encode = read_spec(tiny_settings), threading.Event(), Tokenizer.encode
    target = Target.load(
        tiny_settings, spec, lambda: TokenLimits(spec.vocab_size, 99), ScriptedFleet()
    )
    app = build_api(tiny_settings, Catalog([target]))

    def slow_encode(self, text, **options):
        if text == "alice":
            release.wait()
        return encode(self, text, **options)

    async def tokenize(tenant):
        scope = {"type": "http", "method": "POST", "path": "/tokenize", "query_string": b""}
        headers = [(b"authorization", f"Bearer key-of-{tenant}".encode())]
        received, sent = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": b'{"prompt": "%b"}' % tenant.encode()})
        await app(scope | {"headers": headers}, received.get, sent.put)
        return sent.get_nowait()["status"]

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    try:
        for _ in range(40):  # more than asyncio has threads
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(tokenize("alice"), 0.01)
        assert await asyncio.wait_for(tokenize("bob"), DEADLINE_S) == 200
    finally:
        release.set()


def test_a_request_logs_one_line_with_no_prompt_and_no_key(tiny, log_lines, caplog):
    body = {"messages": user("a secret plan"), "max_tokens": 3, "ignore_eos": True}
    request_id = tiny.fetch("/v1/chat/completions", body)[1]["x-request-id"]
    tiny.fetch("/v1/chat/completions", body | {"model": "a secret name"})
    tiny.fetch("/a%0Asecret", key="a-secret-key")
    wait_until(lambda: any("status=401" in line for line in log_lines()))
    [line] = [line for line in log_lines() if request_id in line]
    assert "route=/v1/chat/completions status=200 tenant=alice replica=local" in line
    assert "completion_tokens=3 finish=length" in line
    assert "secret" not in caplog.text
    assert "key-of" not in caplog.text


def test_keys_come_from_the_environment_and_from_a_file_saved_on_windows(tmp_path, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "carol:k3, carol:k4,")
    text = "\ufeffalice:k1\r\n\r\n# new in May\r\n  zoë : sk-A_b/c=  # laptop\r\n"
    keys = load_keys(tmp_path, text.encode())
    tenants = [keys.tenant_of(key) for key in ("k1", "sk-A_b/c=", "k3", "k4", "k", "")]
    assert tenants == ["alice", "zoë", "carol", "carol", None, None]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"a:k\nSECRET", "Line 2 of .* is not tenant:key"),
        (b'a:"SECRET"', "no quotes"),
        (b"a:SECRET\nb:SECRET", "Line 2 .* another tenant"),
        (b"# a:SECRET\n", "has no keys"),
        ("a:SECRET".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_keys_file_stops_the_start_without_showing_a_key(tmp_path, contents, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        load_keys(tmp_path, contents)
    assert "SECRET" not in str(raised.value)


async def test_keys_follow_their_file_but_never_a_passing_or_faulty_state(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv(API_KEYS_VARIABLE, "carol:key-of-carol")
    keys, file = load_keys(tmp_path, b"ann:old-SECRET"), tmp_path / "keys"
    states = [b"ann:n", *[b"ann:new-SECRET"] * 2, *[b"SECRET"] * 3, b"", b"", *[b"bo:n"] * 2]
    valid = []

    async def next_state(_):
        valid.append([it for it in ("old-SECRET", "n", "new-SECRET") if keys.tenant_of(it)])
        file.write_bytes(states.pop(0))

    # Only for that module, since the shared server's thread sleeps too.
    paced = SimpleNamespace(sleep=next_state, to_thread=asyncio.to_thread)
    monkeypatch.setattr("warmkv.deployments.api.keys.asyncio", paced)
    with pytest.raises(IndexError):
        await keys.follow(str(file))
    assert valid == [["old-SECRET"]] * 3 + [["new-SECRET"]] * 7 + [["n"]]
    assert keys.tenant_of("key-of-carol") == "carol"
    assert caplog.text.count("The API keys stay as they were.") == 2
    assert "SECRET" not in caplog.text


def test_a_header_is_never_a_key_and_a_short_key_gets_a_warning(tmp_path, caplog):
    (tmp_path / "keys").write_text("Tenant: key\nann:1234\nbo:long-enough-key\n")
    keys = ApiKeys.load(ApiSettings(api_keys_file=str(tmp_path / "keys")), warns=True)
    assert [keys.tenant_of(it) for it in ("key", "1234")] == [None, "ann"]
    [warning] = caplog.messages
    assert warning.startswith("Line 2 ")
    assert "1234" not in warning
    with pytest.raises(StartupError, match="has no keys"):
        load_keys(tmp_path, b"tenant:key\n")


def test_a_tenant_may_be_named_in_any_script(tmp_path):
    keys = load_keys(tmp_path, "हिन्दी:key-1\nJose\u0301:key-2\nJosé:key-3".encode())
    assert [keys.tenant_of(f"key-{n}") for n in (1, 2, 3)] == ["हिन्दी", "José", "José"]


def test_a_reset_forgets_the_callers_prefixes_alone_once_they_are_not_in_use(tiny):
    def cached(key, salt=None):
        body = {"prompt": list(range(200, 240)), "max_tokens": 1, "cache_salt": salt}
        usage = tiny.post("/v1/completions", body, key=key)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def reset():
        return tiny.post("/reset_prefix_cache", b"")[1]["success"]

    callers = [("key-of-alice",), ("key-of-alice", "salt"), ("key-of-bob",)]
    assert [cached(*it) for it in callers * 2] == [0, 0, 0, 32, 32, 32]
    endless = {"prompt": list(range(40)), "n": 128, "max_tokens": 900, "ignore_eos": True}
    with tiny.connect("/v1/completions", endless | {"stream": True}) as connection:
        connection.recv(1)
        assert not reset()
    wait_until(reset)
    assert [cached(*it) for it in callers] == [0, 0, 32]
