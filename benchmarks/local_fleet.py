"""A Ray cluster on 127.0.0.1 and a tiny model, for ingress.py and soak.py."""

import contextlib
import json
import logging
import os
import secrets
import socket
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from warmkv.cli.serve import PRIVATE_CLUSTER, own_processes
from warmkv.deployments import haproxy
from warmkv.deployments.api.operators import KEY_VARIABLE
from warmkv.deployments.settings import RAY_ENVIRONMENT

APP = "warmkv"
MODEL = "tiny"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROXIES = ("haproxy", "python")
PATIENCE_S = 240
NODE_CPUS = 6  # as Ray counts them

# By a part of the command line.
_ROLES = {
    ":Ingress": "ingress",
    ":Engine": "replica",
    "ProxyActor": "proxy",
    "HAProxyManager": "haproxy manager",
    "haproxy -db": "haproxy",
    "ServeController": "controller",
}


def save_tiny_model(folder: Path, seed: int = 0) -> None:
    """Random weights behind a real tokenizer, with a context of 65,536 tokens."""
    import numpy as np
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import save_file

    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes(Path(hf_hub_download(TOKENIZER, name)).read_bytes())
    width, vocab_size = 32, 49_152
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 65_536,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    matrices = [f"self_attn.{it}_proj" for it in "qkvo"]
    matrices += [f"mlp.{it}_proj" for it in ("gate", "up", "down")]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    shapes = {f"layers.0.{it}": (width, width) for it in matrices}
    shapes["embed_tokens"] = vocab_size, width
    normal = np.random.default_rng(seed).normal
    weights = {name: normal(0, 0.3, shape) for name, shape in shapes.items()}
    weights |= dict.fromkeys(norms, np.ones(width))
    tensors = {f"model.{name}.weight": it.astype(np.float32) for name, it in weights.items()}
    save_file(tensors, folder / "model.safetensors")


class LocalFleet:
    def __init__(self, cluster: Any, port: int, model: Path) -> None:
        self.cluster, self.url, self._model = cluster, f"http://127.0.0.1:{port}", model

    def deploy(self, import_path: str, **settings: object) -> None:
        """As `serve deploy` does. It returns at once."""
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema

        args = {"model": str(self._model), "served_model_name": MODEL, "device": "cpu"} | settings
        app = {"name": APP, "import_path": import_path, "args": args}
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[app]))

    def swap_weights(self, seed: int) -> None:
        """To those that `seed` gives, as an operator does. The first ones have the seed 0."""
        if not (folder := self._model / f"seed-{seed}").exists():
            folder.mkdir()
            save_tiny_model(folder, seed)
        body = json.dumps({"weights": str(folder)}).encode()
        headers = {"authorization": f"Bearer {os.environ[KEY_VARIABLE]}"}
        request = urllib.request.Request(f"{self.url}/update_weights", body, headers)
        urllib.request.urlopen(request, timeout=PATIENCE_S).close()

    def replicas(self, deployment: str) -> list[dict[str, Any]]:
        """Serve's details of those that run."""
        listed = self._details().get("deployments", {}).get(deployment, {}).get("replicas", ())
        return [it for it in listed if it["state"] == "RUNNING"]

    def is_ready(self) -> bool:
        """Whether every ingress and replica that is wanted runs, and the port answers."""
        app = self._details()
        if app["status"] == "DEPLOY_FAILED":
            raise RuntimeError(app["message"])
        alive = {process.pid for process in self.processes()}
        if app["status"] == "RUNNING" and all(
            it["status"] == "HEALTHY" and all(one["pid"] in alive for one in it["replicas"])
            for it in app["deployments"].values()
        ):
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"{self.url}/health", timeout=5).close()
                return True
        return False

    def wait_until_ready(self) -> None:
        wait_until(self.is_ready, "the fleet is ready")

    @staticmethod
    def call(replica: dict[str, Any], function: Callable[..., Any], *arguments: object) -> Any:
        """Run `function(actor, *arguments)` in the replica's process."""
        import ray

        actor = ray.get_actor(replica["actor_name"], namespace="serve")
        return ray.get(actor.__ray_call__.remote(function, *arguments), timeout=PATIENCE_S)

    @staticmethod
    def processes() -> dict[psutil.Process, str]:
        """With their roles. Only descendants of this process, so none of another cluster."""
        found = {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if line := " ".join(process.cmdline()):
                    found[process] = next((_ROLES[it] for it in _ROLES if it in line), "ray")
        return found

    @staticmethod
    def _details() -> dict[str, Any]:
        from ray.serve.context import _get_global_client

        return _get_global_client().get_serve_details()["applications"][APP]


def wait_until(condition: Callable[[], Any], what: str) -> Any:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting until {what}.")
        time.sleep(0.5)
    return value


@contextlib.contextmanager
def local_fleet(proxy: str, *, workers: int = 0, shows_logs: bool = False) -> Iterator[LocalFleet]:
    """Call it before Ray is imported. The cluster is set up as `warmkv serve` sets up its own.

    With `workers`, it has that many more nodes, and the replicas run on those.
    """
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= RAY_ENVIRONMENT | PRIVATE_CLUSTER | dict(os.environ)
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ[KEY_VARIABLE] = secrets.token_hex(16)
    os.environ[haproxy.SWITCH] = str(int(proxy == "haproxy"))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as model,
        tempfile.TemporaryDirectory() as ray_files,
        haproxy.front("127.0.0.1") as front,
        own_processes(),
    ):
        # Ray notes its address there. In the usual folder, a later `serve run` would wait for it.
        os.environ["RAY_TMPDIR"] = ray_files
        import ray
        from ray import serve
        from ray.cluster_utils import Cluster

        save_tiny_model(Path(model))
        logging.getLogger("ray.serve").disabled = True
        # Its exit hooks would keep other threads from adding nodes. `own_processes` ends them all.
        cluster = Cluster(shutdown_at_exit=False)
        for cpus in [0, *[NODE_CPUS] * workers] if workers else [NODE_CPUS]:
            cluster.add_node(num_cpus=cpus, include_dashboard=False)
        ray.init(
            address=cluster.address,
            log_to_driver=shows_logs,
            logging_level=logging.WARNING,
            runtime_env=front.runtime_env,
        )
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": front.serve_host, "port": port},
            logging_config={"enable_access_log": False},
        )
        yield LocalFleet(cluster, port, Path(model))
