"""Reads a Serve config for `warmkv serve`, which applies the keys that the shipped one has."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ValidationError

from warmkv.engine.errors import StartupError


class _Section(BaseModel, extra="forbid"):
    pass


class _Http(_Section):
    host: str = "127.0.0.1"
    port: int = 8000


class _RuntimeEnv(_Section):
    env_vars: dict[str, str] = {}


class _Processes(_Section):
    runtime_env: _RuntimeEnv = _RuntimeEnv()


class _Application(_Processes):
    name: str = "warmkv"
    import_path: Literal["warmkv.deployments.app:build"] = "warmkv.deployments.app:build"
    args: dict[str, Any] = {}


class ServeConfig(_Section):
    http_options: _Http = _Http()
    controller_options: _Processes = _Processes()
    logging_config: dict[str, Any] = {"enable_access_log": False}
    applications: tuple[_Application] = (_Application(),)

    @classmethod
    def read(cls, path: Path) -> "ServeConfig":
        try:
            return cls.model_validate(yaml.safe_load(path.read_bytes()))
        except (OSError, yaml.YAMLError) as error:
            raise StartupError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or "the file"
            hint = "`serve run` applies all of Ray's keys."
            raise StartupError(f"{path}: {key}: {first['msg']}. {hint}") from error
