"""What goes wrong at the Hugging Face hub, as an error that names what was asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from continuum.errors import InvalidRequest


@contextmanager
def asking_hub(kind: str, name: str, local_form: str) -> Iterator[None]:
    """`kind` is "model" or "adapter"; `local_form` is what the name could also have been."""
    try:
        yield
    except InvalidRequest:
        raise
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise InvalidRequest(
            f"unknown {kind} {name!r}: it is no {local_form}, and the Hugging Face hub did not "
            f"give it ({type(error).__name__}: {cause})"
        ) from error
