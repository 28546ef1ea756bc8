"""Findings are printed and appended to a file as they come, so a crash loses none of them."""

from __future__ import annotations

import json
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Report:
    def __init__(self, file: Path, part: str, deadline: float) -> None:
        """No step is begun after `deadline`, which is in `time.time()`."""
        self._file, self._part, self._deadline = file, part, deadline

    def add(self, kind: str, name: str, text: str, **values: Any) -> None:
        print(f"  {name:44} {text}", flush=True)
        finding = {"part": self._part, "kind": kind, "name": name, "text": text, **values}
        with self._file.open("a") as file:
            print(json.dumps(finding), file=file)

    def check(self, name: str, passed: bool, text: str = "") -> None:
        self.add("check", name, f"{'ok' if passed else 'FAILED'}  {text}".strip(), passed=passed)

    def target(self, name: str, value: float, wanted: float) -> None:
        verdict = "met" if value >= wanted else "MISSED"
        self.add("target", name, f"{value:.2f}, wanted {wanted:.2f}: {verdict}", value=value)

    def step(self, title: str, work: Callable[[], object]) -> bool:
        """A step that fails is reported, and the next one still runs."""
        if (began := time.time()) > self._deadline:
            self.check(title, False, "left out for lack of time")
            return False
        print(title, flush=True)
        try:
            work()
        except Exception as error:
            traceback.print_exc()
            self.check(title, False, f"{type(error).__name__}: {error}"[:300])
            return False
        print(f"  ({time.time() - began:.0f} s)", flush=True)
        return True


def summarize(file: Path) -> bool:
    """Prints the main findings last, and says whether every check passed."""
    findings = [json.loads(line) for line in file.read_text().splitlines()]
    checks = [each for each in findings if each["kind"] == "check"]
    failed = [each for each in checks if not each["passed"]]
    print("\nSummary")
    for each in [f for f in findings if f["kind"] in ("gpu", "engine", "target")] + failed:
        print(f"  {each['part']:8} {each['name']:44} {each['text']}")
    print(f"  {len(checks) - len(failed)} of {len(checks)} checks passed")
    return bool(checks) and not failed
