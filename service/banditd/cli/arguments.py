"""Parse command-line arguments. This module checks only their syntax; the service validates the values."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import click
lazy import orjson


def validate_id(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str | None:
    """Click callback that rejects an empty id or one with a slash, which would address another route."""
    if value is not None and not re.fullmatch(r"[^/]+", value):
        raise click.BadParameter(f"an id must not be empty or contain a slash, got {value!r}")
    return value


def parse_fraction(text: str) -> float:
    """Return a number of either sign, written as "0.25" or "25%"."""
    if match := re.fullmatch(r"([+-]?(?:\d+\.?\d*|\.\d+)) ?(%?)", text):
        return float(match[1]) / (100 if match[2] else 1)
    raise ValueError(f"{text!r} is not a fraction or a percentage, such as 0.25 or 25%")


def parse_share(text: str) -> float:
    """Return a fraction from 0 to 1, written as "0.25" or "25%"."""
    with suppress(ValueError):
        if 0 <= (share := parse_fraction(text)) <= 1:
            return share
    raise ValueError(f"{text!r} is not a share from 0 to 1, such as 0.25 or 25%")


experiment_argument = click.argument("experiment", callback=validate_id)
traffic_option = click.option(
    "--traffic", metavar="SHARE", type=parse_share, help="Share of new units to enrol, such as 0.1 or 10%."
)
visibility_option = click.option(
    "--visibility",
    type=click.Choice(["browser", "server"]),
    help="Whether browser keys see it. By default payloads hide it, unless browsers report its rewards.",
)
policy_option = click.option("--policy", metavar="NAME", help="See `banditd policies`. Default: thompson.")
policy_parameters_option = click.option(
    "--set", "parameters", multiple=True, metavar="NAME=VALUE", help="Policy parameter. Repeatable."
)
control_share_option = click.option(
    "--control-share",
    metavar="SHARE",
    type=parse_share,
    help="Traffic that thompson reserves for the control, and for its best challenger. Default: 25%.",
)
window_option = click.option(
    "--window", metavar="TIME", help="Reward window, in seconds or as an ISO 8601 duration. Default: P7D."
)
description_option = click.option("--description", help="Description of the experiment.")


def attach_options(
    command: Callable[..., None], options: Sequence[Callable[..., Any]]
) -> Callable[..., None]:
    """Apply option decorators, so that the help lists them in the given order."""
    for option in reversed(options):
        command = option(command)
    return command


def parse_json_or_text(text: str) -> Any:
    """Return `text` parsed as JSON, or unchanged if it is not JSON. A malformed object or array raises."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if text.lstrip().startswith(("{", "[")):
            raise click.UsageError(
                f"{text!r} is not valid JSON ({error.msg}); if it is text, put it in double quotes"
            ) from None
        return text


def parse_variant(text: str) -> dict[str, Any]:
    """Return the API's variant object for `ID` or `ID=PAYLOAD`."""
    variant_id, separator, payload = text.partition("=")
    return {"id": variant_id, "payload": parse_json_or_text(payload)} if separator else {"id": variant_id}


def parse_assignments(arguments: Iterable[str]) -> dict[str, str]:
    """Return the values of `NAME=VALUE` arguments by name."""
    values: dict[str, str] = {}
    for argument in arguments:
        name, separator, value = argument.partition("=")
        if not (name and separator):
            raise click.UsageError(f"{argument!r} is not of the form NAME=VALUE")
        if name in values:
            raise click.UsageError(f"{name!r} is specified twice")
        values[name] = value
    return values


def parse_policy_parameters(arguments: Iterable[str]) -> dict[str, Any]:
    """Parse `NAME=VALUE` arguments. A number such as `.5` is not JSON; the service converts that string."""
    try:
        return {
            name: parse_share(text) if name == "control_share" else parse_json_or_text(text)
            for name, text in parse_assignments(arguments).items()
        }
    except ValueError as error:
        raise click.UsageError(f"control_share: {error}") from None


def build_policy(
    name: str | None, parameters: tuple[str, ...], control_share: float | None
) -> dict[str, Any]:
    """Return the API's policy object for --policy, --set and --control-share. It is empty without them."""
    if parameters and not name:
        raise click.UsageError("--set requires --policy")
    if control_share is not None:
        name, parameters = name or "thompson", (*parameters, f"control_share={control_share:f}")
    return drop_unset_fields(type=name) | parse_policy_parameters(parameters)


def drop_unset_fields(**fields: object) -> dict[str, object]:
    """Return the fields that the user specified, so that the service applies its defaults to the others."""
    return {name: value for name, value in fields.items() if value not in (None, (), {})}
