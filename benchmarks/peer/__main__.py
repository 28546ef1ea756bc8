"""python -m benchmarks.peer LLAMA_CPP_TREE [--model NAME] [--weights TYPE...] [OPTIONS]"""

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

from benchmarks.peer import divergence, logs, speeds
from benchmarks.peer.hybrid import write_hybrid
from benchmarks.peer.llama_cpp import LlamaCpp
from benchmarks.peer.results import OURS, PEER, Figure, markdown, plot, table
from benchmarks.timing import MODEL
from continuum.backends.local.loading.folder import find_folder


def machine_limits(scratch: Path) -> str:
    source, program = Path(__file__).with_name("limits.c"), scratch / "limits"
    subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
    return subprocess.check_output([program, str(torch.get_num_threads())], text=True).strip()


def measure(arguments: argparse.Namespace, peer: LlamaCpp) -> Iterator[Figure]:
    for log in arguments.logs:
        yield from logs.measure(log, peer, arguments.rounds, arguments.four_in_flight)
    if arguments.speeds:
        yield from speeds.measure(peer, arguments.rounds, arguments.speeds)
    if arguments.text and peer.weights != "F16":
        print(divergence.measure(peer, arguments.text, arguments.text_tokens), flush=True)


def open_peer(arguments: argparse.Namespace, scratch: Path) -> LlamaCpp:
    is_hybrid = arguments.model == "hybrid"
    name = (MODEL if is_hybrid else arguments.model).removeprefix("hf:")
    folder, short = find_folder(name, offline=False), Path(name).name.removesuffix("-Instruct")
    peer = LlamaCpp(arguments.tree, folder, scratch, arguments.out, short, tuple(arguments.fa))
    if not is_hybrid:
        return peer
    folder = write_hybrid(scratch / "hybrid", folder)
    return replace(peer, model=folder, name="hybrid-0.8B", conversion=("--no-mtp",))


def report(figures: list[Figure]) -> str:
    parts, of_logs = [table(figures)], [each for each in figures if each.title.endswith(" log")]
    for label in sorted({each.title.partition(",")[0] for each in of_logs}):
        ratios = [each.ratio(PEER) for each in of_logs if each.title.startswith(f"{label},")]
        parts.append(f"{label}, the logs' geometric mean: {statistics.geometric_mean(ratios):.2f}")
    if rows := [[f.title, *(f.notes[f.best(n)] for n in (OURS, PEER))] for f in figures if f.notes]:
        parts.append(markdown(["prompt tokens computed, peak memory", OURS, PEER], rows))
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    add = parser.add_argument
    add("tree", type=Path, help="llama.cpp's source, with its programs in build/bin")
    add("--model", default=MODEL, help="a checkpoint to convert, or 'hybrid' for a seeded one")
    add("--weights", nargs="+", default=["Q4_K_M", "Q8_0"], help="F16, or llama-quantize's types")
    add("--logs", type=Path, nargs="*", default=[], help="chat-completions requests")
    add("--four-in-flight", action="store_true", help="also replay the logs four at a time")
    add("--speeds", default=".", help="a regular expression for the rows wanted; '' for none")
    add("--text", type=Path, help="real text, to measure the KL divergence on")
    add("--text-tokens", type=int, default=10_000)
    add("--fa", nargs="+", default=["on", "off"], help="the peer's settings of -fa to try")
    add("--rounds", type=int, default=3)
    add("--out", type=Path, default=Path("build/bench"), help="keeps the files and latest figures")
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
        peer = open_peer(arguments, Path(scratch))
        print(f"{torch.get_num_threads()} threads; limits: {machine_limits(Path(scratch))}")
        for weights in arguments.weights:
            for figure in measure(arguments, replace(peer, weights=weights)):
                figures[figure.title] = figure
                kept.write_text(json.dumps([asdict(each) for each in figures.values()], indent=1))
    plot(list(figures.values()), arguments.out / "speed.svg")
    print(f"\n{report(list(figures.values()))}\n\nThe plot is {arguments.out / 'speed.svg'}")


if __name__ == "__main__":
    main()
