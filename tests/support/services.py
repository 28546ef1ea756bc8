"""A real PostgreSQL and a real S3 server on loopback, started at their first use."""

import atexit
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

import boto3
import psycopg
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

PASSWORD = "s3cr3t/p@ss"
BUCKET = "tensors"
NOBODY = 65534


def _program(name, *more_folders):
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, more_folders)])
    if found := shutil.which(name, path=path):
        return Path(found)
    give_up = pytest.fail if os.environ.get("CONTINUUM_REQUIRE_SERVICES") == "1" else pytest.skip
    return give_up(f"{name} is not installed; see .ci/services")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.02)
    return result


class _Server:
    def __init__(self):
        # Not under pytest's folder, which a server that has stepped down from root cannot enter.
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="continuum-test-")), free_port()
        self.process = None
        atexit.register(shutil.rmtree, self.folder, ignore_errors=True)
        atexit.register(self.stop)

    def _run(self, command, **options):
        with (log := self.folder / "log").open("ab") as file:
            self.process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=self.folder, **options
            )
        eventually(lambda: self.process.poll() is not None or self._is_up())
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)


class Postgres(_Server):
    stop_signal = signal.SIGINT

    def __init__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._bin = _program("initdb", *debian).resolve().parent
        super().__init__()
        (self.folder / "password").write_text(PASSWORD)
        self._user = {}
        if os.geteuid() == 0:  # PostgreSQL does not run as root
            self._user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, NOBODY, NOBODY)
        options = ["-U", "tester", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
        subprocess.run(
            [self._bin / "initdb", "data", *options, "--no-locale", "--no-sync"],
            cwd=self.folder,
            check=True,
            capture_output=True,
            **self._user,
        )
        self.start()

    def start(self):
        place = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._run([self._bin / "postgres", *place, "-F", "-B", "32MB"], **self._user)

    def url(self, port=None, user="tester", password=PASSWORD):
        return f"postgresql://{user}:{quote(password, '')}@127.0.0.1:{port or self.port}/postgres"

    def connect(self, schema="public"):
        return psycopg.connect(self.url(), autocommit=True, options=f"-c search_path={schema}")

    def _is_up(self):
        with suppress(psycopg.OperationalError), self.connect():
            return True
        return False


class Minio(_Server):
    stop_signal = signal.SIGKILL

    def __init__(self):
        program = _program("minio")
        super().__init__()
        self.environment = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "s3cr3t-of-the-bucket",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": ",".join(["127.0.0.1", os.environ.get("no_proxy", "")]),
        }
        with pytest.MonkeyPatch.context() as patch:
            self.configure(patch)
            config = Config(retries={"total_max_attempts": 1}, proxies={})
            self.client = boto3.Session().client("s3", config=config)
        settings = {
            "PATH": os.environ.get("PATH", ""),
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": "tester",
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        address = f"127.0.0.1:{self.port}"
        self._run([program, "server", "--quiet", "--address", address, "data"], env=settings)

    def configure(self, monkeypatch):
        """Leaves boto3 these keys and this endpoint, and no other place to look."""
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)

    def _is_up(self):
        with suppress(BotoCoreError, ClientError):
            return self.client.create_bucket(Bucket=BUCKET)
        return False


postgres, minio = cache(Postgres), cache(Minio)


def _forward(source, target):
    with suppress(OSError):
        if data := source.recv(1 << 16):
            target.sendall(data)
            return True
    return False


class Line:
    """A way to one of the servers, which can be cut, or frozen so that nothing is answered."""

    def __init__(self, server):
        self._server, self._listener = server, socket.create_server(("127.0.0.1", 0))
        self.port, self.state = self._listener.getsockname()[1], "up"
        self.num_connections = 0
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def _carry(self):
        peers = {}
        while (state := self.state) != "closed":
            open_ends = [] if state == "frozen" else list(peers)
            ready = select.select([self._listener, *open_ends], [], [], 0.01)[0]
            if self._listener in ready:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._server.port))
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peers |= {near: far, far: near}
                self.num_connections += 1
            state = self.state
            for end in list(peers):
                is_due = state == "up" and end in ready
                if end in peers and (state == "cut" or (is_due and not _forward(end, peers[end]))):
                    for each in (peers[end], end):
                        del peers[each]
                        each.close()
        for end in (self._listener, *peers):
            end.close()

    def close(self):
        self.state = "closed"
        self._thread.join()
