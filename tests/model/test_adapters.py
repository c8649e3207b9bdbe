"""LoRA adapters on the CPU, against peft on adapters that it wrote."""

import shutil

import pytest
import torch

from tests.support.adapters import (
    adapter_in,
    catalog_of,
    edit_adapter_config,
    edit_adapter_tensors,
    save_adapter,
    save_with_peft,
)
from tests.support.chat_model import save_chat_model
from tests.support.engines import Driver, assert_clean, build_engine
from tests.support.models import GEMMA_4, GRANITE_4_H, QWEN3_NEXT, save_tiny_model
from warmkv import LLM, LoRARequest, SamplingParams
from warmkv.engine.errors import RequestError, StartupError

PROMPT = torch.randint(301, (40,), generator=torch.Generator().manual_seed(0)).tolist()
SETTINGS = {"enable_lora": True, "max_lora_rank": 16, "threads": 1, "enable_speculation": False}
SETTINGS |= {"kv_cache_tokens": 1024, "max_num_batched_tokens": 32, "max_num_seqs": 32}
FLOAT32 = {"compute_dtype": "float32", "kv_cache_dtype": "float32"}
OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True, "r": 9},
    "ranks and alphas by module": {
        "rank_pattern": {"k_proj": 1, r"layers\.1\.mlp\.up_proj": 16},
        "alpha_pattern": {"o_proj": 20, "^model.layers.0.self_attn.k_proj": 2},
        "use_rslora": True,
    },
    "some modules of one layer": {"target_modules": ["v_proj"], "layers_to_transform": [1]},
    "bfloat16": {"dtype": torch.bfloat16, "lora_dropout": 0.1},
    "float16": {"dtype": torch.float16},
}
ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
# Fused modules, a rotation of neighbours, biases and norms on heads, experts, and hybrids,
# whose projections are stored in other orders than the kernels take.
FAMILIES = {
    "phi3": ({"pad_token_id": 0}, {}),
    "glm4": ({"head_dim": 16, "pad_token_id": 0}, {}),
    "qwen3": ({"attention_bias": True, "head_dim": 16}, {}),
    "mixtral": ({"num_local_experts": 5, "num_experts_per_tok": 2}, ATTENTION),
    "qwen3_next": (QWEN3_NEXT, {"target_modules": r".*(attn\.\w*proj\w*|shared_expert_gate)"}),
    "granitemoehybrid": (GRANITE_4_H, {"target_modules": ["in_proj", "input_linear", "q_proj"]}),
    "gemma4_text": (GEMMA_4 | {"attention_k_eq_v": True}, ATTENTION),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder)


@pytest.fixture(scope="module")
def driver(llama):
    driver = Driver(build_engine(llama[0], max_loras=2, **SETTINGS, **FLOAT32))
    yield driver
    assert_clean(driver.engine)


@torch.no_grad()
def distance(driver, adapter, model):
    """The greatest difference in the logprob of a prompt's token, or of a decoded one."""
    request = driver.run(PROMPT, adapter=adapter, max_tokens=3, logprobs=0, prompt_logprobs=0)
    scores = driver.updates[request.id][0].prompt_logprobs + [
        it for _, it in driver.answer(request)
    ]
    tokens = torch.tensor([*PROMPT, *driver.tokens(request)])
    wanted = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    return (torch.tensor([it.logprob for it in scores]) - wanted[:, 0]).abs().max()


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option_matches_peft(driver, llama, tmp_path, options):
    adapted = save_with_peft(tmp_path, llama[1], **options)
    assert distance(driver, adapter_in(tmp_path, llama[0]), adapted) < 3e-4
    assert distance(driver, None, adapted) > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_layer_matches_peft(tmp_path, family):
    config, options = FAMILIES[family]
    model = save_tiny_model(base := tmp_path / "base", **{"model_type": family} | config)
    adapted = save_with_peft(tmp_path / "tuned", model, **options)
    driver = Driver(build_engine(base, **SETTINGS, **FLOAT32))
    assert distance(driver, adapter_in(tmp_path / "tuned", base), adapted) < 3e-4


