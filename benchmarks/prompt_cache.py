"""What `prompt_cache=True` does to the input cost of a first run.

python -m benchmarks.prompt_cache [LOG.jsonl ...] [--least-tokens 1024] [--in-flight 1]

Each log of chat-completions requests is turned into Messages requests, which a wrapped Anthropic
client sends to a server that bills by Anthropic's rules. Costs are in tokens at the plain price.
"""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic

from benchmarks.billing import BillingServer, cost
from continuum import Request, Session
from continuum.backends.anthropic.translate import translate

MODEL = "claude-sonnet-4-5"


def input_cost(log, prompt_cache, least_tokens=1024, in_flight=1):
    """No reply is stored, so all that is saved is saved at the provider."""
    with (
        BillingServer(least_tokens, prefill_seconds=0.2 * (in_flight > 1)) as server,
        Session("first run") as session,
        ThreadPoolExecutor(in_flight) as pool,
    ):
        bare = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        client = session.using(prompt_cache=prompt_cache).wrap(bare)

        def send(entry):
            options = {"tools": entry["tools"]} if entry.get("tools") else {}
            body = translate(Request(MODEL, entry["messages"], options))
            client.post("/v1/messages", body=body, cast_to=object)

        list(pool.map(send, log))
    assert len(server.usages) == len(log) and not server.refusals
    return sum(map(cost, server.usages))


def unrelated(count=24, seed=0):
    """Requests of up to 50,000 tokens that share nothing. Some have a tool, or a history."""
    generator = random.Random(seed)

    def text(lines):
        return "".join(f"{generator.randbytes(20).hex()}\n" for _ in range(lines))

    for number in range(count):
        roles = ("system", "user", "assistant", "user")[: 2 + 2 * (number % 3 == 1)]
        lines = (5, 100, 400, 1200)[number % 4]
        tool = {"type": "function", "function": {"name": f"f{number}", "description": text(lines)}}
        messages = [{"role": role, "content": text(lines)} for role in roles]
        yield {"messages": messages, "tools": [tool] * (number % 3 == 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--least-tokens", type=int, default=1024)
    parser.add_argument("--in-flight", type=int, default=1)
    given = parser.parse_args()
    logs = {path.stem: [*map(json.loads, path.read_bytes().splitlines())] for path in given.logs}
    print("| log | requests | without | with | change |\n|---|---|---|---|---|")
    for name, log in (logs | {"unrelated": [*unrelated()]}).items():
        off, on = (input_cost(log, on, given.least_tokens, given.in_flight) for on in (False, True))
        print(f"| {name} | {len(log)} | {off:,.0f} | {on:,.0f} | {on / off - 1:+.1%} |")


if __name__ == "__main__":
    main()
