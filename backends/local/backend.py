"""The `hf:` backend. Naming a model and serving its stored replies needs no torch."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

from continuum.backends.local.device import choose_device
from continuum.backends.local.files import ModelFiles, find_folder
from continuum.calls import Request
from continuum.concurrency import ForkSafe
from continuum.context import PAGE_TOKENS, StateSpec
from continuum.context.gdn import resolve_gdn_settings
from continuum.errors import InvalidRequest
from continuum.keys import pack_tokens, unpack_tokens
from continuum.policy import ReusePolicyKind
from continuum.protocols import Backend, Context, Events, Facts, Probe
from continuum.sizes import check_count

if TYPE_CHECKING:
    from continuum.backends.local.model import LocalModel

_SHAPE = struct.Struct(">4Q")


class LocalBackend(Backend):
    """Runs a hub name (`org/model`, or `org/model@revision`) or a folder in this process.

    `kernels` is "cpu" (C, bit-exact), "reference" (torch) or "auto". `threads` defaults to
    torch's own setting, and `step_tokens` is the size of a chunk of prefill.
    """

    def __init__(
        self,
        device: str = "auto",
        kernels: str = "auto",
        gdn_policy: str | None = None,
        gdn_restore: str | None = None,
        *,
        threads: int | None = None,
        step_tokens: int = 256,
    ) -> None:
        if check_count(step_tokens, "step_tokens") % PAGE_TOKENS:
            raise InvalidRequest(
                f"step_tokens must be a multiple of {PAGE_TOKENS}, not {step_tokens}"
            )
        self.device = choose_device(device, kernels)
        self.gdn_policy, self.gdn_restore = resolve_gdn_settings(gdn_policy, gdn_restore)
        self.threads = None if threads is None else check_count(threads, "threads")
        self.step_tokens = step_tokens
        self._loading = ForkSafe(lock_rank=-2)
        self._files: dict[str, ModelFiles] = {}
        self._models: dict[str, LocalModel] = {}

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        files = self._files.get(model)
        if files is None or files.have_changed():
            with self._loading.lock:
                if self._files.get(model) is files:
                    self._models.pop(model, None)
                    self._files[model] = ModelFiles(find_folder(model, offline), facts)
                files = self._files[model]
        return files.fingerprint

    def submit(self, request: Request, context: Context) -> Events:
        model = self._model(request.model, context)
        job = model.prepare(request, context, self.threads)
        job.prompt_ids = _SHAPE.pack(*model.state_shape) + pack_tokens(job.prompt)
        return model.start(job, self._spec(model.state_shape, context))

    def probe(self, model: str, prompt: Request | bytes, context: Context) -> Probe:
        if isinstance(prompt, bytes):
            shape, tokens = _SHAPE.unpack_from(prompt), unpack_tokens(prompt[_SHAPE.size :])
        else:
            loaded = self._model(model, context)
            shape, tokens = loaded.state_shape, tuple(loaded.prompts.encode(prompt).ids)
        spec, lengths = self._spec(shape, context), [(0, 0)]
        if context.policy.kind is not ReusePolicyKind.NEVER:
            if coordinator := context.cache.find(spec):
                lengths.append(coordinator.probe(context.namespace, tokens))
            if context.layers and lengths[-1][1] < len(tokens) - 1:
                lengths.append(context.layers.probe(spec, context.namespace, tokens))
        matched_len, usable_len = map(max, zip(*lengths, strict=True))
        return Probe(len(tokens), matched_len, usable_len, spec.hybrid)

    def foresee(self, model: str, context: Context) -> None:
        # Until a step has had to compute, the coming ones may all be stored replies too.
        loaded = self._models.get(model)
        if loaded and context.identity.endswith(loaded.files.fingerprint):
            loaded.foresee(context, self._spec(loaded.state_shape, context))

    def _model(self, name: str, context: Context) -> LocalModel:
        """Reads the config and the tokenizer, but not the weights."""
        with self._loading.lock:
            from continuum.backends.local.model import LocalModel

            if name not in self._models:
                self._models[name] = LocalModel(self._files[name], self.device)
            if not context.identity.endswith(self._files[name].fingerprint):
                raise InvalidRequest(f"the files of {name!r} changed during the call")
            return self._models[name]

    def _spec(self, shape: tuple[int, int, int, int], context: Context) -> StateSpec:
        policy = (self.gdn_policy, self.gdn_restore) if shape[2] else ("planned", "exact")
        return StateSpec(context.identity, self.device.numerics, *shape, *policy, self.step_tokens)
