"""Plans for a model that has no files, on a cluster that is only described."""

from warmkv.deployments.planner import make_plan
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.models.spec import ModelSpec, Rope
from warmkv.kernels.cuda.flash_probe import NOT_INSTALLED

SPEC = ModelSpec(
    checkpoint=Checkpoint("some/model", "a-commit"),
    dtype="bfloat16",
    vocab_size=1024,
    context_limit=4096,
    end_tokens=frozenset({1, 2}),
    layers=2,
    hidden_size=128,
    intermediate_size=256,
    query_heads=2,
    kv_heads=2,
    head_size=64,
    norm_epsilon=1e-5,
    rope=Rope(1e4, 64),
    tied_embeddings=True,
)


def plan_of(args, nodes=({"CPU": 8},), earlier=None, **specs):
    """`specs` has, by name, each model that is not `SPEC`."""
    settings = ServerSettings.parse(args)
    specs = {it.model_name: SPEC for it in settings.each_model()} | specs
    return make_plan(settings, specs, nodes, lambda: NOT_INSTALLED, earlier)
