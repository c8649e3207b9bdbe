"""Several models in one config, and which processes a new config replaces."""

import os
import shutil
from dataclasses import fields, replace

import pytest

from tests.support.chat_model import save_chat_model
from tests.support.plans import SPEC, plan_of
from warmkv.deployments import resources
from warmkv.deployments.plan import Plan
from warmkv.deployments.planner import read_specs
from warmkv.deployments.ray_compat import Deployed
from warmkv.deployments.rollout import plan_rollouts, with_outgoing
from warmkv.deployments.settings import IN_PLACE, SERVER_WIDE, ServerSettings
from warmkv.deployments.versions import ingress_version
from warmkv.engine.errors import StartupError
from warmkv.engine.models.checkpoint import Checkpoint

A, B, C = ({"model": name} for name in "abc")
GPUS = [{"CPU": 8, "GPU": 4}]


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(resources, "available_cores", lambda: 8)
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 4 * 2**30)


def lone(**args):
    return plan_of(A | args).models[0]


def test_an_entry_has_its_own_settings_and_the_others_as_defaults():
    args = {"queue_timeout_s": 5, "min_replicas": 2, "models": [A, B | {"min_replicas": 0}]}
    each = ServerSettings.parse(args).each_model()
    assert [(it.model, it.min_replicas, it.queue_timeout_s) for it in each] == [
        ("a", 2, 5),
        ("b", 0, 5),
    ]


def test_an_entry_may_size_its_pool_in_another_way_than_the_others():
    args = {"kv_cache_fraction": 0.5, "models": [A, B | {"kv_cache_tokens": 512}]}
    each = ServerSettings.parse(args).each_model()
    assert [(it.kv_cache_fraction, it.kv_cache_tokens) for it in each] == [(0.5, None), (None, 512)]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"models": []}, "1 to 64 entries"),
        ({"models": A}, "must be a list"),
        ({"models": ["a"]}, "Entry 1 .* a mapping that has 'model'"),
        ({"models": [A, B | {"thread": 1}]}, "Entry 2 .* Did you mean 'threads'"),
        ({"models": [A | {"api_keys_file": "keys"}]}, "'api_keys_file' is for the whole server"),
        ({"models": [A], "model": "b"}, "'model' belongs in an entry"),
        ({"models": [A], "lora_dir": "x"}, "'lora_dir' belongs in an entry"),
        ({"models": [A, B | {"model_aliases": ["a"]}]}, "have the name 'a'"),
        ({"models": [A, B | {"lora_modules": {"a": "x"}}]}, "'a' names an adapter"),
        ({"models": [A | {"lora_dir": "x"}, B | {"lora_dir": "./x/"}]}, "have the lora_dir 'x'"),
    ],
)
def test_a_faulty_list_is_refused_with_the_cause(args, cause):
    with pytest.raises(StartupError, match=cause):
        ServerSettings.parse(args)


def test_models_on_one_machine_divide_its_cores_and_memory():
    plan = plan_of({"kv_cache_fraction": 0.4, "models": [A, B | {"max_replicas": 3}]})
    shares = [(it.settings.threads, it.settings.kv_cache_fraction) for it in plan.models]
    assert shares == [(2, 0.1)] * 2


def test_a_model_grows_over_the_gpus_that_no_other_needs_to_run_or_wake():
    models = [A, B | {"min_replicas": 0}, C | {"device": "cpu"}]
    plan = plan_of({"models": models}, GPUS)
    assert [it.settings.max_replicas for it in plan.models] == [3, 3, 1]
    assert [it.reservation["num_gpus"] for it in plan.models] == [1, 1, 0]


