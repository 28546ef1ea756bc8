"""What a log of requests could reuse, and what keeps it from reusing more."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import tee
from typing import TYPE_CHECKING, Any

from continuum.context.spec import pages_for
from continuum.errors import ContinuumError, InvalidRequest
from continuum.extras import require
from continuum.keys import digest, one_spelling
from continuum.pieces import MEDIA_TOKENS
from continuum.pipeline.call import make_call
from continuum.prices import LOCAL_PREFIXES, Prices
from continuum.reporting.billing import Charge, Meter, rules_for
from continuum.reporting.breakers import Breaker, Costs, Tokenise, find_breakers
from continuum.reporting.estimates import Estimator, is_media
from continuum.reporting.logs import Logged
from continuum.reporting.noise import find_masks
from continuum.reporting.rearranging import find_remedies
from continuum.reporting.scratch import DiskDict
from continuum.reporting.simulation import replay_prompts
from continuum.reporting.spool import Spool

if TYPE_CHECKING:
    from continuum.reporting.exact import Tokeniser

DEFAULT_BUDGETS = tuple(megabytes * 10**6 for megabytes in (64, 256, 1000, 2000, 8000))
MAX_SCALE = 2.0
"""Usage that is further than this from the estimate is not of the prompts as they were logged."""


@dataclass
class Totals:
    requests: int = 0
    total_tokens: int = 0
    ideal_prefix_tokens: int = 0
    """Over all requests, the longest prefix shared with an earlier prompt, less a last token."""
    reported_tokens: int | None = None
    """What the log's own usage figures add up to."""
    input_cost: float | None = None
    """In US dollars, with the provider's cache used as well as these prompts allow."""
    uncached_input_cost: float | None = None
    expiry_cost: float | None = None

    def add(self, request: Logged, num_tokens: int, charge: Charge) -> None:
        self.requests += 1
        self.total_tokens += num_tokens
        self.ideal_prefix_tokens += num_tokens - charge.computed_tokens
        if request.prompt_tokens:
            self.reported_tokens = (self.reported_tokens or 0) + request.prompt_tokens
        if charge.cost is not None:
            self.input_cost = round((self.input_cost or 0) + charge.cost, 12)
            self.expiry_cost = round((self.expiry_cost or 0) + charge.expiry_cost, 12)
            uncached = (self.uncached_input_cost or 0) + charge.uncached_cost
            self.uncached_input_cost = round(uncached, 12)


@dataclass
class Analysis(Totals):
    exact_repeats: int = 0
    ideal_prefix_reuse: float = 0.0
    ideal_tokens_saved: int = 0
    """`ideal_prefix_tokens`, with exact repeats served whole."""
    estimated: bool = True
    by_model: dict[str, Totals] = field(default_factory=dict)
    by_memory: list[dict[str, Any]] = field(default_factory=list)
    breakers: list[Breaker] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remedies: list[Breaker] = field(default_factory=list)
    """What masks, `Unordered` and `session.trim` would save, each by itself."""


def analyze(
    log: Iterable[Logged | tuple[list[Any], dict[str, Any]]],
    model: str | None = None,
    budgets: Sequence[int] = DEFAULT_BUDGETS,
    on_request: Callable[[], object] = lambda: None,
    prices: Prices | None = None,
) -> Analysis:
    """`model` stands in for each request's own. Counts are exact if it is a local one."""
    result, spool, prices = Analysis(), Spool(), prices or Prices()
    tokenise: Tokenise = Estimator()
    page_bytes, num_media, num_others = 0, 0, 0
    for entry in log:
        request = _for_model(Logged(*entry), model)
        spool.add(request._replace(messages=(messages := [*map(_as_text, request.messages)])))
        contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
        for part in (part for parts in contents for part in parts if part["type"] != "text"):
            num_media += is_media(part)
            num_others += not is_media(part)
        on_request()
    if model and (exact := _tokeniser(model, result.notes)):
        tokenise, result.estimated, page_bytes = exact, False, exact.page_bytes()
    scales = _calibrate(spool, tokenise, result.notes) if result.estimated else {}
    make_meter = partial(Meter, prices, scales)
    costs, repeats = _count(spool, tokenise, make_meter(), result)
    if page_bytes:
        result.by_memory = [
            _within(budget, page_bytes, spool, tokenise, repeats, result) for budget in budgets
        ]
    result.remedies = find_masks(spool, costs, repeats)
    result.remedies += find_remedies(spool, costs, tokenise, make_meter)
    result.breakers = find_breakers(spool, costs, tokenise, make_meter)
    if num_media:
        result.notes.append(
            f"Images, sounds and files, taken as {MEDIA_TOKENS:,} tokens each: {num_media:,}"
        )
    if num_others:
        result.notes.append(f"Parts of other types, counted as their JSON: {num_others:,}")
    result.notes += filter(None, (_price_note(name, prices) for name in result.by_model))
    prices.warn_of_unmatched()
    return result


