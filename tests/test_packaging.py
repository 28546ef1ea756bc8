"""The package as users get it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.sessions import ROOT, python
from tests.test_examples import check_demo


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # only what is installed may be found
    ignored = shutil.ignore_patterns(
        ".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "tests"
    )
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)


def install(target, folder):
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
    run(sys.executable, "-m", "pip", "install", *options, target)
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "python"


def test_importing_is_light_and_touches_no_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    code = """
        import sys, continuum, continuum.backends
        print(*{"torch", "numpy", "sqlalchemy", "openai"} & set(sys.modules))
    """
    assert (python(code).strip(), list(tmp_path.iterdir())) == ("", [])


def build_wheel(source, folder, **environment):
    """From the source distribution."""
    command = (sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    run(*command, env=os.environ | environment)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.mark.soak
def test_with_no_compiler_the_wheel_is_whole_runs_on_the_reference_and_says_so_once(
    source, dense, tmp_path
):
    wheel = build_wheel(source, tmp_path / "dist", CC="/no/compiler")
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
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        shipped = {Path(name).name for name in archive.getnames()}
    assert {path.name for path in (ROOT / "backends/local/kernels/csrc").iterdir()} <= shipped

    interpreter = install(wheel, tmp_path / "env")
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


@pytest.mark.real
@pytest.mark.soak
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_full_install_has_the_kernels_and_runs_the_demo(source, tmp_path, way):
    if way == "git":
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
            run("git", *command, cwd=source)
    target = f"git+{source.as_uri()}" if way == "git" else build_wheel(source, tmp_path / "dist")
    interpreter = install(target, tmp_path / "env")
    code = "from continuum.backends.local.kernels import _native; print(_native.__file__)"
    assert str(tmp_path) in run(interpreter, "-c", code, cwd=tmp_path)
    check_demo(json.loads(run(interpreter, "-m", "continuum.cli", "demo", "--json", cwd=tmp_path)))
