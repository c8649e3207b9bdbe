"""A swap of weights in one engine, against an engine that started with the new ones."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.chat_model import save_chat_model
from tests.support.engines import assert_clean, make_request, run_requests
from tests.support.models import (
    GEMMA_4,
    MODEL_DATA,
    QWEN3_5_MOE,
    edit_config,
    edit_tensors,
    retrained,
    save_tiny_model,
)
from warmkv import LLM, SamplingParams
from warmkv.engine import swap
from warmkv.engine.errors import SwapError, WeightsChangedError
from warmkv.engine.models.config import read_spec
from warmkv.engine.models.loader import CheckpointWeights
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine

SETTINGS = {"device": "cpu", "kv_cache_tokens": 256, "max_num_batched_tokens": 32, "threads": 1}
PROMPT = list(range(40))
SCORED = SamplingParams(seed=1, n=2, max_tokens=6, ignore_eos=True, logprobs=1, prompt_logprobs=1)
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16}
# Between them, these have every kind of parameter.
FAMILIES = {
    "qwen3": {"attention_bias": True, "head_dim": 16},
    "gemma2": {"head_dim": 20},
    "olmo2": {},
    "gpt_oss": EXPERTS,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "gemma4_text": GEMMA_4
    | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8},
}


def load(folder, **settings):
    parsed = EngineSettings(model=str(folder), enable_speculation=False, **SETTINGS, **settings)
    return load_engine(parsed, read_spec(parsed))


def answer(engine):
    request = make_request(PROMPT, max_tokens=4, logprobs=2).pinned(engine.scheduler.weights)
    return [(it.token, it.logprobs) for it in run_requests(engine, [request])[0]]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in (*FAMILIES, "fp8_block", "gptq", "mxfp4")),
        ("qwen3", {"compute_dtype": "float32"}),
        ("qwen3", {"quantization": "int8"}),
        ("qwen3_5_moe_text", {"quantization": "int8"}),
    ],
    ids=str,
)
def test_every_parameter_is_replaced_under_the_recorded_steps(tmp_path, name, settings):
    new = MODEL_DATA / name
    if name in FAMILIES:
        save_tiny_model(new := tmp_path / "new", **{"model_type": name} | FAMILIES[name])
    loaded, fresh = load(retrained(new, tmp_path / "old"), **settings), load(new, **settings)
    before = answer(loaded.engine)
    staged = loaded.weights.stage(fresh.spec.checkpoint)
    assert answer(loaded.engine) == before
    loaded.weights.commit(staged)
    assert answer(loaded.engine) == answer(fresh.engine) != before
    assert loaded.weights.version == fresh.weights.version


def test_no_request_outlives_its_weights(llama, tmp_path):
    loaded = load(llama, max_num_seqs=1)
    scheduler, requests = loaded.engine.scheduler, [make_request(PROMPT) for _ in range(2)]
    for request in requests:
        scheduler.add(request)
    loaded.engine.step()
    staged = loaded.weights.stage(
        load_file(retrained(llama, tmp_path / "new") / "model.safetensors")
    )
    assert loaded.weights.commit(staged) == [request.id for request in requests]
    assert_clean(loaded.engine)
    assert loaded.engine.kv.stats().cached == 0
    with pytest.raises(WeightsChangedError):
        scheduler.add(make_request(PROMPT, output=[5]))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("versions")
    return save_chat_model(root / "old"), retrained(root / "old", root / "new")


@pytest.fixture(scope="module")
def shared_llm(folders):
    return LLM(folders[0], **SETTINGS)


def generate(llm):
    [result] = llm.generate(PROMPT, SCORED, use_tqdm=False)
    return result.system_fingerprint, result.prompt_logprobs, result.outputs


def test_neither_the_store_nor_cached_scores_nor_a_draft_model_bring_old_weights_back(
    folders, tmp_path
):
    old, new = folders
    llm = LLM(old, kv_store_dir=tmp_path, draft_model=str(old), **SETTINGS)
    store = llm._engine.scheduler.store
    store.loader._pays = lambda load: (
        load.position < load.stop and load.chain.hashes[load.position] in store.keeper.catalog.index
    )
    before, expected = generate(llm), generate(LLM(new, **SETTINGS))
    assert store.catch_up(10)
    assert store.keeper.written_blocks

    assert llm.update_weights(new) == expected[0] != before[0]
    assert generate(llm) == expected
    assert llm.generate(PROMPT, use_tqdm=False)[0].num_cached_tokens == 32
    llm.update_weights(str(old))
    assert generate(llm) == before


def test_tensors_from_a_trainer_answer_as_their_file_does(folders):
    old, new = folders
    llm, tensors = LLM(old, **SETTINGS), load_file(new / "model.safetensors")
    parameters = [(name, torch.nn.Parameter(tensor)) for name, tensor in tensors.items()]
    first = llm.update_weights(iter(parameters))
    for tensor in tensors.values():
        tensor *= 2  # the trainer goes on
    assert generate(llm) == (first, *generate(LLM(new, **SETTINGS))[1:])
    assert llm.update_weights(tensors) != first


LAST = "model.layers.1.mlp.down_proj.weight"


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def with_value(name, value):
    return lambda folder: edit_tensors(folder, lambda it: it[name].view(-1)[3:4].fill_(value))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, "damaged"),
        (lambda it: (it / "config.json").unlink(), "no config.json"),
        (lambda it: (it / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda it: edit_config(it, rms_norm_eps=0.5), "differs .* in: norm_epsilon"),
        (lambda it: edit_tensors(it, lambda tensors: tensors.pop(LAST)), "no tensor"),
        (lambda it: edit_tensors(it, lambda t: t.update({LAST: t[LAST][1:]})), "has shape"),
        (lambda it: edit_tensors(it, lambda t: t.update(value_head=torch.ones(1))), "value_head"),
        (with_value(LAST, torch.nan), "layer 1 have a NaN"),
        (with_value("lm_head.weight", torch.inf), "the head have a NaN"),
        (with_value("model.norm.weight", -torch.inf), "final norm have a NaN"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(shared_llm, folders, tmp_path, spoil, message):
    before = generate(shared_llm)
    spoil(bad := shutil.copytree(folders[1], tmp_path / "bad"))
    with pytest.raises(SwapError, match=message):
        shared_llm.update_weights(bad)
    assert shared_llm.generate(PROMPT, use_tqdm=False)[0].num_cached_tokens == 32
    assert generate(shared_llm) == before


def test_a_checkpoint_that_is_saved_again_meanwhile_is_refused(
    shared_llm, folders, tmp_path, monkeypatch
):
    folder = shutil.copytree(folders[1], tmp_path / "latest")
    monkeypatch.setattr(CheckpointWeights, "finish", lambda _: edit_tensors(folder, dict))
    with pytest.raises(SwapError, match="changed while"):
        shared_llm.update_weights(folder)


def test_another_layout_and_a_lack_of_memory_are_refused(llama, monkeypatch):
    weights, tensors = (
        load(llama, compute_dtype="float32").weights,
        load_file(llama / "model.safetensors"),
    )
    with pytest.raises(SwapError, match="another dtype"):
        weights.stage({name: tensor.bfloat16() for name, tensor in tensors.items()})
    monkeypatch.setattr(swap, "available_memory_bytes", lambda: 1000)
    with pytest.raises(SwapError, match="second copy"):
        weights.stage(tensors)
