"""Paths as people write them in settings."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """With `~` replaced. `~name` stays if there is no such user, where `Path` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
