"""What `session.wrap` adds to a miss, and what a hit takes.

python -m benchmarks.wrap [--seconds 5] [--turns 1] [--prompt-bytes 2000] [--pieces 2]

The real SDKs ask a provider on loopback that answers at once. Bare and wrapped calls take turns,
and each figure is a median. What is added to a miss includes its commit; a sampled call is not
stored.
"""

import argparse
import asyncio
import inspect
import itertools
import tempfile
import time
from pathlib import Path
from statistics import median

import anthropic
import openai

from benchmarks.upstream import upstream
from continuum import Session

CLIENTS = (openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic)
COLUMNS = ("bare", "added to a miss", "added if sampled", "a hit")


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


def conversations(options):
    filler = ("Be brief. " * options.prompt_bytes)[: options.prompt_bytes]
    roles = itertools.islice(itertools.cycle(("user", "assistant")), options.turns)
    history = [{"role": role, "content": filler} for role in roles]
    for number in itertools.count():
        yield [*history, {"role": "user", "content": f"Question {number}\n" * options.pieces}]


async def measure(session, bare, wrapped, stream, options):
    rows, end, asked = [], time.monotonic() + options.seconds, conversations(options)
    while time.monotonic() < end or len(rows) < 20:
        messages = next(asked)
        plain, miss, hit = [await timed(c, messages, stream) for c in (bare, wrapped, wrapped)]
        sampled = await timed(wrapped, messages, stream, temperature=1)
        rows.append((plain, miss - plain, sampled - plain, hit))
    for client in (bare, wrapped):
        if inspect.isawaitable(closing := client.close()):
            await closing
    assert len(rows) == session.metrics().reasons["memo", "hit"]
    return [median(column) for column in zip(*rows, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    parser.add_argument("--turns", type=int, default=1, help="messages before the question")
    parser.add_argument("--prompt-bytes", type=int, default=2000, help="in each of them")
    parser.add_argument("--pieces", type=int, default=2, help="text events in a streamed reply")
    options = parser.parse_args()
    print(f"In ms\n\n| client | call | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    with upstream() as url:
        for kind, stream in itertools.product(CLIENTS, (False, True)):
            with (
                tempfile.TemporaryDirectory() as folder,
                Session.open(Path(folder) / "a.db") as session,
            ):
                # Apart, or a connection that one drops would be made again at the other's cost.
                bare, other = (kind(base_url=url, api_key="any") for _ in range(2))
                row = asyncio.run(measure(session, bare, session.wrap(other), stream, options))
            cells = " | ".join(f"{figure:.2f}" for figure in row)
            print(f"| `{kind.__name__}` | {'streamed' if stream else 'plain'} | {cells} |")


if __name__ == "__main__":
    main()
