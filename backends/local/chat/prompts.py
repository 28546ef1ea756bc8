"""From a request to token ids, and to the places where a later request may part from them."""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from continuum.backends.local.chat.images import Placed, image_urls, keyed
from continuum.backends.local.chat.template import SHAPING_OPTIONS, ChatTemplate
from continuum.backends.local.loading.source import ModelSource
from continuum.calls import Message, Request
from continuum.concurrency import ForkSafe
from continuum.errors import InvalidRequest
from continuum.keys import common_prefix_len, digest
from continuum.protocols import UNKNOWN

if TYPE_CHECKING:
    from continuum.backends.local.chat.vision import Vision

MIN_PARAGRAPH_TOKENS = 64
"""A user message's last paragraph earns a checkpoint if at least this much comes before it."""
MAX_IMAGE_CHECKPOINTS = 4
_REMEMBERED_PROMPTS, _REMEMBERED_TOKENS = 64, 2**18


class Encoded(NamedTuple):
    ids: list[int]
    text: str = ""
    ends: Sequence[int] = ()
    """Where in the text each token ends."""
    images: Sequence[Placed] = ()
    keyed: list[int] | None = None

    @property
    def keyed_ids(self) -> list[int]:
        """As the cache knows them: with each image's key in place of its placeholders."""
        return self.keyed or self.ids

    def tokens_within(self, num_chars: int) -> int:
        return bisect_right(self.ends, num_chars)


