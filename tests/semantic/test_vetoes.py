"""The rules alone. Every word counts as known to the model, but for a few."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from continuum.tiers.semantic.verifier import differing_parts
from continuum.tiers.semantic.vetoes import veto


def is_known(word):
    return word not in ("clonidine", "clonazepam", "pasword")


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ("List 3 books.", "List 8 books.", "number"),
        ("List twenty-one books.", "List twenty books.", "number"),
        ("Is -5 cold?", "Is 5 cold?", "number"),
        ("Is 1.5 enough?", "Is 15 enough?", "number"),
        ("Call me at 7 am.", "Call me at 7pm.", "identifier"),
        ("Is 2 kg a lot?", "Is 2 lb a lot?", "unit"),
        ("Is 20 MB a lot?", "Is 20 Mb a lot?", "unit"),
        ("Is it open on Friday?", "Is it open on Sunday?", "date"),
        ("Why does it start?", "Why won't it start?", "negation"),
        ("Where is Austria?", "Where is Australia?", "name"),
        ("Austria", "Australia", "name"),
        ("what is vitamin d for", "what is vitamin k for", "name"),
        ("what is clonidine for", "what is clonazepam for", "rare word"),
        ("What does ls -r do?", "What does ls -R do?", "identifier"),
        ("What is user_id?", "What is userId?", "identifier"),
        ("What is 12 * 4?", "What is 12 + 4?", "operator"),
        ("What is x[1:] for?", "What is x[:1] for?", "formula"),
        ("What does cd .. do?", "What does cd . do?", "operator"),
        ("What is !done for?", "What is done for?", "operator"),
        ("What is 5!", "What is 5?", "operator"),
        ("What is (2 + 3) * 4?", "What is 2 + (3 * 4)?", "formula"),
        ("What is 8 / 2?", "What is 2 / 8?", "formula"),
        ('Translate "I am happy".', 'Translate "I am glad".', "literal"),
        ("Fix this: she go home", "Fix this: she goes home", "literal"),
        ("Run this\nif x:\n  f()\n  g()", "Run this\nif x:\n  f()\ng()", "literal"),
        ("Как включить звук?", "Как выключить звук?", "English"),
        ("Wie öffne ich mein Konto?", "Wie schließe ich mein Konto?", "English"),
        ("What does 東京 mean?", "What does 京都 mean?", "English"),
    ],
)
def test_a_difference_that_changes_the_question_is_named(a, b, cause):
    assert cause in veto(a, b, is_known) and veto(b, a, is_known)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("List 21 books.", "List twenty-one books."),
        ("Is $1,000 enough?", "Is 1000 dollars enough?"),
        ("Who came 2nd on 3 May?", "Who came second on May 3rd?"),
        ("Is 30°C at 9am hot?", "Is 30 degrees Celsius at 9 a.m. hot?"),
        ("Is 5km far?", "Is 5 kilometres far?"),
        ("Why can't I log in?", "Why can I not log in?"),
        ("In Go, how do I sort?", "How do I sort in Go?"),
        ("In C++, what is 5 / 2?", "What is 5 / 2 in C++?"),
        ("Compare tea and milk.", "Compare milk and tea."),
        ("Is it safe to eat snow?", "Is snow safe to eat?"),
        ("How do I reset my pasword?", "How do I reset my password?"),
        ("What does 東京 mean?", "What is the meaning of 東京?"),
    ],
)
def test_another_spelling_or_a_moved_phrase_is_left_to_the_model(a, b):
    assert (veto(a, b, is_known), veto(b, a, is_known)) == (None, None)


WORDS = ["a", "to", "from", "twenty", "one", "May", "3", "-", "(", "'s", ":", '"', "\n ", "by", "é"]
TEXTS = st.text(max_size=40) | st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join)


@given(TEXTS, TEXTS)
def test_any_two_texts_get_the_same_verdict_both_ways(a, b):
    assert bool(veto(a, b, is_known)) == bool(veto(b, a, is_known))


def test_shared_sentences_are_cut_off_but_never_all():
    assert differing_parts("Hi. Who? Bye.", "Hi. Why? Bye.") == ("Who?", "Why?")
    assert differing_parts("Hi. Who?\n", "Hi. Who?\nBe brief.") == ("Who?", "Who?\nBe brief.")
