"""Agents written for either provider finish a tool loop on a local model, plain and streamed."""

import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.ecosystem.test_programs import HERE, INSTALLED, environment

MODEL = "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct"
ROOT = HERE.parents[1]

pytestmark = pytest.mark.skipif(not INSTALLED, reason="`make ecosystem` installs the Agents SDK")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It runs in the project's own environment, which has torch."""
    store = tmp_path_factory.mktemp("served") / "agent.db"
    command = [ROOT / ".venv/bin/python", "-m", "continuum.cli", "serve", f"smol={MODEL}"]
    with subprocess.Popen(
        [*command, "--port", "0", "--store", store],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            said = ""
            while not (address := re.search(r"Serving on (\S+)/v1", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            yield SimpleNamespace(root=address[1], url=f"{address[1]}/v1")
        finally:
            process.terminate()
            log = process.communicate(timeout=60)[1]
    assert process.returncode == 0 and "Traceback" not in log, log


@pytest.mark.parametrize("program", ["served_openai_agents.py", "served_anthropic.py"])
def test_an_agent_calls_its_tool_and_answers_from_the_result(server, program, tmp_path):
    done = subprocess.run(
        [Path(INSTALLED, "newest/bin/python"), HERE / "programs" / program],
        env=environment(server, str(tmp_path)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    print(done.stdout, done.stderr, sep="\n")
    assert done.returncode == 0 and "beyond loopback" not in done.stderr
    assert re.findall(r"tool: (\w+)", done.stdout) == ["Oslo", "Lima"]
    assert len(re.findall(r"answer: [^<{\n]*\b7\b", done.stdout)) == 2
