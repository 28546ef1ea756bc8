"""llama.cpp's own converter and server, from a built source tree."""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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

    def generate(self, prompt: list[int], count: int) -> None:
        options = {"n_predict": count, "ignore_eos": True, "temperature": 0, "top_k": 1}
        response = self.client.post("/completion", json={"prompt": prompt, **options})
        timings = response.raise_for_status().json()["timings"]
        assert timings["predicted_n"] == count
        self.tokens_computed += timings["prompt_n"]

    def peak_bytes(self) -> int:
        return peak_bytes(self.process.pid)


@dataclass(frozen=True)
class LlamaCpp:
    tree: Path
    model: Path
    scratch: Path
    conversion: tuple[str, ...] = ()

    def convert(self, weights: str) -> Path:
        """Raises `CalledProcessError` if the converter does not take the model."""
        file = self.scratch / f"{self.model.name}-{weights}.gguf"
        if not file.exists():
            command = [sys.executable, self.tree / "convert_hf_to_gguf.py", self.model]
            command += ["--outtype", weights.lower(), "--outfile", file, *self.conversion]
            subprocess.run(command, check=True, capture_output=True)
        return file

    @contextmanager
    def serve(self, weights: str, flags: str) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        threads = str(torch.get_num_threads())
        command = [self.tree / "build/bin/llama-server", "-m", self.convert(weights), "--offline"]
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
