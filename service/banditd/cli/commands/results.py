"""Commands that print results and the change log."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from time import sleep, strftime
from typing import Any

import click
lazy from rich.console import Group, RenderableType
lazy from rich.live import Live

from banditd.cli.api_client import ApiClient, ServiceUnavailableError, pass_api_client
from banditd.cli.arguments import experiment_argument, validate_id
from banditd.cli.factor_table import render_factors
from banditd.cli.goal_results import render_goals
from banditd.cli.output import (
    build_table,
    build_text,
    create_console,
    format_challenger_lift,
    format_change,
    format_local_time,
    format_settings,
    json_option,
    print_json,
    print_line,
    print_renderables,
)
from banditd.presentation.advice import Advice
from banditd.presentation.goals import format_logged_variant
from banditd.presentation.numbers import format_gain, format_lift, format_probability, format_share

MAX_PRINTED_SEGMENTS = 12


@click.command("stats")
@experiment_argument
@click.option("--watch", "-w", is_flag=True, help="Refresh the output until Ctrl-C.")
@click.option(
    "--every",
    "interval_seconds",
    type=click.FloatRange(0.1, 86_400),
    default=2,
    help="Seconds between updates.",
)
@click.option("--run", type=click.IntRange(1), help="Run to show. Default: the current one.")
@json_option
@pass_api_client
def show_stats(
    api: ApiClient, experiment: str, run: int | None, watch: bool, interval_seconds: float, as_json: bool
) -> None:
    """Show the advice, the lift, the time remaining and each variant's results.

    Q is the unadjusted mean reward. The estimate corrects it for late rewards and drift. With --watch,
    --json prints one line per update.
    """

    def fetch_stats() -> Any:
        return api.send_request("GET", "experiments", experiment, "stats", **({"run": run} if run else {}))

    if not watch:
        if as_json:
            print_json(fetch_stats())
        else:
            print_renderables(_render_stats(fetch_stats()))
        return
    with suppress(KeyboardInterrupt):
        reports = _poll_stats(fetch_stats, interval_seconds)
        if as_json:
            for report in reports:
                print_json(report, indent=None)
        elif not create_console().is_terminal:
            for report in reports:
                print_renderables(_render_stats(report), "")
        else:
            with Live(console=create_console(), auto_refresh=False) as display:
                for report in reports:
                    display.update(_render_stats(report), refresh=True)


def _poll_stats(fetch_stats: Callable[[], Any], interval_seconds: float) -> Iterator[Any]:
    """Yield stats indefinitely. An outage is retried, unless the first request fails."""
    yield fetch_stats()
    is_unavailable = False
    while True:
        sleep(interval_seconds)
        try:
            yield fetch_stats()
            is_unavailable = False
        except ServiceUnavailableError as error:
            if not is_unavailable:
                print_line(f"{strftime('%X')} {error.message}; retrying", stderr=True)
            is_unavailable = True


def _render_stats(report: dict[str, Any]) -> Group:
    title_fields = [report["state"], report["policy"], f"{report['count']:,} decisions"]
    if report["epsilon"] is not None:
        title_fields.insert(2, f"ε {report['epsilon']:.3g}")
    if report.get("run", 1) > 1:
        title_fields.insert(0, f"run {report['run']}")
    advice = Advice.from_stats(report)
    renderables: list[RenderableType] = [
        build_text(f"{report['experiment']}: {', '.join(title_fields)}", "bold"),
        "",
        *_render_advice(advice),
        "",
        *_render_warnings(report["health"], affects_result=True),
        build_text(advice.summary),
        *_render_warnings(report["health"], affects_result=False),
        "",
        _render_variants(report["variants"]),
        "",
    ]
    if proven_ids := report["verdict"]["beats_control"]:
        renderables.append(build_text(f"Proven better than the control: {', '.join(proven_ids)}."))
    if report["gain_interval"]:
        gain = format_gain(report["gain"], report["gain_interval"])
        renderables.append(build_text(f"Gain over the control: {gain}."))
    renderables += (build_text(f"Note: {note}") for note in advice.list_notes())
    for goal, revenue in report["revenue"].items():
        renderables += ["", _render_revenue(goal, revenue)]
    renderables += render_goals(report["goals"], _format_estimate)
    if report["factors"]:
        renderables += ["", *render_factors(report["factors"])]
    if report["context"]:
        renderables += ["", *_render_context(report["context"])]
    return Group(*renderables)


def _render_advice(advice: Advice) -> list[RenderableType]:
    label = "Outcome" if advice.status == "finished" else "Advice"
    lift = format_challenger_lift(advice) or f"None. {advice.lift.detail}."
    return [
        build_text(f"{label}: {'. '.join(advice.action)}.", "bold"),
        build_text(f"Lift over the control (95% interval): {lift}"),
        build_text(f"Time remaining: {'. '.join(advice.time_remaining)}."),
    ]


def _render_warnings(checks: list[dict[str, Any]], *, affects_result: bool) -> list[RenderableType]:
    """Render the health warnings that could change the result, or else the others."""
    lines: list[RenderableType] = [
        build_text(f"Warning: {check['message']}", "bold yellow" if affects_result else "yellow")
        for check in checks
        if check.get("affects_result", True) == affects_result
    ]
    if lines and affects_result:
        lines.append(build_text("This could change the result. Fix it before you act on the verdict below."))
    return lines


def _render_variants(variants: list[dict[str, Any]]) -> RenderableType:
    headings = ("share", "decisions", "conv.", "Q", "estimate (95%)", "lift", "P(best)")
    rows = (
        (
            variant["id"],
            "retired"
            if variant["retired"]
            else "suspended"
            if variant["suspended"]
            else format_share(variant["weight"]),
            f"{variant['count']:,}",
            f"{variant['conversions']:,}",
            _format_number(variant["q"]),
            _format_estimate(variant),
            "-" if variant["lift"] is None else format_lift(variant["lift"]),
            "-" if variant["probability_best"] is None else format_probability(variant["probability_best"]),
        )
        for variant in variants
    )
    return build_table(("variant", *headings), rows, numeric_columns=set(headings) - {"estimate (95%)"})


def _render_revenue(goal: str, revenue: dict[str, Any]) -> RenderableType:
    headings = ("orders", "gross", "refunds", "net")
    rows = []
    for variant_id, totals in revenue["variants"].items():
        gross, net = round(totals["gross"], 2), round(totals["net"], 2)
        amounts = (f"{amount:,.2f}" for amount in (gross, gross - net, net))
        rows.append((variant_id, f"{totals['orders']:,}", *amounts))
    title = f"{goal} in {revenue['currency']}" if revenue["currency"] else goal
    return build_table((title, *headings), rows, numeric_columns=set(headings))


def _render_context(context: dict[str, Any]) -> Iterator[RenderableType]:
    relevant_attributes = [attribute["name"] for attribute in context["attributes"] if attribute["matters"]]
    yield build_text(f"Attributes that matter: {', '.join(relevant_attributes) or 'none so far'}.")
    rows = [
        (
            " ".join(map("=".join, segment["context"].items())),
            f"{segment['count']:,}",
            segment["leader"] or "-",
        )
        for segment in context["segments"]
    ]
    if rows:
        yield build_table(
            ("segment", "decisions", "leader"), rows[:MAX_PRINTED_SEGMENTS], numeric_columns={"decisions"}
        )
    if len(rows) > MAX_PRINTED_SEGMENTS:
        yield build_text(f"Use --json to see {len(rows) - MAX_PRINTED_SEGMENTS} smaller segments.")


def _format_estimate(stats: dict[str, Any]) -> str:
    interval = " ({}–{})".format(*map(_format_number, stats["interval"])) if stats["interval"] else ""
    return _format_number(stats["estimate"]) + interval


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@click.command("changes")
@click.argument("experiment", required=False, callback=validate_id)
@click.option(
    "--limit", type=click.IntRange(1, 1000), default=20, help="Maximum number of changes, newest first."
)
@json_option
@pass_api_client
def list_changes(api: ApiClient, experiment: str | None, limit: int, as_json: bool) -> None:
    """Show the change log, with the author and time of each change.

    Without EXPERIMENT, the log covers all experiments and keys, and requires an admin key.
    """
    path = ("experiments", experiment, "changes") if experiment else ("changes",)
    response = api.send_request("GET", *path, limit=limit)
    if as_json:
        print_json(response)
        return
    for change in response["changes"]:
        action = " ".join(filter(None, (change["action"], change["experiment_id"])))
        print_line(f"{format_local_time(change['at'])}  {action}, by {change['actor']}")
        for detail in _format_change_details(change["detail"]):
            print_line(f"  {detail}")


def _format_change_details(detail: dict[str, Any]) -> Iterator[str]:
    for name, value in detail.items():
        if name == "variants":
            yield "variants: " + ", ".join(map(format_logged_variant, value))
        elif isinstance(value, dict) and value.keys() == {"from", "to"}:
            yield f"{name}: {format_change(value['from'], value['to'])}"
        elif value not in ("", [], None):
            yield f"{name}: {format_settings(value) if isinstance(value, dict) else value}"


COMMANDS: list[click.Command] = [show_stats, list_changes]
