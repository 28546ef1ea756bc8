"""The benchmark runs to its end at tiny shapes, and reports what goes wrong."""

import json
import math
import time

import pytest

from benchmarks.gpu.__main__ import main, run_all, run_part
from benchmarks.gpu.report import Report, summarize
from benchmarks.gpu.scale import TINY


@pytest.mark.parametrize(
    ("part", "checks"), [pytest.param("kernels", 46, marks=pytest.mark.soak), ("dense", 7)]
)
@pytest.mark.soak
def test_a_part_passes_its_checks_in_the_interpreter(host, tmp_path, part, checks, capsys):
    run_part(part, TINY, Report(file := tmp_path / "found", part, math.inf), tmp_path)
    assert summarize(file)
    assert f"{checks} of {checks} checks passed" in capsys.readouterr().out


def test_a_failed_or_late_step_is_reported_and_stops_no_other(tmp_path, capsys):
    report = Report(file := tmp_path / "found", "part", math.inf)
    assert not report.step("broken", lambda: 1 / 0)
    assert report.step("sound", lambda: report.check("sound", True))
    assert not Report(file, "part", time.time() - 1).step("late", pytest.fail)
    assert not summarize(file)
    summary = capsys.readouterr().out.partition("Summary")[2]
    assert all(text in summary for text in ("ZeroDivisionError", "lack of time", "1 of 3"))


def test_a_part_is_stopped_at_its_time_limit(tmp_path):
    assert not run_all(["dense"], True, tmp_path / "found", seconds=0.05)
    assert "time limit" in json.loads((tmp_path / "found").read_text())["text"]


def test_with_no_gpu_it_says_so(host, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "cuda:0 cannot be used" in capsys.readouterr().err
