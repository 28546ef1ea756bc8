"""The default verifier, its signals, and the fitting of its weights."""

import numpy as np
import pytest
import torch
from transformers import DebertaV2Config, DebertaV2Model

from benchmarks import semantic_fit
from continuum import InvalidRequest
from continuum.cli.pairs import Pair
from continuum.tiers.semantic import ParaphraseVerifier
from continuum.tiers.semantic.order import reordering
from continuum.tiers.semantic.paraphrase import load_deberta
from continuum.tiers.semantic.words import words_of

STORY = (
    "our team of engineers, who work from several cities and seldom meet, has been asked by the "
    "board to find out why the nightly export of customer records keeps getting"
)


@pytest.mark.real
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("How do I lock my card?", "How do I unlock my card?"),
        ("How do I import it?", "How do I export it?"),
        ("Who is the mayor?", "Who was the mayor?"),
        ("What is my name?", "What is your name?"),
        ("Is tea better than milk?", "Is milk better than tea?"),
        ("How is chocolate milk made?", "How is milk chocolate made?"),
        ("Fly from Rome to Oslo.", "Fly to Rome from Oslo."),
        ("Does heat cause rust?", "Is heat caused by rust?"),
        ("List the effects of tea.", "List the side effects of tea."),
        (f"Help {STORY} slower.", f"Help {STORY} larger."),
    ],
)
def test_a_look_alike_that_no_veto_knows_scores_too_low(a, b):
    assert "they score only" in str(ParaphraseVerifier()(a, b))


@pytest.mark.real
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("In Go, how do I sort?", "How do I sort in Go?"),
        ("Is it safe to eat snow?", "Is snow safe to eat?"),
        (f"Help {STORY} bigger.", f"Help {STORY} larger."),
    ],
)
def test_a_rewording_is_served_whichever_came_first(a, b):
    verifier = ParaphraseVerifier()
    assert verifier(a, b) is True and verifier.signals(a, b) == verifier.signals(b, a)


@pytest.mark.real
def test_min_score_sets_the_bar():
    assert "score" in ParaphraseVerifier(1)("How do I lock it?", "How can I lock it?")
    assert ParaphraseVerifier(0)("How do I lock it?", "How do I unlock it?") is True


@pytest.mark.real
def test_what_the_model_cannot_read_whole_is_refused():
    digits = " ".join(str(7**power) for power in range(20, 60))
    assert "too long" in ParaphraseVerifier(0)(f"Add {digits}", f"Sum {digits}")
    assert "no text" in ParaphraseVerifier(0)(" ", "the")


@pytest.mark.parametrize("min_score", [-0.1, 70, "high", float("nan")])
def test_a_min_score_that_is_no_share_is_refused(min_score):
    with pytest.raises(InvalidRequest, match="min_score must be from 0 to 1"):
        ParaphraseVerifier(min_score)


def test_leaving_out_unreachable_positions_changes_no_state():
    torch.manual_seed(0)
    config = DebertaV2Config(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.5,
        max_position_embeddings=64,
        position_buckets=16,
        relative_attention=True,
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
    )
    model = DebertaV2Model(config).eval()
    texts = [torch.randint(50, (2, length)) for length in (3, 40, 9, 16, 17, 5)]
    expected = [model(ids).last_hidden_state for ids in texts]
    load_deberta(lambda **options: model)
    for ids, states in zip(texts, expected, strict=True):
        torch.testing.assert_close(model(ids).last_hidden_state, states)
    assert model.encoder.layer[1].attention.self.pos_ebd_size == 5


@pytest.mark.parametrize(
    ("a", "b", "found"),
    [
        ("brew strong tea", "please brew strong tea", set()),
        ("compare tea and milk", "compare milk and tea", {"listed"}),
        (
            "Ann owes Bob",
            "Bob owes Ann",
            {"pivoted", "adjacent", "displaced", "num_new_neighbours"},
        ),
        ("use tea for milk", "try milk as tea", {"apart"}),
        ("price of tea", "tea price", {"joined", "num_new_neighbours"}),
        ("sort in Go", "in Go, sort", {"fronted", "num_new_neighbours"}),
        ("race horse", "horse race", {"adjacent", "num_new_neighbours"}),
        ("to tea from milk", "to milk from tea", {"pivoted", "displaced"}),
    ],
)
def test_each_way_of_moving_terms_has_its_signal(a, b, found):
    signals = reordering(words_of(a), words_of(b))._asdict()
    assert {name for name, value in signals.items() if value} == found


def test_fitted_weights_apply_to_unscaled_signals():
    generator = np.random.default_rng(0)
    signals = {"entailment": generator.normal(50, 9, (400, 2)), "order": generator.random((400, 1))}
    labels = signals["entailment"][:, 1] > 50
    weights = semantic_fit.fit(signals, labels, np.ones(400))
    log_odds = weights["bias"] + sum(rows @ weights[name] for name, rows in signals.items())
    assert ((log_odds > 0) == labels).mean() > 0.95


def test_pairs_that_share_a_text_fall_in_one_fold():
    pairs = [Pair(a, b, True, 0) for a, b in ("ab", "cd", "xy", "bd")]
    first, second, other, link = semantic_fit.groups_of(pairs)
    assert first == second == link != other
