"""The `hf:` backend. Naming a model and serving its stored replies needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from os import PathLike
from typing import TYPE_CHECKING

from continuum.backends.local.chat.dates import date_words, prints_today
from continuum.backends.local.device import choose_device
from continuum.backends.local.engine.choices import submit_choices
from continuum.backends.local.loading import ModelSource, find_source
from continuum.backends.local.loading.adapter import Adapted
from continuum.backends.local.loading.chat_template import read_chat_template
from continuum.backends.local.loading.precision import Precision
from continuum.backends.local.state_kind import StateKind
from continuum.calls import Reason, Request
from continuum.concurrency import ForkSafe
from continuum.context import PAGE_TOKENS, StateSpec
from continuum.context.gdn import resolve_gdn_settings
from continuum.errors import InvalidRequest
from continuum.extras import require
from continuum.keys import common_prefix_len, digest, pack_tokens, unpack_tokens
from continuum.policy import ReusePolicyKind
from continuum.protocols import Context, EngineBackend, Events, Facts, Probe
from continuum.sizes import check_count
from continuum.tiers.layers import CONTINUED

if TYPE_CHECKING:
    from continuum.backends.local.model import LocalModel
    from continuum.backends.local.runners.protocol import Executor


class LocalBackend(EngineBackend):
    """Runs a hub name (`org/model`, or `org/model@revision`), a folder or a GGUF file.

    `device` is "auto", "cpu", "cuda" or "cuda:N", and `kernels` "auto", "cpu" (C), "triton",
    "reference" (torch) or "transformers" (its own model, whatever the family).

    With `draft=None` no tokens are guessed ahead. `threads` defaults to torch's own setting, and
    `step_tokens` is the size of a chunk of prefill. A checkpoint's own code is run only with
    `trust_remote_code`.

    `quantize` ("q8_0" or "q4_0") rounds unquantised weights at load. `kv` ("f32", "f16" or "q8_0")
    is how keys and values are held: by default "f16" with quantised weights, and else "f32".

    `chat_template`, Jinja text or its file, takes the place of each model's own.
    """

    reads_ollama = True
    """The registry sends `ollama:` models here too."""

    def __init__(
        self,
        device: str = "auto",
        kernels: str = "auto",
        gdn_policy: str | None = None,
        gdn_restore: str | None = None,
        draft: str | None = "auto",
        *,
        threads: int | None = None,
        step_tokens: int | None = None,
        trust_remote_code: bool = False,
        quantize: str | None = None,
        kv: str | None = None,
        chat_template: str | PathLike[str] | None = None,
    ) -> None:
        require("a local model", "local", "torch", "transformers", "safetensors")
        if draft not in ("auto", None):
            raise InvalidRequest(f"draft must be 'auto' or None, not {draft!r:.80}")
        if step_tokens is not None and check_count(step_tokens, "step_tokens") % PAGE_TOKENS:
            raise InvalidRequest(
                f"step_tokens must be a multiple of {PAGE_TOKENS}, not {step_tokens}"
            )
        self.device = choose_device(device, kernels)
        self.gdn_policy, self.gdn_restore = resolve_gdn_settings(gdn_policy, gdn_restore)
        self.threads = None if threads is None else check_count(threads, "threads")
        self.draft, self.step_tokens = draft, step_tokens or self.device.step_tokens
        if not isinstance(trust_remote_code, bool):
            raise InvalidRequest(
                f"trust_remote_code must be True or False, not {trust_remote_code!r:.80}"
            )
        self._trusts_code, self._precision = trust_remote_code, Precision(quantize, kv)
        self._template = None if chat_template is None else read_chat_template(chat_template)
        # Before the fingerprint, which stays the end of an identity.
        self._template_id = digest(self._template).hex() if self._template else ""
        # What was asked for by name never falls back, to `transformers` either.
        self._needs_kernels = kernels != "auto" or device not in ("auto", "cpu")
        self._loading = ForkSafe(lock_rank=-2)
        self._sources: dict[str, ModelSource] = {}
        self._models: dict[str, LocalModel] = {}
        self._date_words: dict[str, frozenset[str]] = {}

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        source = self._sources.get(model)
        if source is None or source.has_changed():
            with self._loading.lock:
                if self._sources.get(model) is source:
                    self._models.pop(model, None)
                    found = find_source(model, offline, trusts_code=self._trusts_code)
                    found.chat_template = self._template
                    found = found.identify(facts).held_at(self._precision)
                    self._date_words[model] = date_words(self._template, found.files())
                    self._sources[model] = found
                source = self._sources[model]
        return self._template_id + source.fingerprint

    def prints_date(self, model: str, body: bytes) -> bool:
        """Whether the prompt for a canonical request would have today's date in it."""
        return prints_today(self._date_words[model], body)

    def submit(self, request: Request, context: Context) -> Events:
        return submit_choices(self._submit_one, request, context)

    def _submit_one(self, request: Request, context: Context) -> Events:
        model = self._model(request.model, context)
        seq = model.prepare(request, context, self.threads)
        kind = model.executor.kind_for(len(seq.prompt))
        if (last_kind := model.executor.kind_for(len(seq.prompt) + seq.max_tokens - 1)) != kind:
            model.allow_rescaling(seq, self._spec(last_kind, context))
        seq.prompt_ids = kind.pack() + pack_tokens(seq.keyed_history)
        return model.with_causes(model.start(seq, self._spec(kind, context)), request, seq)

    def probe(self, model: str, prompt: Request | bytes, context: Context) -> Probe:
        kind: StateKind | None
        if isinstance(prompt, bytes):
            kind, packed = StateKind.unpack(prompt)
            tokens = unpack_tokens(packed)
        else:
            loaded = self._model(model, context)
            tokens = tuple(loaded.prompts.encode(prompt).keyed_ids)
            kind = loaded.executor.known_state_kind and loaded.executor.kind_for(len(tokens))
        return self._probe(kind, tokens, context)

    def _probe(self, kind: StateKind | None, tokens: tuple[int, ...], context: Context) -> Probe:
        if kind is None or not kind.is_reusable:
            return Probe(len(tokens), miss=Reason.NOT_APPLICABLE if kind else Reason.NOT_NEEDED)
        spec, lengths = self._spec(kind, context), [(0, 0)]
        if context.policy.kind is not ReusePolicyKind.NEVER:
            if coordinator := context.cache.find(spec):
                lengths.append(coordinator.probe(context.namespace, tokens))
            if context.layers and lengths[-1][1] < len(tokens) - 1:
                lengths.append(context.layers.probe(spec, context.namespace, tokens))
        matched_len, usable_len = map(max, zip(*lengths, strict=True))
        return Probe(len(tokens), matched_len, usable_len, spec.hybrid)

    def count_tokens(self, request: Request, context: Context) -> int:
        return self._model(request.model, context).count_tokens(request)

    def has_start(self, request: Request, context: Context) -> bool:
        model = self._model(request.model, context)
        tokens = model.known_tokens(request)
        found = self._probe(model.executor.kind_for(len(tokens)), tuple(tokens), context)
        return found.matched_len >= max(1, len(tokens) - 1)  # the last may join what follows

    def prefetch(
        self,
        request: Request,
        context: Context,
        on_computed: Callable[[int], object],
        min_tokens: int,
    ) -> Future[int]:
        model = self._model(request.model, context)
        if not model.executor.state_kind().is_reusable:
            raise InvalidRequest(f"the state of {request.model!r} cannot be kept, or prefetched")
        known, done = model.known_tokens(request), Future[int]()
        kind = model.executor.kind_for(len(known))
        usable_len = self._probe(kind, (*known, *CONTINUED), context).usable_len
        if known and len(known) - usable_len < min_tokens:
            done.set_result(0)
        else:
            seq = model.prepare(request, context, self.threads)
            end = common_prefix_len(known, seq.keyed_history[:-1])
            model.prefetch(seq, self._spec(kind, context), end, on_computed, done)
        return done

    def foresee(self, model: str, context: Context) -> None:
        # Until a step has had to compute, the coming ones may all be stored replies too.
        loaded = self._models.get(model)
        if loaded and context.identity.endswith(loaded.source.fingerprint):
            kind = loaded.executor.known_state_kind
            if kind and kind.is_reusable:
                loaded.foresee(context, self._spec(kind, context))

    def _model(self, name: str, context: Context) -> LocalModel:
        """Reads the config and the tokenizer, but not the weights."""
        with self._loading.lock:
            if name not in self._models:
                self._models[name] = self._open(name)
            if not context.identity.endswith(self._sources[name].fingerprint):
                raise InvalidRequest(f"the files of {name!r} changed during the call")
            return self._models[name]

    def _open(self, name: str) -> LocalModel:
        from continuum.backends.local.adapters.executor import AdapterExecutor
        from continuum.backends.local.model import LocalModel

        source = self._sources[name]
        if isinstance(source, Adapted):
            return LocalModel(source, AdapterExecutor(source, self._executor(source.base)))
        return LocalModel(source, self._executor(source))

    def _executor(self, source: ModelSource) -> Executor:
        """A base model and its adapters have one between them, and so one copy of the weights."""
        from continuum.backends.local.runners.executor import open_executor

        for model in self._models.values():
            other = getattr(model.source, "base", model.source)
            is_same = (other.path, other.fingerprint) == (source.path, source.fingerprint)
            if is_same and not other.has_changed():
                return getattr(model.executor, "base", model.executor)
        return open_executor(source, self.device, self._needs_kernels, bool(self.draft))

    def _spec(self, kind: StateKind, context: Context) -> StateSpec:
        numerics = kind.numerics(self.device.numerics)
        policy = (
            (self.gdn_policy, self.gdn_restore) if kind.has_checkpoints else ("planned", "exact")
        )
        return StateSpec(context.identity, numerics, *kind.shape, *policy, self.step_tokens)
