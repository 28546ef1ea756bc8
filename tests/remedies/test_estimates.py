"""What `analyze` says that the remedies would save is what they do save."""

import json
import random

import pytest

from continuum import Session, Unordered
from continuum.reporting.analysis import analyze
from tests.support.commands import continuum
from tests.support.conversations import words
from tests.support.sessions import ECHO, Echo, user

SYSTEM = {"role": "system", "content": "Be brief."}
TEXTS = [words(n, 200) for n in range(20)]
FOUND = [random.Random(n).sample(TEXTS, 4) for n in range(60)]
RULE = "Answer from the texts above alone, and say so plainly if they do not have the answer."


def estimates(prompts):
    found = analyze((messages, {}) for messages in prompts)
    return {r.kind: r.tokens_saved_if_mended for r in found.remedies}, found.ideal_prefix_tokens


@pytest.mark.parametrize("label", ["", "[{}] ", "Document {}: "])
def test_for_shuffled_texts(label):
    def prompt(number, texts):
        listed = "\n\n".join(label.format(at) + text for at, text in enumerate(texts, 1))
        return [SYSTEM, *user(f"Context:\n{listed}\n\n{RULE}\n\nQuestion {number}?")]

    session, arranged = Session("s", Echo().backends), []
    for number, texts in enumerate(FOUND):
        [order] = session.chat(user(Unordered(texts)), model=ECHO).step.order
        arranged.append(prompt(number, [texts[at] for at in order]))
    estimated, before = estimates(map(prompt, range(60), FOUND))
    assert estimated == {"unordered": pytest.approx(estimates(arranged)[1] - before, rel=0.05)}


def chat(fit):
    history = [SYSTEM]
    for turn in range(40):
        history += user(words(turn, 100))
        yield fit(history)
        history.append({"role": "assistant", "content": words(-turn - 1, 300)})


def sliding(history):
    return [SYSTEM, *history[1:][-21:]]


def test_for_a_sliding_history():
    def computed(prompts):
        found = analyze((messages, {}) for messages in prompts)
        return found.total_tokens - found.ideal_prefix_tokens

    def size(messages):
        return len(json.dumps(messages))

    limit = max(map(size, chat(sliding)))
    trimmed = chat(lambda history: Session().trim(history, max_tokens=limit, count=size))
    saved = computed(chat(sliding)) - computed(trimmed)
    assert estimates(chat(sliding))[0] == {"trim": pytest.approx(saved, rel=0.05)}


def test_none_is_offered_where_it_would_not_help():
    assert not estimates(chat(list))[0]
    notes = [user("\n\n".join([*TEXTS[n : n + 1 + n % 4], RULE, f"Why {n}?"])) for n in range(16)]
    assert not estimates(notes)[0]


def test_the_command_names_them(tmp_path):
    prompts = [*chat(sliding), *(user("\n\n".join([*texts, "Why?"])) for texts in FOUND)]
    lines = (json.dumps({"model": "m", "messages": messages}) for messages in prompts)
    (log := tmp_path / "log.jsonl").write_text("\n".join(lines))
    printed = continuum("analyze", log).output
    assert "continuum.Unordered" in printed and "session.trim" in printed