class Prompts:
    def __init__(
        self,
        source: ModelSource,
        vocab_size: int,
        context_tokens: int,
        vision: Vision | None = None,
    ) -> None:
        self._path, self._vision, self._prefaced = source.name, vision, source.prefaced
        self._vocab_size, self._context_tokens = vocab_size, context_tokens
        self._recent: OrderedDict[bytes, Encoded] = OrderedDict()
        self._guard = ForkSafe()
        self.tokenizer: Any = None
        """The `tokenizers` object; None for a checkpoint that takes only token ids."""
        self.template: ChatTemplate | None = None
        self.eos_ids: set[int] = set()
        if (full := source.tokenizer()) is not None:
            if not hasattr(full, "backend_tokenizer"):
                raise InvalidRequest(
                    f"the tokenizer in {self._path} cannot be loaded: it is no fast one"
                )
            self.tokenizer = full.backend_tokenizer
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
            self.eos_ids = {full.eos_token_id} - {None}
            marker = vision.marker(self.tokenizer) if vision else None
            full.chat_template = source.chat_template or full.chat_template
            self.template = ChatTemplate(full, self._path, marker)

    def encode(self, request: Request) -> Encoded:
        encoded = (
            Encoded(request.prompt) if isinstance(request.prompt, list) else self._encode(request)
        )
        ids = encoded.ids
        if not ids:
            raise InvalidRequest("the prompt has no tokens")
        if len(ids) >= self._context_tokens:
            raise self._too_long(f"{len(ids)} tokens")
        if not 0 <= min(ids) <= max(ids) < self._vocab_size:
            bad = next(token for token in ids if not 0 <= token < self._vocab_size)
            raise InvalidRequest(f"token id {bad} is outside the vocabulary of {self._vocab_size}")
        return encoded

    def _encode(self, request: Request, *, foreseen: bool = False) -> Encoded:
        if self.template is None:
            raise InvalidRequest(f"{self._path} has no tokenizer; give generate token ids")
        shaping = [request.options.get(name) for name in SHAPING_OPTIONS]
        key = digest(orjson.dumps([request.prompt, request.messages, shaping, foreseen]))
        if (encoded := self._recent.get(key)) is None:
            is_raw = isinstance(request.prompt, str)
            text = (
                str(request.prompt)
                if is_raw
                else self.template.render(
                    self._prefaced(request.messages), request.options, quiet=foreseen
                )
            )
            text = text.partition(UNKNOWN)[0] if foreseen else text
            if len(text) > 8 * self._context_tokens and len(text) > self._most_chars:
                raise self._too_long(f"{len(text)} characters")
            # A chat template writes its own special tokens.
            tokens = self.tokenizer.encode(text, add_special_tokens=is_raw)
            encoded = Encoded(tokens.ids, text, [end for _, end in tokens.offsets])
        with self._guard.lock:
            self._recent[key] = self._recent.pop(key, encoded)
            while len(self._recent) > _REMEMBERED_PROMPTS or (
                sum(len(each.ids) for each in self._recent.values()) > _REMEMBERED_TOKENS
            ):
                self._recent.popitem(last=False)
        # Only now, so that what is remembered holds no image.
        urls = image_urls(request.messages) if self._vision else {}
        return self._with_images(encoded, urls, foreseen) if urls else encoded

    def _with_images(self, plain: Encoded, urls: dict[str, str], foreseen: bool) -> Encoded:
        """The template writes one placeholder for an image, which fills many positions."""
        assert self._vision
        token = self._vision.token_id
        places = [at for at, each in enumerate(plain.ids) if each == token]
        if len(places) != len(urls) and not (foreseen and len(places) < len(urls)):
            raise InvalidRequest(
                f"the prompt has {len(places)} image placeholders for {len(urls)} images; "
                f"text beside an image must not contain {self.tokenizer.id_to_token(token)}"
            )
        ids, ends, images, done = list[int](), list[int](), [], 0
        for at, (where, url) in zip(places, urls.items(), strict=False):
            ids += plain.ids[done:at]
            ends += plain.ends[done:at]
            if foreseen and UNKNOWN in url:
                done = len(plain.ids)
                break
            image, done = self._vision.measure(url, where), at + 1
            images.append(Placed(len(ids), image))
            ids += [token] * image.num_tokens
            ends += [plain.ends[at]] * image.num_tokens
            if len(ids) >= self._context_tokens:
                raise self._too_long(f"{len(ids)} tokens by the end of the image in {where}")
        ids += plain.ids[done:]
        ends += plain.ends[done:]
        return Encoded(ids, plain.text, ends, images, keyed(ids, images, token))

    @cached_property
    def _most_chars(self) -> int:
        """No longer text can fit the context, so it need not be tokenised to be refused."""
        return self._context_tokens * max(map(len, self.tokenizer.get_vocab()))

    def _too_long(self, size: str) -> InvalidRequest:
        return InvalidRequest(
            f"the prompt has {size}, which leaves no room in the model's context of "
            f"{self._context_tokens} tokens"
        )

    def known_prefixes(self, requests: Iterable[Request]) -> list[list[int]]:
        """Of each foreseen request, the tokens that are sure to begin its prompt."""
        prefixes = []
        for request in requests:
            try:
                encoded = self._encode(request, foreseen=True)
            except InvalidRequest:
                continue  # it will fail in its turn
            # White space at the end may join the first word of what follows.
            num_sure = encoded.tokens_within(len(encoded.text.rstrip(" ")))
            prefixes.append(encoded.keyed_ids[:num_sure])
        return prefixes

    def resume_points(
        self, request: Request, encoded: Encoded, forecast: Iterable[Request]
    ) -> set[int]:
        """Where a hybrid model should save state, besides at the ends of prompt and reply."""
        foreseen = self.known_prefixes(forecast)
        points = {common_prefix_len(encoded.keyed_ids, other) for other in foreseen}
        if request.prompt is not None:
            return points
        if newest := encoded.images[-MAX_IMAGE_CHECKPOINTS:]:
            # Another image may come after the same text, or another question after this image.
            points |= {*(placed.start for placed in newest), newest[-1].end}

        def shared_chars(messages: list[Message]) -> int:
            assert self.template
            try:
                other = self.template.render(messages, request.options, quiet=True)
            except InvalidRequest:
                return 0
            return common_prefix_len(encoded.text, other)

        messages = list(self._prefaced(request.messages))
        roles = [message["role"] for message in messages]
        question, answer = ({"role": role, "content": UNKNOWN} for role in ("user", "assistant"))
        num_system = next(
            (n for n, role in enumerate(roles) if role not in ("system", "developer")), 0
        )
        places = [shared_chars([*messages[:num_system], question])]
        places.append(shared_chars([*messages, answer, question]))  # the stable boundary
        if "user" in roles:
            last_user = len(roles) - 1 - roles[::-1].index("user")
            places.append(start := shared_chars([*messages[:last_user], question]))
            # "A document or some examples, a blank line, the question" is the commonest message.
            if (
                last_user == len(roles) - 1
                and (blank := encoded.text.rfind("\n\n", start, places[1] - 2)) > 0
            ):
                before = encoded.tokens_within(blank) - encoded.tokens_within(start)
                places += [blank + 2] * (before >= MIN_PARAGRAPH_TOKENS)
        return points | set(map(encoded.tokens_within, places))
