"""Programs that know nothing of Continuum are run twice. `make ecosystem` runs them all."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.ecosystem.server import TOOL_RESULT, Everything
from tests.support.providers import KEY

HERE = Path(__file__).parent
INSTALLED = os.environ.get("ECOSYSTEM")
"""The folder of the environments. Without it, only `QUICK` are run, in this one."""
PROGRAMS = sorted(path.name for path in (HERE / "programs").glob("*_agent.*"))
QUICK = ["langgraph_agent.py", "ollama_agent.py"]
OLDER = ("crewai", "dspy", "instructor", "litellm", "llama_index")

KEYS = (
    *("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "VERTEX_ACCESS_TOKEN"),
)
QUIET = {
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


def environment(provider, home):
    """Nothing of the developer's own, and each SDK pointed at the provider."""
    at_root = ("ANTHROPIC_BASE_URL", "ANTHROPIC_BEDROCK_BASE_URL", "AZURE_OPENAI_ENDPOINT")
    at_root += ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST")
    at_root += ("AWS_BEDROCK_RUNTIME_ENDPOINT", "GEMINI_API_BASE", "OLLAMA_API_BASE")  # LiteLLM's
    at_v1 = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_VERTEX_BASE_URL")
    paths = [HERE / "offline"] if INSTALLED else [HERE / "offline", HERE.parents[1]]
    return {
        **QUIET,
        **dict.fromkeys(KEYS, KEY),
        **dict.fromkeys(at_root, provider.root),
        **dict.fromkeys(at_v1, provider.url),
        **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1"),
        "HOME": home,
        "HTTPS_PROXY": provider.root,  # it refuses, which keeps native code on loopback too
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }


def run(program, provider, folder, *options):
    """In a home of its own, so that no cache of a framework's can answer for Continuum."""
    shutil.copy(HERE / "programs" / program, folder)
    continuum, interpreter = [sys.executable, "-m", "continuum.cli"], sys.executable
    if INSTALLED:
        scripts = Path(INSTALLED, "older" if program.startswith(OLDER) else "newest", "bin")
        continuum, interpreter = [scripts / "continuum"], scripts / "python"
    if program.endswith(".mjs"):
        interpreter, options = "node", (*options, "--proxy")
        if not (modules := folder / "node_modules").exists():
            modules.symlink_to(Path(INSTALLED, "node_modules"))
    before = len(provider.seen)
    done = subprocess.run(
        [*continuum, "exec", *options, "--", interpreter, program],
        cwd=folder,
        env=environment(provider, tempfile.mkdtemp(dir=folder)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(done.stdout, done.stderr, sep="\n")
    assert "beyond loopback" not in done.stderr
    # LiteLLM reads a model's description from Ollama in each run. That is no model call.
    return done, [seen for seen in provider.seen[before:] if seen.path != "/api/show"]


def counts(done):
    """Of calls and of hits. Each input of an embedding counts as a call."""
    assert done.returncode == 0 and "ContinuumWarning" not in done.stderr
    return tuple(map(int, re.search(r"continuum: (\d+) calls, (\d+) hit", done.stderr).groups()))


@pytest.mark.parametrize("program", PROGRAMS if INSTALLED else QUICK)
def test_a_second_run_calls_no_provider_and_prints_the_same(program, tmp_path):
    with Everything() as provider:
        first, paid = run(program, provider, tmp_path)
        num_calls, num_hits = counts(first)
        second, paid_again = run(program, provider, tmp_path)

    assert any(TOOL_RESULT in seen.content for seen in paid), "there was no tool round"
    assert any(seen.is_stream for seen in paid), "there was no streamed call"
    assert len(set(re.findall(r"reply \d+", first.stdout))) >= 2
    assert num_calls >= len(paid) and num_hits == 0
    assert [seen.path for seen in paid_again] == []
    assert second.stdout == first.stdout
    assert counts(second) == (num_calls, num_calls)


@pytest.mark.skipif(not INSTALLED, reason="`make ecosystem` installs LiteLLM")
def test_what_litellm_sends_from_rust_warns_and_is_kept_from_a_replay(tmp_path):
    with Everything() as provider:
        first, paid = run("litellm_messages.py", provider, tmp_path)
        replay, paid_again = run("litellm_messages.py", provider, tmp_path, "--cache", "only")
    assert (first.stdout, len(paid)) == ("reply 1\n", 1) and "from Rust" in first.stderr
    assert not paid_again and "CacheMiss" in replay.stderr
