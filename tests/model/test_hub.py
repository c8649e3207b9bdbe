"""Downloads and their failures, with the real hub client against a mock hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from tests.support.logits import load_decoder, open_weights
from tests.support.models import save_tiny_model
from warmkv.engine.errors import StartupError, SwapError
from warmkv.engine.models.config import find_successor, read_spec
from warmkv.engine.settings import EngineSettings

COMMIT = "c0" * 20
TOKEN = "hf_of_an_account_that_accepted"


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as acme/open and acme/gated. Like the hub, it gates only the files."""

    def do_GET(self):
        self.server.requests.append(path := urlsplit(self.path).path)
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        _, name, action, revision, *file = (
            path.removeprefix("/api/models").split("/")[1:] + [""] * 3
        )
        if self.server.is_down:
            self.reply(500)
        elif name not in ("open", "gated"):
            self.reply(401, error="RepoNotFound")
        elif revision not in ("main", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif action == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": etag(content)}
                for name, content in files.items()
            ]
            self.reply(200, json.dumps(listing).encode())
        elif action == "revision":
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif name == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, error="GatedRepo")
        else:
            self.reply(200, files[file[0]])

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", etag(body))
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    (llama / "tokenizer.json").write_text("{}")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests, server.is_down = llama, [], False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def downloaded(hub):
    return {path.rsplit("/", 1)[1] for path in hub.requests if "/resolve/" in path}


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("acme/opne", None, "'acme/opne' is neither a folder nor a model"),
        ("acme/open model!", None, "is neither a folder nor a model"),
        ("acme/gated", None, "'acme/gated' is gated.* HF_TOKEN"),
        ("acme/open", "v9", "has no revision 'v9'"),
        ("acme/open", "ab" * 20, "has no revision 'abab"),
    ],
)
def test_a_model_that_cannot_be_had_gives_one_clear_message(hub, model, revision, message):
    with pytest.raises(StartupError, match=message):
        open_weights(model, revision=revision)


def test_a_hub_that_is_down_is_not_blamed_on_the_name(hub):
    hub.is_down = True
    with pytest.raises(StartupError, match=r"could not be downloaded: .*500"):
        open_weights("acme/open")


def test_a_token_opens_a_gated_model(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert len(load_decoder("acme/gated").layers) == 2


def test_a_description_pins_the_commit_and_fetches_no_weights(hub):
    assert read_spec(EngineSettings(model="acme/open")).checkpoint.revision == COMMIT
    assert downloaded(hub) == {"config.json", "generation_config.json", "tokenizer.json"}


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_model_on_disk_starts_silently_with_no_request(hub, capfd, revision):
    load_decoder("acme/open")
    assert "model.safetensors" in downloaded(hub)
    hub.requests.clear()
    capfd.readouterr()
    load_decoder("acme/open", revision=revision)
    assert hub.requests == []
    assert capfd.readouterr() == ("", "")


def test_a_swap_takes_the_latest_commit_and_leaves_the_configured_model_at_its_own(
    hub, monkeypatch
):
    spec, _ = open_weights("acme/open")
    monkeypatch.setitem(globals(), "COMMIT", pushed := "d1" * 20)
    successor = find_successor(spec, "acme/open", "main", None)
    assert successor.weight_files()[0].parent.name == successor.revision == pushed
    assert read_spec(EngineSettings(model="acme/open")).checkpoint == spec.checkpoint


def test_a_swap_without_the_hub_takes_a_branch_on_disk_only_in_offline_mode(hub, monkeypatch):
    spec, _ = open_weights("acme/open")
    hub.is_down = True
    with pytest.raises(SwapError, match=r"could not be downloaded: .*500"):
        find_successor(spec, "acme/open", None, None)
    assert find_successor(spec, "acme/open", COMMIT, None) == spec.checkpoint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_successor(spec, "acme/open", None, None) == spec.checkpoint


def test_an_interrupted_download_fetches_only_the_shards_that_it_lacks(hub, tmp_path):
    (hub.folder / "model.safetensors").rename(hub.folder / "consolidated.safetensors")
    (hub.folder / "pytorch_model.bin").write_text("a second copy")
    save_tiny_model(tmp_path / "whole").save_pretrained(hub.folder, max_shard_size="200KB")
    spec, _ = open_weights("acme/open")
    assert downloaded(hub).isdisjoint({"consolidated.safetensors", "pytorch_model.bin"})

    last_shard = spec.checkpoint.weight_files()[-1]
    last_shard.resolve().unlink()
    last_shard.unlink()
    hub.requests.clear()
    load_decoder("acme/open")
    assert downloaded(hub) == {last_shard.name}


def test_a_copy_on_disk_with_only_an_older_vocabulary_gets_its_tokenizer(hub):
    (hub.folder / "vocab.json").write_text("{}")
    spec, _ = open_weights("acme/open")
    (spec.checkpoint.folder() / "tokenizer.json").unlink()
    assert (spec.checkpoint.folder() / "tokenizer.json").exists()


def test_a_repository_without_safetensors_says_so(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="safetensors files only"):
        open_weights("acme/open")
    assert "pytorch_model.bin" not in downloaded(hub)
