"""Real installs into new environments. They need the package index."""

import re
import tomllib
import venv

import pytest
from packaging.requirements import Requirement

from tests.support.sessions import ROOT
from tests.support.slim import MAX_BYTES, check_the_slim_path, run

pytestmark = [pytest.mark.soak, pytest.mark.real]

OF_HOSTED_MODELS = ["providers", "plugin"]
OF_NEWER_SDKS = "compaction or schema_that_its_sdk or (clouds_get and (bedrock or converse))"
"""These use what Anthropic's oldest lacks: compaction, `messages.parse`, and Bedrock's API keys."""


def new_environment(folder, *requirements):
    venv.create(folder, with_pip=True)
    install(folder, *requirements)
    return folder


def install(environment, *requirements):
    run(environment / "bin" / "pip", "install", *requirements, CC="/no/compiler")


@pytest.fixture
def from_git(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    (source / ".gitignore").write_text((ROOT / ".gitignore").read_text())
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}#subdirectory=packaging/slim"


@pytest.mark.parametrize("origin", ["wheel", "from_git"])
def test_a_new_environment_with_it_is_small_and_works(origin, request, provider, tmp_path):
    environment = new_environment(tmp_path / "environment", request.getfixturevalue(origin))
    files = [*(environment / "lib").rglob("*"), *(environment / "bin").iterdir()]
    size_bytes = sum(512 * file.lstat().st_blocks for file in files)
    print(f"{origin}: {size_bytes / 1e6:.0f} MB")
    assert size_bytes < MAX_BYTES
    install(environment, "pytest")
    check_the_slim_path(environment, provider, tmp_path)


def test_it_works_at_its_lowest_bounds_and_with_the_oldest_sdks(wheel, provider, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["server"]
    )
    lowest = [f"{r.name}=={re.search('>=([0-9.]+)', str(r.specifier))[1]}" for r in declared]
    (pins := tmp_path / "lowest.txt").write_text("\n".join(lowest))
    wanted = [f"{wheel}[openai,anthropic]", "pytest==8.2.0", "pytest-xdist", "hypothesis"]
    wanted += ["boto3", "opentelemetry-sdk"]  # for the tests of signed requests and of spans
    environment = new_environment(tmp_path / "environment", "--constraint", pins, *wanted)
    check_the_slim_path(environment, provider, tmp_path)
    tests = [f"tests/{name}" for name in OF_HOSTED_MODELS]
    options = ["--ignore=tests/providers/test_llama_cpp.py", "-m", "not real and not soak"]
    options += ["-k", f"not ({OF_NEWER_SDKS})"]
    run(environment / "bin" / "python", "-m", "pytest", *tests, *options, cwd=ROOT)
