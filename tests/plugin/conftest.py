import pytest

# pytester forgets the modules that a run imports, so these are imported before any.
import continuum.integrations.pytest.plugin
import continuum.wrap.transports  # noqa: F401
from tests.support.providers import KEY
from tests.support.serving import isolated, provider  # noqa: F401
from tests.support.sessions import ROOT

HELPERS = """
import openai

def ask(*texts, client=None, **options):
    messages = [{"role": "user", "content": text} for text in texts]
    completion = (client or openai.OpenAI(max_retries=0)).chat.completions.create(
        **{"model": "m", "messages": messages, **options}
    )
    return completion.choices[0].message.content
"""


class Suite:
    """A user's tests, with the SDKs pointed at the scripted provider."""

    def __init__(self, pytester, monkeypatch):
        self.pytester, self.path, self._monkeypatch = pytester, pytester.path, monkeypatch

    def write(self, source, name="test_agent"):
        self.pytester.makepyfile(**{name: source})

    def run(self, mode, *arguments, apart=False):
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            self._monkeypatch.setenv(name, "dummy" if mode == "replay" else KEY)
        run = self.pytester.runpytest_subprocess if apart else self.pytester.runpytest_inprocess
        flag = [f"--continuum={mode}"] if mode else []
        return run("-p", "continuum.integrations.pytest", *flag, *arguments)

    def files(self):
        return {path.name: path for path in self.path.rglob("*.yaml")}

    def state(self):
        return {n: (path.read_bytes(), path.stat().st_ino) for n, path in self.files().items()}


@pytest.fixture
def suite(isolated, provider, pytester, monkeypatch):  # noqa: F811
    variables = {"OPENAI_BASE_URL": provider.url, "ANTHROPIC_BASE_URL": provider.root}
    variables |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    pytester.makepyfile(helpers=HELPERS)
    return Suite(pytester, monkeypatch)
