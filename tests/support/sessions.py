"""Sessions, prompts and processes for tests."""

import random
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

from continuum import BackendRegistry, KVCacheIndex, Session
from continuum.backends import FunctionBackend, LocalBackend

ROOT = Path(__file__).parents[2]
ECHO = "fn:echo"
# Every logit of a small model, at every generated position, so that equal replies are equal bits.
EXACT = {"max_tokens": 6, "ignore_eos": True, "logprobs": 261}


def user(text):
    return [{"role": "user", "content": text}]


def tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(256) for _ in range(count)]


def registry(**backends):
    result = BackendRegistry()
    for name, backend in backends.items():
        result.register(name, backend)
    return result


class Echo:
    """A backend whose calls are counted, and whose replies can be told apart."""

    def __init__(self, reply=None, version="1"):
        self.calls, self._reply = [], reply
        self.backends = registry(fn=FunctionBackend(self, version))

    def __call__(self, request):
        self.calls.append(request)
        if self._reply:
            return self._reply(request)
        return f"{request.messages[-1]['content']} #{len(self.calls)}"


def local_session(memory="2GB", max_entries=8192, **settings):
    index = KVCacheIndex(max_entries, memory)
    return Session("test", registry(hf=LocalBackend(**settings)), external_cache=index)


@cache
def _cold_session():
    return Session("cold", registry(hf=LocalBackend(draft=None))).using(cache="off")


def cold(prompt, model, **options):
    """The reply with nothing reused and nothing drafted."""
    is_chat = isinstance(prompt[0], dict)
    call = _cold_session().chat if is_chat else _cold_session().generate
    reply = call(prompt, model=model, **options)
    assert reply.step.tokens_saved == 0
    return reply


def same_bits(a, b):
    assert a.logprobs
    return (a.tokens, a.logprobs, a.text) == (b.tokens, b.logprobs, b.text)


def python(code, *arguments, **options):
    """Runs code in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
