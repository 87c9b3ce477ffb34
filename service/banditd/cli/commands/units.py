"""`banditd import` and `banditd link`: bring in what another system knows about units."""

from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO

import click

from banditd.cli.api_client import ApiClient, ServiceUnavailableError, pass_api_client
from banditd.cli.output import create_progress_bar, format_count, print_line
from banditd.errors import InvalidInputError
lazy from banditd.cli.imports.import_file import ImportFile
lazy from banditd.cli.imports.sender import ROWS_PER_REQUEST, ImportSender, Outcomes
lazy from banditd.csv_input.errors import CsvInputError
lazy from banditd.database.import_staging import ImportStaging

_EXPECTED_STATUSES = ("recorded", "counted", "duplicate")


def _parse_pairs(
    _context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"must be {parameter.metavar}, got {pair!r}")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command("import")
@click.argument("arguments", metavar="[EXPERIMENT] FILE", nargs=-1, required=True)
@click.option("--rewards", "is_rewards_file", is_flag=True, help="FILE has one row per conversion or order.")
@click.option(
    "--variant",
    "variant_aliases",
    multiple=True,
    metavar="OLD=NEW",
    callback=_parse_pairs,
    help="Rename a variant of the file. Repeatable.",
)
@click.option(
    "--column",
    "column_overrides",
    multiple=True,
    metavar="FIELD=NAME",
    callback=_parse_pairs,
    help="Read FIELD from the column NAME, or with an empty NAME from none. Repeatable.",
)
@click.option("--dry-run", is_flag=True, help="Check the file, and send nothing.")
@pass_api_client
def import_file(
    api: ApiClient,
    arguments: tuple[str, ...],
    is_rewards_file: bool,
    variant_aliases: dict[str, str],
    column_overrides: dict[str, str],
    dry_run: bool,
) -> None:
    """Import the assignments and conversions of a test that ran elsewhere, from CSV.

    FILE needs the fields unit_id and variant. It may have decided_at, probability, reward, occurred_at,
    event_id, currency and the experiment's context attributes, and needs experiment if EXPERIMENT is omitted.
    Usual column names such as "User ID" are recognized. With --rewards it has no variant, and may have goal.

    The whole file is checked before anything is sent. It is safe to import a file again.
    """
    if len(arguments) > 2:
        raise click.UsageError(f"expected an experiment and one file, got {len(arguments)} arguments")
    experiment_id, path = (arguments[0] if len(arguments) == 2 else None), Path(arguments[-1])
    if not path.is_file():
        raise click.UsageError(
            f"FILE must be a regular file, since it is read several times; got {str(path)!r}"
        )
    with create_progress_bar() as progress, closing(ImportStaging()) as staging:
        task = progress.add_task("")

        def open_file(path: Path, description: str) -> BinaryIO:
            progress.reset(task, description=description)
            return progress.open(path, "rb", task_id=task, total=path.stat().st_size)

        file = ImportFile(path, open_file, column_overrides, is_rewards_file=is_rewards_file)
        try:
            ids_by_name = file.select_experiments(experiment_id)
            experiments = {
                name: api.send_request("GET", "experiments", name) for name in ids_by_name.values()
            }
            file.stage_rows(
                {name: experiments[key] for name, key in ids_by_name.items()}, variant_aliases, staging
            )
            for experiment in experiments.values():
                _check_experiment(experiment, staging, is_rewards_file)
        except CsvInputError as error:
            raise InvalidInputError(f"{path}: {error}. Nothing was imported.") from None
        sender = ImportSender(api, experiments, staging.count_units())
        progress.reset(task, description="Importing", total=staging.row_count)
        try:
            for rows in () if dry_run else batched(staging.stream_rows(), ROWS_PER_REQUEST, strict=False):
                sender.send_rows(rows)
                progress.advance(task, len(rows))
        except ServiceUnavailableError as error:
            message = f"{error.message}. Run the command again to continue; no row counts twice."
            raise ServiceUnavailableError(message) from None
    columns = ", ".join(f"{field} from {name!r}" for field, name in file.header_names.items())
    print_line(f"{'Checked' if dry_run else 'Read'} {format_count(staging.row_count, 'row')}: {columns}.")
    if file.skipped_row_count:
        print_line(f"Skipped {format_count(file.skipped_row_count, 'row')} of other experiments.")
    _print_outcomes("Decisions", sender.decisions)
    _print_outcomes("Rewards", sender.rewards)
    if sender.decisions.counts["rejected"] or sender.rewards.counts["rejected"]:
        raise click.ClickException("the service rejected some rows; the others were imported")


@click.command("link")
@click.argument("unit_id")
@click.argument("alias")
@pass_api_client
def link_unit(api: ApiClient, unit_id: str, alias: str) -> None:
    """Make ALIAS another id of the unit UNIT_ID, in every experiment."""
    result = api.send_request("POST", "units", "link", body={"unit_id": unit_id, "alias": alias})
    print_line("Linked the ids." if result["status"] == "linked" else "The ids were already linked.")


def _check_experiment(experiment: Any, staging: ImportStaging, is_rewards_file: bool) -> None:
    settings = experiment["reward"]
    if not is_rewards_file and experiment["state"] not in ("running", "paused"):
        raise CsvInputError(
            f"the state of {experiment['id']} is {experiment['state']}, not running or paused"
        )
    is_summed = is_rewards_file and settings["type"] == "amount"
    if is_summed and (rows := staging.find_repeated_reward(experiment["id"], settings["goal"])):
        raise CsvInputError(
            f"rows {rows[0]} and {rows[1]} are orders of one unit, which add up only if each has an id;"
            " name that column with --column event_id=NAME"
        )


def _print_outcomes(title: str, outcomes: Outcomes) -> None:
    if outcomes.counts:
        counts = ", ".join(f"{count:,} {status}" for status, count in outcomes.counts.most_common())
        print_line(f"{title}: {counts}.")
    for status, detail in outcomes.first_details.items():
        if status not in _EXPECTED_STATUSES:
            print_line(f"  The first {status} is {detail}.")
