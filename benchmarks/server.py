"""Many clients on `continuum serve`: errors, mixed-up replies, latency and the server's memory.

python -m benchmarks.server [--clients 64] [--seconds 60] [--model backend:name]

Each client has its own key and code word. Half of its requests stream, and half repeat one that
it has made. With no model the server is a proxy to a provider that echoes, so each reply must be
its own question. With one, each must equal the model's reply with nothing reused, which is asked
for afterwards. It exits with 1 if anything failed or was mixed up. Memory is read on Linux only.
"""

import argparse
import asyncio
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from statistics import median, quantiles

import httpx2
import orjson

from benchmarks.upstream import process, upstream


class Load:
    def __init__(self, url, is_proxy):
        self.url, self.is_proxy = url, is_proxy
        self.replies = defaultdict(set)
        self.milliseconds = defaultdict(list)
        self.errors = Counter()
        self.resident_bytes = []

    def connect(self, number):
        headers = {"authorization": f"Bearer key-{number}"}
        return httpx2.AsyncClient(base_url=self.url, headers=headers, timeout=600)

    async def ask(self, http, question, stream, **headers):
        word = question.split()[0]
        system = f"Your code word is {word}. " + "Be brief. " * (200 if self.is_proxy else 4)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        body = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 8}
        response = await http.post(
            "chat/completions", json=body | {"stream": stream}, headers=headers
        )
        response.raise_for_status()
        if stream:
            *events, last = (line[6:] for line in response.text.split("\n\n") if line)
            if last != "[DONE]":
                raise ValueError(f"a stream ended in {last}")
            pieces = [orjson.loads(event)["choices"][0]["delta"] for event in events]
        else:
            pieces = [response.json()["choices"][0]["message"]]
        return "".join(p.get("content") or "" for p in pieces), response.headers["x-continuum-tier"]

    async def client(self, number, end):
        choices, asked = random.Random(number), []
        async with self.connect(number) as http:
            while (began := time.monotonic()) < end:
                if not asked or choices.random() < 0.5:
                    asked.append(f"W{number}\nRepeat this number: {number * 10**4 + len(asked)}")
                    question = asked[-1]
                else:
                    question = choices.choice(asked)
                try:
                    text, tier = await self.ask(http, question, choices.random() < 0.5)
                except (httpx2.HTTPError, ValueError, LookupError) as error:
                    self.errors[repr(error)[:200]] += 1
                else:
                    self.replies[question].add(text)
                    self.milliseconds[tier].append((time.monotonic() - began) * 1000)

    async def watch_memory(self, end, seconds):
        async with self.connect(0) as http:
            while time.monotonic() < end:
                text = (await http.get(self.url.removesuffix("/v1") + "/metrics")).text
                found = re.findall(r"^process_resident_memory_bytes (\S+)", text, re.MULTILINE)
                self.resident_bytes += map(float, found)
                await asyncio.sleep(seconds / 60)

    async def count_mixed_up(self):
        if self.is_proxy:
            return sum(texts != {question} for question, texts in self.replies.items())
        slots = asyncio.Semaphore(8)

        async def differs(http, question):
            async with slots:
                text, _ = await self.ask(http, question, False, **{"cache-control": "no-store"})
            return self.replies[question] != {text}

        async with self.connect(0) as http:
            return sum(await asyncio.gather(*(differs(http, one) for one in self.replies)))

    async def run(self, num_clients, seconds):
        async with self.connect(0) as http:
            await self.ask(http, "Load the model.", False)
        began = time.monotonic()
        clients = (self.client(number, began + seconds) for number in range(num_clients))
        await asyncio.gather(*clients, self.watch_memory(began + seconds, seconds))
        return time.monotonic() - began, await self.count_mixed_up()


def report(load, num_clients, seconds, num_mixed_up):
    total = sum(map(len, load.milliseconds.values()))
    print(
        f"{num_clients} clients, {seconds:.0f} s: {total} replies, {total / seconds:.1f} a second"
    )
    print(f"errors: {load.errors.total()}", *load.errors)
    distinct = len(set().union(*load.replies.values()))
    print(
        f"mixed up: {num_mixed_up} of {len(load.replies)} questions ({distinct} distinct replies)"
    )
    for tier, times in sorted(load.milliseconds.items()):
        tail = quantiles(times, n=100, method="inclusive")[-1] if times[1:] else times[0]
        print(f"{tier}: {len(times)} replies, median {median(times):.0f} ms, p99 {tail:.0f} ms")
    if (size := len(load.resident_bytes) // 6) > 0:
        sixths = [median(load.resident_bytes[n * size : (n + 1) * size]) / 1e6 for n in range(6)]
        print("resident MB, by sixths of the run:", *(f"{sixth:.0f}" for sixth in sixths))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--model", help="such as hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", default="128MB", help="small, so that the run fills it")
    options = parser.parse_args()
    keys = ",".join(f"key-{number}" for number in range(options.clients))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        what = (
            [f"m={options.model}"]
            if options.model
            else ["--upstream", stack.enter_context(upstream())]
        )
        command = ["-c", "from continuum.cli import main; main()", "serve", *what, "--port", "0"]
        command += ["--store", f"{folder}/a.db", "--memory", options.memory, "--disk", "1GB"]
        environment = os.environ | {"CONTINUUM_API_KEYS": keys, "CONTINUUM_UPSTREAM_KEY": "any"}
        server = stack.enter_context(process(*command, env=environment, stderr=subprocess.PIPE))
        for line in server.stderr:
            if line.startswith("Serving on"):
                break
            print(line, end="", file=sys.stderr)
        else:
            sys.exit("the server did not start")
        load = Load(line.split()[-1], is_proxy=not options.model)
        seconds, num_mixed_up = asyncio.run(load.run(options.clients, options.seconds))
        server.terminate()
        print(server.stderr.read(), end="", file=sys.stderr)
    report(load, options.clients, seconds, num_mixed_up)
    sys.exit(bool(load.errors or num_mixed_up))


if __name__ == "__main__":
    main()
