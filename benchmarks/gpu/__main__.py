"""Checks and times the GPU path within eight minutes, on seeded weights and with no network.

It needs 70 GB on the GPU and 20 GB in the temporary folder. Each part has a process of its own, so
one that hangs or faults the GPU leaves the others their turn. It exits with 1 if a check failed.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.report import Report, summarize
from benchmarks.gpu.scale import FULL, TINY, Scale

SECONDS = 470
SHARES = {"kernels": 3, "dense": 5, "hybrid": 3, "tiles": 5}
"""Of the time that is left when a part begins."""
DEFAULT_PARTS = ["kernels", "hybrid", "dense"]
LAST_STEP_SECONDS = 10


def run_part(part: str, scale: Scale, report: Report, folder: Path) -> None:
    from benchmarks.gpu.clock import Clock
    from benchmarks.gpu.engine import EngineBench
    from benchmarks.gpu.kernels import KernelBench
    from continuum.backends.local.kernels.gpu import open_gpu

    clock = Clock(open_gpu(0 if scale.is_real else None), scale)
    if part in ("kernels", "tiles"):
        KernelBench(clock, scale, report).run(sweeps_tiles=part == "tiles")
    else:
        EngineBench(clock, scale, report, getattr(scale, part), folder).run()


def run_all(parts: list[str], rehearse: bool, file: Path, seconds: float) -> bool:
    end = time.time() + seconds
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(rehearse))}
    file.write_text("")
    for number, part in enumerate(parts):
        allowed = (end - time.time()) * SHARES[part] / sum(SHARES[p] for p in parts[number:])
        print(f"\n== {part}, with {allowed:.0f} s at most", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "benchmarks.gpu", part, "--json", str(file)]
            command += ["--seconds", str(allowed), "--work-in", folder, *["--rehearse"] * rehearse]
            try:
                status = subprocess.run(command, env=environment, timeout=allowed).returncode
                failure = f"it ended with status {status}" if status else ""
            except subprocess.TimeoutExpired:
                failure = "it was stopped at its time limit"
        if failure:
            Report(file, part, end).check("the part as a whole", False, failure)
    passed = summarize(file)
    if rehearse:
        print("  This was a rehearsal in the interpreter. Its figures mean nothing.")
    return passed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(SHARES)}; all but tiles by default"
    )
    parser.add_argument("--json", type=Path, help="a file for every finding, a line each")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for all parts")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, with no GPU")
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(SHARES):
        parser.error(f"there is no part {unknown.pop()!r}")
    if options.work_in:
        [part], deadline = options.parts, time.time() + options.seconds - LAST_STEP_SECONDS
        report = Report(options.json, part, deadline)
        run_part(part, TINY if options.rehearse else FULL, report, options.work_in)
        return 0
    if not options.rehearse:
        from continuum import InvalidRequest
        from continuum.backends.local.runners.gpu.hardware import find_gpu

        try:
            find_gpu(0)
        except InvalidRequest as error:
            parser.exit(2, f"{error}. With --rehearse, the benchmark runs without a GPU.\n")
    with tempfile.TemporaryDirectory() as scratch:
        file = options.json or Path(scratch) / "findings.jsonl"
        parts = options.parts or DEFAULT_PARTS
        return 0 if run_all(parts, options.rehearse, file, options.seconds) else 1


if __name__ == "__main__":
    sys.exit(main())
