"""Finds a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm
from xxhash import xxh3_128

from warmkv.engine.errors import StartupError
from warmkv.engine.paths import expanded

HUB_TIMEOUT_S = 30.0

_COMMIT = re.compile("[0-9a-f]{40}")
_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_TOKENIZER = "tokenizer.json"
_DESCRIPTION = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "merges.txt",
    "*.jinja",
    "tokenizer.model",
    "vocab.json",
    _TOKENIZER,
    _SHARD_INDEX,
]


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Checkpoint:
    """Names the same files on every machine: a hub model's revision is a commit."""

    name: str
    revision: str | None

    @classmethod
    def find(cls, name: str, revision: str | None = None, *, latest: bool = False) -> "Checkpoint":
        """A branch stays at the commit of a whole copy on disk, unless the `latest` is wanted."""
        path = expanded(name)
        if path.is_file():
            raise StartupError(f"Model {name!r} is a file. Name the folder that has config.json.")
        if not path.is_dir():
            named = cls(name, revision)
            return cls(name, (named._latest() if latest else named).folder().name)
        if revision is not None:
            raise StartupError(f"Model {name!r} is a folder, so it has no revision {revision!r}.")
        return cls(str(path.resolve()), None)

    def folder(self, *, with_weights: bool = False) -> Path:
        """The local copy of the config and tokenizer, downloaded if need be."""
        if Path(self.name).is_dir():
            return Path(self.name)
        if folder := self._whole_copy():
            return folder
        folder = self._download(_DESCRIPTION, _NoBar)
        return self._download(_weight_names(folder), tqdm) if with_weights else folder

    def weight_files(self) -> list[Path]:
        """The local copies of the weights, downloaded if need be."""
        folder = self.folder(with_weights=True)
        names = _weight_names(folder)
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise StartupError(
                f"Model {self.name!r} has no {missing[0]}. Weights are read from safetensors "
                "files only, not from .bin or .gguf."
                if names == [_WEIGHTS]
                else f"Model {self.name!r} lacks the shard {missing[0]!r} of its {_SHARD_INDEX}."
            )
        return [folder / name for name in names]

    def files(self) -> list[Path]:
        """All that a model in a folder is read from, and nothing else that lies there."""
        folder = self.folder()
        described = (file for pattern in _DESCRIPTION for file in folder.glob(pattern))
        return [*described, *(folder / name for name in _weight_names(folder))]

    def download(self, names: Iterable[str]) -> Path:
        """The folder with the local copies of some of a hub repository's files."""
        return self._download(list(names), _NoBar)

    def weights_version(self) -> str:
        """The commit. A folder has none and may be overwritten, so its weights are read through."""
        if self.revision:
            return self.revision
        digest = xxh3_128()
        for path in self.weight_files():
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def _whole_copy(self) -> Path | None:
        """The hub's cache folder for this revision, if it can serve with no network at all."""
        with suppress(HFValidationError):
            config = try_to_load_from_cache(self.name, "config.json", revision=self.revision)
            if isinstance(config, str):
                folder = Path(config).parent
                if all((folder / name).exists() for name in [_TOKENIZER, *_weight_names(folder)]):
                    return folder
        return None

    def _latest(self) -> "Checkpoint":
        """A download by a branch's name would move it on disk, and the configured model with it."""
        if _COMMIT.fullmatch(branch := self.revision or "main"):
            return self
        with self._asking_the_hub(), suppress(OfflineModeIsEnabled):
            found = HfApi().model_info(self.name, revision=branch, timeout=HUB_TIMEOUT_S)
            return Checkpoint(self.name, found.sha)
        return self

    def _download(self, patterns: list[str], bar: type[tqdm]) -> Path:
        with self._asking_the_hub():
            return Path(
                snapshot_download(
                    self.name, revision=self.revision, allow_patterns=patterns, tqdm_class=bar
                )
            )

    @contextmanager
    def _asking_the_hub(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError as error:
            raise StartupError(
                f"Model {self.name!r} is gated. Accept its licence on huggingface.co and set "
                "HF_TOKEN to a token of that account."
            ) from error
        except RevisionNotFoundError as error:
            raise StartupError(f"Model {self.name!r} has no revision {self.revision!r}.") from error
        except (RepositoryNotFoundError, HFValidationError) as error:
            raise StartupError(
                f"Model {self.name!r} is neither a folder nor a model on huggingface.co. "
                "Check the name, or set HF_TOKEN if the model is private."
            ) from error
        except Exception as error:  # the hub's client lets its transports' own errors through
            cause = " ".join(str(error.__cause__ or error).split())
            raise StartupError(
                f"Model {self.name!r} is not a folder and could not be downloaded: {cause}"
            ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def _special_float(fields: dict[str, Any]) -> Any:
    """As transformers writes infinity."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _weight_names(folder: Path) -> list[str]:
    """The files that transformers would load. Repositories often hold other copies as well."""
    if (folder / _WEIGHTS).exists() or not (folder / _SHARD_INDEX).exists():
        return [_WEIGHTS]
    shards = read_json(folder / _SHARD_INDEX).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise StartupError(f"{folder / _SHARD_INDEX} has no weight_map.")
    names = sorted({str(name) for name in shards.values()})
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise StartupError(
                f"{folder / _SHARD_INDEX} lists {name!r}, which is no safetensors file beside it."
            )
    return names
