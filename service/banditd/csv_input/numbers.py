"""Parse numbers as spreadsheets format them: with digit grouping, a currency sign or a percent sign."""

import re

_CURRENCY_OR_PERCENT_SIGN = re.compile(r"[$€£¥%]")
_BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "ja"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "nein"), 0.0),
}
# Inner groups may have two digits, as in the Indian notation 12,34,567.
_NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{group_mark}'’\s]\d{{2,3}})*[{group_mark}'’\s]\d{{3}}"
        rf"|\d+|(?=[{decimal_mark}]\d))"
        rf"(?:[{decimal_mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for decimal_mark, group_mark in ((".", ","), (",", "."))
}
_GROUP_MARK_PATTERNS = {decimal_mark: re.compile(rf"[^-+\deE{decimal_mark}]") for decimal_mark in ".,"}
_COUNT_PATTERN = re.compile(r"([1-9]\d{0,2}(?:[.,'’\s]\d{2,3})*[.,'’\s]\d{3}|\d+)(?:[.,]0+)?")


def parse_number(text: str, decimal_mark: str) -> float | None:
    """Return the value of `text`, or None if it is not a number. `decimal_mark` is "." or ",".

    A percentage is divided by 100. "true" and "yes" are 1, and "false" and "no" are 0.
    """
    # Fast path for unformatted numbers: it covers nearly every cell at a fifth of the cost.
    if text.replace(decimal_mark, "", 1).isdecimal():
        return float(text.replace(decimal_mark, "."))
    numeral = _CURRENCY_OR_PERCENT_SIGN.sub("", text).strip().replace("−", "-")
    if not _NUMBER_PATTERNS[decimal_mark].fullmatch(numeral):
        return _BOOLEAN_VALUES.get(text.casefold())
    value = float(_GROUP_MARK_PATTERNS[decimal_mark].sub("", numeral).replace(decimal_mark, "."))
    return value / 100 if "%" in text else value


def parse_count(text: str) -> float | None:
    """Return the value of `text`, or None if it is not a non-negative integer.

    A count has no fraction, so a point or comma before the last three digits is a thousands separator.
    """
    if match := _COUNT_PATTERN.fullmatch(text):
        return float(re.sub(r"\D", "", match[1]))
    value = parse_number(text, ".") or parse_number(text, ",")
    return value if value and value > 0 and value.is_integer() and "%" not in text else None
