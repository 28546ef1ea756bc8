"""The closed classes of English that the vetoes go by."""

from __future__ import annotations


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _spellings(text: str) -> dict[str, str]:
    """From groups between commas, each a standard form and then its other spellings."""
    groups = [group.split() for group in text.split(",")]
    return {word: group[0] for group in groups for word in group}


ARTICLES = _words("a an the")
COORDINATORS = _words("and or vs")
PREPOSITIONS = _words(
    """about above across after against along alongside among around as at before behind below
    beside between beyond by despite during except for from in inside like near of off on out
    outside over per since than through to toward under until up down upon via with within"""
)
NEGATIONS = _words("not no never none nor neither nobody nothing nowhere without non except")
FUNCTION_WORDS = (
    ARTICLES
    | COORDINATORS
    | PREPOSITIONS
    | _words(
        """i me my we us our you your he him his she her it its they them their this that these
        those there here what which who whom whose when where why how am is are was were be been
        being do does did have has had can could shall should will would may might must but if so
        because while some any please ok okay s"""
    )
)
FOREIGN_WORDS = _words(
    """el la los las una del que qué cómo cuál es por para con mi en y un le les des une du est
    et je pour dans comment quel quelle avec der das ein eine ist ich wie und nicht mit für von
    zu mein meine il di che è della um uma qual como não da het een van ik hoe wat och är jag hur
    det hvordan jak się czy nie bir ve apa yang dan ang"""
)
"""Frequent words of other languages that are written in Latin letters."""

VARIANTS = _spellings(
    """to into onto towards, vs versus, until till, ok okay, and &, % percent, + plus, one single,
    january jan, february feb, august aug, september sep sept, october oct, november nov,
    december dec, april apr"""
)
CONTRACTIONS = {"m": "am", "re": "are", "ve": "have", "ll": "will", "d": "would", "s": "s"}
NEGATED_VERBS = {"ca": "can", "wo": "will", "sha": "shall", "ai": "is"}

_ONES = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
NUMBERS = {
    **{word: value for value, word in enumerate(_ONES.split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
}
ORDINALS = {word: value for value, word in enumerate(_ORDINALS.split(), 1)}
MONTHS = _words(
    "january february march april may june july august september october november december"
)
MEASURES = _spellings(
    """km kilometer kilometre kms, meter metre, cm centimeter centimetre, mm millimeter millimetre,
    mile, yard yd, foot feet ft, inch inches, kg kilogram kilo, gram g, mg milligram,
    mcg microgram, lb pound, oz ounce, ton tonne, liter litre, ml milliliter millilitre, gallon,
    pint, quart, cup, tbsp tablespoon, tsp teaspoon, celsius centigrade, fahrenheit, kelvin, mph,
    kph kmh, ms millisecond, sec, minute, hour hr hourly, daily, week weekly, month monthly,
    year yr yearly annual annually, decade, century, bit, byte, kb kilobyte, mb megabyte,
    gb gigabyte, tb terabyte, $ dollar usd, € euro eur, £ gbp, ¥ yen jpy, cent, hundred, thousand,
    million, billion, trillion, dozen, half, quarter, twice double, triple, monday, tuesday,
    wednesday, thursday, friday, saturday, sunday, today, tonight, tomorrow, yesterday"""
) | {month: month for month in MONTHS - {"may"}}
"""Units, amounts and days: one question may not have any that the other lacks."""