def test_a_model_keeps_its_deployment_and_its_replicas_as_others_come_and_go():
    fixed = {"threads": 2, "kv_cache_tokens": 1024}
    alone = plan_of(fixed | A)
    names = [{"model": "x/y"}, A, {"model": "x#y"}]
    several = plan_of(fixed | {"models": names}, earlier=alone)
    assert [it.deployment for it in several.models] == ["Engine-x-y", "Engine", "Engine-x-y-2"]
    assert several.models[1] == alone.models[0]
    assert plan_of(fixed | A, earlier=several).models == alone.models
    assert plan_of(B, earlier=alone).models[0].deployment == "Engine"


def test_a_reservation_is_not_kept_where_the_others_need_it():
    fixed = {"threads": 8, "kv_cache_tokens": 1024}
    many = plan_of(fixed | {"models": [A, B | {"max_replicas": 7}]}, earlier=plan_of(fixed | A))
    assert sum(it.reservation["num_cpus"] * it.settings.max_replicas for it in many.models) <= 8


def test_a_broken_model_is_left_out_or_goes_on_as_before_and_the_others_do_not_notice():
    args, error = {"models": [A, B]}, StartupError("It is gated.")
    whole, without = plan_of(args), plan_of(args, b=error)
    assert (without.models, without.failures) == (whole.models[:1], {"b": "It is gated."})
    assert plan_of(args, earlier=whole, b=error).models == whole.models
    with pytest.raises(StartupError, match=r"a: It is gated\. b: It is gated\."):
        plan_of(args, a=error, b=error)


def test_a_faulty_tokenizer_template_or_adapter_is_found_before_any_replica_is_replaced(tmp_path):
    good = save_chat_model(tmp_path / "good")
    (shutil.copytree(good, tmp_path / "cut") / "tokenizer.json").write_text('{"model":')
    (shutil.copytree(good, tmp_path / "hot") / "generation_config.json").write_text('{"top_p":2}')
    entries = {
        "good": {},
        "top_p": {"model": str(tmp_path / "hot")},
        "~no-such-user": {"model": "~no-such-user/model"},
        "tokenizer": {"model": str(tmp_path / "cut")},
        "template": {"chat_template": "{% if %}"},
        "lora_dir": {"lora_dir": str(tmp_path / "none")},
    }
    models = [{"model": str(good), "served_model_name": name} | it for name, it in entries.items()]
    specs = read_specs(ServerSettings(models=models), tries_text=True)
    assert specs.pop("good").checkpoint.name == str(good)
    assert [name for name, error in specs.items() if name in str(error)] == list(entries)[1:]


def test_an_error_that_nobody_foresaw_stops_only_its_own_model(monkeypatch):
    def read(settings):
        return {"a": SPEC}[settings.model]

    monkeypatch.setattr("warmkv.deployments.planner.read_spec_without_torch", read)
    specs = read_specs(ServerSettings(models=[A, B]))
    assert (specs["a"], str(specs["b"])) == (SPEC, "KeyError: 'b'")


def test_a_draft_model_replaces_the_replicas_but_keeps_the_version_that_swaps_go_by():
    plain, drafted = (plan_of(A, a=replace(SPEC, draft=it)).models[0] for it in (None, SPEC))
    assert plain.model_version == drafted.model_version
    assert plain.engine_version != drafted.engine_version


@pytest.mark.parametrize(
    ("change", "replaced"),
    [
        ({"queue_timeout_s": 5, "min_replicas": 0, "downscale_delay_s": 1}, set()),
        ({"ingress_replicas": 2, "max_ingress_replicas": 3}, set()),
        ({"model_aliases": ["b"]}, {"api"}),
        ({"lora_modules": {"sql": "adapters/sql"}}, {"api"}),
        ({"api_keys_file": "keys"}, {"ingress"}),
        ({"enable_lora": False}, {"api", "engine"}),
        ({"kv_cache_tokens": 1024}, {"api", "engine"}),
        ({"quantization": "int8"}, {"api", "engine", "model"}),
    ],
)
def test_a_change_replaces_only_what_has_the_setting(change, replaced):
    def versions(model):
        own = {kind: getattr(model, f"{kind}_version") for kind in ("api", "engine", "model")}
        return own | {"ingress": ingress_version(model.settings)}

    old, new = versions(lone(enable_lora=True)), versions(lone(**{"enable_lora": True} | change))
    assert {kind for kind in old if old[kind] != new[kind]} == replaced
    assert {it.name for it in fields(ServerSettings)} >= IN_PLACE | SERVER_WIDE


