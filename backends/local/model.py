"""A checkpoint in use: its tokenizer at once, its weights when a step must compute."""

from __future__ import annotations

from functools import partial
from weakref import WeakKeyDictionary

import torch

from continuum.backends.local.device import Device
from continuum.backends.local.drafts import Costs, Drafter
from continuum.backends.local.earlier import EarlierReplies, sketch, stored_exchanges
from continuum.backends.local.engine import Engine, PrefillSpeed
from continuum.backends.local.files import ModelFiles
from continuum.backends.local.foresight import Foresight
from continuum.backends.local.images import PromptImages
from continuum.backends.local.job import Job
from continuum.backends.local.network import KernelNetwork, open_network
from continuum.backends.local.options import read_options
from continuum.backends.local.outputs import Outputs
from continuum.backends.local.prompts import Prompts
from continuum.backends.local.scheduler import Scheduler
from continuum.calls import Reason, Request
from continuum.concurrency import ForkSafe
from continuum.context import ContextCacheCoordinator, KVCacheIndex, StateSpec
from continuum.policy import ReusePolicy, ReusePolicyKind
from continuum.protocols import Context, Events, Probe

MAX_THREADS = 256


class LocalModel(ForkSafe):
    def __init__(
        self, files: ModelFiles, device: Device, needs_kernels: bool = False, drafts: bool = False
    ) -> None:
        super().__init__()
        self.files = files
        self.network = network = open_network(files, device, needs_kernels, drafts)
        self.prompts = Prompts(
            files.folder,
            network.vocab_size,
            network.context_tokens,
            network.vision,
            files.runs_own_code,
        )
        files.check_unchanged()
        self._eos_ids = network.eos_ids | self.prompts.eos_ids
        self._outputs = Outputs(
            self.prompts.tokenizer, self.prompts.template, network.vocab_size, self._eos_ids
        )
        self._speed = PrefillSpeed()
        self._engines: dict[ContextCacheCoordinator, Engine] = {}
        self._earlier: WeakKeyDictionary[KVCacheIndex, EarlierReplies] = WeakKeyDictionary()

    def prepare(self, request: Request, context: Context, threads: int | None) -> Job:
        """Checks and tokenises on the caller's thread, so that the engine's is kept for compute."""
        options = read_options(request, self.network.vocab_size)
        encoded = self.prompts.encode(request)
        detokenizer, parser, constraint = self._outputs.prepare(request, encoded.text)
        kind, vision = self.network.state_kind(), self.network.vision
        if not kind.is_reusable:
            context = context._replace(policy=ReusePolicy.never(), layers=None)
        plans_checkpoints = (
            kind.has_checkpoints and context.policy.kind is not ReusePolicyKind.NEVER
        )
        forecast = context.forecast() if plans_checkpoints else ()
        return Job(
            prompt=encoded.ids,
            context=context,
            options=options,
            max_tokens=min(options.max_tokens, self.network.context_tokens - len(encoded.ids)),
            eos_ids=self._eos_ids,
            resume_points=self.prompts.resume_points(request, encoded, forecast)
            if plans_checkpoints
            else (),
            threads=min(threads or torch.get_num_threads(), MAX_THREADS),
            detokenizer=detokenizer,
            parser=parser,
            constraint=constraint,
            images=PromptImages(vision, encoded.images, encoded.keyed_ids)
            if vision and encoded.images
            else None,
            found=None if kind.is_reusable else Probe(len(encoded.ids), miss=Reason.NOT_APPLICABLE),
        )

    def start(self, job: Job, spec: StateSpec) -> Events:
        if isinstance(self.network, KernelNetwork) and self.network.draft_costs:
            self._add_drafter(job, self.network.draft_costs)
        self._post(job, job.context, spec)
        return job.read_events()

    def _add_drafter(self, job: Job, costs: Costs) -> None:
        context, replies = job.context, []
        # A reply's first and last tokens are never drafted.
        if context.stored_replies and job.max_tokens > 2:
            with self.lock:
                if context.cache not in self._earlier:
                    self._earlier[context.cache] = EarlierReplies()
                earlier = self._earlier[context.cache]
            context.cache.add_mirror(earlier)
            owner, prompt = (context.identity, context.namespace), sketch(job.keyed_history)
            replies = earlier.closest(owner, prompt, stored_exchanges(context))
            job.remember = partial(earlier.add, owner, prompt)
        job.drafter = Drafter(job.prompt, replies, costs)

    def foresee(self, context: Context, spec: StateSpec) -> None:
        self._post(context, context, spec)

    def _post(self, news: Job | Context, context: Context, spec: StateSpec) -> None:
        cache = context.cache.coordinator(spec, self.network.make_pool)
        with self.lock:
            if cache not in self._engines:
                self._engines[cache] = Engine(
                    Scheduler(cache),
                    Foresight(cache, self.prompts),
                    partial(self.network.make_runner, spec, cache.pool),
                    self._speed,
                    self.lock,
                    partial(self._retire, cache),
                )
            self._engines[cache].post(news)

    def _retire(self, cache: ContextCacheCoordinator, engine: Engine) -> None:
        if self._engines.get(cache) is engine:  # an interrupt may have kept it from being listed
            del self._engines[cache]

    def after_fork(self) -> None:
        while self._engines:
            self._engines.popitem()[1].abandon()
