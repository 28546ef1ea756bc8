"""The default embedder and verifier, through a session."""

import runpy
import sys
from pathlib import Path

import pytest

from benchmarks.semantic_accuracy import measure_pairs
from continuum import Reason, Session
from continuum.cli.pairs import read_pairs
from continuum.tiers.semantic import EntailmentVerifier
from tests.semantic.support import ask, lookup
from tests.support.sessions import ROOT, python

pytestmark = pytest.mark.real

EXAMPLE = ROOT / "examples" / "semantic_faq.py"
MANUAL = " ".join(f"Rule {number} applies to all staff." for number in range(130))


@pytest.fixture
def session(path, echo):
    with Session.open(path, backends=echo.backends, semantic=True) as session:
        yield session


@pytest.mark.parametrize(
    ("stored", "same", "different"),
    [
        ("lock my card", "please lock my card", "unlock my card"),
        ("How big is Austria?", "How large is Austria?", "How big is Australia?"),
        [f"{MANUAL} {q}" for q in ("Who wrote this?", "Who authored this?", "Who signs this?")],
    ],
    ids=["antonym", "name", "900 shared tokens"],
)
def test_a_rewording_is_served_and_a_look_alike_is_not(session, echo, stored, same, different):
    first = ask(session, stored)
    assert (ask(session, same).text, len(echo.calls)) == (first.text, 1)
    assert ask(session, different).text == f"{different} #2"


def test_a_language_that_the_models_do_not_know_is_a_miss(session):
    ask(session, "Как включить звук?")
    miss = lookup(ask(session, "Как выключить звук?"))
    assert miss.reason is Reason.VETO and "English" in miss.detail


def test_entailment_must_hold_both_ways():
    verifier, broad, narrow = EntailmentVerifier(), "Tom has a pet.", "Tom has a dog."
    assert verifier.entailment(narrow, broad) > 0.9
    assert "entailment" in verifier(narrow, broad) and "entailment" in verifier(broad, narrow)


def test_a_plain_entailment_model_is_not_trusted_with_terms_that_changed_places():
    verifier = EntailmentVerifier(min_entailment=0)
    assert verifier("How do I lock my card?", "How can I lock my card?") is True
    assert "places" in verifier("Is tea better than milk?", "Is milk better than tea?")


def test_a_verifier_that_cannot_load_is_a_miss(session, tmp_path):
    (tmp_path / "empty").mkdir()
    session.semantic_cache().configure(verifier=EntailmentVerifier(tmp_path / "empty"))
    ask(session, "lock my card")
    miss = lookup(ask(session, "please lock my card"))
    assert miss.reason is Reason.UNAVAILABLE and "cannot load" in miss.detail


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.soak)])
def test_the_caps_hold_on_our_own_pairs(stride):
    """They are model-written and model-labelled, and the weights were fitted on them."""
    pairs = read_pairs(str(Path(__file__).with_name("pairs.jsonl")))[::stride]
    recall, false_hits, _, plain = measure_pairs(pairs)
    assert recall >= 0.7 and false_hits <= 0.02 < plain


@pytest.mark.parametrize(
    ("name", "count", "min_recall", "cap"),
    [("traps", 168, 0.7, 0.02), ("paws", 150, 0.5, 0.03), ("svamp", 50, 0, 0.01)],
)
@pytest.mark.soak
def test_the_caps_hold_on_the_optional_data(data, name, count, min_recall, cap):
    """The first `count` pairs, for time. The weights were fitted on those of PAWS."""
    pairs = read_pairs(str(data / "semantic" / f"{name}.jsonl"))[:count]
    recall, false_hits, _, plain = measure_pairs(pairs)
    assert (recall or 0) >= min_recall and false_hits <= cap < plain


def test_the_example_serves_only_its_rewordings(dense, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--model", dense])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    tiers = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[")]
    assert [n for n, line in enumerate(tiers) if line.startswith("[semantic]")] == [1, 4]


@pytest.mark.soak
def test_a_new_process_runs_the_example_and_loads_its_models_in_silence():
    code = """
        import os, runpy, sys
        os.environ.pop("HF_HUB_DISABLE_PROGRESS_BARS")
        os.dup2(1, 2)
        runpy.run_path(sys.argv.pop(), run_name="__main__")
    """
    lines = python(code, EXAMPLE).splitlines()
    assert len(lines) == 3 * 7
    assert [n for n, line in enumerate(lines[::3]) if line.startswith("[semantic]")] == [1, 4]
    assert (lines[5], lines[14]) == (lines[2], lines[11])
