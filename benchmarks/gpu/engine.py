"""A seeded model through `Session`, beside `transformers` on the same GPU and weights."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.clock import Clock
from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import Scale
from continuum import BackendError, BackendRegistry, KVCacheIndex, Reply, Session
from continuum.backends import LocalBackend

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], object]


class EngineBench:
    def __init__(
        self, clock: Clock, scale: Scale, report: Report, config: dict[str, Any], folder: Path
    ) -> None:
        self._clock, self._scale, self._report = clock, scale, report
        self._config, self._folder, self._generator = config, folder, random.Random(0)
        self._backends = BackendRegistry()
        self._backend = LocalBackend(scale.device, "triton", draft=None)
        self._backends.register("hf", self._backend)
        self._defaults = {"model": f"hf:{folder / 'model'}", "ignore_eos": True}
        self._exact = {"max_tokens": min(8, scale.new_tokens + 1), "logprobs": 64}
        self._session = self._new_session(scale.memory)

    def run(self) -> None:
        step = self._report.step
        if step("Seeding, saving and loading", self._load):
            step("Warm against cold, bit for bit", self._exactness)
            step("Decode, in tokens a second", self._decode)
            step("Prefill, in tokens a second", self._prefill)
            step("Log-probabilities against transformers in fp32", self._accuracy)
            step("Through a store", self._restart)
            if self._scale.is_real:
                step("A budget beyond the GPU", self._out_of_memory)
            step("Where the GPU's time goes", self._profile)  # last: it slows later launches

    def _new_session(self, memory: str) -> Session:
        index = KVCacheIndex(memory=memory)
        return Session("gpu", self._backends, external_cache=index).using(**self._defaults)

    def _tokens(self, count: int) -> list[int]:
        return [self._generator.randrange(self._config["vocab_size"]) for _ in range(count)]

    def _load(self) -> None:
        gpu = self._clock.gpu
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        with gpu.device, torch.no_grad():
            config = transformers.AutoConfig.for_model(**self._config)
            self._peer = transformers.AutoModelForCausalLM.from_config(config, dtype=gpu.dtype)
            for name, weight in self._peer.eval().named_parameters():
                if name.endswith("A_log"):
                    weight.uniform_(-7, -4)  # slow decay, so that a lost state shows
        self._peer.save_pretrained(self._folder / "model", max_shard_size="4GB")
        began = time.perf_counter()
        self._session.generate([0], max_tokens=1)
        text = f"{time.perf_counter() - began:.0f} s, with hashing, self-check and compiling"
        self._report.add("note", "first reply", text)

    def _ours(self, prompts: Prompts, count: int, **options: Any) -> list[Reply]:
        def ask(prompt: list[int]) -> Reply:
            return self._session.generate(prompt, **{"max_tokens": count, **options})

        if len(prompts) == 1:
            return [ask(prompts[0])]
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(ask, prompts))

    def _theirs(self, prompts: Prompts, count: int) -> None:
        ids = torch.tensor(prompts, device=self._peer.device)
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        self._peer.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()

    def _cold(self, prompt: list[int]) -> Reply:
        return self._session.generate(prompt, cache="off", **self._exact)

    def _same(self, name: str, warm: Reply, cold: Reply, reused: int) -> None:
        is_same = (warm.tokens, warm.logprobs) == (cold.tokens, cold.logprobs)
        passed = is_same and warm.step.prefix_hit_len == reused
        self._report.check(name, passed, f"{warm.step.prefix_hit_len} tokens reused")

    def _exactness(self) -> None:
        prompt = self._tokens(self._scale.long + self._scale.short)
        cold = self._cold(prompt)
        for split in self._scale.splits:
            own = self._session.using(namespace=f"split {split}")
            own.generate(prompt[:split], max_tokens=1)
            self._same(f"split at {split}", own.generate(prompt, **self._exact), cold, split)
        longer = prompt + cold.tokens
        warm = own.generate(longer, **self._exact)
        self._same("state written by decoding", warm, self._cold(longer), len(longer) - 1)
        prompts = [prompt[:split] for split in (*self._scale.splits, len(prompt))]
        replies = self._ours(prompts, 0, cache="off", **self._exact)
        for each, reply in zip(prompts, replies, strict=True):
            self._same(f"{len(each)} tokens in a batch", reply, self._cold(each), 0)
        [passes] = self._backend.device.passes.values()
        counts = str(dict(passes.counts))
        self._report.check("graphs", passes.captures and passes.counts["replayed"] > 0, counts)

    def _restart(self) -> None:
        if not (find_spec("sqlalchemy") and find_spec("alembic")):
            self._report.add(
                "engine", "state read from a store", "left out: no SQLAlchemy or Alembic"
            )
            return
        prompt, settings = self._tokens(self._scale.long), {"backends": self._backends}
        for tail in ([], self._tokens(self._scale.short)):
            with Session.open(self._folder / "a.db", **settings, **self._defaults) as session:
                reply = session.generate(
                    prompt + tail, **self._exact if tail else {"max_tokens": 1}
                )
        self._same("state read from a store", reply, self._cold(prompt + tail), len(prompt))

    def _seconds(self, generate: Generate, prompts: Prompts, count: int) -> float:
        began = time.perf_counter()
        generate(prompts, count)
        return time.perf_counter() - began

    def _race(self, name: str, measure: Callable[[Generate], float], limit: float) -> list[float]:
        """Interleaved, after two rounds in which to compile and capture. Returns both ratios."""
        rounds = self._scale.rounds
        for generate in (self._ours, self._theirs, self._ours)[: 3 * self._scale.is_real]:
            measure(generate)
        ours, theirs = zip(
            *((measure(self._ours), measure(self._theirs)) for _ in range(rounds)), strict=True
        )
        speed, peer = statistics.median(ours), statistics.median(theirs)
        text = (
            f"{speed:.0f}/s ({min(ours):.0f} to {max(ours):.0f}), {speed / peer:.2f}x "
            f"transformers' {peer:.0f}/s, {speed / limit:.0%} of the limit"
        )
        self._report.add("engine", name, text, ours=ours, transformers=theirs, limit=limit)
        return [speed / peer, speed / limit]

    def _weights(self) -> tuple[int, int]:
        """How many the layers have, and the head. An embedding is not read whole."""
        layers = sum(each.numel() for each in self._peer.model.layers.parameters())
        return layers, self._peer.lm_head.weight.numel()

    def _decode(self) -> None:
        scale, [cache] = self._scale, self._session.cache().coordinators()
        weight_bytes = sum(self._weights()) * self._clock.gpu.dtype.itemsize
        for count, length in ((1, scale.short), (1, scale.long), (scale.short, scale.short)):

            def measure(generate: Generate, count: int = count, length: int = length) -> float:
                short, long = (
                    self._seconds(generate, [self._tokens(length) for _ in range(count)], tokens)
                    for tokens in (1, 1 + scale.new_tokens)
                )
                return count * scale.new_tokens / (long - short)

            state_bytes = cache.bytes_for(length, num_checkpoints=1)  # a state is read and written
            limit = count * self._clock.bytes_per_second / (weight_bytes + count * state_bytes)
            to_peer, to_limit = self._race(f"decode, {count} at {length}", measure, limit)
            if (count, length) == (1, scale.short):
                self._report.target("decode: share of the memory's limit", to_limit, 0.7)
                self._report.target("decode: times transformers", to_peer, 3)

    def _prefill(self) -> None:
        scale, limit = self._scale, self._clock.flops / (2 * self._weights()[0])
        for length in (scale.long // 4, scale.long):

            def measure(generate: Generate, length: int = length) -> float:
                return length / self._seconds(generate, [self._tokens(length)], 1)

            to_peer, _ = self._race(f"prefill, {length}", measure, limit)
            self._report.target(f"prefill of {length}: times transformers", to_peer, 1)
        self._ours([prefix := self._tokens(scale.long)], 1)
        steps = [
            self._ours([[*prefix, first, *self._tokens(scale.short - 1)]], 1)[0].step
            for first in range(scale.rounds + 2 * scale.is_real)
        ]
        assert all(step.prefix_hit_len == scale.long for step in steps)
        seconds = statistics.median(step.seconds for step in steps[-scale.rounds :])
        name = f"first token, {scale.long} reused and {scale.short} new"
        self._report.add("engine", name, f"{1000 * seconds:.1f} ms", seconds=seconds)

    def _accuracy(self) -> None:
        """Rounding adds up over the layers, so the measure is what `transformers` loses in bf16."""
        prompt = self._tokens(self._scale.long // 4)
        [reply] = self._ours([prompt], self._scale.new_tokens, logprobs=64)
        device = self._peer.device
        ids = torch.tensor([prompt + reply.tokens[:-1]], device=device)
        top = torch.tensor([list(each) for each in reply.logprobs], device=device)
        ours = torch.tensor([list(each.values()) for each in reply.logprobs], device=device)
        with torch.no_grad():
            rounded, exact = (
                model()(ids).logits[0, len(prompt) - 1 :].float().log_softmax(-1).gather(1, top)
                for model in (self._peer.eval, self._peer.float)
            )
        error, their_error = (float((each - exact).abs().mean()) for each in (ours, rounded))
        passed = error <= max(2e-3, 1.5 * their_error)
        self._report.check(
            "mean error", passed, f"{error:.2g}; transformers in bf16: {their_error:.2g}"
        )

    def _out_of_memory(self) -> None:
        before, message = torch.cuda.memory_allocated(), "no error"
        try:
            self._new_session("4000GB").generate([0], max_tokens=1)
        except BackendError as error:
            message = str(error)
        self._ours([[0]], 1)
        passed = "out of memory" in message and torch.cuda.memory_allocated() < before + (64 << 20)
        self._report.check("a clear error, and no leak", passed, message[:60])

    def _profile(self) -> None:
        scale = self._scale
        for name, case in {"decode": (1, scale.new_tokens), "prefill": (scale.long, 1)}.items():
            prompts, count = [self._tokens(case[0])], case[1]
            with torch.profiler.profile() as profile:
                seconds = self._seconds(self._ours, prompts, count)
            on_gpu = [e for e in profile.key_averages() if e.device_type.name == "CUDA"]
            times = {event.key[:24]: event.self_device_time_total / count for event in on_gpu}
            top = sorted(times, key=times.__getitem__, reverse=True)[:7]
            text = f"{1e6 * seconds / count:.0f} us a pass, {sum(times.values()):.0f} on the GPU: "
            text += ", ".join(f"{key.removesuffix('_kernel')} {times[key]:.0f}" for key in top)
            self._report.add("engine", f"profile of {name}", text, microseconds=times)
