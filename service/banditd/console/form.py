"""The state of an HTML form: the submitted text and the validation error of each field.

A field's name is its dotted path in the request model, such as `reward.window`. That is how a validation
error is matched to its field.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Self
from urllib.parse import parse_qsl

from pydantic import JsonValue, ValidationError
from pydantic_core import ErrorDetails, from_json

from banditd.console.formatting import format_sentence
from banditd.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    PayloadTooLargeError,
    UnavailableError,
)
from banditd.learning.design import MAX_DURATION_SECONDS
from banditd.web.responses import get_status_code

MAX_FIELDS = 1_000
WHOLE_FORM = ""
"""The key in `Form.errors` of an error that belongs to no single field."""

_FIELD_GROUPS = ("variants", "policy", "reward", "context", "audience", "factors")
_UNITS_BY_SPELLING = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), ("seconds", 1)),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), ("minutes", 60)),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), ("hours", 3_600)),
    **dict.fromkeys(("d", "day", "days"), ("days", 86_400)),
    **dict.fromkeys(("w", "wk", "wks", "week", "weeks"), ("weeks", 604_800)),
}
_ACCEPTED_UNITS = "seconds, minutes, hours, days or weeks"
_MESSAGES_BY_PATTERN_FRAGMENT = {
    "[A-Za-z0-9_]": "use letters, digits and _ . : - only, with no spaces, and start with a letter or digit",
    "*?!": "write each pattern like checkout.*, with commas between them",
    "[A-Za-z]{3}": "use a code of three letters, such as EUR",
    "://": "write each origin like https://shop.example, with no path",
}


class Form:
    """Field values and errors, by field name, and the HTTP status with which to render them.

    On invalid text a `parse_*` method records an error and returns a placeholder, so that one submission
    reports all its errors. Check `errors` before acting on a parsed value.
    """

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})
        self.errors: dict[str, str] = {}
        self.edited_settings: set[str] = set()
        """Set by `edits.rebase_edits`."""
        self.experiment_id = ""
        """The id of the experiment that the form changes, which an error message must not capitalize."""
        self.status_code = 200

    @classmethod
    def from_body(cls, body: bytes) -> Self:
        """Parse a URL-encoded request body."""
        try:
            fields = parse_qsl(
                body.decode(errors="replace"), keep_blank_values=True, max_num_fields=MAX_FIELDS
            )
        except ValueError:
            raise PayloadTooLargeError(f"a form may have at most {MAX_FIELDS} fields") from None
        return cls({name: text.replace("\r\n", "\n") for name, text in fields})

    def __getitem__(self, name: str) -> str:
        """Return the field's text without surrounding whitespace, or "" if the field is absent."""
        return self.values.get(name, "").strip()

    def set_defaults(self, defaults: Mapping[str, str]) -> None:
        self.values = {**defaults, **self.values}

    def add_error(self, name: str, message: str, status_code: int = 422) -> None:
        """Record an error for the field `name`, unless it already has one."""
        self.errors.setdefault(name, format_sentence(message, self.experiment_id or self["id"]))
        self.status_code = status_code

    def list_rows(self, group: str) -> list[str]:
        """Return the names of the rows of a repeated group, such as `variants.0`."""
        return list(
            dict.fromkeys(name.rpartition(".")[0] for name in self.values if name.startswith(f"{group}."))
        )

    def compact_rows(self, group: str, *columns: str) -> list[str]:
        """Remove a group's blank rows, renumber the others to match the model's indexes, and list them."""
        rows = [
            {column: self.values.get(f"{row}.{column}", "") for column in columns}
            for row in self.list_rows(group)
        ]
        filled_rows = [row for row in rows if "".join(row.values()).strip()]
        self.values = {name: text for name, text in self.values.items() if not name.startswith(f"{group}.")}
        for index, row in enumerate(filled_rows):
            self.values |= {f"{group}.{index}.{column}": text for column, text in row.items()}
        return self.list_rows(group)

    def parse_percent(self, name: str, minimum: int = 0, maximum: int = 100) -> float:
        """Return a percentage from `minimum` to `maximum` as a fraction."""
        text = self[name].removesuffix("%").strip().replace(",", ".").replace("−", "-")
        if re.fullmatch(r"[+-]?(\d{1,5}(\.\d*)?|\.\d+)", text) and minimum <= Decimal(text) <= maximum:
            return float(Decimal(text) / 100)
        self.add_error(name, f"enter a percentage from {minimum} to {maximum}")
        return maximum / 100

    def parse_number(self, name: str) -> float:
        """Return a number that has a decimal point or comma. A percentage is converted to a fraction."""
        number = _parse_decimal(self[name].removesuffix("%").strip())
        if number is None:
            self.add_error(name, "enter a finite number with no thousands separator, such as 0.5 or 50%")
            return 0.5
        return float(number / 100 if self[name].endswith("%") else number)

    def parse_count(self, name: str) -> int:
        """Return a whole number, whose groups of three digits may be separated by commas or spaces."""
        if re.fullmatch(r"\d{1,12}|\d{1,3}([, ]\d{3}){1,3}", self[name]):
            return int(re.sub(r"\D", "", self[name]))
        self.add_error(name, "enter a whole number, such as 5000")
        return 1

    def parse_json(self, name: str) -> JsonValue:
        """Return the field's JSON value, or None if the field is empty."""
        try:
            value: JsonValue = from_json(self[name] or "null", allow_inf_nan=False)
        except ValueError as error:
            self.add_error(name, f"this is not JSON ({error}); put text in double quotes")
            return None
        return value

    def parse_list(self, name: str) -> list[str]:
        """Split the field at commas, tabs and line breaks. An item with `,` or `;` needs double quotes."""
        if ";" in re.sub(r'"[^"]*"', "", self[name]):
            self.add_error(
                name, "put commas between the items, or double quotes around one that has a semicolon"
            )
        try:
            lines = list(csv.reader(re.split(r"[\t\r\n]", self[name]), skipinitialspace=True))
        except csv.Error as error:
            self.add_error(name, str(error))
            return []
        return [item.strip() for line in lines for item in line if item.strip()]

    def parse_duration(self, name: str) -> str:
        """Convert text such as "7 days" to ISO 8601. ISO 8601 input is left for the model to validate."""
        text = self[name].lower()
        match = re.fullmatch(r"(?P<amount>[\d.,]+) *(?P<unit>[a-z]+)", text)
        if (
            match
            and match["unit"] in _UNITS_BY_SPELLING
            and (amount := _parse_decimal(match["amount"])) is not None
        ):
            unit, unit_seconds = _UNITS_BY_SPELLING[match["unit"]]
            if amount * unit_seconds > MAX_DURATION_SECONDS:
                self.add_error(name, f"enter at most {MAX_DURATION_SECONDS // unit_seconds:,} {unit}")
            elif amount * unit_seconds < 1:
                self.add_error(name, "enter at least 1 second")
            return f"P{'T' * (unit_seconds < 86_400)}{amount:f}{unit[0].upper()}"
        if re.fullmatch(r"[\d.]+", text):
            self.add_error(name, f"add a unit: {_ACCEPTED_UNITS}")
        elif not text.startswith("p"):
            self.add_error(name, f"write a duration as a number and one unit: {_ACCEPTED_UNITS}")
        return text.upper()

    @contextmanager
    def capture_errors(self, *, prefix: str = "", default_field: str = WHOLE_FORM) -> Iterator[None]:
        """Record the validation and engine errors that the block raises, and suppress them.

        `prefix` is the field path of the Pydantic model that the block validates. `default_field` receives
        an engine error that names no field of this form.
        """
        try:
            yield
        except ValidationError as error:
            # A union reports one error per member. The longest path belongs to the member that matched
            # best, so it is recorded first.
            for details in sorted(error.errors(), key=lambda details: -len(details["loc"])):
                path = [str(segment) for segment in details["loc"]]
                field = self._find_field([prefix, *path] if prefix else path)
                self.add_error(field, _format_validation_error(details))
        except (InvalidInputError, ConflictError, ForbiddenError) as error:
            if error.field and (field := self._find_field(error.field.split("."))):
                self.add_error(field, error.cause, get_status_code(error))
            else:
                self.add_error(default_field, str(error), get_status_code(error))
        except UnavailableError as error:
            message = f"{error}. The change may not have been saved: check, then submit the form again"
            self.add_error(WHOLE_FORM, message, 503)

    def _find_field(self, path: list[str]) -> str:
        """Return the longest prefix of `path` that names a field or a group, or `WHOLE_FORM`."""
        names = (".".join(path[:length]) for length in range(len(path), 0, -1))
        return next((name for name in names if name in self.values or name in _FIELD_GROUPS), WHOLE_FORM)


