"""Refuses the options of a config that would make our answers differ from the model's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from warmkv.engine.errors import StartupError


def unsupported(option: str, value: Any, supported: str = "") -> StartupError:
    hint = f" Supported: {supported}." if supported else ""
    return StartupError(
        f"The model's config sets {option} to {json.dumps(value)}, which is not supported.{hint}"
    )


def require(
    section: Mapping[str, Any], allowed: Mapping[str, Sequence[Any]], prefix: str = ""
) -> None:
    """Each option in `allowed` must have one of its values. An absent option counts as None."""
    for option, values in allowed.items():
        if section.get(option) not in values:
            supported = ", ".join(json.dumps(value) for value in values if value is not None)
            raise unsupported(prefix + option, section.get(option), supported)
