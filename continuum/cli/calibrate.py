"""The command that measures the semantic tier on a user's own labelled pairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import typer

from continuum import BackendError, BackendRegistry, Reason, Session, Tier
from continuum.cli.console import JsonFlag, print_json, print_table, progress, say
from continuum.cli.pairs import Pair, read_pairs
from continuum.tiers.semantic import (
    EmbeddingProvider,
    SemanticCacheIndex,
    SentenceTransformerEmbeddings,
)
from continuum.tiers.semantic.embeddings import DEFAULT_EMBEDDER
from continuum.tiers.semantic.index import DEFAULT_THRESHOLD

STRICTER_THRESHOLDS = (0.85, 0.9, 0.95)
NUM_SHOWN = 10


class Result(NamedTuple):
    pair: Pair
    served_at: float | None
    """The similarity at which `b` was served the reply to `a`, if it was."""
    cosine: float
    """Of the whole texts: all that a plain threshold goes by."""


def try_pairs(
    pairs: Sequence[Pair],
    index: SemanticCacheIndex,
    embedder: EmbeddingProvider,
    on_pair: Callable[[], object] = tuple,
) -> list[Result]:
    """Asks a session each `a` and then its `b`, every pair in a namespace of its own."""
    from continuum.backends import FunctionBackend

    backends = BackendRegistry()
    backends.register("calibrate", FunctionBackend(lambda request: "a reply"))
    results = []
    with Session("calibrate", backends) as session:
        session.set_semantic_cache(index)
        session.set_embedding_provider(embedder)
        for number, pair in enumerate(pairs):
            view = session.using(namespace=str(number), model="calibrate:pairs")
            _, step = steps = [view.chat([{"role": "user", "content": q}]).step for q in pair[:2]]
            for lookup in (lookup for step in steps for lookup in step.lookups):
                if lookup.tier is Tier.SEMANTIC and lookup.reason is Reason.UNAVAILABLE:
                    raise BackendError(lookup.detail)
            a, b = embedder.embed([pair.a, pair.b])
            served_at = step.semantic_similarity if step.semantic_hit else None
            results.append(Result(pair, served_at, float(a @ b)))
            on_pair()
    return results


def rates(results: Sequence[Result], threshold: float) -> dict[str, float | None]:
    """Shares of the pairs labelled the same, and of the others; None where there are none."""

    def share(same: bool, similarity: Callable[[Result], float | None]) -> float | None:
        served = [(similarity(r) or 0) >= threshold for r in results if r.pair.same is same]
        return sum(served) / len(served) if served else None

    return {
        "threshold": threshold,
        "recall": share(True, lambda result: result.served_at),
        "false_hits": share(False, lambda result: result.served_at),
        "plain_recall": share(True, lambda result: result.cosine),
        "plain_false_hits": share(False, lambda result: result.cosine),
    }


def calibrate(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PAIRS", help="JSON Lines or CSV with a, b and same; - for standard input."
        ),
    ],
    threshold: Annotated[
        float, typer.Option(help="The least similarity of a candidate.")
    ] = DEFAULT_THRESHOLD,
    embedder: Annotated[
        str, typer.Option(help="A sentence-transformers name or folder.")
    ] = DEFAULT_EMBEDDER,
    as_json: JsonFlag = False,
) -> None:
    """Print the semantic tier's recall and false hits on your own labelled pairs."""
    pairs, index = read_pairs(path), SemanticCacheIndex(threshold=threshold)
    with progress() as bar:
        task = bar.add_task("Verifying pairs", total=len(pairs))
        provider = SentenceTransformerEmbeddings(embedder)
        results = try_pairs(pairs, index, provider, lambda: bar.advance(task))
    thresholds = [threshold, *(value for value in STRICTER_THRESHOLDS if value > threshold)]
    table = [rates(results, value) for value in thresholds]
    wrong = [r.pair for r in results if r.served_at is not None and not r.pair.same]
    num_same = sum(pair.same for pair in pairs)
    counts: dict[str, Any] = {"same": num_same, "different": len(pairs) - num_same}
    if as_json:
        lines = [pair.line for pair in wrong]
        print_json({**counts, **table[0], "false_hit_lines": lines, "stricter": table[1:]})
        return
    print_table(
        "{same:,} pairs labelled the same, {different:,} different".format(**counts),
        ("threshold", ">recall", ">false hits", ">unverified recall", ">unverified false hits"),
        ([f"{row.pop('threshold'):g}", *map(_percent, row.values())] for row in table),
    )
    for pair in wrong[:NUM_SHOWN]:
        say(f"False hit, line {pair.line}: {pair.a!r:.100} and {pair.b!r:.100}", "yellow")
    if len(wrong) > NUM_SHOWN:
        say(f"And {len(wrong) - NUM_SHOWN} more; --json lists the lines of all.")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
