"""Adapters as a client names them."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForCausalLM

from tests.support.adapters import save_adapter
from tests.support.api import DEADLINE_S, user
from warmkv.engine.models.peft_files import PeftReader


@pytest.fixture
def api(serve_tiny, chat_model, tmp_path):
    save_adapter(named := tmp_path / "named", AutoModelForCausalLM.from_pretrained(chat_model))
    (live := tmp_path / "live").mkdir()
    with serve_tiny(lora_modules={"team/sql": str(named)}, lora_dir=str(live)) as api:
        api.named, api.live, api.fleet.script = named, live, [9, 2]
        yield api


def ask(api, model):
    return api.post("/v1/completions", {"model": model, "prompt": "a"})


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


def test_an_adapter_that_is_slow_to_read_holds_up_only_its_own_requests(api, monkeypatch):
    def read_late(reader, folder):
        if folder.name == "slow":
            is_reading.set()
            assert may_end.wait(DEADLINE_S)
        return read(reader, folder)

    read, is_reading, may_end = PeftReader.read, threading.Event(), threading.Event()
    monkeypatch.setattr(PeftReader, "read", read_late)
    shutil.copytree(api.named, api.live / "slow")
    with ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(ask, api, "slow") for _ in range(8)]
        assert is_reading.wait(DEADLINE_S)
        assert [ask(api, name)[0] for name in ("team/tiny", "team/sql") * 4] == [200] * 8
        assert not any(it.done() for it in slow)
        may_end.set()
    assert [it.result()[0] for it in slow] == [200] * 8


def test_a_clients_model_is_never_a_path(api):
    for name in (".hidden", "outer/inner"):
        shutil.copytree(api.named, api.live / name)
    for name in (str(api.named), "../named", ".hidden", "outer/inner", "outer", ".", "a\0"):
        assert ask(api, name)[0] == 404
    assert not api.fleet.requests
