import os
import signal
import subprocess
import sys
import textwrap
import venv
from functools import partial
from pathlib import Path

import pexpect
import pytest

from tests.support.commands import as_json, continuum
from tests.support.providers import Provider, Turn
from tests.support.scripted_bedrock import Bedrock
from tests.support.sessions import ROOT

EXEC = [sys.executable, "-m", "continuum.cli", "exec"]
ASKING = """
import os, requests
def ask(*texts):
    messages = [{"role": "user", "content": text} for text in texts or ["hi"]]
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    reply = requests.post(url, json={"model": "m", "messages": messages}).json()
    return reply["choices"][0]["message"]["content"]
"""


def run(*arguments, code=0, **options):
    command = [*EXEC, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == code, done.stderr
    return done


def program(code, python=sys.executable):
    Path("agent.py").write_text(ASKING + textwrap.dedent(code))
    return "--", python, "agent.py"


def test_an_unchanged_program_calls_no_provider_on_its_second_run(provider, monkeypatch):
    with Provider(Bedrock) as bedrock:
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", bedrock.root)
        tool_round = [Turn(calls=[("weather", {"city": "Oslo"})]), Turn()]
        provider.script, bedrock.script = tool_round * 2, tool_round
        agent = Path(__file__).with_name("agent.py")
        cold, warm = (run("--", sys.executable, agent) for _ in range(2))
    assert cold.stdout == "call_1_0 reply 2\ntoolu_3_0 reply 4\ntooluse_1_0 reply 2\n"
    assert warm.stdout == cold.stdout and (len(provider.seen), len(bedrock.seen)) == (4, 2)
    line = "continuum: 6 calls, {} hits, {} tokens saved; 6 calls had no price{}\n".format
    assert cold.stderr == line(0, 0, "; commonest miss: first seen (6)")
    assert warm.stderr == line(6, 300, "")


def test_editing_the_fourth_of_six_prompts_pays_for_three_and_explain_shows_the_edit(provider):
    chat = """
        history = []
        for prompt in ("Plan.", "Who?", "When?", "List the {}.", "Rank them.", "Sum up."):
            history += [prompt, ask(*history, prompt)]
            print(history[-1])
    """
    run(*program(chat.format("risks")))
    edited = run(*program(chat.format("costs")))
    assert edited.stdout.splitlines() == [f"reply {n}" for n in (1, 2, 3, 7, 8, 9)]
    assert len(provider.seen) == 9 and "6 calls, 3 hits" in edited.stderr
    explained = continuum("explain").stdout
    assert "messages[6].content" in explained
    assert "'List the costs.' was 'List the risks.'" in explained


def test_workers_draw_different_samples_and_a_rerun_replays_them_all(provider):
    votes = """
        import multiprocessing, subprocess, sys
        from concurrent.futures import ThreadPoolExecutor
        if __name__ == "__main__":
            votes = [ask()]
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    votes += pool.starmap(ask, [()] * 2)
            with ThreadPoolExecutor() as threads:
                votes += threads.map(ask, ["hi"] * 2)
            print(sorted(votes))
    """
    cold, warm = (run(*program(votes)) for _ in range(2))
    assert cold.stdout == warm.stdout == f"{[f'reply {n}' for n in range(1, 8)]}\n"
    assert len(provider.seen) == 7 and "7 calls, 7 hits" in warm.stderr
    assert as_json("stats")["calls"] == 14  # though the pools kill their workers


def test_a_replay_raises_and_no_option_of_the_programs_makes_it_spend(provider):
    run("--namespace", "a", "--ttl", 1e-3, *program("ask()"))
    replay = """
        import continuum
        print(ask())
        with continuum.enable().step(cache="refresh"):
            ask("ho")
    """
    done = run("--cache", "only", "--namespace", "a", *program(replay), code=1)
    assert done.stdout == "reply 1\n" and "CacheMiss" in done.stderr and len(provider.seen) == 1
    line = "2 calls, 1 hit, 50 tokens saved; 1 call had no price; commonest miss: not stored (1)\n"
    assert done.stderr.endswith(line)
    done = run("--cache", "only", "--store", "absent.db", *program("ask()"), code=1)
    assert "no store at absent.db" in done.stderr and "CacheMiss" in done.stderr
    assert "continuum: 1 call, 0 hits" in done.stderr


def test_streams_arguments_the_exit_code_and_a_sitecustomize_pass_through(monkeypatch):
    Path("own").mkdir(), Path("own/sitecustomize.py").write_text("MARK = 'own'")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}own")
    code = (
        "import sys, sitecustomize; print(input(), sitecustomize.MARK, sys.argv[1:], "
        "{'sqlalchemy', 'pydantic', 'httpx', 'httpx2', 'orjson'} & set(sys.modules)); exit(7)"
    )
    done = run(sys.executable, "-c", code, "--store", "x", input="in", code=7)
    assert done.stdout == "in own ['--store', 'x'] set()\n"
    assert done.stderr == "continuum: 0 calls, 0 hits, 0 tokens saved\n"
    assert os.listdir() == ["own"]  # noqa: PTH208


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 3), (signal.SIGTERM, -15)])
def test_a_signal_reaches_the_command(number, code):
    waiting = (
        "import os, signal; signal.signal(2, lambda *_: os._exit(3)); os.write(1, b'.'); input()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*EXEC, sys.executable, "-c", waiting]
    # A shell has its background jobs ignore SIGINT, and these tests may be one.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, start_new_session=True, preexec_fn=heed, **pipes) as process:
        process.stdout.read(1)
        process.send_signal(number)
        assert process.wait(60) == code and process.stderr.read().startswith(b"continuum: 0 calls")


def test_ctrl_c_at_a_terminal_reaches_the_command_once():
    counting = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        print("ready")
        print("from", signal.sigwaitinfo([signal.SIGINT]).si_pid)
        signal.sigwait([signal.SIGTERM])
        print("pending", len(signal.sigpending()))
    """
    command, *arguments = *EXEC, *program(counting)
    with pexpect.spawn(command, arguments, timeout=100) as terminal:
        terminal.expect("ready")
        terminal.sendintr()
        terminal.expect("from 0")
        terminal.kill(signal.SIGTERM)
        terminal.expect("pending 0")
        terminal.expect("continuum: 0 calls")


def test_a_python_without_continuum_borrows_it_and_its_program_gains_no_import(monkeypatch):
    venv.create("other", symlinks=True)
    [packages] = Path("other").glob("lib/*/site-packages")
    for name in ("requests", "urllib3", "idna", "certifi", "charset_normalizer"):
        (packages / name).symlink_to(Path(__import__(name).__file__).parent)
    probe = "from importlib.util import find_spec; print(ask(), find_spec('openai'))"
    command = "env", "PYTHONPATH=" + str(ROOT / "continuum/integrations/hook/startup")
    cold, warm = (run(*command, *program(probe, "other/bin/python")[1:]) for _ in range(2))
    assert cold.stdout == warm.stdout == "reply 1 None\n" and "1 call, 1 hit" in warm.stderr


def test_a_python_that_cannot_be_hooked_says_so_and_is_kept_from_a_replay(provider, monkeypatch):
    for package in (Path("old/continuum"), Path("old/continuum/integrations")):
        package.mkdir(parents=True), (package / "__init__.py").touch()
    paths = f"PYTHONPATH={ROOT}/continuum/integrations/hook/startup{os.pathsep}old"
    command = "env", paths, *program("print(ask())")[1:]
    done = run(*command)
    assert done.stdout == "reply 1\n" and done.stderr.count("cannot be hooked") == 1
    assert "no Python process was hooked" in done.stderr
    assert "must not spend" in run("--cache", "only", *command, code=1).stderr
    assert len(provider.seen) == 1


def test_the_proxy_serves_what_is_not_hooked_and_a_hooked_call_to_it_counts_once(provider):
    both = """
        import subprocess, sys
        print(ask(), flush=True)
        if not sys.flags.isolated:
            subprocess.run([sys.executable, "-I", __file__])
    """
    cold, warm = (run("--proxy", *program(both)) for _ in range(2))
    assert cold.stdout == warm.stdout == "reply 1\nreply 2\n" and len(provider.seen) == 2
    assert warm.stderr == "continuum: 2 calls, 2 hits, 100 tokens saved; 2 calls had no price\n"


def test_bad_input_is_refused_before_anything_runs():
    assert "sampled must be" in continuum("exec", "--sampled", "x", "touch", "a", code=2).stderr
    assert "cache must be" in continuum("exec", "--cache", "x", "touch", "a", code=2).stderr
    assert "cannot run './absent'" in continuum("exec", "./absent", code=127).stderr
    assert not Path("a").exists()
