from functools import partial

import pytest

from tests.support.stand_in import StandInDriver


@pytest.fixture(params=["step by step", "planning ahead"])
def start(request):
    """`start(blocks, block_size, ...)` gives a stand-in engine, with each kind of runner."""
    return partial(StandInDriver, overlaps=request.param == "planning ahead")
