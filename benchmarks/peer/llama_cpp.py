"""llama.cpp's own converter, quantiser and server, from a built source tree."""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx2
import torch

from benchmarks.timing import peak_bytes

CONTEXT_TOKENS = 8192


@dataclass
class Server:
    client: httpx2.Client
    process: subprocess.Popen[bytes]
    tokens_computed: int = 0

    def generate(self, prompt: list[int], count: int, slot: int = -1) -> None:
        options = {"n_predict": count, "ignore_eos": True, "temperature": 0, "top_k": 1}
        options["id_slot"] = slot
        response = self.client.post("/completion", json={"prompt": prompt, **options})
        timings = response.raise_for_status().json()["timings"]
        assert timings["predicted_n"] == count
        self.tokens_computed += timings["prompt_n"]

    def keep_slot(self, action: str, slot: int, name: str) -> None:
        """`action` is "save" or "restore"."""
        where = f"/slots/{slot}?action={action}"
        self.client.post(where, json={"filename": name}).raise_for_status()

    def peak_bytes(self) -> int:
        return peak_bytes(self.process.pid)


@dataclass(frozen=True)
class LlamaCpp:
    tree: Path
    model: Path
    scratch: Path
    files: Path
    """Where converted models are kept from run to run."""
    name: str
    flash_attention: tuple[str, ...]
    """The settings to try."""
    weights: str = "F16"
    conversion: tuple[str, ...] = ()

    @property
    def our_model(self) -> str:
        """The very same file; but beside F16, the checkpoint that it was made from."""
        return f"hf:{self.model if self.weights == 'F16' else self.file()}"

    @property
    def label(self) -> str:
        return f"{self.name} {self.weights}"

    def file(self) -> Path:
        file = self.files / f"{self.name}-{self.weights}.gguf"
        if not file.exists():
            unfinished = file.with_suffix(".part")
            if self.weights == "F16":
                command = [sys.executable, self.tree / "convert_hf_to_gguf.py", self.model]
                command += ["--outtype", "f16", "--outfile", unfinished, *self.conversion]
            else:
                command = [self.program("quantize"), replace(self, weights="F16").file()]
                command += [unfinished, self.weights]
            subprocess.run(command, check=True, capture_output=True)
            unfinished.rename(file)
        return file

    def program(self, name: str) -> Path:
        return self.tree / f"build/bin/llama-{name}"

    @contextmanager
    def serve(self, flags: str) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        threads = str(torch.get_num_threads())
        command = [self.program("server"), "-m", self.file(), "--offline"]
        command += ["--slot-save-path", self.scratch]
        command += ["--host", "127.0.0.1", "--port", str(port), "-t", threads, "-tb", threads]
        # By default a slot is chosen by similarity, which loses interleaved conversations.
        command += ["-sps", "0", *flags.split()]
        log = self.scratch / f"{port}.log"
        with (
            log.open("w") as output,
            subprocess.Popen(command, stdout=output, stderr=output) as process,
            httpx2.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False
            ) as client,
        ):
            try:
                while not _is_ready(client):
                    if process.poll() is not None:
                        raise RuntimeError(f"llama-server ended:\n{log.read_text()[-2000:]}")
                    time.sleep(0.1)
                yield Server(client, process)
            finally:
                process.kill()


def flags(flash_attention: str, slots: int, slot_tokens: int = CONTEXT_TOKENS) -> str:
    return f"-fa {flash_attention} -np {slots} -c {slots * slot_tokens}"


def _is_ready(client: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return client.get("/health").is_success
    return False
