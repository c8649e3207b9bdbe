"""The context length, and the cores and memory that an engine takes in a container."""

import pytest

from tests.support.engines import Driver, build_engine
from tests.support.models import save_tiny_model
from warmkv.engine import defaults
from warmkv.engine.errors import ContextLengthError, StartupError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, max_position_embeddings=256)
    return folder


@pytest.mark.parametrize(
    ("settings", "longest"), [({"max_model_len": 40}, 40), ({"kv_cache_tokens": 64}, 64), ({}, 256)]
)
def test_the_setting_the_pool_or_the_model_limits_prompt_and_answer(model, settings, longest):
    driver = Driver(build_engine(model, threads=1, **settings))
    request = driver.run([7] * 30, max_tokens=None)
    assert (len(driver.tokens(request)), driver.finish_reason(request)) == (longest - 30, "length")
    with pytest.raises(ContextLengthError, match=str(longest)):
        driver.add([7] * longest)


@pytest.mark.parametrize(
    ("length", "cause"), [(257, "the model's limit is 256"), (129, "pool holds 128 tokens")]
)
def test_a_length_that_cannot_be_served_is_refused_at_start_up(model, length, cause):
    with pytest.raises(StartupError, match=cause):
        build_engine(model, max_model_len=length, kv_cache_tokens=128)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "_CGROUP", tmp_path)
    return tmp_path


@pytest.mark.parametrize(("quota", "cores"), [("350000", 3), ("50000", 1), ("max", 8)])
def test_cores_stay_within_a_containers_quota(cgroup, monkeypatch, quota, cores):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    (cgroup / "cpu.max").write_text(f"{quota} 100000\n")
    assert defaults.available_cores() == cores


def test_memory_stays_within_a_containers_limit_and_its_file_cache_gives_way(cgroup):
    (cgroup / "memory.stat").write_text("anon 3000\nfile 6000\n")
    (cgroup / "memory.max").write_text("10000\n")
    assert defaults.available_memory_bytes() == 7000
    (cgroup / "memory.max").write_text("max\n")
    assert defaults.available_memory_bytes() > 2**20


def test_the_limits_of_cgroup_v1_count_too(cgroup, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    cpu, memory = cgroup / "cpu", cgroup / "memory"
    cpu.mkdir()
    memory.mkdir()
    (cpu / "cpu.cfs_period_us").write_text("100000\n")
    (memory / "memory.stat").write_text("cache 6000\nrss 1000\ntotal_rss 3000\n")

    def limits(quota, memory_bytes):
        (cpu / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (memory / "memory.limit_in_bytes").write_text(f"{memory_bytes}\n")
        return defaults.available_cores(), defaults.available_memory_bytes()

    assert limits(350000, 10000) == (3, 7000)
    (memory / "memory.stat").unlink()
    assert limits(350000, 10000) == (3, 10000)
    cores, memory_bytes = limits(-1, 9223372036854771712)  # how v1 says that there is no limit
    assert cores == 8
    assert 2**20 < memory_bytes < 2**50
