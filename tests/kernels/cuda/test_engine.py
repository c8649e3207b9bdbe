"""A whole model through the GPU path: pinned copies, graphs, padding, overlap and the sampler."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from tests.support.adapters import adapter_in, save_adapter
from tests.support.drafts import FREE_ROWS, FREE_STEPS, Oracle, accepted, drafted, speculate
from tests.support.engines import Driver, assert_clean, build_engine, make_request
from tests.support.gpu import ON_GPU, waiting_forbidden
from tests.support.models import QWEN3_5, retrained, save_tiny_model
from warmkv.engine.engine import DeviceLostError
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.settings import EngineSettings
from warmkv.engine.speculation import startup
from warmkv.engine.swap import Weights

SETTINGS = {
    "device": "cuda",
    "dtype": "float16",
    "attention_backend": "triton",
    "block_size": 4,
    "kv_cache_tokens": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 12,
}
NO_DRAFTS = {"enable_speculation": False}
PROMPT = [5, 9, 33, 4, 60, 17, 8, 21, 40, 3, 11, 52, 7, 30]


def start(folder, **changes):
    """An engine whose pool is full of NaN, and whose launches may not wait for the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:  # slow when interpreted, and tested apart
            patch.setattr("warmkv.kernels.cuda.guard.find_fault", lambda *_: None)
        engine = build_engine(folder, **SETTINGS | changes)
    engine.runner.cache.keys.view(torch.uint8).fill_(255)
    engine.runner.cache.values.view(torch.uint8).fill_(255)
    engine.runner.launch = waiting_forbidden()(engine.runner.launch)
    return Driver(engine)


@pytest.fixture(scope="module")
def shared_driver(tiny, gpu):
    return start(tiny[0])


@pytest.fixture
def driver(shared_driver):
    yield shared_driver
    assert_clean(shared_driver.engine)


def logprobs_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_follows_model(driver, request, model, *, greedy=True):
    tolerance = 0.03
    tokens = [*request.prompt, *driver.tokens(request)]
    assert len(tokens) == len(request.prompt) + request.params.max_tokens
    rows = logprobs_of(model, tokens)[len(request.prompt) - 1 : -1].tolist()
    for (token, reported), row in zip(driver.answer(request), rows, strict=True):
        assert reported.logprob == pytest.approx(row[token], abs=tolerance)
        assert not greedy or row[token] > max(row) - tolerance
        for other, logprob in reported.top:
            assert logprob == pytest.approx(row[other], abs=tolerance)


def test_overlapped_padded_steps_follow_transformers(driver, tiny):
    requests = [
        driver.add(PROMPT, max_tokens=5, logprobs=2),
        driver.add([7], max_tokens=4, logprobs=0),
        driver.add([1, 2, 3], max_tokens=6, logprobs=1, temperature=1, top_k=8, top_p=0.9),
    ]
    planned_ahead, decode_sizes = 0, set()
    while driver.engine.has_work:
        planned_ahead += driver.engine.in_flight is not None
        plan = driver.step().plan
        if all(chunk.stop - chunk.start == 1 for chunk in plan):
            decode_sizes.add(len(plan))
    assert planned_ahead >= 5
    assert 3 in decode_sizes  # padded to 4
    for request in requests:
        assert_follows_model(driver, request, tiny[1], greedy=not request.params.temperature)

    again = driver.run(PROMPT, max_tokens=2, logprobs=0)
    assert driver.cached_tokens(again) == 12
    assert_follows_model(driver, again, tiny[1])


