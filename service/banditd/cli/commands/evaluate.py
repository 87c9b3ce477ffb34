"""`banditd evaluate`: estimate the reward of other policies from a decision log."""

import re
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any
lazy from tempfile import TemporaryDirectory

import click
lazy from rich.progress import Progress

from banditd.cli.api_client import ApiClient, add_connection_options
from banditd.cli.output import (
    build_table,
    create_progress_bar,
    escape_control_characters,
    format_count,
    print_json,
    print_line,
    print_renderables,
)
lazy from banditd.csv_input.errors import MissingColumnError
lazy from banditd.evaluation import Evaluation, Log, evaluate, read_log
lazy from banditd.evaluation.target import EVEN_SPLIT

MAX_DEFAULT_TARGETS = 100
NUMERIC_HEADINGS = ("effective\nsample", "inverse\npropensity", "self-\nnormalized", "doubly\nrobust")


def _parse_time(_context: click.Context, _option: click.Parameter, text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text else None
    except ValueError:
        raise click.BadParameter(f"{text!r} is not an ISO 8601 time such as 2026-03-01T09:30Z") from None


@click.command("evaluate")
@click.argument("source", metavar="FILE|EXPERIMENT")
@click.option(
    "--target",
    "targets",
    multiple=True,
    help="Policy to evaluate: a variant, 'even', or rules such as 'device=mobile:orange,blue'. "
    "Repeatable. Default: the even split and each variant.",
)
@click.option("--variant-column", "variant", default="variant", show_default=True)
@click.option("--probability-column", "probability", default="probability", show_default=True)
@click.option("--reward-column", "reward", default="reward", show_default=True)
@click.option(
    "--context", multiple=True, metavar="COLUMN", help="Context column. Repeatable. Default: context.*"
)
@click.option(
    "--since",
    callback=_parse_time,
    metavar="TIME",
    help="Exclude earlier decisions. ISO 8601; the default time zone is UTC.",
)
@click.option(
    "--time-column", "time", default="decided_at", show_default=True, help="Column that --since filters on."
)
@click.option(
    "--empty-reward", type=click.Choice(["zero", "unknown"]), help="How to interpret an empty reward cell."
)
@click.option("--include-open", is_flag=True, help="Include decisions whose reward window is still open.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@add_connection_options
def evaluate_targets(
    source: str, targets: tuple[str, ...], as_json: bool, url: str, key: str | None, **log_options: Any
) -> None:
    """Estimate what another policy would have earned, from a CSV log or an experiment.

    \b
    banditd evaluate button --target orange --target 'device=mobile:orange,blue'
    banditd evaluate log.csv --variant-column item --reward-column click
    """
    try:
        with create_progress_bar() as progress, TemporaryDirectory() as directory:
            path = Path(source)
            if not path.is_file():
                path = _download_decisions(source, url, key, Path(directory) / "decisions.csv", progress)
            with progress.open(path, "rb", description="Reading") as file:
                log = read_log(file, **log_options)
            if not targets and len(log.variants) > MAX_DEFAULT_TARGETS:
                raise ValueError(f"the log has {len(log.variants):,} variants; select some with --target")
            tracked_targets = progress.track(targets or [EVEN_SPLIT, *log.variants], description="Estimating")
            results = [evaluate(log, target) for target in tracked_targets]
    except MissingColumnError as error:
        hint = "Specify the columns with --variant-column, --probability-column and --reward-column."
        raise click.ClickException(escape_control_characters(f"{source}: {error}") + f"\n{hint}") from None
    except (ValueError, OSError) as error:
        raise click.ClickException(escape_control_characters(f"{source}: {error}")) from None
    if as_json:
        log_summary = {
            "decisions": len(log.reward),
            "still_open": log.still_open,
            "mean_reward": log.mean_reward,
        }
        print_json({**log_summary, "targets": [asdict(result) for result in results]})
    else:
        _print_results(log, results)


def _download_decisions(experiment: str, url: str, key: str | None, path: Path, progress: Progress) -> Path:
    """Save the decisions of `experiment` to `path`. Raise `ValueError` if it looks like a file name."""
    if experiment.lower().endswith(".csv") or not re.fullmatch(r"\w[\w.:-]*", experiment):
        raise ValueError("no such file")
    if not key:
        raise ValueError("no such file. If it is an experiment, specify a key with --key or BANDITD_KEY")
    task = progress.add_task("Downloading", total=None)
    with ApiClient(url, key) as api, path.open("wb") as file:
        api.download_export(experiment, "decisions.csv", file.write)
    progress.remove_task(task)
    return path


def _print_results(log: Log, results: list[Evaluation]) -> None:
    mean_text = "" if log.mean_reward is None else f", with a mean reward of {log.mean_reward:.4g}"
    excluded_text = f" Left out, with an open window: {log.still_open:,}." if log.still_open else ""
    print_line(f"{format_count(len(log.reward), 'decision')}{mean_text}.{excluded_text}")
    if rows := [row for result in results if not result.unsupported for row in _format_rows(result)]:
        print_line("What each target would have earned per decision, with its 95% interval:")
        print_renderables(
            "", build_table(["target", *NUMERIC_HEADINGS], rows, numeric_columns=NUMERIC_HEADINGS)
        )
    for reason in dict.fromkeys(result.unsupported for result in results if result.unsupported):
        targets = (result.target for result in results if result.unsupported == reason)
        print_line(f"No estimate for {', '.join(targets)}. {reason}")


def _format_rows(result: Evaluation) -> list[list[str]]:
    """Return a row of estimates and a row of their confidence intervals."""
    estimates = [*filter(None, (result.inverse_propensity, result.self_normalized, result.doubly_robust))]
    return [
        [
            result.target,
            f"{result.effective_sample_size:,.0f}",
            *(_format_number(estimate.value) for estimate in estimates),
        ],
        ["", "", *(" to ".join(map(_format_number, estimate.interval)) for estimate in estimates)],
    ]


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1e3 else f"{value:.3g}"
