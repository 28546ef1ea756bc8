"""A session whose semantic tier needs no model: the same words in any order are one question."""

import re
from hashlib import shake_128

import numpy as np

from continuum import Session, Tier
from tests.support.sessions import ECHO, user

QUESTION, REWORDED = "please reset my password", "reset my password please"


def bag_of_words(texts):
    def direction(word):
        return np.frombuffer(shake_128(word.encode()).digest(96), np.uint8) - 127.5

    return [sum(map(direction, re.findall(r"\w+", text.lower()))) for text in texts]


def trusting(stored, asked):
    return True


def toy(session, **settings):
    session.set_embedding_provider(bag_of_words)
    session.semantic_cache().configure(**{"verifier": trusting, **settings})
    return session


def opened(path, echo, semantic=True, **options):
    return toy(Session.open(path, backends=echo.backends, semantic=semantic, **options))


def attached(echo, index):
    """With no memo and no store."""
    session = Session("test", echo.backends)
    session.set_semantic_cache(index)
    return toy(session)


def ask(session, question, **options):
    messages = user(question) if isinstance(question, str) else question
    return session.chat(messages, **{"model": ECHO, **options})


def lookup(reply):
    [found] = [lookup for lookup in reply.step.lookups if lookup.tier is Tier.SEMANTIC]
    return found
