"""Commands that check, back up and erase stored data."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from banditd.cli.api_client import ApiClient, pass_api_client
from banditd.cli.atomic_file import FILE_PATH_TYPE, write_atomically
from banditd.cli.local_engine import read_existing_config, run_with_engine
from banditd.cli.output import format_count, print_json, print_line
from banditd.errors import ConfigurationError, ConflictError, UnavailableError
lazy from banditd.database.backup import copy_sqlite
lazy from banditd.engine.engine import Engine
lazy from banditd.engine.maintenance.check import CheckResult
lazy from banditd.engine.rewards.orphans import ADOPTION_HINT


@click.command("check")
@click.argument("experiments", nargs=-1)
@click.option("--repair", is_flag=True, help="Repair the results that differ from the events.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def check_results(experiments: tuple[str, ...], repair: bool, as_json: bool) -> None:
    """Recount the results from the events, and compare them with the database and Redis.

    By default all experiments are checked. Run this command on the server; the service can keep serving
    traffic. The exit code is 1 if a mismatch remains, or if queued rewards wait for `banditd adopt-journal`.
    """

    async def run_checks(engine: Engine) -> tuple[list[CheckResult], int]:
        if not as_json:
            print_line(f"Checking {engine.database.description}{', and Redis' if engine.cache else ''}.")
        catalog = engine.catalog
        experiment_ids = experiments or sorted([*catalog.experiments, *catalog.unreadable_experiments])
        loaded_experiments = [await catalog.get_servable_experiment(name) for name in experiment_ids]
        runs = [run for item in loaded_experiments for run in (item, *catalog.earlier_runs.get(item.id, ()))]
        results = []
        async for result in engine.checker.check_consistency(runs, repair=repair):
            results.append(result)
            if not as_json:
                _print_check_result(result)
        orphan_count = 0
        with suppress(UnavailableError):  # The results already report an unreachable Redis.
            orphan_count = await engine.orphans.count_orphans()
        return results, orphan_count

    results, orphan_count = run_with_engine(run_checks)
    failure_count = sum(bool(result.mismatches) and not result.repaired for result in results)
    if as_json:
        print_json(
            {
                "ok": not (failure_count or orphan_count),
                "experiments": [_serialize_check_result(result) for result in results],
                "orphaned_rewards": orphan_count,
            }
        )
    elif failure_count:
        hint = "" if repair else " If the stores are reachable, run `banditd check --repair`."
        print_line(f"The check failed for {format_count(failure_count, 'experiment')}.{hint}")
    else:
        print_line(f"Results agree with the events in {format_count(len(results), 'experiment')}.")
    if orphan_count and not as_json:
        print_line(
            f"Redis has {format_count(orphan_count, 'queued reward')} of the database that this one was"
            f" copied from; {ADOPTION_HINT}."
        )
    sys.exit(1 if failure_count or orphan_count else 0)


def _print_check_result(result: CheckResult) -> None:
    state = "repaired" if result.repaired else "MISMATCH" if result.mismatches else "ok"
    print_line(f"{result.experiment}: {state} ({format_count(result.decisions, 'decision')})")
    for store, detail in result.mismatches:
        print_line(f"  {store}: {detail}")


def _serialize_check_result(result: CheckResult) -> dict[str, object]:
    """Return an element of `experiments` in the --json output, whose keys are documented."""
    return {
        "experiment": result.experiment,
        "decisions": result.decisions,
        "mismatches": [{"store": store, "detail": detail} for store, detail in result.mismatches],
        "repaired": result.repaired,
    }


@click.command("discard-cache")
def discard_cache() -> None:
    """Invalidate the Redis cache. Queued rewards are kept."""
    run_with_engine(lambda engine: engine.snapshot_sync.discard_cache())
    print_line("The cache is discarded. Workers fill it again from the database.")


@click.command("adopt-journal")
def adopt_journal() -> None:
    """Count the rewards that were queued for the database that this one was restored from.

    Run it only if this database has replaced that one, and never on a staging copy: the rewards are removed
    from the other database's journal.
    """
    count = run_with_engine(lambda engine: engine.orphans.adopt_orphans())
    print_line(f"Adopted {format_count(count, 'queued reward')}.")


@click.command("backup")
@click.argument("file", type=FILE_PATH_TYPE)
def back_up_database(file: Path) -> None:
    """Copy the embedded SQLite database to FILE. The service can keep running."""
    config = read_existing_config()
    if config.database_url:
        raise ConfigurationError("backup supports only SQLite; for Postgres, use `pg_dump --format=custom`")
    if file.exists():
        raise ConflictError(f"{file} exists, and a backup overwrites nothing")
    with write_atomically(file, mode=0o600) as temporary_path:
        copy_sqlite(config.sqlite_file, temporary_path)
    print_line(f"Copied {config.sqlite_file} to {file}.")


@click.command("erase")
@click.argument("unit_ids", nargs=-1, required=True)
@pass_api_client
def erase_units(api: ApiClient, unit_ids: tuple[str, ...]) -> None:
    """Delete the decisions and rewards of UNIT_IDS in all experiments. Aggregated results are kept."""
    for unit_id in unit_ids:
        response = api.send_request("POST", "units", "erase", body={"unit_id": unit_id})
        if experiment_ids := ", ".join(response["experiments"]):
            print_line(
                f"{unit_id}: erased from {experiment_ids}, with {format_count(response['rewards'], 'reward')}"
            )
        else:
            print_line(f"{unit_id}: no experiment has this unit")


COMMANDS: list[click.Command] = [check_results, discard_cache, adopt_journal, back_up_database, erase_units]
