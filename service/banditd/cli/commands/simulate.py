"""`banditd simulate`: compare policies on simulated traffic."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from banditd.cli.ab_test_options import add_ab_test_options, read_ab_test
from banditd.cli.goal_options import parse_goal
from banditd.cli.output import (
    build_table,
    create_progress_bar,
    escape_control_characters,
    print_json,
    print_line,
    print_renderables,
)
from banditd.cli.participation_options import parse_factors
from banditd.presentation.numbers import format_days, format_share
from banditd.time_units import HOUR_SECONDS
lazy from banditd.simulation import PRESETS, Summary, World, WorldGoal, simulate
lazy from banditd.simulation.export import write_tables
lazy from banditd.simulation.plots import write_plots
lazy from banditd.simulation.policy_spec import list_compatible_policies
lazy from banditd.simulation.presets import SEASONAL_DRIFT
lazy from banditd.simulation.results import Look, Outcome
lazy from banditd.simulation.world import MEAN_ORDER_VALUE

DEFAULT_POLICIES = ("thompson", "learn", "epsilon_decreasing", "fixed")
DEFAULT_VISITORS = 10_000
DEFAULT_STEPS = 100
GOAL_FIELDS = {"id", "rates", "direction", "guardrail", "window", "delays", "noise"}
NUMERIC_HEADINGS = (
    "reward",
    "regret\n± 95%",
    "share\non best",
    "settles\nwrong",
    "reaches\nverdict",
    "visitors\nneeded",
)


def _parse_numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> list[float] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    try:
        return [float(part[:-1]) / 100 if part.endswith("%") else float(part) for part in parts]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 0.25,0.35") from None


def _parse_goals(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the arguments of each `WorldGoal`."""
    goals = []
    for text in texts:
        fields = parse_goal(text)
        if isinstance(fields, str) or "rates" not in fields or not fields.keys() <= GOAL_FIELDS:
            accepted = ", ".join(sorted(GOAL_FIELDS - {"id", "rates"}))
            raise click.BadParameter(f"{text!r} must have the form ID:rates=A,B,… and may add {accepted}")
        for name in fields.keys() - {"id", "direction"}:
            numbers = _parse_numbers(context, option, str(fields[name]).strip("[]")) or []
            numbers = [number * (3_600 if name in ("window", "delays") else 1) for number in numbers]
            fields[name] = numbers if name in ("rates", "delays") else numbers[0]
        goals.append(fields)
    return goals


