import warnings

import httpx
import httpx2
import pytest

from continuum import CacheMiss, ContinuumWarning, Session
from tests.support.sdks import Api
from tests.support.sessions import ECHO, Echo, user


@pytest.fixture
def api(provider):
    return Api("chat", provider)


def test_ignored_fields_are_sent_and_change_no_other_key(api, provider, tmp_path):
    with Session.open(tmp_path / "a.db") as session:
        client = session.wrap(api.client())
        assert [api.text(api.ask(client, **more)) for more in ({}, {"user": "a"})] == [
            *("reply 1", "reply 2")
        ]
    with Session.open(tmp_path / "a.db", ignore=["user", "header:x-run-*", "tag"]) as session:
        client = session.wrap(api.client())
        labels = {"user": "b", "extra_headers": {"X-Run-Name": "b"}, "extra_query": {"tag": "b"}}
        assert api.text(api.ask(client, **labels)) == "reply 1"
        assert api.text(api.ask(client, body={"x-run-name": 1}, **labels)) == "reply 3"
    assert provider.seen[-1].body["user"] == provider.seen[-1].headers["x-run-name"] == "b"


def test_a_backend_gets_an_ignored_field_too():
    echo = Echo()
    with Session.open(":memory:", backends=echo.backends, ignore="user") as session:
        assert [session.chat(user("hi"), model=ECHO, user=u).text for u in "ab"] == ["hi #1"] * 2
    assert [request.options["user"] for request in echo.calls] == ["a"]


@pytest.mark.parametrize(("sampled", "numbers"), [("same", "11111"), ("replay", "12123")])
def test_same_shares_a_sample_and_rewind_starts_the_draws_again(api, sampled, numbers):
    with Session.open(":memory:", sampled=sampled) as session:
        client = session.wrap(api.client())
        replies = [api.ask(client, temperature=None) for _ in range(2)]
        session.rewind()
        replies += [api.ask(client, temperature=None) for _ in range(3)]
    assert "".join(api.text(reply)[-1] for reply in replies) == numbers


@pytest.mark.parametrize(
    ("temperatures", "before_closing", "in_all"),
    [([None], 0, 1), ([None] * 5, 1, 1), ([None, 0, None, None], 0, 0), ([], 0, 0)],
)
def test_a_session_that_stores_nothing_for_sampling_says_so_once(
    api, temperatures, before_closing, in_all
):
    def count():
        return sum(w.category is ContinuumWarning and "'replay'" in str(w.message) for w in caught)

    with warnings.catch_warnings(record=True, action="always") as caught:
        with Session.open(":memory:") as session:
            client = session.wrap(api.client())
            for temperature in temperatures:
                api.ask(client, temperature=temperature)
            assert count() == before_closing
        assert count() == in_all


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_a_plain_client_is_wrapped_and_no_route_of_it_spends_in_a_replay(
    session, provider, library
):
    asked = {"model": "m", "messages": user("hi"), "temperature": 0}
    with session.wrap(library.Client(base_url=provider.url)) as client:
        first = client.post("/chat/completions", json=asked)
        with session.step(cache="only"):
            again = client.post("/chat/completions", json=asked)
            with pytest.raises(CacheMiss, match="/v1/images/generations cannot be replayed"):
                client.post("/images/generations", json={})
    assert isinstance(again, library.Response) and again.json() == first.json()
    assert len(provider.seen) == 1


def test_an_sdk_that_retries_any_error_of_httpx_gets_its_cache_miss_with_the_status(
    session, provider
):
    client = session.using(cache="only").wrap(httpx.Client(headers={"x-stainless-lang": "python"}))
    response = client.post(f"{provider.url}/chat/completions", json={"messages": user("hi")})
    with pytest.raises(CacheMiss, match="no stored reply"):
        response.raise_for_status()
    assert not provider.seen
