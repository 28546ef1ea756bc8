"""What a group has done."""

from __future__ import annotations

import threading
from dataclasses import dataclass

_counting = threading.Lock()


@dataclass
class GroupStats:
    tokens_computed: int = 0
    """Rows that went through this group's model, of prompts and of replies."""
    tokens_received: int = 0
    bytes_received: int = 0
    failed_handovers: int = 0
    """Each was made up for by computing here."""

    def add(self, **counts: int) -> None:
        with _counting:
            for name, count in counts.items():
                setattr(self, name, getattr(self, name) + count)
