"""A local model's own tokenizer and chat template. It needs the `local` extra, but no weights."""

from __future__ import annotations

from array import array

import orjson

from continuum.backends.local.chat.prompts import Prompts
from continuum.backends.local.loading import find_source
from continuum.backends.local.models.architecture import read_architecture
from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.pipeline.call import make_call
from continuum.reporting.logs import Logged
from continuum.reporting.scratch import DiskDict


class Tokeniser:
    def __init__(self, model: str) -> None:
        self._model, self._done = model, DiskDict()
        self._source = find_source(model.removeprefix("hf:"), needs_weights=False)
        self._prompts = Prompts(self._source, vocab_size=2**31 - 1, context_tokens=2**31)

    def __call__(self, request: Logged) -> array[int]:
        key = digest(orjson.dumps(request[:2]))
        if (data := self._done.get(key)) is None:
            options = {**request.options, "model": self._model}
            call = make_call("messages", request.messages, options, "")
            data = self._done[key] = array("i", self._prompts.encode(call.request()).ids).tobytes()
        return array("i", data)

    def page_bytes(self) -> int:
        """0 for a model that the local engine does not run: its tokenizer is still of use."""
        try:
            layers, layer_bytes, _, _ = read_architecture(self._source).state_shape
        except InvalidRequest:
            return 0
        return layers * layer_bytes
