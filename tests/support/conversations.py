"""Long conversations of made-up words."""

import random

from tests.support.sessions import ECHO, Echo, user

_WORDS = random.Random(0)
WORDS = ["".join(_WORDS.choices("etaoinshrdlucmfw", k=_WORDS.randint(2, 9))) for _ in range(3000)]


def words(seed, size_bytes):
    return " ".join(random.Random(seed).choices(WORDS, k=size_bytes // 4))[:size_bytes]


def talker(size_bytes=1000):
    return Echo(lambda request: words(request.messages[-1]["content"], size_bytes))


def converse(session, num_turns, size_bytes=1000, shape=list, topic="", **options):
    """The replies, and the bytes of the conversation's text. `shape` makes a request's messages."""
    history, replies = [], []
    for turn in range(num_turns):
        history += user(words(f"{topic}{turn}", size_bytes))
        replies.append(session.chat(shape(history), **{"model": ECHO, **options}))
        history.append(replies[-1].message)
    return replies, sum(len(message["content"]) for message in history)
