"""What `session.wrap` adds to a miss, and what a hit takes.

python -m benchmarks.wrap [--seconds 10] [--prompt-bytes 2000]

The real SDK asks a provider on loopback that answers at once. Bare and wrapped calls take turns,
and each figure is a median of their differences. The commit is the time inside `MemoTable.put`,
and for an async client also the hand-off to the thread that runs it.
"""

import argparse
import asyncio
import inspect
import itertools
import tempfile
import time
from pathlib import Path
from statistics import median

import openai

from benchmarks.upstream import upstream
from continuum import Session
from continuum.pipeline.streams import in_thread
from continuum.wrap import async_transport

_numbers = itertools.count()


async def timed(client, messages, stream):
    began = time.perf_counter()
    result = client.chat.completions.create(
        model="echo", messages=messages, temperature=0, stream=stream
    )
    if inspect.isawaitable(result):
        result = await result
        chunks = [chunk async for chunk in result] if stream else ()
    else:
        chunks = list(result) if stream else ()
    seconds = time.perf_counter() - began
    pieces = [chunk.choices[0].delta for chunk in chunks] or [result.choices[0].message]
    assert "".join(piece.content or "" for piece in pieces) == messages[-1]["content"]
    return seconds * 1000


async def measure(session, bare, stream, seconds, prompt_bytes):
    commits, memo = [], session.memo_table()

    def put(entry, put=memo.put):
        began = time.perf_counter()
        put(entry)
        commits.append((time.perf_counter() - began) * 1000)

    async def hand_off(work, cancellation):
        def timed_work():
            began = time.perf_counter()
            return work(), time.perf_counter() - began

        began, num_commits = time.perf_counter(), len(commits)
        result, working = await in_thread(timed_work, cancellation)
        if len(commits) > num_commits:
            commits[-1] += (time.perf_counter() - began - working) * 1000
        return result

    async_transport.in_thread = hand_off
    memo.put, wrapped, rows = put, session.wrap(bare), []
    system = {"role": "system", "content": ("Be brief. " * prompt_bytes)[:prompt_bytes]}
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(rows) < 20:
        messages = [system, {"role": "user", "content": f"Question\n{next(_numbers)}\n"}]
        plain, miss, hit = [await timed(one, messages, stream) for one in (bare, wrapped, wrapped)]
        rows.append((plain, miss - plain - commits[-1], commits[-1], hit))
    if inspect.isawaitable(closing := bare.close()):
        await closing
    assert len(commits) == len(rows) == session.metrics().reasons["memo", "hit"]
    return [median(column) for column in zip(*rows, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=10, help="for each row")
    parser.add_argument("--prompt-bytes", type=int, default=2000)
    options = parser.parse_args()
    print("| client | call | bare, ms | added to a miss, ms | commit, ms | a hit, ms |")
    print("|---|---|---|---|---|---|")
    with upstream() as url:
        for kind, stream in itertools.product((openai.OpenAI, openai.AsyncOpenAI), (False, True)):
            with (
                tempfile.TemporaryDirectory() as folder,
                Session.open(Path(folder) / "a.db") as session,
            ):
                bare = kind(base_url=url, api_key="any")
                figures = asyncio.run(
                    measure(session, bare, stream, options.seconds, options.prompt_bytes)
                )
            cells = " | ".join(f"{figure:.2f}" for figure in figures)
            print(f"| {kind.__name__} | {'streamed' if stream else 'plain'} | {cells} |")


if __name__ == "__main__":
    main()
