from tests.support.serving import isolated, provider, session  # noqa: F401
