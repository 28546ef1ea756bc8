"""A wrapped call records the line of the user's code that made it."""

import asyncio
import runpy
import sys

import pytest
from langchain_openai import ChatOpenAI

from continuum.sites import call_site
from tests.support.providers import KEY
from tests.support.serving import serving
from tests.support.sessions import user


@pytest.fixture(autouse=True)
def in_the_repository(request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)


def above():
    frame = sys._getframe(1)
    return f"tests/metrics/test_call_sites.py:{frame.f_lineno - 1} in {frame.f_code.co_name}"


def sites(session):
    return [step.call_site for step in session.metrics().steps]


@pytest.fixture
def model(session, provider):
    clients = {"http_client": session.http_client()}
    clients["http_async_client"] = session.async_http_client()
    return ChatOpenAI(model="m", base_url=provider.url, api_key=KEY, temperature=0, **clients)


def test_sdks_and_frameworks_are_skipped(session, model):
    model.invoke("a")
    expected = [above()]
    list(model.stream("a"))
    expected.append(above())
    assert sites(session) == expected
    assert f"called at {expected[0]}" in session.metrics().steps[0].explain()


def test_a_task_that_runs_only_libraries_has_the_line_that_waits_for_it(session, model):
    expected, create = [], model.root_async_client.chat.completions.create

    def ask():
        return create(model="m", messages=user("hi"), temperature=0)

    async def inner():
        await model.ainvoke("a")
        expected.append(above())

    async def main():
        await ask()
        expected.append(above())
        await asyncio.gather(inner())
        await asyncio.gather(ask(), ask())
        expected.extend([above()] * 2)
        await asyncio.wait_for(ask(), 60)
        expected.append(above())
        await asyncio.wait([asyncio.create_task(ask())])
        expected.append(above())

    with asyncio.Runner() as runner:
        runner.run(main())
        runner.run(ask())
        expected.append(above())
    assert sites(session) == expected


def test_a_proxied_call_has_none(session, provider):
    with serving(session, upstream=provider.url) as url:
        ChatOpenAI(model="m", base_url=url, api_key=KEY).invoke("a", temperature=0)
    assert sites(session) == [""]


@pytest.mark.parametrize(
    ("folder", "shown"),
    [("work/src", "src/a.py"), ("lib", "~/lib/a.py"), ("\udcff", "~/\ufffd/a.py")],
)
def test_no_path_names_the_home_folder(tmp_path, monkeypatch, folder, shown):
    for made in ("work", folder):
        (tmp_path / made).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "work")
    (file := tmp_path / folder / "a.py").write_text("site = find()")
    assert runpy.run_path(str(file), {"find": call_site})["site"] == f"{shown}:1 in <module>"
