"""What `Unordered`, `trim` and prefetching gain.

    python -m benchmarks.remedies order INTENTS.jsonl
    python -m benchmarks.remedies accuracy INTENTS.jsonl [--model MODEL] [--questions 50]
    python -m benchmarks.remedies trim
    python -m benchmarks.remedies prefetch [--model MODEL]

INTENTS has lines of `text` and `label`. An intent's first texts are its article, its others are
questions, and MiniLM retrieves five articles for each. Counts of tokens do not depend on weights,
so `order` and `trim` use a small seeded model with SmolLM2's tokenizer and template.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.timing import MODEL, show
from continuum import BackendRegistry, ContinuumWarning, Graph, Reply, Session, Unordered
from continuum.backends import FunctionBackend
from continuum.tiers.semantic import SentenceTransformerEmbeddings
from tests.support.models import write_model
from tests.support.sessions import user
from tests.support.thinking import THINKING

NUM_ARTICLES, NUM_QUESTIONS, NUM_RETRIEVED = 100, 300, 5
ARTICLE_TEXTS, SHORT_ARTICLE_TEXTS = 8, 2
SYSTEM = {"role": "system", "content": "Name the article that fits."}
ASK = "\n\nQuestion: {}\nReply with only the title of the article that fits it."
WORDS = (
    "the order was sent from our warehouse on a pallet and should reach your office before the end "
    "of next week unless customs hold it in which case we will write to you again"
)


class Question(NamedTuple):
    text: str
    title: str
    retrieved: list[str]


class Corpus:
    def __init__(self, path: Path) -> None:
        texts = defaultdict[str, list[str]](list)
        for row in map(json.loads, path.read_text().splitlines()):
            texts[row["label"].replace("_", " ").lower()].append(row["text"].strip())
        titles = sorted(texts, key=lambda title: -len(texts[title]))[:NUM_ARTICLES]
        self._texts = texts
        asked = [(text, title) for title in titles for text in texts[title][ARTICLE_TEXTS:]]
        asked = random.Random(0).sample(asked, NUM_QUESTIONS)
        embed = SentenceTransformerEmbeddings().embed
        scores = embed([text for text, _ in asked]) @ embed([*map(self.article, titles)]).T
        self.num_articles = len(titles)
        self.questions = [
            Question(*each, [titles[n] for n in (-row).argsort()[:NUM_RETRIEVED]])
            for each, row in zip(asked, scores, strict=True)
        ]

    def article(self, title: str, num_texts: int = ARTICLE_TEXTS) -> str:
        return f"Title: {title}\n" + "\n".join(self._texts[title][:num_texts])

    def messages(self, question: Question, is_free: bool) -> list[dict[str, Any]]:
        texts, ask = [*map(self.article, question.retrieved)], ASK.format(question.text)
        return [SYSTEM, *user([Unordered(texts), ask] if is_free else "\n\n".join(texts) + ask)]


def small_model(folder: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL.removeprefix("hf:"))
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    return f"hf:{write_model(folder, 'llama', tokenizer=tokenizer, **shape)}"


def order(corpus: Corpus, model: str) -> None:
    def calls(session: Session, is_free: bool) -> None:
        for question in corpus.questions:
            session.chat(corpus.messages(question, is_free))

    def graph(session: Session, is_free: bool) -> None:
        g = Graph()
        prompts = (corpus.messages(question, is_free) for question in corpus.questions)
        g.output(*(g.llm(f"answer {n}", messages) for n, messages in enumerate(prompts)))
        session.run(g)

    print(f"{len(corpus.questions)} questions, {corpus.num_articles} articles")
    ways = {"retrieval order": (calls, False), "Unordered": (calls, True)}
    base = 0
    for name, (run, is_free) in (ways | {"Unordered, in a graph": (graph, True)}).items():
        with Session(max_cache_entries=2**16) as session:
            run(session.using(model=model, max_tokens=1), is_free)
        saved, share = (
            session.metrics().total_tokens_saved,
            session.metrics().token_reduction_ratio(),
        )
        base = base or saved
        print(
            f"  {name:24} {saved:7,} tokens saved, {share:.1%}, {saved / base:.2f} times",
            flush=True,
        )


def accuracy(corpus: Corpus, model: str, num_questions: int) -> None:
    """The last questions, in the orders that they got in the whole run, with shorter articles."""
    (backends := BackendRegistry()).register("fn", FunctionBackend(lambda request: ""))
    chooser, session = Session("orders", backends), Session.open(":memory:")
    steps = [chooser.chat(corpus.messages(q, True), model="fn:none").step for q in corpus.questions]

    def is_right(question: Question, titles: list[str]) -> bool:
        texts = "\n\n".join(corpus.article(title, SHORT_ARTICLE_TEXTS) for title in titles)
        prompt = [SYSTEM, *user(texts + ASK.format(question.text))]
        said = session.chat(prompt, model=model, max_tokens=10).text.lower()
        named = [title for title in titles if title in said]
        return min(named, key=lambda t: (said.index(t), -len(t)), default="") == question.title

    pairs, num_changed, num_found = [], 0, 0
    for question, step in [*zip(corpus.questions, steps, strict=True)][-num_questions:]:
        chosen = [question.retrieved[place] for place in step.order[0]]
        pairs.append((is_right(question, question.retrieved), is_right(question, chosen)))
        num_changed += chosen != question.retrieved
        num_found += question.title in chosen
    print(f"{model}: {len(pairs)} questions, {num_found} with their article among the five")
    print(f"  the order changed for        {num_changed}")
    print(f"  right in the retrieval order {sum(given for given, _ in pairs)}")
    print(f"  right with Unordered         {sum(chosen for _, chosen in pairs)}")
    print(f"  lost {pairs.count((True, False))}, gained {pairs.count((False, True))}")
    print(f"  {session.metrics().total_tokens_processed:,} prompt tokens computed")


def words(generator: random.Random, low: int, high: int) -> str:
    return " ".join(generator.choices(WORDS.split(), k=generator.randint(low, high)))


def trim(model: str) -> None:
    def sliding(session: Session, history: list[Any]) -> list[Any]:
        kept = history.copy()
        while session.trim(kept, max_tokens=2000) != kept:
            del kept[1:3]
        return kept

    ways: dict[str, Callable[[Session, list[Any]], list[Any]]] = {
        "dropping the oldest turns": sliding,
        "session.trim": lambda session, history: session.trim(history, max_tokens=2000),
    }
    for reply_tokens in (50, 100, 200):
        print(f"60 turns within 2,000 tokens; questions of 25 tokens, replies of {reply_tokens}")
        for name, fit in ways.items():
            session, history, generator = Session().using(model=model), [SYSTEM], random.Random(0)
            for _ in range(60):
                history += user(words(generator, 10, 40))
                session.chat(fit(session, history), max_tokens=1)
                said = words(generator, reply_tokens // 2, 3 * reply_tokens // 2)
                history.append({"role": "assistant", "content": said})
            print(f"  {name:26} {session.metrics().token_reduction_ratio():.1%} reused", flush=True)


def thinking_model(folder: Path) -> str:
    """SmolLM2-135M, with a template that drops earlier reasoning."""
    name = MODEL.removeprefix("hf:")
    files = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    for file in ("config.json", "model.safetensors"):
        (folder / file).symlink_to(Path(files, file))
    AutoTokenizer.from_pretrained(name, chat_template=THINKING).save_pretrained(folder)
    return f"hf:{folder}"


def prefetch(model: str, num_rounds: int) -> None:
    generator = random.Random(0)
    episode = [{"role": "system", "content": words(generator, 1000, 1000)}, *user("Where is it?")]
    for number in range(4):
        function = {"name": "track", "arguments": json.dumps({"parcel": number})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        thought, result = words(generator, 60, 60), words(generator, 500, 500)
        episode.append({"role": "assistant", "reasoning_content": thought, "tool_calls": [call]})
        episode.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    def first_token(session: Session, messages: list[Any]) -> tuple[Reply, float]:
        began = time.perf_counter()
        reply = session.chat(messages, max_tokens=1, logprobs=20, prefetch=False)
        return reply, 1000 * (time.perf_counter() - began)

    shared, times, replies = Session().using(model=model), defaultdict[str, list[float]](list), []
    first_token(shared, user("Hello"))
    for number in range(num_rounds):
        for name, is_on in (("next turn", False), ("next turn, prefetched", True)):
            session = shared.using(f"{number} {name}", prefetch=is_on)
            said = session.chat(episode, max_tokens=24).message
            time.sleep(0.2)
            other = "another call, during the prefetch" if is_on else "another call, while idle"
            times[other].append(first_token(session, user("Hello"))[1])
            for thread in threading.enumerate():  # the pause
                if thread.name == "continuum-engine":
                    thread.join()
            reply, taken = first_token(session, [*episode, said, *user("When will it be here?")])
            times[name].append(taken)
            replies.append(reply)
            shared.forget(namespace=session.cache_namespace())
    for name, own in times.items():
        show(f"first token of the {name}".replace("the another", "another"), own, "ms")
    without, ahead = (statistics.median(times[f"next turn{how}"]) for how in ("", ", prefetched"))
    steps = [reply.step for reply in replies[:2]]
    print(f"  {without / ahead:.1f} times sooner; of {steps[0].total_tokens:,} tokens, ", end="")
    print(" and then ".join(f"{step.prefix_hit_len:,}" for step in steps), "were skipped")
    print(f"  same bits: {all(reply.logprobs == replies[0].logprobs for reply in replies)}")


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["order", "accuracy", "trim", "prefetch"])
    parser.add_argument("intents", type=Path, nargs="?")
    parser.add_argument("--model")
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.part in ("order", "accuracy") and not given.intents:
        parser.error(f"{given.part} needs a file of intents")
    if given.part == "order":
        order(Corpus(given.intents), given.model or small_model(folder))
    elif given.part == "accuracy":
        accuracy(Corpus(given.intents), given.model or MODEL, given.questions)
    elif given.part == "trim":
        trim(given.model or small_model(folder))
    else:
        prefetch(given.model or thinking_model(folder), given.rounds)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ContinuumWarning)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
