import shutil

import pytest

from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny_model(folder)
    return folder


@pytest.fixture
def llama(saved_llama, tmp_path):
    """A tiny checkpoint that a test may alter."""
    return shutil.copytree(saved_llama, tmp_path / "llama")
