"""A Ray cluster to which the tests' own process is connected."""

import os
from unittest import mock

import pytest

from tests.support.cluster import (
    OPERATORS_KEY,
    SMOL,
    Endpoint,
    free_port,
    ray_environment,
    wait_until,
)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights behind a real tokenizer."""
    import torch
    from transformers import AutoTokenizer

    from tests.support.models import save_tiny_model

    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, dtype=torch.bfloat16, vocab_size=49152, max_position_embeddings=8192)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def nodes():
    """Each node's logical resources.

    With several, chance places the replicas, and their places decide which is removed first.
    """
    return [{"num_cpus": 2, "num_gpus": 0}]


@pytest.fixture(scope="module")
def http_port(nodes):
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    from warmkv.deployments import ray_compat
    from warmkv.deployments.settings import RAY_ENVIRONMENT

    with (
        ray_environment() as variables,
        mock.patch.dict(os.environ, variables | RAY_ENVIRONMENT, WARMKV_OPERATOR_KEY=OPERATORS_KEY),
        # Ray may have been imported before the variable that keeps it on loopback was set.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        cluster, port = Cluster(), free_port()
        try:
            for resources in nodes:
                cluster.add_node(**resources, include_dashboard=False)
            ray.init(address=cluster.address)
            serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
            yield port
        finally:
            ray_compat._actor.cache_clear()  # the next cluster has other actors
            ray.shutdown()
            cluster.shutdown()


class Deployer(Endpoint):
    def __init__(self, port, model):
        super().__init__(port)
        self.tiny = {"model": str(model), "served_model_name": "tiny"}
        self._settings = None

    def deploy(self, **settings):
        """Update the application, unless it has these settings already."""
        from ray import serve

        from tests.support import fleet
        from warmkv.deployments.app import assemble
        from warmkv.deployments.settings import ServerSettings
        from warmkv.engine.models.config import read_spec

        if settings != self._settings:
            parsed = ServerSettings(**self.tiny, **settings)
            self._settings = None
            serve.run(
                assemble(parsed, {"tiny": read_spec(parsed)}, fleet.PacedReplica), name=fleet.APP
            )
            self._settings = settings
            wait_until(lambda: self.health()[0] == 200, "the server is healthy")
        return self

    def submit(self, **settings):
        """Hand Serve a config, as `serve deploy` does, and return at once."""
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema

        from tests.support import fleet

        args = settings if "models" in settings else self.tiny | settings
        app = {"name": fleet.APP, "import_path": "tests.support.fleet:build", "args": args}
        self._settings = None
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[app]))


@pytest.fixture(scope="module")
def deployer(http_port, tiny_model):
    return Deployer(http_port, tiny_model)
