import dataclasses
import logging

import pytest

from tests.support.api import HERMES_TEMPLATE, serve_api, wait_until
from tests.support.chat_model import save_chat_model
from tests.support.engines import assert_clean
from tests.support.models import SMOL
from warmkv.deployments.api.local_fleet import LocalFleet
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.frontend.grammar import GrammarCompiler
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.request import TokenLimits
from warmkv.engine.startup import load_engine


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="session")
def tiny_settings(chat_model):
    keys = chat_model / "keys"
    keys.write_text("alice:key-of-alice\nbob:key-of-bob\n")
    return ApiSettings(
        model=str(chat_model),
        served_model_name="team/tiny",
        api_keys_file=str(keys),
        device="cpu",
        threads=1,
        kv_cache_tokens=4096,
    )


@pytest.fixture(scope="session")
def tiny_server(tiny_settings):
    spec = read_spec(tiny_settings)
    engine = load_engine(tiny_settings, spec).engine

    def fleet():
        return LocalFleet(AsyncEngine(engine, GrammarCompiler(spec)))

    with serve_api(tiny_settings, spec, engine.scheduler.limits, fleet, key="key-of-alice") as api:
        yield api


@pytest.fixture
def tiny(tiny_server):
    """A real engine on a random model. Every test must leave its pool clean."""
    yield tiny_server
    loop = tiny_server.fleet.engine.loop
    wait_until(lambda: not loop.call(lambda engine: engine.has_work).result())
    loop.call(assert_clean).result()


@pytest.fixture(scope="session")
def smol_spec():
    return read_spec(ApiSettings(model=SMOL))


@pytest.fixture(scope="session")
def scripted_server(smol_spec):
    settings = ApiSettings(model=SMOL, chat_template=HERMES_TEMPLATE)
    with serve_api(settings, smol_spec, TokenLimits(smol_spec.vocab_size, 8192)) as api:
        api.tokenizer = Tokenizer(smol_spec)
        yield api


@pytest.fixture
def scripted(scripted_server):
    """SmolLM2's tokenizer before a fleet that answers with the text given to `say`."""
    api, fleet = scripted_server, scripted_server.fleet

    def say(text):
        fleet.script = [*api.tokenizer.encode(text, add_special_tokens=False, limit=2**20), 2]
        return fleet.script

    api.say, fleet.health = say, None
    fleet.requests.clear()
    say("Hello there.")
    yield api
    wait_until(lambda: fleet.open_streams == 0)


@pytest.fixture
def serve_tiny(tiny_settings):
    """Start another server on the tiny model's tokenizer, with other settings or another fleet."""

    def serve(*make_fleet, limits=None, **changes):
        settings = dataclasses.replace(tiny_settings, **{"api_keys_file": None} | changes)
        spec = read_spec(settings)
        return serve_api(settings, spec, limits or TokenLimits(spec.vocab_size, 1024), *make_fleet)

    return serve


@pytest.fixture
def log_lines(caplog):
    caplog.set_level(logging.INFO, "warmkv")
    return lambda: [line for line in caplog.messages if line.startswith("request=")]
