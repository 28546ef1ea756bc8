import pytest

from tests.support.commands import as_json, continuum
from tests.support.log_formats import lines


@pytest.fixture
def write(tmp_path):
    """Takes text, bytes or entries."""

    def write(log):
        log = log if isinstance(log, str | bytes) else lines(log)
        (path := tmp_path / "log").write_bytes(log.encode() if isinstance(log, str) else log)
        return path

    return write


@pytest.fixture
def analyze(write):
    return lambda log, *options: as_json("analyze", write(log), *options)


@pytest.fixture
def refusal(write):
    return lambda log, *options: continuum("analyze", write(log), *options, code=2).stderr
