"""Alembic migrations of the store. A revision's id is the format version that it leads to."""

import threading

ONE_AT_A_TIME = threading.Lock()
"""Alembic keeps the running migration in module globals."""
