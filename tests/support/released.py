"""Runs programs on the released code, from this repository's history."""

import io
import os
import subprocess
import sys
import tarfile
import textwrap

import pytest

from tests.support.sessions import ROOT

COMMIT = "f80d9b5f21e5660d8b4ebfba6fded9b172c8fa3e"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """released(code, *arguments) returns what the code printed."""
    found = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if found.returncode:
        pytest.skip("this copy of the repository has no history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(found.stdout)) as archive:
        archive.extractall(folder, filter="tar")
    helper = "tests/support/conversations.py"
    (folder / helper).write_bytes((ROOT / helper).read_bytes())

    def run(code, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
        environment = {**os.environ, "PYTHONPATH": str(folder)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