def _tokeniser(model: str, notes: list[str]) -> Tokeniser | None:
    """A log of Ollama's may be analysed on a machine that has no Ollama."""
    if not model.startswith(LOCAL_PREFIXES):
        return None
    try:
        require("analyze with a local model", "local", "transformers", "torch")
        from continuum.reporting.exact import Tokeniser

        exact = Tokeniser(model)
        if not model.startswith("hf:"):
            exact(Logged([{"role": "user", "content": "Hello"}], {}))  # it may have no template
    except ContinuumError as error:
        if model.startswith("hf:"):
            raise
        notes.append(f"Tokens are estimated: {error}")
        return None
    return exact


def _for_model(request: Logged, model: str | None) -> Logged:
    if not model:
        return request
    is_same = request.model in (model, model.partition(":")[2])
    return request._replace(model=model, prompt_tokens=request.prompt_tokens * is_same)


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Text parts are joined as the chat template joins them, so that breakers in them are found."""
    parts = message.get("content")
    if isinstance(parts, list) and all(part["type"] == "text" for part in parts):
        message = {**message, "content": "\n".join(part["text"] for part in parts)}
    spelled: dict[str, Any] = one_spelling(message)
    return spelled


def _calibrate(spool: Spool, tokenise: Tokenise, notes: list[str]) -> dict[str, float]:
    """For dollars only, so that the counts do not depend on whether a format has usage."""
    reported, estimated, scales = Counter[str](), Counter[str](), {}
    for _, request in spool:
        if request.prompt_tokens and not request.is_partial:
            reported[request.model] += request.prompt_tokens
            estimated[request.model] += len(tokenise(request))
    for model, num_tokens in reported.items():
        scale = num_tokens / estimated[model]
        found = f"The log's usage for {model or 'requests'} is {scale:.2f} times the estimate"
        if 1 / MAX_SCALE <= scale <= MAX_SCALE:
            scales[model] = scale
        notes.append(found + ("; dollars follow it" if model in scales else ", and is not used"))
    return scales


def _count(
    spool: Spool, tokenise: Tokenise, meter: Meter, result: Analysis
) -> tuple[Costs, array[int]]:
    """What each request costs, and whether it is an exact repeat."""
    costs, repeats, seen = Costs(), array("b"), DiskDict()
    by_model = defaultdict[str, Totals](Totals)
    for number, request in spool:
        try:
            tokens = tokenise(request)
        except InvalidRequest as error:
            raise InvalidRequest(f"request {number}: {error}") from None
        call = make_call("messages", request.messages, {**request.options, "model": ":"}, "")
        key = digest(request.model, call.body, ascii(call.draw))
        can_repeat = not call.is_sampled or call.has_seed or call.draw is not None
        repeats.append(seen.setdefault(key, number) != number and can_repeat)
        costs.add(charge := meter.charge(request, tokens))
        for totals in (result, by_model[request.model]):
            totals.add(request, len(tokens), charge)
        result.ideal_tokens_saved += len(tokens) - (0 if repeats[-1] else charge.computed_tokens)
    result.exact_repeats, result.by_model = sum(repeats), dict(by_model)
    result.ideal_prefix_reuse = result.ideal_prefix_tokens / result.total_tokens
    return costs, repeats


def _within(
    budget: int,
    page_bytes: int,
    spool: Spool,
    tokenise: Tokenise,
    repeats: array[int],
    result: Analysis,
) -> dict[str, Any]:
    saved, max_pages = result.ideal_tokens_saved, budget // page_bytes
    most_pages = pages_for(result.total_tokens - result.ideal_prefix_tokens) + 2 * result.requests
    if max_pages < most_pages:
        pairs = zip(spool, repeats, strict=True)
        prompts, again = tee(tokenise(each) for (_, each), is_repeat in pairs if not is_repeat)
        held = zip(again, replay_prompts(prompts, max_pages), strict=True)
        saved = result.total_tokens - sum(max(1, len(tokens) - n) for tokens, n in held)
    return {"bytes": budget, "tokens_saved": saved, "reuse": saved / result.total_tokens}


def _price_note(model: str, prices: Prices) -> str | None:
    price = prices.find(model)
    if price is None and not model:
        return "Requests that name no model have no dollars; give --model or --price"
    if price is None:
        return None if model.startswith("hf:") else f"{model} has no known price; give --price"
    if price.cached is None:
        return f"{model or 'The price'} has no rate for cached input, so reuse saves no dollars"
    if rules_for(model) is None:
        return f"The cache of {model or 'the model'} is taken to have no least length or lifetime"
    return None