def test_saving_over_the_weights_or_the_template_counts_but_a_log_beside_them_does_not(tmp_path):
    spec = replace(SPEC, checkpoint=Checkpoint(str(tmp_path), None))

    def after_saving(name, at_s):
        (tmp_path / name).write_text("the same size")
        os.utime(tmp_path / name, (at_s, at_s))
        return plan_of(A | {"chat_template": str(tmp_path / "chat.txt")}, a=spec).models[0]

    first = after_saving("model.safetensors", 1)
    for other in ("train.log", "trainer_state.json", "optimizer.safetensors"):
        assert after_saving(other, 2) == first
    templated = after_saving("chat.txt", 3)
    assert templated.api_version != first.api_version
    assert templated.engine_version == first.engine_version
    assert after_saving("model.safetensors", 4).model_version != first.model_version


def test_a_plan_reaches_only_the_code_that_wrote_it():
    plan = plan_of({"models": [A, B]})
    assert Plan.from_user_config(plan.to_user_config()) == plan
    assert Plan.from_user_config(plan.to_user_config() | {"code": "other"}) is None
    assert Plan.from_user_config(None) is None  # as release 0.1.0 left it


def test_a_plan_keeps_each_earlier_version_for_as_long_as_it_has_replicas():
    def deploy(earlier, quantization, *running):
        versions = frozenset(it.models[0].model_version for it in running)
        before = {"Engine": Deployed("", None, 0, 0, len(running), False, versions)}
        return with_outgoing(plan_of(A | quantization, earlier=earlier), earlier, before)

    first = deploy(None, {})
    failed = deploy(first, {"quantization": "int8"}, first)
    mended = deploy(failed, {"block_size": 32}, first)
    assert failed.outgoing == mended.outgoing == first.models
    assert deploy(mended, {"block_size": 32}, mended).outgoing == ()


def rollout(plan, free, **old):
    """Of the first model, which by default had two replicas of another version."""
    model = plan.models[0]
    had = Deployed("old", None, model.reservation["num_cpus"], 0, running=2, has_failed=False)
    return plan_rollouts(plan, {model.deployment: replace(had, **old)}, free)[0]


@pytest.mark.parametrize(
    ("args", "nodes", "free", "surges"),
    [
        (A, GPUS, [{"GPU": 2}], True),
        (A, GPUS, [{"GPU": 1}], False),
        ({"models": [A, B]}, GPUS, [{"GPU": 2}], False),  # the added model takes one
        (A | {"max_replicas": 2}, [{"CPU": 8}], [{"CPU": 4}], True),
        (A | {"max_replicas": 2}, [{"CPU": 8}], [{"CPU": 3}], False),
        (A | {"max_replicas": 2, "kv_cache_tokens": 10**7}, [{"CPU": 8}], [{"CPU": 4}], False),
    ],
)
def test_old_replicas_outlast_the_start_of_new_ones_only_where_all_fit(args, nodes, free, surges):
    assert bool(rollout(plan_of(args, nodes), free).surge_percent) == surges


def test_a_model_that_failed_is_tried_again_by_the_next_deploy():
    plan, tried = plan_of(A), {"user_config": {"retries": 1}}
    retries = [rollout(plan, [{}], has_failed=it, **tried).retries for it in (False, True)]
    assert retries == [1, 2]


def test_only_a_lone_model_that_may_sleep_is_tried_at_the_start():
    for models, replicas in (([A], 1), ([A, B], None)):
        plan = plan_of({"min_replicas": 0, "models": models})
        assert plan_rollouts(plan, {}, [{"CPU": 8}])[0].initial_replicas == replicas
