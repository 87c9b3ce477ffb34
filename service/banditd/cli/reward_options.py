"""The options of `create` and `update` for the reward and the context."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from banditd.cli.arguments import attach_options, drop_unset_fields, parse_assignments, window_option

_REWARD_FIELD_NAMES = ("type", "window", "goal", "currency", "direction", "source")
_OPTIONS = (
    click.option(
        "--reward", "type", metavar="TYPE", help="binary (the default), amount, score or preference."
    ),
    window_option,
    click.option("--goal", metavar="NAME", help="Goal that the policy optimizes. Default: conversion."),
    click.option("--currency", metavar="CODE", help="Currency to which all amounts are converted."),
    click.option(
        "--minimize",
        "direction",
        flag_value="minimize",
        help="Treat a lower score or conversion rate as better.",
    ),
    click.option("--maximize", "direction", flag_value="maximize", help="Treat a higher one as better."),
    click.option(
        "--from-browser", "source", flag_value="browser", help="Allow browser keys to report conversions."
    ),
    click.option("--from-server", "source", flag_value="server", help="Allow only server keys to do so."),
    click.option(
        "--context", multiple=True, metavar="NAME=A,B", help="Context attribute and its values. Repeatable."
    ),
)


def add_reward_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorator that adds the options, and passes the given ones as the API's `reward` and `context`."""

    @wraps(command)
    def invoke_command(*arguments: Any, context: tuple[str, ...], **options: Any) -> None:
        reward = drop_unset_fields(**{name: options.pop(name) for name in _REWARD_FIELD_NAMES})
        attributes = {
            name: [value.strip() for value in values.split(",")]
            for name, values in parse_assignments(context).items()
        }
        command(*arguments, reward=reward, context=attributes, **options)

    return attach_options(invoke_command, _OPTIONS)