@pytest.mark.parametrize("settings", [FLOAT32, {}, {"quantization": "int8"}], ids=str)
def test_an_answer_has_the_same_bits_alone_and_among_other_adapters(llama, tmp_path, settings):
    folder, model = llama
    merged = [save_adapter(tmp_path / str(it), model, it, rank=it) for it in (1, 5, 16)]
    adapters = [None, *(adapter_in(tmp_path / str(it), folder) for it in (1, 5, 16))]
    driver = Driver(build_engine(folder, enable_prefix_caching=False, **SETTINGS, **settings))
    asked = {"max_tokens": 6, "logprobs": 2}
    alone = [driver.answer(driver.run([7], adapter=it, **asked)) for it in adapters]
    crowd = [driver.add([7], adapter=it, **asked) for it in adapters * 7]
    assert len(driver.step().plan) == len(crowd)
    driver.drain()
    assert list(map(driver.answer, crowd)) == alone * 7
    assert len(set(map(tuple, alone))) == 4
    plain = Driver(build_engine(folder, **SETTINGS | settings | {"enable_lora": False}))
    assert plain.answer(plain.run([7], **asked)) == alone[0]
    assert distance(driver, adapters[2], merged[1]) < distance(driver, None, merged[1]) / 10


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"r": 65}, "max_lora_rank is 64"),
    ],
    ids=str,
)
def test_what_else_peft_writes_is_refused_by_name(llama, tmp_path, options, named):
    save_with_peft(tmp_path, llama[1], **options)
    with pytest.raises(RequestError, match=named):
        adapter_in(tmp_path, llama[0])


def cut_short(folder):
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])


def as_bin(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, "still being written"),
        (as_bin, "not read from .bin"),
        (lambda it: (it / "adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda it: edit_adapter_config(it, peft_type="IA3"), "peft_type"),
        (lambda it: edit_adapter_config(it, a_later_variant=True), "a_later_variant"),
        (lambda it: edit_adapter_config(it, r=5), "another model"),
    ],
)
def test_bad_files_stop_the_start_with_the_cause(llama, tmp_path, spoil, message):
    save_adapter(tmp_path, llama[1])
    spoil(tmp_path)
    with pytest.raises(StartupError, match=message):
        catalog_of(llama[0], lora_modules={"tuned": str(tmp_path)}).check()


def test_an_adapter_names_its_greatest_rank_for_the_router(llama, tmp_path):
    save_with_peft(tmp_path, llama[1], **OPTIONS["ranks and alphas by module"])
    assert adapter_in(tmp_path, llama[0]).rank == 16


def test_an_adapter_that_changes_or_has_a_nan_fails_only_its_own_request(driver, llama, tmp_path):
    save_adapter(tmp_path, llama[1], seed=1)
    overwritten = adapter_in(tmp_path, llama[0])
    edit_adapter_tensors(tmp_path, lambda it: it[min(it)].fill_(float("nan")))
    with pytest.raises(RequestError, match="NaN"):
        adapter_in(tmp_path, llama[0])
    requests = [driver.add(PROMPT, adapter=it, max_tokens=1) for it in (overwritten, None)]
    driver.drain()
    changed, base = (driver.updates[it.id][-1].error for it in requests)
    assert ("have changed" in changed, base) == (True, None)


def test_the_cache_of_an_llm_goes_by_an_adapters_content(tmp_path):
    from transformers import AutoModelForCausalLM

    folder = save_chat_model(tmp_path / "base")
    model, first = AutoModelForCausalLM.from_pretrained(folder), tmp_path / "first"
    save_adapter(first, model)
    twin = shutil.copytree(first, tmp_path / "twin")
    llm = LLM(str(folder), device="cpu", lora_modules={"first": str(first)}, **SETTINGS)

    def ask(lora):
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
        [result] = llm.generate([PROMPT], params, use_tqdm=False, lora_request=lora)
        return result.num_cached_tokens, result.outputs[0].cumulative_logprob

    base, tuned, same = ask(None), ask("first"), ask(LoRARequest("twin", 1, twin))
    assert (base[0], tuned[0], same) == (0, 0, (32, tuned[1]))
    save_adapter(first, model, seed=1)
    retrained = ask("first")
    assert (retrained[0], len({base[1], tuned[1], retrained[1]})) == (0, 3)
    with pytest.raises(RequestError, match="Neither lora_modules nor lora_dir"):
        ask(str(twin))
