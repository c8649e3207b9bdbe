"""The package as it is installed. In a checkout, most of it lies behind symbolic links."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
LINKED = ["configs", "deployments", "engine", "kernels"]
BUILD = "from setuptools import build_meta; build_meta.build_wheel('dist')"
IMPORT = "import warmkv.cli.bench, warmkv.deployments.app as app; print(app.__file__)"


def test_a_wheel_has_every_file_and_imports_outside_the_checkout(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    skip = shutil.ignore_patterns("__pycache__")
    for folder in ("warmkv", *LINKED):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=skip)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-c", BUILD], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(installed)

    files = [
        path.relative_to(source)
        for folder in LINKED
        for path in (source / folder).rglob("*")
        if path.suffix in (".py", ".json", ".yaml")
    ]
    assert len(files) > 100
    assert [file for file in files if not (installed / "warmkv" / file).exists()] == []
    environment = os.environ | {"PYTHONPATH": str(installed)}
    location = subprocess.check_output([sys.executable, "-c", IMPORT], cwd="/", env=environment)
    assert location.decode().startswith(str(installed))
