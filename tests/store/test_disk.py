"""A real engine, real files and threads, and what goes wrong with them."""

import errno
import itertools
import json
import logging
import os
import random
import shutil
import threading
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tests.support.engines import make_request, run_requests
from tests.support.models import edit_config, edit_tensors
from warmkv.cli.main import main
from warmkv.engine.errors import StartupError
from warmkv.engine.kv.hybrid.chain import SnapshotChain
from warmkv.engine.kv.namespace import cache_namespace
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.models.config import read_spec
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine
from warmkv.engine.store import disk, folder, reader, run_file
from warmkv.engine.store.warm_start import warm_start
from warmkv.gc_pause import collector_paused

WHOLE = 592  # the tokens in whole blocks of a prompt of 600
RUN = 256


def runs(root):
    """A single prefix's files come in its order."""
    return sorted(root.glob("*/*.safetensors"), key=lambda path: -path.stat().st_mtime)


def size(root):
    return sum(path.stat().st_size for path in runs(root))


def warnings(caplog):
    return [it.getMessage() for it in caplog.records if it.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "settings", [{}, {"compute_dtype": "float32"}, {"block_size": 4}, {"block_size": 64}], ids=str
)
def test_an_answer_from_the_store_has_the_cold_ones_bits(start, new_prompt, settings):
    prompt, size = new_prompt(), settings.get("block_size", 16)
    cached, cold = start(**settings).ask(prompt, temperature=1, seed=5)
    assert cached == 0
    assert start(**settings).ask(prompt, temperature=1, seed=5) == (599 // size * size, cold)


def test_folders_and_files_are_private_whatever_the_umask(start, new_prompt, root):
    umask = os.umask(0)
    try:
        start().ask(new_prompt())
    finally:
        os.umask(umask)
    modes = {(it.is_dir(), it.stat().st_mode & 0o777) for it in (root, *root.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def flip(offset):
    def damage(first, second):
        data = bytearray(second.read_bytes())
        data[offset] ^= 1
        second.write_bytes(data)

    return damage


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


DAMAGES = {
    **{f"byte {offset}": flip(offset) for offset in (0, 7, 8, 100, 1000, -1)},
    "cut short": lambda first, second: os.truncate(second, second.stat().st_size - 1),
    "empty": lambda first, second: os.truncate(second, 0),
    "swapped": swap,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_and_is_replaced(start, new_prompt, root, damage):
    prompt = new_prompt()
    _, cold = start().ask(prompt)
    DAMAGES[damage](*runs(root)[:2])
    server = start()
    assert server.ask(prompt) == (0 if damage == "swapped" else RUN, cold)
    assert server.store.errors["damaged"]
    start().ask(prompt)  # a file whose read was called off is found out only now
    assert start().ask(prompt) == (WHOLE, cold)


def test_equal_hashes_make_no_false_hit(start, new_prompt, monkeypatch):
    monkeypatch.setattr("warmkv.engine.kv.token_chain.xxh3_64_intdigest", lambda *_: 7)
    first, second = new_prompt(17), new_prompt(17)
    start().ask(first)
    assert start().ask(second) == start(kv_store_dir=None).ask(second)
    assert start().ask(second, namespace=cache_namespace("a", None))[0] == 0


def test_what_a_killed_writer_left_is_removed_and_other_files_are_left(
    start, new_prompt, root, monkeypatch
):
    monkeypatch.setattr("warmkv.engine.store.files.LEFTOVER_AGE_S", 0)
    prompt = new_prompt()
    start().ask(prompt)
    first = runs(root)[0]
    (leftover := first.with_name(folder.partial_name())).write_bytes(first.read_bytes()[:999])
    strangers = [root / "notes.safetensors", root / ".tmpabc", first.with_name("notes.txt")]
    for path in strangers:
        path.write_text("mine")
    assert start().ask(prompt)[0] == WHOLE
    assert not leftover.exists()
    start(kv_store_gb=1e-6)
    assert not runs(root)
    assert all(path.exists() for path in strangers)


CHANGES = {
    "weights": lambda it: edit_tensors(it, lambda t: t["model.norm.weight"].mul_(2)) or {},
    "RoPE": lambda it: edit_config(it, rope_parameters={"rope_theta": 99.0}) or {},
    "dtype": lambda it: {"kv_cache_dtype": "float32"},
    "block size": lambda it: {"block_size": 8},
    "quantization": lambda it: {"quantization": "int8"},
}


@pytest.mark.parametrize("change", [*CHANGES, "kernels"])
def test_another_fingerprint_misses_and_the_old_files_age_out(
    start, new_prompt, root, model, tmp_path, change, monkeypatch
):
    copy, prompt = shutil.copytree(model, tmp_path / "model"), new_prompt()
    start(model=str(copy)).ask(prompt)
    old, quota = set(runs(root)), 3 * size(root)
    if change == "kernels":
        monkeypatch.setattr("warmkv.engine.startup.kernel_version", lambda: "newer")
    settings = CHANGES.get(change, lambda _: {})(copy)
    server = start(model=str(copy), kv_store_gb=quota / 1e9, **settings)
    assert server.ask(prompt)[0] == 0
    for _ in range(4):
        server.ask(new_prompt())
    assert not old & set(runs(root))
    assert 0 < size(root) <= quota


def test_a_file_that_is_moved_under_another_fingerprint_is_a_miss(start, new_prompt, root):
    prompt = new_prompt()
    start().ask(prompt)
    files = runs(root)
    other = start(quantization="int8")
    for path in files:
        path.rename(root / folder.model_folder_name(other.loaded.fingerprint.digest()) / path.name)
    other.rescan()
    assert other.ask(prompt)[0] == 0
    assert other.store.errors["damaged"]


def test_another_tenant_or_salt_misses(start, new_prompt):
    prompt, own = new_prompt(), cache_namespace("a", "salt")
    start().ask(prompt, namespace=own)
    server = start()
    others = ["", cache_namespace("a", None), cache_namespace("b", "salt")]
    assert [server.ask(prompt, namespace=it)[0] for it in (*others, own)] == [0, 0, 0, WHOLE]


@pytest.mark.parametrize(
    "error",
    [
        SafetensorError("Error while serializing: I/O error: No space left (os error 28)"),
        OSError(errno.EROFS, "Read-only file system"),
    ],
    ids=["full", "read-only"],
)
def test_a_disk_that_takes_no_writes_warns_once_and_recovers(
    start, new_prompt, root, caplog, error
):
    def fail(*_):
        raise error

    server, plain, prompt = start(), start(kv_store_dir=None), new_prompt()
    server.ask(new_prompt())
    before = size(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_file, "save_file", fail)
        assert server.ask(prompt) == plain.ask(prompt)
    assert server.store.errors["io"] > 1
    assert len(warnings(caplog)) == 1
    assert (size(root) < before) == isinstance(error, SafetensorError)  # it makes room
    server.ask(prompt)
    assert start().ask(prompt)[0] == WHOLE


def test_a_folder_that_is_deleted_in_use_comes_back(start, new_prompt, root, caplog):
    prompt = new_prompt()
    _, cold = start().ask(prompt)
    server = start()
    shutil.rmtree(root)
    assert server.ask(prompt) == (0, cold)
    server.rescan()
    server.rescan()
    server.ask(prompt)
    assert len(warnings(caplog)) == 1
    assert start().ask(prompt) == (WHOLE, cold)


def test_a_folder_that_cannot_be_made_at_first_is_used_once_it_can(start, new_prompt, root, caplog):
    root.write_text("a file")
    server, prompt = start(), new_prompt()
    server.ask(prompt)
    (warning,) = warnings(caplog)
    assert "the store" in warning
    root.unlink()
    server.rescan()
    server.ask(prompt)
    assert start().ask(prompt)[0] == WHOLE


def test_a_link_in_place_of_the_models_folder_is_not_followed(start, new_prompt, root, tmp_path):
    prompt = new_prompt()
    start().ask(prompt)
    (own,) = root.iterdir()
    own.symlink_to(own.rename(tmp_path / "elsewhere"))
    before, server = set(own.iterdir()), start()
    assert server.ask(prompt)[0] == 0
    assert set(own.iterdir()) == before


def test_a_request_computes_when_reads_hang_and_later_ones_load_again(start, new_prompt):
    first, second, writer = new_prompt(), new_prompt(), start()
    colds = [writer.ask(it)[1] for it in (first, second)]
    server, is_released = start(), threading.Event()
    load = server.store.reader._load
    server.store.reader._load = lambda run: is_released.wait() and load(run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "HUNG_AFTER_S", 0.05)
        assert server.ask(first) == (0, colds[0])
    is_released.set()
    assert server.ask(second) == (WHOLE, colds[1])


def test_a_request_computes_when_no_thread_reads_as_after_a_fork(start, new_prompt, monkeypatch):
    prompt = new_prompt()
    _, cold = start().ask(prompt)
    server = start()
    server.store.reader.close()
    monkeypatch.setattr(reader, "HUNG_AFTER_S", 0.05)
    assert server.ask(prompt) == (0, cold)


def test_a_file_that_cannot_be_read_is_written_anew(start, new_prompt, root):
    prompt = new_prompt()
    start().ask(prompt)
    server, used_at = start(), runs(root)[0].stat().st_mtime
    server.store.reader._load = mock.Mock(side_effect=OSError(errno.EIO, "Input/output error"))
    assert server.ask(prompt)[0] == 0
    assert server.store.keeper.written_blocks >= 16
    assert runs(root)[0].stat().st_mtime > used_at


def test_files_with_a_future_time_are_removed_too(start, new_prompt, root, monkeypatch):
    start().ask(new_prompt())
    for path in runs(root):
        os.utime(path, (2**32, 2**32))
    monkeypatch.setattr("warmkv.engine.store.keeper.TIME_TOLERANCE_S", 0)
    start(kv_store_gb=1e-6)
    assert not runs(root)


def test_a_flush_goes_on_after_an_error_and_then_the_pool_is_freed(model, root, new_prompt):
    settings = EngineSettings(
        model=str(model),
        device="cpu",
        kv_cache_tokens=2048,
        kv_store_dir=str(root),
        kv_store_gb_per_day=0,
    )
    with collector_paused():
        loaded = load_engine(settings, read_spec(settings))
        run_requests(loaded.engine, [make_request(new_prompt(), max_tokens=1) for _ in range(3)])
        failures = itertools.chain([OSError], itertools.repeat(mock.DEFAULT))
        with mock.patch.object(run_file, "save_file", wraps=save_file, side_effect=failures):
            loaded.store.flush_and_close()
        assert len(runs(root)) == 2 * 3
        store = weakref.ref(loaded.store)
        del loaded, failures
        assert store() is None


def test_writes_that_hang_cost_no_request_and_their_queue_is_bounded(
    start, new_prompt, monkeypatch
):
    monkeypatch.setattr(disk, "MAX_QUEUED_JOBS", 5)
    server, is_released = start(), threading.Event()
    server.store._enqueue(is_released.wait)
    for _ in range(8):
        assert len(server.tokens(server.run(new_prompt(), max_tokens=2))) == 2
    assert server.store._jobs.qsize() <= 5
    assert server.store.errors["queue_full"]
    is_released.set()


def test_the_read_rate_is_measured_over_overlapping_reads_and_a_slow_one_is_tried_again(
    monkeypatch,
):
    now = 0.0
    monkeypatch.setattr(reader, "time", type("time", (), {"monotonic": lambda: now}))
    rate = reader.ReadRate(assumed_block_s=0.001)
    assert (rate.block_s, rate.latest_block_s) == (0, 0.001)
    with rate.timing(blocks=8):
        with rate.timing(blocks=4):
            now = 0.8
        assert rate.block_s == pytest.approx(0.1)  # the first to end already decides
    now += reader.MEASUREMENT_LIFE_S + 1
    assert (rate.block_s, rate.latest_block_s) == (0, pytest.approx(0.1))


def test_two_engines_that_write_ten_times_the_quota_stay_within_it(start, new_prompt, root):
    quota = 3_000_000
    servers, sizes = [start(kv_store_gb=quota / 1e9) for _ in range(2)], []
    open_files = psutil.Process().num_fds()
    block_bytes = servers[0].store.keeper.limits.block_bytes
    while sum(it.store.keeper.written_blocks for it in servers) * block_bytes < 10 * quota:
        for server in servers:
            server.run([*random.choices(range(3, 300), k=4), *new_prompt(1)] * 200, max_tokens=1)
        for server in servers:
            server.settle()
        sizes.append(size(root))
    assert 0.8 * quota < max(sizes) <= quota * 17 / 16 + 2 * 17 * block_bytes
    assert psutil.Process().num_fds() <= open_files
    assert not any(it.store.errors.total() for it in servers)


def test_a_store_of_a_million_blocks_opens_hits_and_has_an_accurate_summary(
    start, new_prompt, root, monkeypatch
):
    monkeypatch.setattr(disk, "OPEN_DEADLINE_S", 600)
    prompt, draw = new_prompt(), random.Random(0).getrandbits
    start().ask(prompt)
    (own,) = root.iterdir()
    chains = [[draw(64) for _ in range(256)] for _ in range(4096)]
    for chain in chains:
        for first in range(0, 256, 16):
            os.close(os.open(f"{own}/{folder.run_name('', chain[first : first + 16])}", os.O_CREAT))
    server = start()
    assert server.ask(prompt)[0] == WHOLE
    summary = server.store.keeper.summary
    errors = [summary.match(it + [draw(64) for _ in range(256)]) - 256 for it in chains[:500]]
    assert len(summary.words) <= 64 * 1024
    assert sum(map(abs, errors)) / len(errors) < 40
    shutil.rmtree(root)


def test_a_warm_start_takes_the_latest_prefixes_up_to_half_of_the_pool(start, new_prompt):
    old, new, writer = new_prompt(), new_prompt(), start()
    branch, namespace = new[:300] + new_prompt(300), cache_namespace("a", None)
    colds = [writer.ask(it, namespace=namespace)[1] for it in (old, new, branch)]
    server = start()
    warm_start(server.kv, server.store)
    held = [16 * server.kv.match(TokenChain(it, 16, namespace)) for it in (old, new, branch)]
    assert held == [0, WHOLE, WHOLE]
    assert server.ask(branch, namespace=namespace) == (WHOLE, colds[2])
    assert server.store.loader.loaded_blocks == 0


def test_the_saved_sample_of_version_1_is_read_and_written_alike(tmp_path):
    path = Path(__file__).with_name("saved") / "version-1.safetensors"
    file = run_file.RunFile.parse(np.fromfile(path, np.uint8))
    chain = TokenChain(range(12), 4, cache_namespace("a", "salt"))
    file.prove("0123456789abcdef" * 2, chain, 1, 3)
    assert file.kv.tolist() == list(range(64))
    assert (
        folder.run_name("a", chain.hashes[1:])
        == "ca978112ca1bbdca.mdB4JVhoOblVKcMTpOuulQ.safetensors"
    )
    file.save(tmp_path / "again")
    assert load_file(tmp_path / "again")["kv"].tolist() == list(range(64))


def test_the_saved_sample_of_a_snapshot_in_version_1_is_read():
    path = Path(__file__).with_name("saved") / "version-1-snapshot.safetensors"
    file = run_file.RunFile.parse(np.fromfile(path, np.uint8))
    chain = SnapshotChain(TokenChain(range(12), 4, cache_namespace("a", "salt")), 2, 3)
    file.prove("0123456789abcdef" * 2, chain, 3, 5)
    assert (file.tokens.tolist(), file.kv.tolist()) == ([-1] * 8, list(range(64)))
    assert (
        folder.run_name("a", chain.hashes[3:])
        == "ca978112ca1bbdca.Wc7RJVhoOblaztElWGg5uQ.safetensors"
    )


def test_the_cache_command_shows_sizes_and_clears_a_tenant_or_all(
    start, new_prompt, root, model, capsys
):
    def cache(*flags, status=0):
        assert main(["cache", str(root), *flags]) == status
        return "".join(capsys.readouterr())

    assert "No such file" in cache(status=1)
    prompt, writer = new_prompt(), start()
    namespaces = [cache_namespace(*it) for it in (("a", None), ("a", "salt"), ("../b", None))]
    for namespace in namespaces:
        writer.ask(prompt, namespace=namespace)
    (usage,) = json.loads(cache("--json"))
    assert (usage["model"], usage["files"], usage["bytes"]) == (str(model), 9, size(root))
    assert "in 9 files" in cache()
    assert "in 6 files" in cache("--clear", "--tenant", "a")
    server = start(kv_store_gb_per_day=0)
    assert [server.ask(prompt, namespace=it)[0] for it in namespaces] == [0, 0, WHOLE]
    cache("--clear")
    assert not runs(root)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_store_gb": 1}, "kv_store_dir"),
        ({"kv_store_dir": ""}, "must be a path"),
        ({"kv_store_dir": "a", "kv_store_gb": 0}, "at least"),
        ({"kv_store_dir": "a", "enable_prefix_caching": False}, "enable_prefix_caching"),
    ],
)
def test_settings_that_make_no_store_are_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        EngineSettings.parse(settings)


def test_a_tenant_that_is_forgotten_leaves_the_store_and_no_other_does(start, new_prompt):
    replica, prompt = start(), new_prompt()
    namespaces = [cache_namespace(tenant, None) for tenant in ("ann", "bo")]
    for namespace in namespaces:
        replica.ask(prompt, namespace=namespace)
    assert replica.store.forget("ann")
    later = start()
    assert [later.ask(prompt, namespace=it)[0] for it in namespaces] == [0, WHOLE]