@click.command("simulate")
@click.option(
    "--rates",
    metavar="A,B,…",
    callback=_parse_numbers,
    help="True conversion rates, or mean scores with --noise.",
)
@click.option(
    "--factor",
    "factors",
    multiple=True,
    metavar="NAME=A,B",
    help="Factor and its levels. --rates then lists the combinations, the last factor fastest. Repeatable.",
)
@add_ab_test_options
@click.option("--preset", metavar="NAME", help="Predefined scenario. See --presets.")
@click.option("--presets", "list_presets", is_flag=True, help="List the predefined scenarios.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="NAME",
    help="Policy as a name, as epsilon_greedy:epsilon=0.2 or as JSON, or 'all'. Repeatable.",
)
@click.option("--runs", type=click.IntRange(1, 100_000), default=100, help="Number of simulation runs.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Random seed.")
@click.option("--visitors", type=int, help=f"Visitors per run. Default with --rates: {DEFAULT_VISITORS:,}.")
@click.option("--steps", type=int, help=f"Weight updates per run. Default with --rates: {DEFAULT_STEPS}.")
@click.option("--days", type=float, help="Duration of a run in days. Default: 28.")
@click.option("--noise", type=float, help="Make the reward a Gaussian score with this standard deviation.")
@click.option("--minimize", is_flag=True, help="Treat a lower score or conversion rate as better.")
@click.option(
    "--other-goal",
    "goals",
    multiple=True,
    metavar="ID:rates=A,B,…",
    callback=_parse_goals,
    help="Secondary goal, such as errors:rates=1%,2%,direction=minimize,guardrail=0.1. Its window and delays"
    " are in hours. Repeatable.",
)
@click.option(
    "--orders",
    metavar="A,B,…",
    callback=_parse_numbers,
    help="Mean order value per variant. Makes the reward revenue.",
)
@click.option(
    "--delay", metavar="A[,B,…]", callback=_parse_numbers, help="Median hours until a reward arrives."
)
@click.option("--window", type=float, help="Reward window in hours. Default: 168 with --delay, otherwise 1.")
@click.option("--drift", is_flag=True, help="Add a weekly cycle, a three-day sale and a falling trend.")
@click.option("--joins", metavar="A,B,…", callback=_parse_numbers, help="Day on which each variant is added.")
@click.option(
    "--lift-prior",
    metavar="A,B,…",
    callback=_parse_numbers,
    help="An experiment's lift_prior. Default: that of a new installation.",
)
@click.option("--looks", type=click.IntRange(0), default=28, help="Verdict checks per run.")
@click.option(
    "--jobs",
    type=click.IntRange(1, 256),
    help="Worker processes. Default: one per CPU core for a long simulation.",
)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Directory for CSV files and plots.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
def simulate_policies(
    list_presets: bool,
    policies: tuple[str, ...],
    runs: int,
    seed: int,
    looks: int,
    jobs: int | None,
    output_directory: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare policies on simulated traffic, with the service's own learning code.

    \b
    banditd simulate --rates 0.25,0.35,0.55,0.60 --policy thompson --policy ucb
    banditd simulate --from results.csv --out plots
    """
    _require_optional_packages(needs_plots=output_directory is not None)
    if list_presets:
        for name, preset in PRESETS.items():
            click.echo(f"{name:17}{preset.description}")
        return
    try:
        world = _apply_options(_select_world(options), options)
        if not policies and options["preset"]:
            policies = PRESETS[options["preset"]].policies
        selected_policies = [
            policy for text in policies or DEFAULT_POLICIES for policy in _expand_policy_argument(text, world)
        ]
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)
        with create_progress_bar() as progress:
            task = progress.add_task("Simulating", total=runs)
            outcomes = simulate(
                world,
                selected_policies,
                runs,
                seed=seed,
                looks=looks,
                jobs=jobs,
                on_run=lambda: progress.advance(task),
            )
        _print_results(world, [outcome.summary() for outcome in outcomes], runs, seed, as_json)
        if looks and not as_json:
            _print_advice(outcomes)
            _print_factor_findings(world, outcomes)
        if output_directory:
            with progress.console.status("Drawing"):
                write_tables(world, outcomes, output_directory)
                write_plots(world, outcomes, output_directory)
            click.echo(f"CSV files and plots are in {output_directory}", err=True)
    except (ValueError, OSError) as error:
        raise click.ClickException(escape_control_characters(str(error))) from None


def _require_optional_packages(*, needs_plots: bool) -> None:
    """Import the simulator now, so that a missing package is reported before a long simulation starts."""
    try:
        import_module("banditd.simulation.plots" if needs_plots else "banditd.simulation")
    except ModuleNotFoundError as error:
        command = f"{sys.executable} -m pip install 'banditd[simulate]'"
        raise click.ClickException(f"{error}. Install the simulator's packages with: {command}") from None


def _select_world(options: dict[str, Any]) -> World:
    """Return the world that --rates, --from or --preset selects."""
    rates, ab_test_path, preset = options["rates"], options["ab_test_path"], options["preset"]
    if [rates, ab_test_path, preset].count(None) != 2:
        raise click.UsageError("Specify exactly one of --rates, --from and --preset.")
    if world := read_ab_test(options):
        return world
    if rates:
        return World(rates, noise=options["noise"], visitors=DEFAULT_VISITORS, steps=DEFAULT_STEPS)
    if preset not in PRESETS:
        raise ValueError(f"no preset {preset!r}. Choose from: {', '.join(PRESETS)}")
    return PRESETS[preset].world


def _apply_options(world: World, options: dict[str, Any]) -> World:
    """Return `world` with the values of the options that the user specified."""
    specified = {name: value for name, value in options.items() if value is not None}
    changes: dict[str, Any] = {
        name: specified[name]
        for name in ("visitors", "steps", "days", "noise", "joins", "lift_prior")
        if name in specified
    }
    changes.setdefault("steps", min(world.steps, changes.get("visitors", world.visitors)))
    if specified["minimize"]:
        changes["direction"] = "minimize"
    if specified["goals"]:
        changes["goals"] = [WorldGoal(**fields) for fields in specified["goals"]]
    if specified["factors"]:
        changes["factors"] = parse_factors(specified["factors"])
    if specified["drift"]:
        changes["drift"] = SEASONAL_DRIFT
    if "orders" in specified:
        changes["orders"] = None
        changes["order_sizes"] = [order / MEAN_ORDER_VALUE for order in specified["orders"]]
    if "delay" in specified:
        hours = specified["delay"] * len(world.rates) if len(specified["delay"]) == 1 else specified["delay"]
        changes |= {"delays": [delay * HOUR_SECONDS for delay in hours], "window": World.window}
    elif "preset" not in specified:
        # No verdict precedes the first closed window. Without delays, a long window would only postpone it.
        changes["window"] = HOUR_SECONDS
    if "window" in specified:
        changes["window"] = specified["window"] * HOUR_SECONDS
    return replace(world, **changes)


def _expand_policy_argument(text: str, world: World) -> list[Any]:
    return list_compatible_policies(world) if text == "all" else [text]


def _print_results(world: World, summaries: list[Summary], runs: int, seed: int, as_json: bool) -> None:
    best_reward = float(world.best_values @ world.arrivals)
    means = dict(
        zip(world.ids, (world.arrivals @ world.pooled_values / world.visitors).tolist(), strict=True)
    )
    if as_json:
        settings = {"visitors": world.visitors, "steps": world.steps, "runs": runs, "seed": seed}
        results = {"best_possible": best_reward, "policies": [asdict(summary) for summary in summaries]}
        print_json({"variants": means, **settings, **results})
        return
    means_text = ", ".join(f"{variant} {mean:.4g}" for variant, mean in means.items())
    print_line(f"True means: {means_text}. The best possible reward is {_format_number(best_reward)}.")
    print_line(f"Means of {runs:,} runs of {world.visitors:,} visitors in {world.steps:,} steps:")
    rows = [row for summary in summaries for row in _format_rows(summary)]
    print_renderables(
        "", build_table(["policy", *NUMERIC_HEADINGS], rows, numeric_columns=NUMERIC_HEADINGS), ""
    )
    if world.delays and world.window >= world.days * 86_400:
        print_line(
            "No reward window closes within the run, so there is no verdict. Change --window or --days."
        )
    elif any(summary.verdicts is not None and not summary.visitors_to_verdict for summary in summaries):
        print_line("Visitors needed is the median until a verdict, if half of the runs reach one.")
    error_rates = [
        f"{summary.policy} {summary.wrong_verdicts:.1%}" for summary in summaries if summary.wrong_verdicts
    ]
    if error_rates:
        print_line(f"Runs with a wrong verdict at any look: {', '.join(error_rates)}.")
    if any(goal.guardrail is not None for goal in world.goals):
        print_line("Runs in which a guardrail suspended a variant:")
        for summary in summaries:
            text = (
                f"{format_share(summary.suspensions)}, wrongly in {format_share(summary.wrong_suspensions)}"
            )
            if exposures := summary.exposures_to_suspension:
                text += f"; a harmful variant had been served to {exposures:,.0f} visitors"
            print_line(f"  {summary.policy}: {text}.")


def _print_advice(outcomes: Sequence[Outcome]) -> None:
    """Print the share of each policy's runs by their first advice, and the median time until it."""
    print_line("The advice, by share of runs:")
    for outcome in outcomes:
        counts = Counter(_describe_advice(run.verdict) for run in outcome.runs)
        text = ", ".join(
            f"{advice} {format_share(count / len(outcome.runs))}" for advice, count in counts.most_common()
        )
        if (days := outcome.summary().days_to_verdict) is not None:
            text += f"; the median verdict takes {format_days(days)}"
        print_line(f"  {outcome.policy}: {text}.")


def _print_factor_findings(world: World, outcomes: Sequence[Outcome]) -> None:
    """Print, for each policy and factor, the share of runs whose last report says that the factor matters."""
    if world.factors:
        print_line("Factors shown to matter at the end, by share of runs:")
    for outcome in outcomes:
        if reports := [run.looks[-1].factors for run in outcome.runs if run.looks and world.factors]:
            shares = {
                name: sum(report[name].matters for report in reports) / len(reports) for name in world.factors
            }
            text = ", ".join(f"{name} {format_share(share)}" for name, share in shares.items())
            print_line(f"  {outcome.policy}: {text}.")


def _describe_advice(verdict: Look | None) -> str:
    if verdict is None:
        return "wait"
    return f"ship {verdict.variant}" if verdict.action == "ship" else "keep the control"


def _format_rows(summary: Summary) -> list[list[str]]:
    """Return the row of a policy's statistics, followed by one row per policy parameter."""
    name, *parameters = re.split(r"[:,](?=\w+=)", summary.policy)
    interval = summary.regret_interval
    cells = [
        _format_number(summary.reward),
        _format_number(summary.regret)
        + (f" ± {_format_number(interval[1] - summary.regret)}" if interval else ""),
        f"{summary.share_on_best:.0%}",
        f"{summary.settled_wrong:.0%}",
        "-" if summary.verdicts is None else f"{summary.verdicts:.0%}",
        f"{summary.visitors_to_verdict:,}" if summary.visitors_to_verdict else "-",
    ]
    return [[name, *cells], *([f" {parameter}"] for parameter in parameters)]


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 1 else f"{value:.2g}"
