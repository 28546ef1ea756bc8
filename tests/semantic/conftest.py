import pytest

from tests.semantic.support import opened
from tests.support.sessions import Echo


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def session(path, echo):
    with opened(path, echo) as session:
        yield session