def test_padding_writes_only_the_spare_block(driver):
    cache = driver.engine.runner.cache
    for token in range(4):  # the fourth leaves its block in the row that is then padding
        driver.add([token] * 2, max_tokens=1 if token == 3 else 2)
    driver.step()
    cache.values[:, cache.spare_windows[0]] = torch.nan
    before = cache.values.nan_to_num()
    plan = driver.step().plan
    changed = (cache.values.nan_to_num() != before)[-1].flatten(2).any(2).nonzero().tolist()
    own = [[chunk.lease.window_ids[chunk.start // 4], chunk.start % 4] for chunk in plan]
    # The first layer's values follow from the token alone, so they may have been there before.
    first = [[chunk.lease.block_ids[chunk.start // 4], chunk.start % 4] for chunk in plan]
    first.append([cache.spare_block, 0])
    assert len(plan) == 3
    assert [it for it in changed if it not in first] == sorted([*own, [cache.spare_windows[0], 0]])
    driver.drain()


def test_a_small_mixed_step_replays_a_padded_graph(driver, tiny):
    runner = driver.engine.runner
    with mock.patch.object(runner.decoder, "forward", side_effect=AssertionError):
        running = driver.add([7], max_tokens=4, logprobs=0)
        driver.step()
        joining = driver.add([9, 2], max_tokens=2, logprobs=0)
        assert [chunk.stop - chunk.start for chunk in driver.step().plan] == [1, 2]
        driver.drain()
    for request in (running, joining):
        assert_follows_model(driver, request, tiny[1])


def test_prompt_logprobs_span_chunks_while_steps_overlap(driver, tiny):
    request = driver.run(PROMPT[::-1], max_tokens=2, logprobs=0, prompt_logprobs=1)
    scores = [entry.logprob for entry in driver.updates[request.id][0].prompt_logprobs]
    rows = logprobs_of(tiny[1], PROMPT[::-1])
    assert scores == pytest.approx(rows[range(13), PROMPT[::-1][1:]].tolist(), abs=0.03)
    assert_follows_model(driver, request, tiny[1])


class OddTokens:
    def allowed_tokens(self, output, draft):
        return bytes([0b10101010] * 8)


def test_rules_give_the_same_tokens_as_on_a_cpu(driver, tiny):
    penalties = {"repetition_penalty": 3, "presence_penalty": 1, "frequency_penalty": 1}
    stopping = {"logit_bias": {9: 100}, "stop_token_ids": [9], "min_tokens": 2}
    answers = []
    for each in (driver, Driver(build_engine(tiny[0]))):
        requests = [
            each.add([4, 4], max_tokens=4, **penalties),
            each.add([6], max_tokens=9, **stopping),
            make_request([8], max_tokens=4, temperature=1, seed=3),
        ]
        each.scheduler.add(requests[-1], OddTokens())
        each.drain()
        answers.append([each.tokens(request) for request in requests])
    assert answers[0] == answers[1]
    assert answers[0][1].index(9) == 2
    assert all(token % 2 for token in answers[0][2])


def test_a_repetition_penalty_overlaps_and_counts_the_token_in_flight(driver):
    # Each draw halves the bias of its token, which the very next draw must therefore avoid.
    biases = {20 + rank: 100 - 8 * rank for rank in range(5)}
    asked = {"repetition_penalty": 2, "logit_bias": biases}
    plain, first = driver.add([3], max_tokens=5), driver.add([21], max_tokens=4, **asked)
    driver.step()
    second = driver.add(PROMPT, max_tokens=2, **asked)  # its prefill makes the next steps mixed
    while not driver.finish_reason(first):
        assert driver.engine.in_flight is not None
        driver.step()
    driver.drain()
    assert (driver.tokens(first), driver.tokens(second)) == ([20, 22, 23, 24], [20, 22])
    assert len(driver.tokens(plain)) == 5


def test_blocks_are_copied_on_a_stream_that_follows_the_steps_and_is_waited_for(driver):
    cache, events = driver.engine.runner.cache, []
    side, enter = cache._device._side_stream, torch.cuda.stream
    blocks = np.arange(cache.format.block_bytes).astype(np.uint8)

    class Copies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("index_select", "index_copy_"):
                events.append("copy")
            return function(*args, **kwargs or {})

    @contextlib.contextmanager
    def stream(chosen):
        with enter(chosen):
            events.append(("enter", chosen))
            yield
            events.append("leave")

    def spy(name):
        real = getattr(side, name)
        return mock.patch.object(side, name, lambda *it: (events.append((name, *it)), real(*it)))

    steps, uploaded = torch.cuda.default_stream(), cache.upload(blocks)
    patch = mock.patch.multiple(torch.cuda, stream=stream, default_stream=lambda: steps)
    with spy("wait_stream"), spy("synchronize"), patch, Copies():
        cache.write_beside_steps([cache.spare_block], uploaded)
        copied = cache.read([cache.spare_block])
    assert np.array_equal(copied, blocks)
    follow = ("wait_stream", steps)
    assert events == [follow, ("enter", side), "copy", "copy", "leave", ("synchronize",)] * 2
    with waiting_forbidden():  # as the store writes, between steps
        cache.write([cache.spare_block], uploaded)


def test_stored_blocks_reach_the_pool_beside_a_running_stream(tiny, gpu, tmp_path, monkeypatch):
    slow = Rates(prefill_token_s=60)
    monkeypatch.setattr("warmkv.engine.store.startup.measure_prefill", lambda runner: slow)
    monkeypatch.setattr("warmkv.engine.store.reader.HUNG_AFTER_S", 600)
    answers = []
    for cached in (0, 12):
        driver = start(tiny[0], exact=True, kv_store_dir=str(tmp_path), **NO_DRAFTS)
        store = driver.scheduler.store
        del driver.engine.runner.launch  # its detector would see the store's threads, which wait
        driver.add([4], max_tokens=4)
        request = driver.run(PROMPT, max_tokens=2, logprobs=1)
        store.close()
        assert driver.cached_tokens(request) == cached
        answers.append(driver.answer(request))
    assert answers[0] == answers[1]


def test_a_stop_or_an_abort_drops_the_step_that_ran_ahead(driver, tiny):
    stopped = driver.add([2], max_tokens=9, logit_bias={9: 100}, stop_token_ids=[9])
    aborted, survivor = driver.add([3], max_tokens=9), driver.add([4], max_tokens=4, logprobs=0)
    driver.step_until(lambda: driver.tokens(aborted))
    driver.abort(aborted)
    driver.drain()
    assert driver.tokens(stopped) == [9]
    assert len(driver.tokens(aborted)) == 1
    assert_follows_model(driver, survivor, tiny[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_failed_row_feeds_no_bad_token_to_the_next_step(driver, tiny):
    victim, survivor = driver.add([50], max_tokens=9), driver.add([51], max_tokens=4, logprobs=0)
    block = driver.step().plan[0].lease.block_ids[0]
    driver.engine.runner.cache.values[:, block] = torch.nan
    while driver.engine.has_work:
        driver.step()
        assert driver.engine.runner._inputs.token_ids.max() < 61
    assert driver.finish_reason(victim) == "error"
    assert_follows_model(driver, survivor, tiny[1])


def test_exact_answers_survive_batching_cache_hits_and_preemption(tiny):
    driver = start(tiny[0], exact=True, kv_cache_tokens=24, max_num_seqs=2, **NO_DRAFTS)
    asked = {"max_tokens": 5, "logprobs": 3, "temperature": 1, "seed": 7}
    alone = driver.run(PROMPT[:10], **asked)
    driver.add(PROMPT[:6:-1], max_tokens=7)
    crowded = driver.run(PROMPT[:10], **asked)
    assert driver.cached_tokens(crowded) == 8
    assert driver.scheduler.preemptions
    assert driver.answer(crowded) == driver.answer(alone)
    assert_follows_model(driver, alone, tiny[1], greedy=False)


def test_a_recurrent_state_survives_graphs_overlap_snapshots_and_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr("warmkv.engine.kv.hybrid.layout.LEAST_GAIN_TOKENS", 4)
    monkeypatch.setattr(startup, "measure", lambda runner: FREE_ROWS)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 61}
    state = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
    model = save_tiny_model(tmp_path, **QWEN3_5 | layers | heads | state)
    driver = start(tmp_path, exact=True)
    for name in ("save", "restore"):
        states = driver.engine.runner.states
        setattr(states, name, waiting_forbidden()(getattr(states, name)))

    speculate(driver.engine)
    asked = {"max_tokens": 7, "logprobs": 1}
    cold, planned_ahead = driver.add(PROMPT[:6], **asked), 0
    driver.add([7], max_tokens=3)
    driver.add([8], max_tokens=3)  # so that a step is padded
    while driver.engine.has_work:
        planned_ahead += driver.step().ends_earlier
    assert planned_ahead >= 5
    assert_follows_model(driver, cold, model)

    again, plans = make_request(PROMPT[:6], **asked), []
    speculate(driver.engine, Oracle({again.id: driver.tokens(cold)}))
    driver.scheduler.add(again)
    while driver.engine.has_work:
        plans.append(driver.step().plan)
    assert accepted(plans)
    assert (driver.cached_tokens(again), driver.answer(again)) == (4, driver.answer(cold))
    following = driver.run([*PROMPT[:6], *driver.tokens(cold)], max_tokens=1, logprobs=0)
    assert driver.cached_tokens(following) == 12
    assert_follows_model(driver, following, model)
    assert_clean(driver.engine)


def test_adapters_share_recorded_steps_and_take_turns_in_their_slots(tmp_path):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 61}
    base = save_tiny_model(folder := tmp_path / "base", num_hidden_layers=1, **sizes)
    ranks = {"small": 2, "large": 16, "late": 5}
    models = {name: save_adapter(tmp_path / name, base, rank, rank) for name, rank in ranks.items()}
    adapters = {name: adapter_in(tmp_path / name, folder) for name in ranks}
    room = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16}
    driver = start(folder, exact=True, max_num_batched_tokens=6, **room, **NO_DRAFTS)
    del driver.engine.runner.launch  # its detector would see the loader's thread, which waits

    def add(name, max_tokens):
        return driver.add(PROMPT[:2], adapter=adapters.get(name), max_tokens=max_tokens, logprobs=1)

    alone = add("large", 2)
    driver.drain()
    add("small", 1)
    driver.drain()
    requests = {name: add(name, 2) for name in ("small", "base", "large")}
    driver.engine.runner.launch = waiting_forbidden()(driver.engine.runner.launch)
    assert [len(driver.step().plan) for _ in range(2)] == [3, 3]  # unrecorded, then a padded graph
    del driver.engine.runner.launch
    requests["late"] = add("late", 1)
    driver.drain()
    assert driver.scheduler.adapters.evictions == 1
    assert driver.answer(requests["large"]) == driver.answer(alone)
    for name, request in requests.items():
        assert_follows_model(driver, request, models.get(name, base))
    assert len({driver.answer(request)[0] for request in requests.values()}) == 4
    assert_clean(driver.engine)


def test_drafts_are_verified_by_recorded_steps_and_change_no_exact_answer(tiny, monkeypatch):
    def serve(request):
        plans = []
        driver.updates.clear()
        driver.scheduler.add(request)
        while driver.engine.has_work:
            plans.append(driver.step().plan)
        assert_clean(driver.engine)
        return driver.answer(request), plans

    (tiny[0] / "tokenizer.json").write_text("{}")  # read only to compare vocabularies
    costs = iter([FREE_STEPS, FREE_ROWS])
    monkeypatch.setattr(startup, "measure", lambda runner: next(costs))
    driver = start(tiny[0], exact=True, draft_model=str(tiny[0]), max_num_batched_tokens=4)
    request = make_request([5, 9], max_tokens=8, logprobs=1, temperature=1, repetition_penalty=2)
    modelled, plans = serve(request)
    assert any(chunk.source == "model" for chunk in accepted(plans))

    speculate(driver.engine)
    plain, _ = serve(request)
    known = {request.id: [token for token, _ in plain]}
    speculate(driver.engine, Oracle(known, lambda token, at: token ^ (at == 4)))
    runner = driver.engine.runner
    with mock.patch.object(runner, "_run_mixed", wraps=runner._run_mixed) as unrecorded:
        spoilt, plans = serve(request)
    assert 0 < len(accepted(plans)) < len(drafted(plans))
    assert unrecorded.call_count == 1, "only the prompt is no graph"
    assert modelled == spoilt == plain


@pytest.mark.usefixtures("flash_attn")
def test_flash_attn_serves_mixed_steps_and_padded_graphs(tiny, monkeypatch):
    driver = start(tiny[0], attention_backend="auto", block_size=None, kv_cache_tokens=2048)
    if ON_GPU:  # the stand-in's checks read values
        monkeypatch.delattr(driver.engine.runner, "launch")
    assert driver.engine.runner.decoder.kernels.attention.name == "flash-attn"
    requests = [driver.add(PROMPT[:length], max_tokens=4, logprobs=0) for length in (9, 1, 4)]
    driver.drain()
    for request in requests:
        assert_follows_model(driver, request, tiny[1])


def test_int8_weights_give_the_same_logprobs_as_on_a_cpu(tiny):
    answers = []
    on_gpu = start(tiny[0], quantization="int8", max_num_seqs=1)
    for each in (on_gpu, Driver(build_engine(tiny[0], quantization="int8"))):
        answer = each.answer(each.run(PROMPT[:3], max_tokens=3, logprobs=0))
        answers.append([number for token, entry in answer for number in (token, entry.logprob)])
    assert answers[0] == pytest.approx(answers[1], abs=0.03)


def test_a_device_fault_ends_the_engine(tiny, monkeypatch):
    def fail(event):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    driver = start(tiny[0], max_num_seqs=1, max_num_batched_tokens=1)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", fail)
    with pytest.raises(DeviceLostError, match="illegal memory access"):
        driver.run([1], max_tokens=1)


@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}, {}),
        ("gemma2", {"query_pre_attn_scalar": 16, "sliding_window": 5}, {"kv_cache_dtype": "int8"}),
        ("olmo2", {}, {}),
    ],
)
def test_other_families_follow_transformers_in_replayed_graphs(
    gpu, tmp_path, model_type, config, settings
):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = save_tiny_model(tmp_path, model_type, torch.float16, **sizes | config)
    driver = start(tmp_path, max_num_seqs=1, **settings)
    for cached in (0, 12):
        request = driver.run(PROMPT, max_tokens=3, logprobs=0)
        assert driver.cached_tokens(request) == cached
        assert_follows_model(driver, request, model)


def test_graphs_follow_weights_that_are_swapped_in_behind_a_step_in_flight(driver, tiny, tmp_path):
    engine, (folder, model) = driver.engine, tiny
    weights = Weights(engine.runner.decoder, driver.scheduler, EngineSettings())

    def swap_in(source):
        aborted = weights.commit(weights.stage(load_file(source / "model.safetensors")))
        driver.scheduler.weights = ""  # the other tests' requests name no version
        return aborted

    cut = driver.add(PROMPT[:2], max_tokens=9)
    driver.step()
    assert engine.in_flight
    assert swap_in(retrained(folder, tmp_path / "other")) == [cut.id]
    other = driver.run(PROMPT[:2], max_tokens=2, logprobs=0)
    assert not driver.tokens(cut)
    swap_in(folder)
    same = driver.run(PROMPT[:2], max_tokens=2, logprobs=0)
    assert_follows_model(driver, same, model)
    assert driver.answer(other)[0] != driver.answer(same)[0]
