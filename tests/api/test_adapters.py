"""Adapters as a client names them."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from tests.support.adapters import save_adapter
from tests.support.api import DEADLINE_S, user
from warmkv.deployments.api.body_reader import ADAPTERS_READ_AT_ONCE
from warmkv.engine.frontend.tenant_threads import TenantThreads
from warmkv.engine.models.peft_files import PeftReader


@pytest.fixture
def api(serve_tiny, chat_model, tmp_path):
    save_adapter(named := tmp_path / "named", AutoModelForCausalLM.from_pretrained(chat_model))
    (live := tmp_path / "live").mkdir()
    with serve_tiny(lora_modules={"team/sql": str(named)}, lora_dir=str(live)) as api:
        api.named, api.live, api.fleet.script = named, live, [9, 2]
        yield api


@pytest.fixture
def slow_reads(monkeypatch):
    """Reading an adapter whose name begins with "slow" lasts until `may_end` is set."""

    def read_late(reader, folder):
        if folder.name.startswith("slow"):
            reads.begun.release()
            assert reads.may_end.wait(DEADLINE_S)
        return read(reader, folder)

    read = PeftReader.read
    reads = SimpleNamespace(begun=threading.Semaphore(0), may_end=threading.Event())
    monkeypatch.setattr(PeftReader, "read", read_late)
    return reads


def ask(api, model, **options):
    return api.post("/v1/completions", {"model": model, "prompt": "a"}, **options)


def test_every_protocol_takes_an_adapters_name_and_answers_with_it(api):
    chat = {"messages": user("a"), "max_tokens": 5}
    bodies = {"completions": {"prompt": "a"}, "responses": {"input": "a"}}
    for path, body in (bodies | {"chat/completions": chat, "messages": chat}).items():
        assert api.post(f"/v1/{path}", body | {"model": "team/sql"})[1]["model"] == "team/sql"
        request = api.fleet.requests[-1]
        assert request.adapter.digest in request.namespace
    ask(api, "team/tiny")
    assert (api.fleet.requests[-1].adapter, api.fleet.requests[-1].namespace) == (None, "")


def test_a_folder_is_served_from_when_it_appears_until_it_goes(api):
    def listed():
        return {it.id: getattr(it, "parent", None) for it in api.client.models.list()}

    assert ask(api, "new")[0] == 404
    new = shutil.copytree(api.named, api.live / "new")
    assert [ask(api, name)[0] for name in ("new", "team/sql")] == [200, 200]
    assert len({request.namespace for request in api.fleet.requests}) == 1
    assert listed() == {"team/tiny": None, "team/sql": "team/tiny", "new": "team/tiny"}
    (new / "adapter_model.safetensors").write_bytes(b"half")
    status, body = ask(api, "new")
    assert (status, body["error"]["param"]) == (400, "model")
    assert str(api.live) not in body["error"]["message"]
    shutil.rmtree(new)
    assert (ask(api, "new")[0], len(listed())) == (404, 2)


def test_an_adapter_that_is_slow_to_read_holds_up_only_its_own_requests(api, slow_reads):
    shutil.copytree(api.named, api.live / "slow")
    with ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(ask, api, "slow") for _ in range(8)]
        assert slow_reads.begun.acquire(timeout=DEADLINE_S)
        assert [ask(api, name)[0] for name in ("team/tiny", "team/sql") * 4] == [200] * 8
        assert not any(it.done() for it in slow)
        slow_reads.may_end.set()
    assert [it.result()[0] for it in slow] == [200] * 8


def test_a_tenant_whose_reads_are_all_slow_keeps_no_adapter_from_another(
    api, serve_tiny, tiny_settings, slow_reads, monkeypatch
):
    async def note(threads, tenant, work, *arguments):
        if arguments[:1] == ("fast",):
            is_queued.set()
        return await run(threads, tenant, work, *arguments)

    run, is_queued = TenantThreads.run, threading.Event()
    monkeypatch.setattr(TenantThreads, "run", note)
    slow = [f"slow-{number}" for number in range(ADAPTERS_READ_AT_ONCE)]
    for name in (*slow, "fast"):
        shutil.copytree(api.named, api.live / name)
    settings = {"lora_dir": str(api.live), "api_keys_file": tiny_settings.api_keys_file}
    with serve_tiny(**settings) as shared, ThreadPoolExecutor(len(slow) + 1) as pool:
        shared.fleet.script = [9, 2]
        held = [pool.submit(ask, shared, name, key="key-of-alice") for name in slow]
        assert all(slow_reads.begun.acquire(timeout=DEADLINE_S) for _ in slow)
        held.append(pool.submit(ask, shared, "fast", key="key-of-alice"))
        assert is_queued.wait(DEADLINE_S)
        assert ask(shared, "fast", key="key-of-bob")[0] == 200
        assert not any(it.done() for it in held)
        slow_reads.may_end.set()
        assert {it.result()[0] for it in held} == {200}


def test_a_clients_model_is_never_a_path(api):
    for name in (".hidden", "outer/inner"):
        shutil.copytree(api.named, api.live / name)
    for name in (str(api.named), "../named", ".hidden", "outer/inner", "outer", ".", "a\0"):
        assert ask(api, name)[0] == 404
    assert not api.fleet.requests
