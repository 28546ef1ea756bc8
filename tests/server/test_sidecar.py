"""The proxy in this process, found by the SDKs through their variables."""

import subprocess
import sys

import anthropic
import ollama
import openai
import pytest

from continuum import InvalidRequest
from continuum.server import sidecar
from tests.support.providers import KEY, Provider
from tests.support.scripted_bedrock import ACCESS_KEY, Bedrock, is_signed
from tests.support.scripted_ollama import Ollama
from tests.support.sessions import ROOT, user

ASK = {"model": "claude", "messages": user("hi"), "extra_body": {"temperature": 0}}


def agent(key):
    azure = openai.AzureOpenAI(api_key=key, api_version="1")
    return [
        openai.OpenAI(api_key=key).chat.completions.create(**ASK).choices[0].message.content,
        azure.chat.completions.create(**ASK).choices[0].message.content,
        anthropic.Anthropic(api_key=key).messages.create(**ASK, max_tokens=9).content[0].text,
        anthropic.AnthropicBedrock().messages.create(**ASK, max_tokens=9).content[0].text,
        ollama.Client().chat("m", user("hi"), options={"seed": 1}).message.content,
    ]


def test_a_second_run_with_any_key_reaches_no_provider(session, provider, monkeypatch):
    with Provider(Ollama) as local, Provider(Bedrock) as aws:
        before = {
            "OPENAI_BASE_URL": provider.url,
            "AZURE_OPENAI_ENDPOINT": f"{provider.root}/",
            "ANTHROPIC_BASE_URL": f"{provider.root}/claude",
            "ANTHROPIC_BEDROCK_BASE_URL": aws.root,
            "OLLAMA_HOST": f":{local.server_port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_REGION": "us-east-1",
        }
        for key in (KEY, "placeholder"):
            with sidecar(session, before) as variables:
                for name, value in (before | variables).items():
                    monkeypatch.setenv(name, value)
                assert agent(key) == [f"reply {number}" for number in (1, 2, 3, 1, 1)]
    assert [seen.path for seen in provider.seen + local.seen + aws.seen] == [
        "/v1/chat/completions",
        "/openai/deployments/claude/chat/completions?api-version=1",
        "/claude/v1/messages",
        "/api/chat",
        "/model/claude/invoke",
    ]
    assert all(KEY in str(seen.headers) for seen in provider.seen) and is_signed(aws.seen[0])
    assert session.metrics().total_tokens_saved == 5 * 50


def test_only_variables_that_can_work_are_set(session):
    def names(**environment):
        with sidecar(session, environment) as variables:
            return variables

    usual = {"OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST"}
    assert (
        names(AWS_REGION="r", AWS_ENDPOINT_URL_BEDROCK_RUNTIME="http://127.0.0.1").keys() == usual
    )
    assert names(http_proxy="http://127.0.0.1", NO_PROXY="a")["no_proxy"] == "a,127.0.0.1"
    with pytest.raises(InvalidRequest, match="ANTHROPIC_BASE_URL must be a base URL"):
        names(ANTHROPIC_BASE_URL="localhost")


def test_it_needs_no_sdk_and_no_torch():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(sys.argv[1:]));"
        "from continuum import Session; from continuum.server import sidecar\n"
        "with sidecar(Session(), {}) as variables: print(len(variables))"
    )
    absent = ("torch", "openai", "anthropic", "botocore", "ollama")
    done = subprocess.run([sys.executable, "-c", program, *absent], capture_output=True, cwd=ROOT)
    assert (done.stdout.strip(), done.stderr) == (b"4", b"")
