"""What masks add to a memo hit: python -m benchmarks.masks"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any
from uuid import uuid4

from benchmarks.timing import medians, seconds
from continuum import BackendRegistry, Session
from continuum.backends import FunctionBackend

MASKS = ["timestamps", "uuids", "temp_paths"]
TEXT = "The ticket was opened by the night shift, and has had 3 replies since. " * 14


def conversation(num_turns: int) -> list[dict[str, Any]]:
    """Each turn has a kilobyte, and an id that is new."""
    return [{"role": "user", "content": f"{uuid4()} {TEXT}"} for _ in range(num_turns)]


def measure(session: Session, num_turns: int) -> None:
    messages, masked = conversation(num_turns), session.using(mask=MASKS)

    def hits(caller: Session, is_new: bool) -> float:
        prompts = iter([conversation(num_turns) if is_new else messages for _ in range(50)])
        return seconds(lambda: caller.chat(next(prompts)), 50) * 1e6

    print(f"A hit on {num_turns} kB with {num_turns} ids")
    contenders = {
        "masks, every id new": lambda: hits(masked, True),
        "masks, turns that were seen before": lambda: hits(masked, False),
        "no masks": lambda: hits(session, False),
    }
    medians(contenders, "µs")


def main() -> None:
    backends = BackendRegistry()
    backends.register("fn", FunctionBackend(lambda request: request.messages[-1]["content"][:200]))
    with (
        tempfile.TemporaryDirectory() as folder,
        Session.open(Path(folder, "a.db"), backends=backends, model="fn:m") as session,
    ):
        for num_turns in (2, 50):
            measure(session, num_turns)


if __name__ == "__main__":
    main()
