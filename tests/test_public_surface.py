"""What users may rely on, and the private names of Ray's that we rely on."""

import ast
import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
from ray.serve._private import constants
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.controller import ServeController
from ray.serve._private.handle_options import DynamicHandleOptions, InitHandleOptions
from ray.serve.handle import DeploymentHandle

import warmkv
from warmkv.cli.main import COMMANDS
from warmkv.deployments import ray_compat
from warmkv.deployments.app import build
from warmkv.deployments.settings import ServerSettings

ROOT = Path(__file__).parents[1]


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def test_the_exported_names_are_those_that_the_manual_lists():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Public surface")[2]
    row = re.search(r"^\| `import warmkv` \|(.*)", section, re.M)[1]
    assert sorted(re.findall(r"`(\w+)`", row)) == sorted(warmkv.__all__)
    assert all(inspect.isclass(getattr(warmkv, name)) for name in warmkv.__all__)


def test_the_commands_are_those_that_the_manual_lists():
    row = re.search(
        r"^\| The command line \|(.*)", (ROOT / "docs/architecture.md").read_text(), re.M
    )
    assert sorted(re.findall(r"`(?:warmkv )?(\w+)`", row[1])) == sorted(COMMANDS)
    assert set(COMMANDS) >= {"serve", "status", "batch", "bench", "simulate", "doctor"}


def test_the_released_names_and_arguments_remain():
    assert set(warmkv.__all__) >= {
        "Logprob",
        "LLM",
        "RequestOutput",
        "CompletionOutput",
        "SamplingParams",
    }
    assert parameters(build) == "args"
    assert parameters(warmkv.LLM).startswith("model settings")
    assert parameters(warmkv.LLM.generate).startswith("self prompts sampling_params use_tqdm")
    assert parameters(warmkv.LLM.chat).startswith(
        "self messages sampling_params use_tqdm add_generation_prompt continue_final_message "
        "tools chat_template_kwargs"
    )


@pytest.mark.parametrize(
    ("kind", "released"),
    [
        (
            ServerSettings,
            "model revision chat_template quantization device threads dtype attention_backend "
            "exact max_model_len kv_cache_tokens kv_cache_fraction kv_cache_dtype block_size "
            "enable_prefix_caching max_num_seqs max_num_batched_tokens served_model_name "
            "api_keys_file min_replicas max_replicas ingress_replicas target_ttft_s "
            "upscale_delay_s downscale_delay_s max_queued_requests queue_timeout_s "
            "transfer_gb_per_s transfer_max_gb",
        ),
        (
            warmkv.CompletionOutput,
            "index text token_ids cumulative_logprob logprobs finish_reason stop_reason",
        ),
        (warmkv.Logprob, "logprob rank decoded_token"),
        (
            warmkv.RequestOutput,
            "request_id prompt prompt_token_ids prompt_logprobs outputs num_cached_tokens finished",
        ),
        (
            warmkv.SamplingParams,
            "n temperature top_p top_k min_p seed max_tokens min_tokens stop stop_token_ids "
            "include_stop_str_in_output ignore_eos skip_special_tokens presence_penalty "
            "frequency_penalty repetition_penalty logit_bias logprobs prompt_logprobs",
        ),
    ],
)
def test_the_released_fields_remain(kind, released):
    assert {it.name for it in fields(kind)} >= set(released.split())


def private_uses(source):
    """Underscored names of Ray's modules, of keywords, and of objects other than our own."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=name) | ast.alias(name=name) if re.match(r"ray.*\._", name):
                yield name
            case ast.keyword(arg=str(name)) if name.startswith("_"):
                yield name
            case ast.Attribute(attr=name) if re.match("_[a-z]|__ray|to_full_id_str", name):
                is_ours = f"self.{name}" in source or f"{name}: " in source
                if not is_ours and name not in ("_replace", "_asdict", "_fields"):
                    yield name


def test_only_two_modules_use_rays_private_names():
    files = [*ROOT.glob("deployments/**/*.py"), *ROOT.glob("warmkv/cli/*.py")]
    uses = {file.name: set(private_uses(file.read_text())) for file in files}
    assert {name: found for name, found in uses.items() if found} == {
        "haproxy.py": {"ray.serve._private"},  # it is imported before Ray may be
        "ray_compat.py": {
            "__ray_call__",
            "_all_running_replicas",
            "_by_reference",
            "_deployment_config",
            "_init",
            "_internal_kv_get",
            "_internal_kv_put",
            "_run_router_in_separate_loop",
            "ray._private.state",
            "ray.serve._private.common",
            "ray.serve._private.config",
            "to_full_id_str",
        },
    }


def test_this_ray_has_the_private_names():
    assert ray_compat.SERVE_NAMESPACE == constants.SERVE_NAMESPACE
    assert ray_compat.CONTROLLER == constants.SERVE_CONTROLLER_NAME
    address = ray_compat.address_of(ReplicaID("id", DeploymentID("Engine", "app")))
    assert ray_compat.replica_name(address) == "id"
    assert callable(DeploymentHandle._init)
    assert "_run_router_in_separate_loop" in parameters(InitHandleOptions)
    assert "_by_reference" in parameters(DynamicHandleOptions)
    methods = r"\b(?:it|controller)\.(\w*(?:get|list|_all|delete|apply)_\w+)"
    asked = set(re.findall(methods, inspect.getsource(ray_compat)))
    assert len(asked) == 10
    assert asked <= set(dir(ServeController))
