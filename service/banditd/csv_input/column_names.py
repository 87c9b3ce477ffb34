"""The names that analytics tools and people usually give to a column."""

import re
from functools import lru_cache

type Synonyms = tuple[frozenset[str], ...]
"""Sets of names in the form of `simplify_name`. A name of an earlier set is preferred."""

_WORD_PATTERN = re.compile(r"[A-Z]+(?![^\W\dA-Z_])|[A-Z]?[^\W\dA-Z_]+|\d+")
_FILLER_PATTERN = re.compile("count|did|has|is|n|name|no|nr|num|number|of|sum|total|unique|was")


def split_words(name: str) -> list[str]:
    """Return the case-folded words of a name such as `user_id`, `User ID` or `userId`."""
    return [word.casefold() for word in _WORD_PATTERN.findall(name)]


@lru_cache(maxsize=16_384)
def simplify_name(name: str) -> str:
    """Join the words of `name`, without a remark in brackets or a filler such as "total" or "number of"."""
    words = split_words(re.sub(r"\([^()%]*\)|\[[^\[\]%]*\]", "", name).replace("%", " percent "))
    return "".join([word for word in words if not _FILLER_PATTERN.fullmatch(word)] or words)


def define_synonyms(*groups: str) -> Synonyms:
    """Return `Synonyms` for groups of names that are separated by spaces."""
    return tuple(frozenset(group.split()) for group in groups)


VARIANT = define_synonyms(
    "variant variation variante arm",
    "variantkey variationkey testvariant experimentvariant abvariant testvariation experimentvariation",
    "variantid variationid armid",
    "group gruppe groupid testgroup experimentgroup abgroup abtestgroup treatmentgroup usergroup assignment",
    "treatment bucket condition version cell branch alternative recipe experience",
)
UNIT = define_synonyms(
    "unitid unit",
    "userid user uid",
    "visitorid visitor customerid customer clientid accountid memberid personid participantid subjectid",
    "anonymousid distinctid userpseudoid cookieid deviceid uuid",
)
PROBABILITY = define_synonyms(
    "probability propensity propensityscore pscore prob actionprob actionprobability assignmentprobability"
)
TIME = define_synonyms(
    "decidedat assignedat enrolledat exposedat assignmenttime exposuretime",
    "timestamp datetime eventtime eventtimestamp createdat",
    "date",
    "time",
)
EXPERIMENT = define_synonyms("experiment", "experimentid experimentkey", "test testid abtest")
VISITORS = define_synonyms(
    "visitors visitor besucher",
    "users participants samplesize samples sample units subjects trials recipients people n",
    "exposures exposed exposedusers assigned enrolled traffic total count size",
)
"""A name of the last set can also be an attribute in a file with one row per visitor."""
VIEWS = define_synonyms("sessions visits", "impressions views pageviews sent sends delivered")
"""The denominator of a summary that has no column of `VISITORS`."""
CONVERSIONS = define_synonyms(
    "reward rewards",
    "conversions conversion converted convert converters convertedusers convertedvisitors konversionen",
    "successes success outcome purchases purchase purchased purchasers bought buyers orders transactions"
    " signups signup signedup subscribed registrations leads goalcompletions",
    "clicks click clicked",
)
AMOUNTS = define_synonyms("revenue ordervalue purchasevalue amount spend sales value")
SCORES = define_synonyms("score rating")
