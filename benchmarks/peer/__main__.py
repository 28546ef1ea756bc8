"""python -m benchmarks.peer LLAMA_CPP_TREE [--logs FILE...] [--only PART...] [--out FOLDER]"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch
import transformers

from benchmarks.peer import logs, speeds
from benchmarks.peer.hybrid import write_hybrid
from benchmarks.peer.llama_cpp import LlamaCpp
from benchmarks.peer.results import F16, OURS, Q8, Figure, markdown, plot, table
from benchmarks.timing import MODEL
from continuum.backends.local.loading.folder import find_folder

PARTS = ("logs", "prefill", "decode", "hybrid")


def machine_limits(scratch: Path) -> str:
    source, program = Path(__file__).with_name("limits.c"), scratch / "limits"
    subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
    return subprocess.check_output([program, str(torch.get_num_threads())], text=True).strip()


def measure(arguments: argparse.Namespace, peer: LlamaCpp) -> Iterator[Figure]:
    for log in arguments.logs * ("logs" in arguments.only):
        yield from logs.measure(log, peer, arguments.log_rounds)
    if "prefill" in arguments.only:
        yield from speeds.measure(peer, arguments.rounds, "prefill|first token")
    if "decode" in arguments.only:  # its runs are short, and so the noisiest
        yield from speeds.measure(peer, 3 * arguments.rounds, "decode")
    if "hybrid" in arguments.only:
        folder = write_hybrid(peer.scratch / "hybrid", peer.model)
        hybrid = replace(peer, model=folder, conversion=("--no-mtp",))
        yield from speeds.measure(hybrid, arguments.rounds, "512|short", "hybrid 0.8B, ")


def report(figures: list[Figure]) -> str:
    parts = [table(figures)]
    for mode in ("one at a time", "4 in flight"):
        if own := [each for each in figures if each.title.endswith(mode)]:
            mean = statistics.geometric_mean(each.ratio(F16) for each in own)
            parts.append(f"Geometric mean over F16, {mode}: {mean:.2f}")
    rows = [
        [f.title, *(f.notes.get(f.best(n), "") for n in (OURS, F16, Q8))]
        for f in figures
        if f.notes
    ]
    if rows:
        parts.append(markdown(["prompt tokens computed, peak memory", OURS, F16, Q8], rows))
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tree", type=Path, help="llama.cpp's source, with its server in build/bin")
    parser.add_argument(
        "--logs", type=Path, nargs="*", default=[], help="chat-completions requests"
    )
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--log-rounds", type=int, default=3)
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="keeps each figure's latest run"
    )
    arguments = parser.parse_args()
    if missing := [log for log in arguments.logs if not log.is_file()]:
        parser.error(f"there is no log {missing[0]}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.out.mkdir(parents=True, exist_ok=True)
    kept = arguments.out / "figures.json"
    figures = (
        {f["title"]: Figure(**f) for f in json.loads(kept.read_text())} if kept.exists() else {}
    )

    with tempfile.TemporaryDirectory() as scratch:
        model = find_folder(MODEL.removeprefix("hf:"), offline=False)
        print(f"{torch.get_num_threads()} threads; limits: {machine_limits(Path(scratch))}")
        for figure in measure(arguments, LlamaCpp(arguments.tree, model, Path(scratch))):
            figures[figure.title] = figure
            kept.write_text(json.dumps([asdict(each) for each in figures.values()], indent=1))
    plot(list(figures.values()), arguments.out / "speed.svg")
    print(f"\n{report(list(figures.values()))}\n\nThe plot is {arguments.out / 'speed.svg'}")


if __name__ == "__main__":
    main()
