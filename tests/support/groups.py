"""A real `torchrun` job on loopback, whose rank 0 runs what a test sends it.

As a script, it is each rank. Rank 0 reads lines of JSON from the test's socket.
"""

import json
import os
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from types import SimpleNamespace

import psutil

from continuum import Reply, Session
from continuum.backends import ParallelBackend
from tests.support.sessions import ROOT, registry


def torchrun(ranks, *arguments, **options):
    command = [
        "sh",
        "examples/torchrun-loopback",
        f"--nproc-per-node={ranks}",
        *map(str, arguments),
    ]
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **options)


def end(process):
    """The process, and all that it started."""
    with suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Job:
    """`layouts` are the arguments of a `ParallelBackend` each, by name, on the same ranks."""

    def __init__(self, ranks, layouts):
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.process = torchrun(ranks, "-m", __name__, port, json.dumps(layouts))
        self._lines = None

    def __call__(self, layout, action, *arguments, **options):
        if self._lines is None:
            self._listener.settimeout(300)
            with self._listener, self._listener.accept()[0] as connection:
                connection.settimeout(300)
                self._lines = connection.makefile("rw")
        print(json.dumps([layout, action, arguments, options]), file=self._lines, flush=True)
        result, error = json.loads(self._lines.readline())
        if error:
            raise RuntimeError(error)
        return result

    def generate(self, layout, *prompts, **options):
        """The replies to prompts that run at once. Each has the group's `stats` for them all."""
        replies, stats = self(layout, "generate", *prompts, **options)
        return [
            SimpleNamespace(
                **{name: getattr(Reply.from_json(reply), name) for name in _COMPARED},
                step=SimpleNamespace(**step),
                stats=SimpleNamespace(**stats),
            )
            for reply, step in replies
        ]

    def processes(self):
        return [agent := psutil.Process(self.process.pid), *agent.children(recursive=True)]


_COMPARED = ("tokens", "logprobs", "text")


class Leader:
    def __init__(self, backend):
        self.backend, self.backends = backend, registry(hf=backend)
        self.session = Session("test", self.backends)

    def generate(self, *prompts, store=None, snapshot=None, **options):
        session = self.session
        if store:
            session = Session.open(store, backends=self.backends, cache="state")
        elif snapshot:
            session = Session("loaded", self.backends)
            session.load_cache_metadata(snapshot)
        before = asdict(self.backend.stats)
        view = session.using(namespace=options.pop("namespace", ""))

        def call(prompt):
            return (view.chat if isinstance(prompt[0], dict) else view.generate)(prompt, **options)

        with ThreadPoolExecutor(len(prompts)) as threads:
            replies = list(threads.map(call, prompts))
        session.cache().audit()
        if session is not self.session:
            session.close()
        stats = {name: now - before[name] for name, now in asdict(self.backend.stats).items()}
        return [(reply.to_json().decode(), reply.step.to_dict()) for reply in replies], stats

    def serve(self, models, address):
        self.backend.serve_prefill(models, address)


def _rank(port, layouts):
    backends = {name: ParallelBackend(**settings) for name, settings in layouts.items()}
    if os.environ["RANK"] != "0":
        with ThreadPoolExecutor(len(backends)) as threads:
            for backend in backends.values():
                threads.submit(backend.follow)
        return
    leaders = {name: Leader(backend) for name, backend in backends.items()}
    with socket.create_connection(("127.0.0.1", port)).makefile("rw") as lines:
        for layout, action, arguments, options in map(json.loads, lines):
            try:
                answer = [getattr(leaders[layout], action)(*arguments, **options), None]
            except Exception:
                answer = [None, traceback.format_exc()]
            print(json.dumps(answer), file=lines, flush=True)


if __name__ == "__main__":
    _rank(int(sys.argv[1]), json.loads(sys.argv[2]))
