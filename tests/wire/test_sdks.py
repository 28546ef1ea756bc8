"""Every API through its real SDK, wrapped and behind the proxy."""

from contextlib import ExitStack, suppress

import pytest

from tests.support import clients
from tests.support.providers import KEY, RICH, Provider, Turn, stored_bytes
from tests.support.scripted_bedrock import is_signed
from tests.support.serving import serving

WAYS = [(case, "proxied") for case in clients.CASES]
WAYS += [(case, "wrapped") for case in clients.CASES if case.can_wrap]


@pytest.fixture(params=WAYS, ids=lambda way: f"{way[0].__name__} {way[1]}")
def way(request, session):
    """A client with the cache, the provider, and the client's kind."""
    kind, how = request.param
    with Provider(kind.handler) as provider, ExitStack() as stack:
        if how == "wrapped":
            yield kind(provider.root, session=session), provider, kind
        else:
            upstreams = {kind.upstream: provider.root + kind.base}
            url = stack.enter_context(serving(session, upstreams=upstreams))
            yield kind(url.removesuffix("/v1")), provider, kind


def test_what_is_stored_is_what_the_sdk_alone_gives(way, session, tmp_path):
    client, provider, kind = way
    provider.rule = lambda seen: Turn(**RICH)
    for seed, first in enumerate((False, True), 1):
        forms = (first, not first) if kind.shares_forms else (first,)
        provider.seen.clear()
        miss, *hits = [client.ask(form, temperature=0.5, seed=seed) for form in (first, *forms)]
        (seen,) = provider.seen
        assert kind.upstream != "bedrock" or is_signed(seen)
        assert kind.upstream == "bedrock" or KEY in str(seen.headers) + seen.path
        for form, got in zip((first, *forms), (miss, *hits), strict=True):
            provider.seen.clear()  # so that it gives the same ids
            assert got == kind(provider.root).ask(form, temperature=0.5, seed=seed)
    assert session.metrics().total_tokens_saved == 50 * (4 if kind.shares_forms else 2)

    provider.rule = lambda seen: Turn()
    assert client.ask(False) != client.ask(False)
    assert client.ask(False, temperature=1) != client.ask(False, temperature=1)
    assert client.ask(False, temperature=0) == client.ask(False, temperature=0)

    provider.script = [Turn(status=400), *(Turn(breaks=b) for b in ("reset", "end", "error"))]
    num_stored = session.memo_table().size()
    for streams in (False, True, True, True):
        with suppress(Exception):  # each SDK has its own, and some take a cut stream for a whole
            client.ask(streams, seed=9)
    assert (provider.script, session.memo_table().size()) == ([], num_stored)

    session.close()
    assert KEY.encode() not in stored_bytes(tmp_path)
