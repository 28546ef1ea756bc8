"""Environments with the slim distribution, and what must work in each."""

import json
import os
import subprocess

MAX_BYTES = 120 * 10**6
AGENT = """
import os, httpx2

def ask():
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
    url, headers = os.environ["OPENAI_BASE_URL"], {"authorization": "Bearer dummy"}
    response = httpx2.post(f"{url}/chat/completions", json=body, headers=headers, timeout=60)
    return response.json()["choices"][0]["message"]["content"]

def test_ask():
    assert ask() == "reply 3"

if __name__ == "__main__":
    print(ask())
"""


def run(*command, code=0, cwd=None, **variables):
    """Standard output, and standard error. The source tree is not on the command's path."""
    environment = {n: v for n, v in os.environ.items() if not n.startswith(("PYTHON", "PYTEST"))}
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=environment | variables
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout, done.stderr


def check_the_slim_path(environment, provider, folder):
    """`exec`, with and without its proxy, the plugin, `stats` and `report`."""

    def command(name, *arguments):
        return run(environment / "bin" / name, *arguments, cwd=folder, OPENAI_BASE_URL=provider.url)

    (folder / "agent.py").write_text(AGENT)
    python = environment / "bin" / "python"
    for reply, way in enumerate([["--", python], ["--proxy", "-s", "p.db", "--", python, "-I"]], 1):
        for hits in ("0 hits", "1 hit"):
            printed, said = command("continuum", "exec", *way, "agent.py")
            assert printed == f"reply {reply}\n"
            assert said.startswith(f"continuum: 1 call, {hits}, "), said
    for mode, outcome in [("record", "1 recorded"), ("replay", "1 replayed")]:
        assert outcome in command("python", "-m", "pytest", "agent.py", f"--continuum={mode}")[0]
    assert len(provider.seen) == 3
    assert "openai:m" in json.dumps(json.loads(command("continuum", "stats", "--json")[0]))
    command("continuum", "report")
    assert "<html" in (folder / "continuum-report.html").read_text()
