"""The example of typed extraction, killed and run again."""

import re
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.providers import until
from tests.support.sessions import ROOT

EXAMPLE = ROOT / "examples" / "extract_records.py"


@pytest.mark.real
def test_it_reads_a_folder_and_keeps_no_state_on_disk(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_text("The Heron came in with 155 tonnes of grain.")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "."])
    for tier in ("backend", "memo"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        assert re.match(rf"{tier} +Arrival\(.*tonnes=155", capsys.readouterr().out)
    assert not list(tmp_path.rglob("*.seg"))


@pytest.mark.real
@pytest.mark.soak
def test_it_resumes_after_a_kill_and_keeps_no_state_on_disk(tmp_path, monkeypatch, capsys):
    def num_stored():
        with closing(sqlite3.connect(tmp_path / "records.db")) as db:
            return db.execute("select count(*) from replies").fetchone()[0]

    monkeypatch.chdir(tmp_path)
    with subprocess.Popen([sys.executable, EXAMPLE], stdout=subprocess.PIPE, text=True) as process:
        try:
            first_line = process.stdout.readline()
            until(lambda: num_stored() >= 2)
        finally:
            process.kill()
    kept = num_stored()
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    tiers, records = zip(*re.findall(r"(\w+) +(Arrival.*)", capsys.readouterr().out), strict=True)
    assert len(records) == num_stored() == 12 and records[0] in first_line
    assert tiers.count("memo") == kept and tiers.count("backend") <= 1
    assert not list(tmp_path.rglob("*.seg"))
