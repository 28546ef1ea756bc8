import shutil
import sys

import pytest

from tests.support.serving import isolated, provider  # noqa: F401
from tests.support.sessions import ROOT
from tests.support.slim import run


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """As git checks it out on Windows, with no links."""
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "tests")
    folder = tmp_path_factory.mktemp("slim") / "source"
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    for name in ("backends", "migrations"):
        (folder / "continuum" / name).unlink()
        (folder / "continuum" / name).write_text(f"../{name}")
    return folder


@pytest.fixture(scope="session")
def wheel(source):
    """Built from the source distribution."""
    dist = source.with_name("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "-o", dist, source / "packaging/slim")
    [built] = dist.glob("continuum_runtime_slim-*-py3-none-any.whl")
    return built
