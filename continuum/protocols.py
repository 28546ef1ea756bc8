"""What a session needs of a backend, and what it lends to one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from continuum.calls import Delta, Reason, Reply, Request
from continuum.concurrency import Cancellation
from continuum.policy import ReusePolicy
from continuum.stored import StoredReply

if TYPE_CHECKING:
    from concurrent.futures import Future

    from continuum.context import ContextCacheRequest, KVCacheIndex, Lease, StateSpec

UNKNOWN = "\ufdd0"
"""Stands, in a foreseen request, for text that is not known yet. It is a Unicode noncharacter."""


class Facts(Protocol):
    """Small things that are costly to work out, kept across runs."""

    def recall(self, key: str) -> str | None: ...

    def remember(self, key: str, value: str) -> None: ...


@dataclass(frozen=True, slots=True)
class Probe:
    """How much of a prompt's model state there is, or was when the prompt ran."""

    total_tokens: int
    matched_len: int = 0
    usable_len: int = 0
    """The deepest position that every kind of layer can restore."""
    hybrid: bool = False
    miss: Reason = Reason.FIRST_SEEN
    """Why there are no pages, if there are none."""
    diagnosis: str = ""
    """Why a provider's cache missed, in its own words."""


class StateStore(Protocol):
    """Model state beyond memory: the layer tier."""

    def probe(self, spec: StateSpec, namespace: str, tokens: Sequence[int]) -> tuple[int, int]:
        """The matched and the usable length, from the index alone."""

    def restore(self, request: ContextCacheRequest, slot: int) -> bool:
        """Advances a prepared slot through stored state. Returns False if it met damage."""

    def save(self, hold: Lease) -> None:
        """Writes the leased state in the background, and then releases it."""

    def flush(self) -> None:
        """Waits until every lease has been released."""


class Context(NamedTuple):
    """The model state that a call may use, and the caller's wish to stop."""

    identity: str
    """The backend's name and its identity for the model: what to file model state under."""
    namespace: str
    policy: ReusePolicy
    cache: KVCacheIndex
    layers: StateStore | None
    cancellation: Cancellation
    forecast: Callable[[], Sequence[Request]] = tuple
    """The requests to this model that a graph has yet to make, as far as they are known."""
    streams: bool = False
    """Whether anyone reads the deltas."""
    stored_replies: Callable[[], Sequence[StoredReply]] | None = tuple
    """The namespace's newest, less their requests, for drafts; None if it is to leave no trace."""
    format_class: type | None = None
    """The pydantic class that `response_format` was made from."""


@dataclass(frozen=True, slots=True)
class Finished:
    """A backend's last event."""

    reply: Reply
    """Its `usage` must give `prompt_tokens` and `completion_tokens`."""
    state: Probe | None = None
    """What there was to reuse; None if the backend has no notion of a cached prefix."""
    prefix_hit_len: int = 0
    """What was really skipped."""
    sends_suffix_only: bool = False
    """A remote model is sent the whole prompt, whatever it skips."""
    compute_steps: int = 0
    prompt_ids: bytes = b""
    """Stored with the reply and handed back to `probe`, which then need not tokenise."""
    seconds: float = 0.0
    """What making the reply again would take, if not the time that this call took."""
    seconds_saved: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prefetched_tokens: int = 0
    """Of those skipped, how many a prefetch had computed for this call."""


Events = Generator[Delta | Finished, None, None]


class Backend(Protocol):
    """Makes replies. Subclass it to inherit `probe` and `foresee` for a backend with no state."""

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        """A digest of all that decides this model's replies. It is asked on every call.

        If `offline`, it must use no network and need no API key.
        """

    def submit(self, request: Request, context: Context) -> Events:
        """Starts a call. Closing the iterator, or `context.cancellation`, stops it.

        A backend that does not stream may give `Finished` alone.
        """

    def probe(self, model: str, prompt: Request | bytes, context: Context) -> Probe | None:
        """Looks at indexes only: pins nothing, reads no tensors and loads no weights."""
        return None

    def foresee(self, model: str, context: Context) -> None:
        """Hears that `context.forecast` has changed. At the end of its run it is empty."""
        return


class EngineBackend(Backend):
    """One that has its models' tokenizers and state in this process."""

    @abstractmethod
    def count_tokens(self, request: Request, context: Context) -> int:
        """Of the prompt, even if that is too long for the model."""

    @abstractmethod
    def has_start(self, request: Request, context: Context) -> bool:
        """Whether a foreseen request is cached as far as it is known. It is as light as `probe`."""

    @abstractmethod
    def prefetch(
        self,
        request: Request,
        context: Context,
        on_computed: Callable[[int], object],
        min_tokens: int,
    ) -> Future[int]:
        """Computes a foreseen request while idle, unless fewer than `min_tokens` are lacking."""


class HostedBackend(Backend):
    """One for a provider, not all of whose replies may be stored."""

    least_reply_tokens = 16
    """The `max_tokens` of a call that is only to fill the provider's cache."""

    @abstractmethod
    def rests_on_state(self, model: str, request: dict[str, Any]) -> bool:
        """Whether the answer to a canonical request depends on what the provider keeps or runs."""

    @abstractmethod
    def is_finished(self, response: dict[str, Any]) -> bool:
        """Of a reply's `raw`: whether it is known to be no failure."""
