"""Times a swap of weights beside a plain read of the same files, and beside a new `LLM`.

With --url it swaps the weights of that server of your own instead, which must have this model and
see this machine's files. It needs WARMKV_OPERATOR_KEY, and swaps the model's own back in last.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from urllib.request import Request, urlopen

import warmkv
from warmkv.deployments.api.operators import KEY_VARIABLE, SWAP_PATH
from warmkv.engine.models.checkpoint import Checkpoint


def read(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        path.read_bytes()


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def change_a_weight(folder: Path) -> None:
    """In its last bit. A server would skip the copy of weights that it already has."""
    with max(folder.glob("*.safetensors")).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        [byte] = file.read(1)
        file.seek(-4, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def swap_in_server(url: str, weights: object) -> None:
    headers = {"Authorization": f"Bearer {os.environ[KEY_VARIABLE]}"}
    body = json.dumps({"weights": str(weights)}).encode()
    with urlopen(Request(url + SWAP_PATH, body, headers)) as response:
        assert json.load(response)["replicas"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--url")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        shutil.copytree(Checkpoint.find(arguments.model).folder(with_weights=True), folder)
        cases: dict[str, Callable[[], object]] = {"read": lambda: read(folder)}
        if arguments.url:
            cases["swap"] = lambda: swap_in_server(arguments.url, folder)
        else:
            llm = warmkv.LLM(str(folder), kv_cache_tokens=1024)
            cases["swap"] = lambda: llm.update_weights(folder)
            cases["new LLM"] = lambda: warmkv.LLM(str(folder), kv_cache_tokens=1024)
        for place in ("page cache", "disk"):
            seconds: dict[str, list[float]] = {name: [] for name in cases}
            for _ in range(arguments.rounds):
                change_a_weight(folder)
                for name, case in cases.items():
                    if place == "disk":
                        drop_from_page_cache(folder)
                    started = time.perf_counter()
                    case()
                    seconds[name].append(time.perf_counter() - started)
            medians = (f"{name} {statistics.median(it):.2f} s" for name, it in seconds.items())
            print(f"From the {place}: {', '.join(medians)}")
        if arguments.url:
            swap_in_server(arguments.url, arguments.model)


if __name__ == "__main__":
    main()
