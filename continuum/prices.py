"""What tokens cost, in US dollars: the list bundled with `genai-prices`, and the user's own."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from continuum.errors import InvalidRequest, advise

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

LOCAL_PREFIXES = ("hf:", "ollama:")
MAX_MODELS = 1024
"""How many are remembered: a proxy's clients can name any number."""

_PERIOD_SECONDS = 1800  # listed prices change on the hour or the half hour
_LIST_FIELDS = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
_SYNTAX = "[MODEL=]INPUT,OUTPUT[,CACHED[,WRITE[,WRITE_1H]]]"
_DATE = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|latest)$")
_BEDROCK = re.compile(r"(?:[a-z-]+\.)?[a-z]+\.([a-z].*?)(?:-v\d+)?(?::\w+)*")


class Usage(NamedTuple):
    """The tokens of one call. Each is in just one field, and reasoning is part of `output`."""

    input: int = 0
    """Of the prompt, those that were neither read from the provider's cache nor written to it."""
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    """For five minutes, or whatever the provider's default is."""
    cache_write_1h: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h


class Price(NamedTuple):
    """For a million tokens. A cache's rate that is None is that of plain input."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    tiers: tuple[tuple[int, Price], ...] = ()
    """Rising. A prompt of more tokens than a tier's number puts the whole call at its price."""

    def at(self, prompt_tokens: int) -> Price:
        """The rates for a prompt of this length."""
        for start, price in reversed(self.tiers):
            if prompt_tokens > start:
                return price
        return self

    def cost(self, usage: Usage) -> float:
        plain, output, cached, write, write_1h, _ = (
            self.at(usage.prompt_tokens) if self.tiers else self
        )
        write = plain if write is None else write
        return (
            usage.input * plain
            + usage.output * output
            + usage.cache_read * (plain if cached is None else cached)
            + usage.cache_write * write
            + usage.cache_write_1h * (write if write_1h is None else write_1h)
        ) / 1e6

    def cache_discount(self, usage: Usage) -> float:
        """What the provider's cache took off: reads less the surcharge on writes, so maybe < 0."""
        if usage.input == usage.prompt_tokens:
            return 0.0
        return round(self.cost(Usage(usage.prompt_tokens, usage.output)) - self.cost(usage), 12)


GivenPrices: TypeAlias = Mapping[str, Price | Sequence[float]] | Iterable[str]
"""By model, with "" for all the others; or as the texts that `--price` takes."""


def parse_prices(given: GivenPrices) -> dict[str, Price]:
    if isinstance(given, Mapping):
        return {str(model): _checked(rates, {model: rates}) for model, rates in given.items()}
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    split = [(text, *str(text).rpartition("=")) for text in given]
    return {model.strip(): _checked(rates.split(","), text) for text, model, _, rates in split}


def _checked(rates: Any, shown: object) -> Price:
    try:
        figures, tiers = (rates[:-1], rates.tiers) if isinstance(rates, Price) else (rates, ())
        numbers: list[Any] = [None if figure is None else float(figure) for figure in figures]
        is_whole = isinstance(figures, list | tuple) and None not in numbers[:2]
        is_valid = all(0 <= number < math.inf for number in numbers if number is not None)
        if is_whole and is_valid and len(numbers) <= len(_LIST_FIELDS):
            return Price(*numbers)._replace(tiers=tiers)
    except (TypeError, ValueError):
        pass
    raise InvalidRequest(f"a price is {_SYNTAX} for a million tokens, not {shown!r}")


class Prices:
    """Finds a model's price: among those that were given, and then in the list."""

    def __init__(self, given: GivenPrices | None = None) -> None:
        self.given = parse_prices(() if given is None else given)
        self.warns = True
        """Off in a process that sees only some of a run's models."""
        self._seen: dict[str, None] = {}
        self._matched = {""}
        self._find = lru_cache(MAX_MODELS)(self._look_up)

    def find(self, model: str, when: float | None = None, *, listed: bool = True) -> Price | None:
        """`model` may have a backend's prefix. Without `listed`, only a given price counts."""
        period = (time.time() if when is None else when) // _PERIOD_SECONDS
        return self._find(model, period, listed)

    def is_given(self, model: str) -> bool:
        return bool(self.given) and self._find(model, 0, False) is not None

    def warn_of_unmatched(self) -> None:
        """Once for each given price that none of the models looked up so far has matched."""
        if self.warns and self._seen and (unmatched := sorted(self.given.keys() - self._matched)):
            self._matched.update(unmatched)
            advise(
                f"the price of {', '.join(map(repr, unmatched))} matches no model; "
                f"those seen are {', '.join(map(repr, sorted(self._seen)))}"
            )

    def _look_up(self, model: str, period: float, listed: bool) -> Price | None:
        if len(self._seen) < MAX_MODELS:
            self._seen[model] = None
        names = [name for name in (*_spellings(model), "") if name in self.given]
        self._matched.update(names)
        usual = listed_price(model, period * _PERIOD_SECONDS) if listed else None
        return _completed(self.given[names[0]], usual) if names else usual


