"""Stands in for a tokenizer: cuts a text into pieces of about a token each."""

import re

MEDIA_TOKENS = 1000
"""For an image, a sound or a file, whatever its size."""

PIECE = re.compile(
    r"[ _.(/'-]?(?:[A-Z]?[a-z]{1,11}|[A-Z]{1,4}(?![a-z]))|\d{1,3}"
    r"| ?[!-/:-@\[-`{-~]{1,3}\n{0,2}|\s{1,16}(?!\S)"
    r"| ?[\u0080-\u1fff]{1,4}| ?[\u3040-\u30ff]{1,2}|[\s\S]"
)
