from tests.support.serving import isolated, provider, session, waiters  # noqa: F401
