import os

import pytest

import continuum
from tests.support.providers import KEY
from tests.support.serving import isolated, provider, session  # noqa: F401
from tests.support.sessions import ROOT


@pytest.fixture(autouse=True)
def environment(isolated, provider, monkeypatch, tmp_path):  # noqa: F811
    """A user's shell, in an empty folder, with the SDKs pointed at the scripted provider."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "CONTINUUM_", "OLLAMA"))]:
        monkeypatch.delenv(name)
    keys = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    variables = dict.fromkeys(keys, KEY) | {"PYTHONPATH": str(ROOT)}
    variables |= {"OPENAI_BASE_URL": provider.url, "ANTHROPIC_BASE_URL": provider.root}
    variables |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield
    continuum.disable()
