"""A test suite that replays recorded replies, with no API key and no network.

OPENAI_API_KEY=... pytest examples/replay_suite --record    # once; then commit replies.db
pytest examples/replay_suite
"""

from pathlib import Path

import pytest
from openai import OpenAI

from continuum import Session

STORE = Path(__file__).with_name("replies.db")


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="ask the provider for what is missing")


@pytest.fixture
def client(request):
    """Each test has its own namespace and numbers its own samples, so any order replays."""
    records = request.config.getoption("--record")
    if not records and not STORE.exists():
        pytest.fail("there is no recording yet: run once with --record", pytrace=False)
    mode = {"sampled": "replay"} if records else {"cache": "only", "readonly": True}
    with Session.open(STORE, namespace=request.node.name, **mode) as session:
        yield session.wrap(OpenAI() if records else OpenAI(api_key="not needed"))
