import asyncio
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestServer

from tests.support.mock_openai import MockOpenAI
from warmkv.cli.main import main


@pytest.fixture
async def server():
    mock = MockOpenAI()
    async with TestServer(mock.app, host="127.0.0.1") as listening:
        mock.url, mock.close = f"http://127.0.0.1:{listening.port}", listening.close
        yield mock


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    """Runs `warmkv bench` in an empty folder, beside the event loop that serves the mock."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("COLUMNS", "120")

    async def run(*arguments, fails=False):
        status = await asyncio.to_thread(main, ["bench", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert status == int(fails), err
        if fails:
            assert err.startswith("warmkv: ")
            assert err.removesuffix("\n").isprintable(), "an error is one plain line"
        return SimpleNamespace(out=out, err=err)

    return run
