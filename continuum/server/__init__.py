"""An OpenAI-compatible server over a session. It needs the `server` extra."""

from continuum.server.app import create_app
from continuum.server.running import listen, make_server
from continuum.server.settings import Settings

__all__ = ["Settings", "create_app", "listen", "make_server"]
