"""What `session.wrap` adds to a miss, and what a hit takes.

python -m benchmarks.wrap [--seconds 5] [--turns 1] [--prompt-bytes 2000] [--pieces 2]

The real SDKs ask a provider on loopback that answers at once. Bare and wrapped calls take turns,
and each figure is a median of their differences. The commit is the time inside `MemoTable.put`.
An async client runs it on a thread, and the way there and back is given apart. A sampled call is
not stored, so nothing is taken off its figure.

What ran just before changes a call's time by a tenth, so each timed call follows one of its kind.
A virtual core slows when its host is busy. A fixed loop is therefore timed around each round, and
the rounds in which it ran within a fifth of its best are also given by themselves.
"""

import argparse
import asyncio
import inspect
import itertools
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median
from unittest.mock import patch

import anthropic
import openai

from benchmarks.upstream import upstream
from continuum import Session
from continuum.pipeline.streams import in_thread
from continuum.wrap import pausing

CLIENTS = (openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic)
COLUMNS = ("bare", "added to a miss", "commit", "its thread", "added if sampled", "a hit")


def text_of(part):
    """Of a reply or an event, from either SDK."""
    if choices := getattr(part, "choices", None):
        return (getattr(choices[0], "delta", None) or choices[0].message).content or ""
    if content := getattr(part, "content", None):
        return content[0].text
    return getattr(getattr(part, "delta", None), "text", "")


async def timed(client, messages, stream, temperature=0):
    create = client.chat.completions.create if hasattr(client, "chat") else client.messages.create
    options = {"max_tokens": 1000, "extra_body": {"temperature": temperature}}
    began = time.perf_counter()
    result = create(model="echo", messages=messages, stream=stream, **options)
    if inspect.isawaitable(result):
        result = await result
        parts = [part async for part in result] if stream else [result]
    else:
        parts = list(result) if stream else [result]
    seconds = time.perf_counter() - began
    assert "".join(map(text_of, parts)) == messages[-1]["content"]
    return seconds * 1000


def loop_seconds():
    return min(timeit.repeat("sorted(map(str, range(500)))", number=1, repeat=3))


def conversations(options):
    filler = ("Be brief. " * options.prompt_bytes)[: options.prompt_bytes]
    roles = itertools.islice(itertools.cycle(("user", "assistant")), options.turns)
    history = [{"role": role, "content": filler} for role in roles]
    for number in itertools.count():
        yield [*history, {"role": "user", "content": f"Question {number}\n" * options.pieces}]


async def measure(session, bare, wrapped, stream, options):
    commits, hand_offs, memo = [], [], session.memo_table()

    def put(entry, put=memo.put):
        began = time.perf_counter()
        put(entry)
        commits.append((time.perf_counter() - began) * 1000)
        hand_offs.append(0.0)

    async def hand_off(work, *arguments):
        def timed_work():
            began = time.perf_counter()
            return work(), time.perf_counter() - began

        began, num_commits = time.perf_counter(), len(commits)
        result, working = await in_thread(timed_work, *arguments)
        if len(commits) > num_commits:
            hand_offs[-1] = (time.perf_counter() - began - working) * 1000
        return result

    async def second_of(pair, client, temperature=0):
        return [await timed(client, messages, stream, temperature) for messages in pair][1]

    rows, end, asked = [], time.monotonic() + options.seconds, conversations(options)
    with patch.object(pausing, "in_thread", hand_off), patch.object(memo, "put", put):
        while time.monotonic() < end or len(rows) < 20:
            pair, before = (next(asked), next(asked)), loop_seconds()
            plain, miss, hit = [await second_of(pair, c) for c in (bare, wrapped, wrapped)]
            sampled = await second_of(pair, wrapped, temperature=1)
            added = miss - plain - commits[-1] - hand_offs[-1]
            figures = (plain, added, commits[-1], hand_offs[-1], sampled - plain, hit)
            rows.append((max(before, loop_seconds()), figures))
    for client in (bare, wrapped):
        if inspect.isawaitable(closing := client.close()):
            await closing
    assert len(commits) == 2 * len(rows) == session.metrics().reasons["memo", "hit"]
    return rows


def report(title, rounds, limit_seconds):
    print(f"\n{title}, in ms\n\n| client | call | rounds | {' | '.join(COLUMNS)} |")
    print(f"{'|---' * (len(COLUMNS) + 3)}|")
    for (name, call), rows in rounds.items():
        kept = [figures for seconds, figures in rows if seconds <= limit_seconds]
        cells = " | ".join(f"{median(column):.2f}" for column in zip(*kept, strict=True))
        print(f"| `{name}` | {call} | {len(kept)} | {cells} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    parser.add_argument("--turns", type=int, default=1, help="messages before the question")
    parser.add_argument("--prompt-bytes", type=int, default=2000, help="in each of them")
    parser.add_argument("--pieces", type=int, default=2, help="text events in a streamed reply")
    options = parser.parse_args()
    rounds = {}
    with upstream() as url:
        for kind, stream in itertools.product(CLIENTS, (False, True)):
            with (
                tempfile.TemporaryDirectory() as folder,
                Session.open(Path(folder) / "a.db") as session,
            ):
                # Apart, or a connection that one drops would be made again at the other's cost.
                bare, other = (kind(base_url=url, api_key="any") for _ in range(2))
                rows = asyncio.run(measure(session, bare, session.wrap(other), stream, options))
            rounds[kind.__name__, "streamed" if stream else "plain"] = rows
    loops = [seconds for rows in rounds.values() for seconds, _ in rows]
    print(f"The fixed loop: best {min(loops) * 1e6:.0f} µs, median {median(loops) * 1e6:.0f} µs")
    report("All rounds", rounds, max(loops))
    report("Rounds at full speed", rounds, 1.2 * min(loops))


if __name__ == "__main__":
    main()
