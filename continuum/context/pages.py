"""The prefix tree of pages, and the checkpoints that stand in it."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from continuum.context.spec import PAGE_TOKENS
from continuum.keys import common_prefix_len

Tokens = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Block:
    """Room in a pool for a page or a recurrent state. It is free with no lease and no entry."""

    handle: int
    is_state: bool
    size_bytes: int
    leases: int = 0
    entry: Entry | None = None


@dataclass(eq=False, slots=True)
class Node:
    """The empty prefix of a namespace, or a page. No child's tokens are a prefix of another's."""

    key: bytes
    position: int
    """How many tokens the prefix that ends here has."""
    children: dict[Tokens, Page] = field(default_factory=dict, init=False, repr=False)
    ordered: list[Tokens] = field(default_factory=list, init=False, repr=False)
    checkpoints: dict[Tokens, Checkpoint] = field(default_factory=dict, init=False, repr=False)
    """Those that stand 1 to PAGE_TOKENS tokens past this node, by these tokens."""

    def link(self, page: Page) -> None:
        self.children[page.tokens] = page
        insort(self.ordered, page.tokens)

    def unlink(self, page: Page) -> None:
        del self.children[page.tokens]
        del self.ordered[bisect_left(self.ordered, page.tokens)]

    def closest_child(self, tokens: Tokens) -> tuple[Page | None, int]:
        """The child that shares the most tokens, and how many. It is a neighbour in order."""
        if page := self.children.get(tokens):
            return page, len(tokens)
        at = bisect_left(self.ordered, tokens)
        neighbours = self.ordered[max(0, at - 1) : at + 1]
        shared, best = max(((common_prefix_len(tokens, n), n) for n in neighbours), default=(0, ()))
        return (self.children[best], shared) if shared else (None, 0)


@dataclass(eq=False, slots=True)
class Entry(Node):
    """A cache record. It can be evicted once nothing depends on it and its block has no lease."""

    parent: Node = field(repr=False)
    """For a page, the one before it; for a checkpoint, the page that holds its last token."""
    tokens: Tokens
    """Those past the last page boundary."""
    block: Block
    owner: Any = field(repr=False)
    """Its coordinator."""
    saves_tokens: int
    dependents: int = 0
    wanted: int = 0
    """How many pending requests are known to need it."""

    @property
    def evictable(self) -> bool:
        return self.block.entry is self and not self.dependents and not self.block.leases


class Page(Entry):
    __slots__ = ()


class Checkpoint(Entry):
    __slots__ = ()

    @property
    def page(self) -> Page:
        assert isinstance(self.parent, Page)
        return self.parent

    @property
    def anchor(self) -> Node:
        return self.page.parent


@dataclass(frozen=True, slots=True)
class Match:
    """The longest cached prefix of some tokens. Only a part of the last page may match."""

    pages: list[Page]
    num_tokens: int

    def checkpoints(self, tokens: Sequence[int]) -> Iterator[Checkpoint]:
        """Those within the match, the deepest first."""
        for page in reversed(self.pages):
            if standing := page.parent.checkpoints:
                start = page.parent.position
                for end in range(min(start + PAGE_TOKENS, self.num_tokens), start, -1):
                    if checkpoint := standing.get(tuple(tokens[start:end])):
                        yield checkpoint


def find_match(root: Node | None, tokens: Sequence[int]) -> Match:
    pages: list[Page] = []
    node, num_tokens = root, 0
    while node is not None and num_tokens < len(tokens):
        page, shared = node.closest_child(tuple(tokens[num_tokens : num_tokens + PAGE_TOKENS]))
        if page is not None:
            pages.append(page)
        num_tokens += shared
        node = page if shared == PAGE_TOKENS else None
    return Match(pages, num_tokens)


def walk(root: Node) -> Iterator[Entry]:
    """Every entry below a node, each before those that depend on it."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield from node.children.values()
        yield from node.checkpoints.values()
        stack.extend(node.children.values())
