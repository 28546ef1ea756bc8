"""A checkpoint in use: its tokenizer at once, its weights when a step must compute."""

from __future__ import annotations

from functools import partial

import torch

from continuum.backends.local import models
from continuum.backends.local.architecture import read_architecture
from continuum.backends.local.device import Device
from continuum.backends.local.engine import Engine, PrefillSpeed
from continuum.backends.local.files import ModelFiles
from continuum.backends.local.foresight import Foresight
from continuum.backends.local.job import Job
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.options import read_options
from continuum.backends.local.parsing import MARKERS, OutputParser
from continuum.backends.local.prompts import Prompts
from continuum.backends.local.runner import Runner
from continuum.backends.local.scheduler import Scheduler
from continuum.backends.local.text import Detokenizer
from continuum.backends.local.weights import Weights
from continuum.calls import Request
from continuum.concurrency import ForkSafe
from continuum.context import ContextCacheCoordinator, StateSpec
from continuum.policy import ReusePolicyKind
from continuum.protocols import Context, Events

MAX_THREADS = 256


class LocalModel(ForkSafe):
    def __init__(self, files: ModelFiles, device: Device) -> None:
        super().__init__()
        self.files, self._device = files, device
        self._arch = arch = read_architecture(files.folder)
        self.prompts = Prompts(files.folder, arch.vocab_size, arch.context_tokens)
        files.check_unchanged()
        self.state_shape = device.state_shape(arch)
        added = self.prompts.tokenizer.get_added_tokens_decoder() if self.prompts.tokenizer else {}
        self._silent_ids = {i for i, t in added.items() if t.special and t.content not in MARKERS}
        self._loading = ForkSafe(lock_rank=-1)
        self._speed = PrefillSpeed()
        self._decoder: Decoder | None = None
        self._engines: dict[ContextCacheCoordinator, Engine] = {}

    def prepare(self, request: Request, context: Context, threads: int | None) -> Job:
        """Checks and tokenises on the caller's thread, so that the engine's is kept for compute."""
        options, encoded = read_options(request), self.prompts.encode(request)
        plans_checkpoints = self._arch.gdn and context.policy.kind is not ReusePolicyKind.NEVER
        forecast = context.forecast() if plans_checkpoints else ()
        return Job(
            prompt=encoded.ids,
            context=context,
            options=options,
            max_tokens=min(options.max_tokens, self._arch.context_tokens - len(encoded.ids)),
            eos_ids=self._arch.eos_ids | self.prompts.eos_ids,
            resume_points=self.prompts.resume_points(request, encoded, forecast)
            if plans_checkpoints
            else (),
            threads=min(threads or torch.get_num_threads(), MAX_THREADS),
            detokenizer=Detokenizer(self.prompts.tokenizer, self._silent_ids),
            parser=OutputParser(
                encoded.text if request.prompt is None else None, request.options.get("tools", ())
            ),
        )

    def start(self, job: Job, spec: StateSpec) -> Events:
        self._post(job, job.context, spec)
        return job.read_events()

    def foresee(self, context: Context, spec: StateSpec) -> None:
        self._post(context, context, spec)

    def _post(self, news: Job | Context, context: Context, spec: StateSpec) -> None:
        cache = context.cache.coordinator(spec, self._device.make_pool)
        with self.lock:
            if cache not in self._engines:
                self._engines[cache] = Engine(
                    Scheduler(cache),
                    Foresight(cache, self.prompts),
                    partial(self._make_runner, cache),
                    self._speed,
                    self.lock,
                    partial(self._engines.pop, cache),
                )
            self._engines[cache].post(news)

    def _make_runner(self, cache: ContextCacheCoordinator) -> Runner:
        with self._loading.lock:
            if self._decoder is None:
                decoder = models.build(self._arch, Weights(self.files, self._device.load_kernels()))
                self.files.check_unchanged()
                self._decoder = decoder
        return self._device.make_runner(self._decoder, self._arch, cache.spec, cache.pool)

    def after_fork(self) -> None:
        while self._engines:
            self._engines.popitem()[1].abandon()
