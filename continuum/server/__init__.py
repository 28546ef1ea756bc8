"""A server of a session's models, and a caching proxy. It needs the `server` extra."""

from continuum.server.app import create_app
from continuum.server.running import listen, make_server
from continuum.server.settings import Settings
from continuum.server.sidecar import sidecar

__all__ = ["Settings", "create_app", "listen", "make_server", "sidecar"]