def _parse_decimal(text: str) -> Decimal | None:
    """Return None for text that is no number, or that is ambiguous, as "1,000" is."""
    is_number = re.fullmatch(r"[+-]?(\d{1,20}([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,3})?", text)
    is_ambiguous = re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text)
    return Decimal(text.replace(",", ".")) if is_number and not is_ambiguous else None


def format_percent_field(fraction: float) -> str:
    """Return the text that `Form.parse_percent` converts back to exactly `fraction`."""
    return f"{(Decimal(str(fraction)) * 100).normalize():f}"


def format_list_field(items: Iterable[str]) -> str:
    """Return the text that `Form.parse_list` converts back to `items`."""
    return ", ".join(map(_quote_list_item, items))


def _quote_list_item(item: str) -> str:
    return '"' + item.replace('"', '""') + '"' if re.search(r'[,;"]', item) else item


def _format_validation_error(details: ErrorDetails) -> str:
    """Reword a Pydantic error for display next to its field."""
    if details["type"] == "missing" or details["input"] in ("", []):
        return "enter the variants' names" if details["loc"] == ("variants",) else "this field is required"
    if details["type"] in ("float_parsing", "int_parsing", "int_from_float"):
        return "enter a number" if details["type"] == "float_parsing" else "enter a whole number"
    if details["type"] == "string_pattern_mismatch":
        for fragment, message in _MESSAGES_BY_PATTERN_FRAGMENT.items():
            if fragment in details["ctx"]["pattern"]:
                return message
        return "remove tabs, line breaks and other control characters"
    return re.sub(r"^(Input|String) ", "this ", details["msg"][:400].removeprefix("Value error, "))
