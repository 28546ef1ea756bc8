"""The package as users get it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support.sessions import ROOT, python


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(
        ".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "tests"
    )
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)


def install(target, folder, **environment):
    """Into a new environment that borrows this one's libraries, but not its Continuum."""
    venv.create(folder, with_pip=False)
    [site] = folder.glob("lib/python*/site-packages")
    options = [
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--ignore-installed",
        "--prefix",
        folder,
    ]
    run(sys.executable, "-m", "pip", "install", *options, target, env=os.environ | environment)
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "python"


def test_importing_is_light_and_touches_no_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    code = """
        import sys, continuum, continuum.backends
        print(*{"torch", "numpy", "sqlalchemy", "openai"} & set(sys.modules))
    """
    assert (python(code).strip(), list(tmp_path.iterdir())) == ("", [])


@pytest.mark.real
def test_a_wheel_built_from_the_source_distribution_is_whole_and_runs_the_demo(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    places = {
        "continuum": "continuum",
        "backends": "continuum/backends",
        "migrations": "continuum/migrations",
    }
    expected = {
        f"{place}/{path.relative_to(ROOT / folder)}"
        for folder, place in places.items()
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".html", ".typed")
    }
    assert expected <= set(zipfile.ZipFile(wheel).namelist())

    interpreter = install(wheel, tmp_path / "env")
    assert str(tmp_path) in run(
        interpreter, "-c", "import continuum; print(continuum.__file__)", cwd=tmp_path
    )
    phases = json.loads(run(interpreter, "-m", "continuum.cli", "demo", "--json", cwd=tmp_path))[
        "phases"
    ]
    cold, warm, similar, restarted, third = (
        [step["tier"] for step in phase["steps"]] for phase in phases
    )
    assert sorted(cold) == ["backend"] + ["prefix_kv"] * 3  # whichever is ready first computes
    assert warm == restarted == ["memo"] * 4
    assert (similar, third) == (["prefix_kv"] * 3 + ["semantic"], ["prefix_kv"] * 3 + ["memo"])
    assert [step["text"] for step in phases[0]["steps"]] == [
        step["text"] for step in phases[3]["steps"]
    ]


def test_with_no_compiler_it_installs_from_git_runs_on_the_reference_and_says_so_once(
    source, dense, tmp_path
):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *command, cwd=source)
    interpreter = install(f"git+{source.as_uri()}", tmp_path / "env", CC="/no/compiler")
    code = f"""if True:
        import warnings
        from continuum import Session
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            for session in (Session().using(model={dense!r}) for _ in range(2)):
                steps = [session.generate([1, 2, 3], max_tokens=2).step for _ in range(2)]
        said = sum("reference kernels" in str(each.message) for each in heard)
        print(steps[1].prefix_hit_len, said)
    """
    assert run(interpreter, "-c", code, cwd=tmp_path) == "2 1\n"
