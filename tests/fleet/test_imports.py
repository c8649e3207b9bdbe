"""A deploy, and the start of an ingress or a replica, wait for these imports."""

import subprocess
import sys


def test_the_application_and_its_command_import_neither_torch_nor_transformers():
    code = (
        "import sys, warmkv.cli.serve, warmkv.deployments.app;"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