def _completed(price: Price, usual: Price | None) -> Price:
    """A cache's rate that was left out stands to plain input as it does in the list."""
    if usual is None or not usual.input:
        return price
    rates: dict[str, Any] = {
        name: rate * price.input / usual.input
        for name in ("cached", "cache_write", "cache_write_1h")
        if getattr(price, name) is None and (rate := getattr(usual, name)) is not None
    }
    return price._replace(**rates)


def _spellings(model: str) -> Iterator[str]:
    """From the most exact: as it is, without its backend's prefix, its vendor, and its date."""
    prefix, colon, rest = model.partition(":")
    for name in (model, rest) if colon and re.fullmatch(r"[\w-]+", prefix) else (model,):
        for spelling in (name, name.rpartition("/")[2]):
            yield spelling
            yield _DATE.sub("", spelling)


def listed_price(model: str, when: float) -> Price | None:
    """What the list asks at that time. The first call for a hosted model imports it."""
    if model.startswith(LOCAL_PREFIXES) or not (entry := _listed(model)):
        return None
    prices = entry.get_prices(datetime.fromtimestamp(when, UTC))
    rates = [getattr(prices, f"{name}_mtok") for name in _LIST_FIELDS]
    if rates[0] is None:  # it is sold by the hour or the page
        return None

    def above(num_tokens: int) -> Price:
        plain, output, cached, write, write_1h = (_rate(rate, num_tokens) for rate in rates)
        return Price(plain or 0.0, output or 0.0, cached, write, write_1h)

    starts = sorted({tier.start for rate in rates for tier in getattr(rate, "tiers", ())})
    return above(-1)._replace(tiers=tuple((start, above(start)) for start in starts))


def _rate(rate: Any, num_tokens: int) -> float | None:
    if hasattr(rate, "tiers"):
        rate = [rate.base, *(tier.price for tier in rate.tiers if tier.start <= num_tokens)][-1]
    return None if rate is None else float(rate)


@lru_cache(MAX_MODELS)
def _listed(model: str) -> ModelInfo | None:
    try:
        from genai_prices.data_snapshot import get_snapshot
    except ImportError as error:  # a call that has been paid for must not fail for this
        advise(f"no model has a listed price, as genai-prices cannot be imported: {error}")
        return None
    snapshot = get_snapshot()
    for provider, name in _candidates(model):
        try:
            return snapshot.find_provider_model(name, None, provider, None)[1]
        except LookupError:
            continue
    # A name of one seller's own, such as Groq's llama-3.3-70b-versatile. A repository's is not.
    name = _without_prefix(model)[1]
    sold = [each for seller in snapshot.providers for each in seller.models if each.id == name]
    return sold[0] if len(sold) == 1 and not {"/", ":"} & set(name) else None


def _without_prefix(model: str) -> tuple[str | None, str]:
    """The backend's name, if it has one, and the rest."""
    prefix, colon, rest = model.partition(":")
    has_prefix = colon and prefix not in ("ft", "arn") and re.fullmatch(r"[\w-]+", prefix)
    return (prefix, rest) if has_prefix else (None, model)


def _candidates(model: str) -> Iterator[tuple[str | None, str]]:
    """Names to try, each with its seller, or None for the model's maker."""
    prefix, name = _without_prefix(model)
    vendor, _, last = name.rpartition("/")
    if bedrock := _BEDROCK.fullmatch(last):
        yield "aws", last
        last = bedrock[1]
    elif vendor:
        if name.startswith(("accounts/", "@cf/")):
            yield None, name
        if not name.islower():  # a repository's name, as a server of one's own has it
            return
        yield "openrouter", "/".join(name.split("/")[-2:])
    if ":" in last and not last.startswith("ft:"):  # a tag, as in Ollama's deepseek-r1:8b
        return
    for spelling in (last.replace("@", "-"), _DATE.sub("", last), last.partition("@")[0]):
        yield None, spelling
        yield "openai", spelling  # whose embeddings and fine-tunes do not name their maker
    if prefix:
        yield prefix, name
