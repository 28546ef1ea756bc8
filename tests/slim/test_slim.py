"""The slim distribution, among those of this environment's libraries that it asks for."""

import sys
import venv
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.sessions import ROOT, python
from tests.support.slim import MAX_BYTES, check_the_slim_path, run

NOT_ON_WINDOWS = """
import mmap, os, select, signal, sys

sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
for module, names in {
    os: "fchmod fchown chown fdatasync fork forkpty geteuid getloadavg getpgrp getuid killpg "
        "mkfifo posix_fadvise pread preadv pwrite pwritev readv register_at_fork setsid statvfs "
        "sched_getaffinity tcgetpgrp writev O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK",
    mmap: "MAP_ANON MAP_ANONYMOUS MAP_PRIVATE MAP_SHARED MADV_DONTNEED PROT_READ PROT_WRITE",
    select: "epoll poll",
    signal: "SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 alarm pthread_sigmask",
}.items():
    for name in names.split():
        delattr(module, name)
"""


def needed_by(requirements):
    found, waiting = {}, [(Requirement(text), "") for text in requirements]
    while waiting:
        wanted, extra = waiting.pop()
        if not wanted.marker or wanted.marker.evaluate({"extra": extra}):
            one = distribution(wanted.name)
            assert wanted.specifier.contains(one.version, prereleases=True), wanted
            if one.name not in found or wanted.extras:
                found[one.name] = one
                extras = wanted.extras or [""]
                waiting += [(Requirement(text), e) for text in one.requires or () for e in extras]
    return found


def requirements_of(wheel):
    [info] = [p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info")]
    return PathDistribution(info).requires


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """It has pytest too, and a Python that lacks what Windows lacks."""
    venv.create(folder := tmp_path_factory.mktemp("environment"), with_pip=False)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    run(*pip, "install", "--no-deps", "--no-index", wheel)
    [site] = folder.glob("lib/python*/site-packages")
    for one in needed_by([*requirements_of(wheel), "pytest"]).values():
        for name in {file.parts[0] for file in one.files} - {"..", "__pycache__"}:
            (site / name).symlink_to(one.locate_file(name))
    (site / "not_on_windows.py").write_text(NOT_ON_WINDOWS)
    (site / "not_on_windows.pth").write_text("import not_on_windows")
    return folder


def test_the_wheel_has_all_the_code_and_asks_for_nothing_large(wheel):
    expected = {
        Path("continuum", path.relative_to(ROOT / start)).as_posix()
        for folder, start in [("continuum", "continuum"), ("backends", ""), ("migrations", "")]
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".html", ".typed")
    }
    assert expected <= set(zipfile.ZipFile(wheel).namelist())
    needed = needed_by(requirements_of(wheel))
    assert not needed.keys() & {"torch", "numpy", "transformers", "openai", "anthropic"}
    files = [file.locate() for one in needed.values() for file in one.files]
    room_for_pip_and_ourselves = 30 * 10**6
    assert (
        sum(f.stat().st_size for f in files if f.exists()) < MAX_BYTES - room_for_pip_and_ourselves
    )


def test_the_slim_path_runs_with_nothing_that_only_posix_has(environment, provider, tmp_path):
    lacking = "import os; print(hasattr(os, 'fork'))"
    assert run(environment / "bin" / "python", "-c", lacking) == ("False\n", "")
    check_the_slim_path(environment, provider, tmp_path)


def test_what_needs_a_missing_part_says_what_to_install(environment, wheel, provider, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"messages": [{"role": "user", "content": "hi"}]}')
    (tmp_path / "pairs.jsonl").write_text('{"a": "x", "b": "y", "same": true}')
    uses = {
        "Session().generate('hi', model='hf:some/model')": "local",
        "Session().generate('hi', model='openai:m')": "openai",
        "Session().chat([{'role': 'user', 'content': 'hi'}], model='anthropic:m')": "anthropic",
        "Session.open(':memory:', semantic=True)": "semantic",
        "backends.SentenceTransformerEmbeddings().embed(['hi'])": "semantic",
        "backends.CallableEmbeddings(list).embed(['hi'])": "semantic",
        "backends.OpenAIEmbeddings()": "openai",
        "backends.ParallelBackend()": "local",
        "Session.open('postgresql://127.0.0.1:1/none')": "postgres",
        "cli('analyze log.jsonl --model hf:some/model')": "local",
        "cli('calibrate pairs.jsonl')": "semantic",
        "cli('demo')": "local,semantic",
    }
    code = """if True:
        import sys
        from typer.testing import CliRunner
        from continuum import ContinuumError, Session, backends
        from continuum.cli import app

        def cli(line):
            print(*CliRunner().invoke(app, line, catch_exceptions=False).output.split())

        for use in sys.argv[1:]:
            try:
                eval(use)
            except ContinuumError as error:
                print(error)
    """
    urls = {"OPENAI_BASE_URL": provider.url, "ANTHROPIC_BASE_URL": provider.root}
    printed, _ = run(environment / "bin" / "python", "-c", code, *uses, cwd=tmp_path, **urls)
    hints = [line.partition(": pip install ")[2] for line in printed.splitlines()]
    assert hints == [f'"continuum-runtime-slim[{extra}]"' for extra in uses.values()]
    offered = str(requirements_of(wheel))
    assert all(f'extra == "{name}"' in offered for name in ",".join(uses.values()).split(","))


def test_the_locks_for_windows_are_shared_or_exclusive_and_leave_no_file(tmp_path):
    code = """
        import pathlib, sys, portalocker, continuum.concurrency, continuum.store.db
        sys.platform = "win32"
        from continuum.store.db import locks
        sys.platform, path = "linux", pathlib.Path(sys.argv[1])
        one, two, alone, other = (locks.FileLock(path, shared=n < 2) for n in range(4))
        print("portalocker" in vars(locks), one.try_acquire(), two.try_acquire())
        one.release(), print(alone.try_acquire()), two.release()
        print(alone.try_acquire(), other.try_acquire(), one.try_acquire())
        alone.release(), print(path.exists())
    """
    printed = python(code, tmp_path / "a.lock")
    assert printed.splitlines() == ["True True True", "False", "True False False", "False"]
