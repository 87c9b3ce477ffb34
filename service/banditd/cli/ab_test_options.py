"""The options of `banditd simulate` that read a past A/B test."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from banditd.cli.arguments import parse_assignments
from banditd.cli.output import create_progress_bar, escape_control_characters, print_line
lazy from banditd.csv_input.errors import MissingColumnError
lazy from banditd.simulation import World, past_test

_READING_OPTIONS = ("variant_column", "reward_column", "visitors_column", "where", "sum_over")


def add_ab_test_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Decorator that adds --from, and the options that say how its file is read."""
    options = [
        click.option(
            "--from",
            "ab_test_path",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            help="CSV file of a past A/B test, with a row per variant or per visitor.",
        ),
        click.option("--variant-column", metavar="NAME", help="Column of the variant."),
        click.option("--reward-column", metavar="NAME", help="Column of the conversions, revenue or score."),
        click.option("--visitors-column", metavar="NAME", help="Column of the number of visitors."),
        click.option(
            "--where", multiple=True, metavar="NAME=VALUE", help="Read only these rows. Repeatable."
        ),
        click.option(
            "--sum-over", multiple=True, metavar="NAME", help="Column whose rows may be added up. Repeatable."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def read_ab_test(options: dict[str, Any]) -> World | None:
    """Return the world of the file that --from names, or None without that option."""
    if (path := options["ab_test_path"]) is None:
        if name := next((name for name in _READING_OPTIONS if options[name]), None):
            raise click.UsageError(f"--{name.replace('_', '-')} requires --from")
        return None
    try:
        with create_progress_bar() as progress, progress.open(path, "rb", description="Reading") as file:
            return past_test(
                file,
                variant=options["variant_column"],
                reward=options["reward_column"],
                visitors=options["visitors_column"],
                where=parse_assignments(options["where"]),
                sum_over=options["sum_over"],
                on_note=partial(print_line, stderr=True),
            )
    except MissingColumnError as error:
        hint = "Specify the columns with --variant-column, --reward-column and --visitors-column."
        raise click.ClickException(escape_control_characters(str(error)) + f"\n{hint}") from None
