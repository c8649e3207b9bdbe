"""Finds a model's files, in a folder or on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from warmkv.engine.errors import StartupError

_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True)
class Checkpoint:
    """Names the same files on every machine: a hub model's revision is a commit."""

    name: str
    revision: str | None

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Checkpoint":
        folder = cls(name, revision).folder()
        return cls(str(folder.resolve()), None) if Path(name).is_dir() else cls(name, folder.name)

    def folder(self, *, with_weights: bool = False) -> Path:
        """The local copy of the config and tokenizer, downloaded if need be."""
        if Path(self.name).is_dir():
            return Path(self.name)
        patterns = _DESCRIPTION_FILES + (_WEIGHT_FILES if with_weights else [])
        try:
            return Path(
                snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)
            )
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
        except OSError as error:
            raise StartupError(
                f"Model {self.name!r} is not a folder and could not be downloaded: {error}"
            ) from error
