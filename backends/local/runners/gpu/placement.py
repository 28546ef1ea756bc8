"""Where blocks of two sizes lie in one stretch of memory. It knows only numbers."""

from __future__ import annotations

from collections.abc import Iterable
from heapq import heappop, heappush
from typing import NamedTuple


class Side:
    """The blocks of one kind, in slots counted from their own end of the memory."""

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self.slots: dict[int, int] = {}
        """By handle."""
        self._owners: list[int | None] = []  # by slot, up to the last in use
        self._holes: list[int] = []  # a heap; it may name slots that have since been cut off

    @property
    def extent_bytes(self) -> int:
        return len(self._owners) * self.block_bytes

    def take(self, handle: int) -> int:
        """Gives the handle the lowest free slot."""
        if self._holes and self._holes[0] < len(self._owners):
            self._owners[slot := heappop(self._holes)] = handle
        else:
            self._holes.clear()
            slot = len(self._owners)
            self._owners.append(handle)
        self.slots[handle] = slot
        return slot

    def free(self, handle: int) -> None:
        if (slot := self.slots.pop(handle, None)) is not None:
            self._owners[slot] = None
            heappush(self._holes, slot)
            while self._owners and self._owners[-1] is None:
                self._owners.pop()

    def fill_hole(self) -> tuple[int, int]:
        """Moves the last block into the lowest hole, and says from and to where."""
        assert len(self.slots) < len(self._owners), "more is in use than the budget allows"
        last, handle = len(self._owners) - 1, self._owners[-1]
        assert handle is not None
        self.free(handle)
        return last, self.take(handle)


class Change(NamedTuple):
    moves: list[tuple[int, int]]
    """Blocks of the other kind, from slot to slot. No slot is named twice."""
    fresh: list[int]
    """The slots of the handles that had none. They are free only once the moves are done."""


class Placement:
    """Pages fill the memory from one end, and states from the other.

    So either kind may take all of it. Where they meet, the other kind closes its holes, which
    always makes room as long as the blocks in use add up to no more than the memory.
    """

    def __init__(self, size_bytes: int, block_bytes: tuple[int, int]) -> None:
        self._size_bytes = size_bytes
        self.sides = (Side(block_bytes[0]), Side(block_bytes[1]))

    def place(self, is_state: bool, handles: Iterable[int]) -> Change:
        own, other = self.sides[is_state], self.sides[not is_state]
        fresh, moves = [own.take(handle) for handle in handles if handle not in own.slots], []
        while own.extent_bytes + other.extent_bytes > self._size_bytes:
            moves.append(other.fill_hole())
        return Change(moves, fresh)
