"""Starts a Ray for this process alone, which neither listens nor reaches beyond loopback."""

from __future__ import annotations

import logging
import os
import threading
from concurrent.futures import Future
from unittest.mock import patch

import ray

OBJECT_STORE_BYTES = 100 << 20  # only requests and replies pass through it

_lock = threading.Lock()


def ensure_ray() -> None:
    """The program's own Ray if it has called `ray.init`; else a private one, until it exits."""
    with _lock:
        if not ray.is_initialized():
            started: Future[None] = Future()
            threading.Thread(target=_own, args=[started], name="continuum-ray", daemon=True).start()
            started.result()


def _own(started: Future[None]) -> None:
    """Linux ends Ray's processes with the thread that started them, so this one stays."""
    try:
        _start()
    except BaseException as error:
        started.set_exception(error)
    else:
        started.set_result(None)
        threading.Event().wait()


def _start() -> None:
    """The public options are not enough. If Ray renames what is patched, this fails to start.

    Ray turns even an explicit 127.0.0.1 into the address that routes to 8.8.8.8, unless clusters
    are off. With the dashboard and usage statistics both off, it still starts a dashboard process,
    which asks three clouds' metadata services where it is. So does its search for TPUs.
    """
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, quiet),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )
