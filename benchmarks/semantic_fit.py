"""Fits the default verifier's weights, and prints its cross-validated recall and false hits.

python -m benchmarks.semantic_fit PAWS.jsonl [--write]

It learns from our development pairs and the first 700 lines of a sample of PAWS-Wiki, less any
pair that shares a text with semantic_pairs/held_out.jsonl. That set is only for scoring a finished
verifier: choose nothing by it.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

from continuum.cli.pairs import read_pairs
from continuum.tiers.semantic import ParaphraseVerifier, SentenceTransformerEmbeddings, paraphrase
from continuum.tiers.semantic.index import DEFAULT_THRESHOLD

ROOT = Path(__file__).parents[1]
OWN_SETS = {
    "development": ROOT / "benchmarks" / "semantic_pairs" / "development.jsonl",
    "tests": ROOT / "tests" / "semantic" / "pairs.jsonl",
}
HELD_OUT = ROOT / "benchmarks" / "semantic_pairs" / "held_out.jsonl"
NUM_PAWS = 700
PAWS_WEIGHTS = {True: 0.2, False: 0.6}
"""It teaches word order. But it holds no questions, and its raters let many a change pass."""
MIN_COSINE = 0.76
"""Pairs just below the tier's threshold are still worth learning from."""
SPREADS = {"entailment": 0.55, "length": 1.1, "order": 1.1, "novelty": 0.055}
"""The prior's standard deviation for a weight of each group: the 768 states get the least room."""
UNSCALED = ("length", "order")
NUM_PADDED = 330
PADDING = [
    (
        "I looked through the manual twice and asked a colleague, but neither was of much help.",
        "I went through the manual twice and asked a coworker, but neither helped much.",
    ),
    (
        "This came up at dinner with some old friends, and we could not agree among ourselves.",
        "This came up over dinner with some old friends, and we couldn't agree among ourselves.",
    ),
    (
        "It is for a project that I am doing in my spare time, so there is no great hurry.",
        "It's for a project I'm working on in my free time, so there's no great rush.",
    ),
    (
        "My connection is poor where I live, and pages with many pictures take ages to load.",
        "My connection is bad where I live, and pages with lots of pictures take ages to load.",
    ),
    (
        "We have only just moved here, and there is still a lot that we need to sort out.",
        "We've only just moved here, and there's still a lot we have to sort out.",
    ),
    (
        "The last answer that I got was full of jargon, and it left me more confused than before.",
        "The last answer I received was full of jargon and left me more confused than before.",
    ),
]
"""Sentences and their rewordings. Among them a difference is harder to see."""
MIN_SCORES = (0.5, 0.6, 0.7, 0.8, 0.9)


def own_pairs(path):
    held_out = {text.lower() for pair in read_pairs(str(HELD_OUT)) for text in pair[:2]}
    return [p for p in read_pairs(str(path)) if held_out.isdisjoint((p.a.lower(), p.b.lower()))]


def padded(pairs):
    """Some of the pairs, each set among reworded sentences, and mapped to what it was."""
    generator, longer = random.Random(0), []
    for pair in generator.sample(pairs, NUM_PADDED):
        sentences = generator.sample(PADDING, generator.choice((1, 2, 2, 3, 4)))
        sentences.insert(generator.choice((0, len(sentences))), pair[:2])
        a, b = map(" ".join, zip(*sentences, strict=True))
        longer.append((pair._replace(a=a, b=b), pair))
    return dict(longer)


def groups_of(pairs):
    """A number for each pair, equal for those that share a text, so that no fold parts them."""
    groups = {}
    for number, pair in enumerate(pairs):
        joined = {groups[text] for text in pair[:2] if text in groups}
        groups.update({text: number for text, group in groups.items() if group in joined})
        groups.update(dict.fromkeys(pair[:2], number))
    return np.array([groups[pair.a] for pair in pairs])


def fit(signals, labels, sample_weights):
    """`signals` has a matrix for each group. The weights returned apply to them unscaled."""
    scales = {
        name: SPREADS[name] / (1 if name in UNSCALED else StandardScaler().fit(rows).scale_)
        for name, rows in signals.items()
    }
    scaled = np.hstack([(rows - rows.mean(0)) * scales[name] for name, rows in signals.items()])
    model = LogisticRegression(max_iter=1000).fit(scaled, labels, sample_weights)
    parts = np.split(model.coef_[0], np.cumsum([rows.shape[1] for rows in signals.values()]))
    weights = {name: part * scales[name] for name, part in zip(signals, parts, strict=False)}
    offset = sum(rows.mean(0) @ weights[name] for name, rows in signals.items())
    return {"bias": model.intercept_[0] - offset, **weights}


def cross_validate(signals, labels, sample_weights, groups):
    """Each pair's score by weights that were fitted without it."""
    log_odds = np.zeros(len(labels))
    for seen, unseen in GroupKFold(5).split(labels, groups=groups):
        known = {name: rows[seen] for name, rows in signals.items()}
        weights = fit(known, labels[seen], sample_weights[seen])
        log_odds[unseen] = weights["bias"] + sum(r[unseen] @ weights[n] for n, r in signals.items())
    return 1 / (1 + np.exp(-log_odds))


def cosines_of(pairs):
    a, b = (SentenceTransformerEmbeddings().embed([pair[n] for pair in pairs]) for n in (0, 1))
    return (a * b).sum(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paws", help="pairs from PAWS-Wiki, in any form that `calibrate` reads")
    parser.add_argument("--write", action="store_true", help="replace the verifier's weights")
    arguments = parser.parse_args()
    sets = {name: own_pairs(path) for name, path in OWN_SETS.items()}
    origins = padded(sets["development"])
    sets["padded"] = list(origins)
    sets["paws"] = read_pairs(arguments.paws)[:NUM_PAWS]
    pairs = [pair for rows in sets.values() for pair in rows]
    names = np.repeat(list(sets), [len(rows) for rows in sets.values()])
    labels, cosines = np.array([pair.same for pair in pairs]), cosines_of(pairs)
    sample_weights = np.where(names == "paws", [PAWS_WEIGHTS[pair.same] for pair in pairs], 1)

    verifier = ParaphraseVerifier()
    found = {n: verifier.signals(*pairs[n][:2]) for n in np.flatnonzero(cosines >= MIN_COSINE)}
    scored = [n for n, signals in found.items() if not isinstance(signals, str)]
    signals = {name: np.array([found[n][name] for n in scored]) for name in SPREADS}
    examples = signals, labels[scored], sample_weights[scored]

    scores = np.zeros(len(pairs))
    groups = groups_of([origins.get(pair, pair) for pair in pairs])
    scores[scored] = cross_validate(*examples, groups[scored])
    for min_score in MIN_SCORES:
        served = (scores >= min_score) & (cosines >= DEFAULT_THRESHOLD)
        figures = (
            f"{name} {served[(names == name) & labels].mean():.1%} and "
            f"{served[(names == name) & ~labels].mean():.1%}"
            for name in sets
        )
        print(f"min_score {min_score}, recall and false hits: {'; '.join(figures)}")
    if arguments.write:
        weights = {name: np.round(w, 6).tolist() for name, w in fit(*examples).items()}
        path = Path(paraphrase.__file__).with_name(paraphrase.WEIGHTS_FILE)
        path.write_text(json.dumps(weights) + "\n")


if __name__ == "__main__":
    main()
