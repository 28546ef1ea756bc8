"""A conversation's size on disk, and the commands' memory: python -m benchmarks.store"""

from __future__ import annotations

import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path

from continuum import BackendRegistry, Session
from continuum.backends import FunctionBackend


def text(seed: object, size_bytes: int) -> str:
    return "".join(random.Random(str(seed)).choices(string.ascii_lowercase + " " * 5, k=size_bytes))


def converse(path: Path, num_turns: int, message_bytes: int) -> float:
    """The store's size, as a multiple of the text."""
    backends, history = BackendRegistry(), []
    backends.register("fn", FunctionBackend(lambda r: text(r.messages[-1], message_bytes)))
    with Session.open(path, backends=backends, model="fn:m") as session:
        for turn in range(num_turns):
            history.append({"role": "user", "content": text(turn, message_bytes)})
            history.append(session.chat(history).message)
    return path.stat().st_size / (2 * num_turns * message_bytes)


_COMMAND = """
import atexit, sys
from benchmarks.timing import peak_bytes
from continuum.cli import main
atexit.register(lambda: print(peak_bytes()))
main()
"""


def peak_megabytes(*arguments: object) -> float:
    command = [sys.executable, "-c", _COMMAND, *map(str, arguments)]
    return int(subprocess.check_output(command).split()[-1]) / 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for message_bytes in (250, 500, 1000, 2000):
            stores = {n: Path(scratch, f"{message_bytes}-{n}.db") for n in (50, 500)}
            short, long = (converse(path, n, message_bytes) for n, path in stores.items())
            print(
                f"messages of {message_bytes} bytes: 50 turns take {short:.1f} times their text, "
                f"and 500 take {long:.1f}; that is {10 * long / short:.1f} times the bytes"
            )
        for command in (["explain"], ["stats"], ["report", "-o", Path(scratch, "r")], ["check"]):
            peak = peak_megabytes(*command, "--store", stores[500])
            print(f"{command[0]} on the last of these: {peak:.0f} MB at most")
