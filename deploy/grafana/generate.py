"""Generate the Grafana dashboards. Run `python -m deploy.grafana.generate` to rewrite the JSON files.

Metrics read from the database or Redis are equal on every replica, so queries aggregate them with `max`
(for a counter, the `max` of each replica's `rate`). Per-instance metrics are aggregated with `sum`.
"""

from pathlib import Path

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableRefresh,
    VariableSort,
)

from deploy.grafana.panels import (
    build_graph_panel,
    build_interval_panel,
    build_label_panel,
    build_number_panel,
    build_range_panel,
    build_share_panel,
    build_table_panel,
    build_threshold_panel,
)

OUTPUT_DIRECTORY = Path(__file__).parent / "dashboards"
EXPERIMENT_SELECTOR = '{experiment="$experiment"}'
GOAL_LABELS, GOAL_LEGEND = "goal, variant", "{{goal}}, {{variant}}"
HOT_PATH_SELECTOR = '{route=~".*/(choose|reward|rewards)|/(ofrep|webhooks)/.*"}'


def _query_value(metric: str, by: str = "variant") -> str:
    return f"max by (experiment, {by}) (banditd_{metric}{EXPERIMENT_SELECTOR})"


def _query_rate(metric: str, by: str = "variant") -> str:
    return f"max by (experiment, {by}) (rate(banditd_{metric}{EXPERIMENT_SELECTOR}[$__rate_interval]))"


def _query_experiment_value(metric: str) -> str:
    return f"max by (experiment) (banditd_{metric}{EXPERIMENT_SELECTOR})"


def _query_by_variant(metric: str) -> dict[str, str]:
    return {"{{variant}}": _query_value(metric)}


def _query_with_interval(metric: str, by: str = "variant") -> tuple[str, str, str]:
    return _query_value(metric, by), _query_value(f"{metric}_low", by), _query_value(f"{metric}_high", by)


def _query_labels(metric: str, label: str) -> str:
    """Add the placeholder "none", because a label panel with no series ignores its "no value" text."""
    placeholder = (
        f'label_replace(0 * {_query_experiment_value("experiment_info")}, "{label}", "none", "", "")'
    )
    return f"{_query_value(metric, by=label)} or on (experiment) {placeholder}"


def _query_challenger_value(metric: str) -> str:
    """Return the challenger's value of `metric`, with the label `lift` if that is provisional."""
    challenger = _query_value("challenger", by="variant, lift")
    return f"{challenger} * on (experiment, variant) group_left {_query_value(metric)}"


def _create_dashboard(name: str, *, time_range: str) -> dashboard.Dashboard:
    related_link = dashboard.DashboardLink("banditd").type(DashboardLinkType.DASHBOARDS).tags(["banditd"])
    return (
        dashboard.Dashboard(f"banditd {name}")
        .uid(f"banditd-{name}")
        .tags(["banditd"])
        .link(related_link)
        .time(f"now-{time_range}", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
    )


def build_experiment_dashboard() -> dashboard.Dashboard:
    experiment_variable = (
        dashboard.QueryVariable("experiment")
        .label("Experiment")
        .query("label_values(banditd_experiment_info, experiment)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
    )
    decisions = _query_rate("decisions_total")
    warnings = _query_labels("health_warning", "check")
    proven = _query_labels("beats_control", "variant")
    # A warning that could change the result outranks the verdict, as it does in the console.
    unreliable = _query_experiment_value("health_affects_result")
    advice = (
        f'label_replace({unreliable}, "action", "fix the warning first", "", "")'
        f" or on (experiment) {_query_value('advice', by='action, variant')}"
    )
    return (
        _create_dashboard("experiment", time_range="6h")
        .with_variable(experiment_variable)
        .with_panel(
            build_label_panel("Advice", "{{action}} {{variant}}", advice)
            .description("Ship a variant, keep the control, or wait. It does not affect traffic.")
            .span(8)
        )
        .with_panel(
            build_range_panel(
                "Lift, with its 95% interval",
                "{{variant}} {{lift}}",
                *(_query_challenger_value(f"lift{suffix}") for suffix in ("", "_low", "_high")),
                "percentunit",
            )
            .description("Over the control, for the variant to ship or else the best challenger.")
            .span(10)
        )
        .with_panel(
            build_number_panel("Time remaining", _query_experiment_value("days_remaining"), "d")
            .no_value("No verdict is awaited or in sight")
            .description("The estimated time until a verdict, at the current traffic.")
            .span(6)
        )
        .with_panel(
            build_label_panel(
                "State", "{{state}}, {{policy}}", _query_value("experiment_info", by="state, policy")
            )
        )
        .with_panel(
            build_label_panel("Health warnings", "{{check}}", warnings, color="orange").description(
                "Signs of an integration error. The console explains how to fix each one."
            )
        )
        .with_panel(build_number_panel("Decisions", f"sum({_query_value('decisions_total')})"))
        .with_panel(
            build_range_panel(
                "Gain over the control",
                "gain",
                *(_query_experiment_value(f"gain{suffix}") for suffix in ("", "_low", "_high")),
                "short",
            )
            .description("In units of reward, with its 95% interval.")
            .span(8)
        )
        .with_panel(
            build_label_panel("Beats the control", "{{variant}}", proven, color="green").description(
                "The variants that are proven better than the control."
            )
        )
        .with_panel(
            build_table_panel(
                "Variants",
                {
                    "Decisions": (_query_value("decisions_total"), "locale"),
                    "Conversions": (_query_value("conversions_total"), "locale"),
                    "Reward": (_query_value("net_reward"), "locale"),
                    "Q": (_query_value("q_value"), "none"),
                    "Estimate": (_query_value("estimate"), "none"),
                    "Lift": (_query_value("lift"), "percentunit"),
                    "Chance of being best": (_query_value("probability_best"), "percentunit"),
                    "Expected loss": (_query_value("expected_loss"), "none"),
                    "Weight": (_query_value("weight"), "percentunit"),
                },
            )
        )
        .with_row(dashboard.Row("Traffic"))
        .with_panel(
            build_share_panel(
                "Traffic share", f"{decisions} / on (experiment) group_left sum by (experiment) ({decisions})"
            ).description("The observed share of new units for each variant.")
        )
        .with_panel(
            build_share_panel("Weights", _query_value("weight")).description(
                "The share of new units that the policy assigns to each variant."
            )
        )
        .with_panel(
            build_graph_panel("Exploration (ε)", {"ε": _query_experiment_value("epsilon")}, "percentunit")
            .no_value("This policy has no ε")
            .max(1)
        )
        .with_row(dashboard.Row("Learning"))
        .with_panel(
            build_graph_panel("Q", _query_by_variant("q_value"), "none").description("The plain mean reward.")
        )
        .with_panel(
            build_interval_panel("Estimates", *_query_with_interval("estimate"), "none").description(
                "Corrected for late rewards and drift. The dashed lines are the 95% interval."
            )
        )
        .with_panel(
            build_interval_panel(
                "Lift over the control", *_query_with_interval("lift"), "percentunit"
            ).description("The dashed lines are the 95% interval.")
        )
        .with_panel(
            build_graph_panel(
                "Probability of being best", _query_by_variant("probability_best"), "percentunit"
            )
            .description("A posterior probability. Use the verdict to decide whether a variant has won.")
            .max(1)
            .span(12)
        )
        .with_panel(
            build_graph_panel("Expected loss", _query_by_variant("expected_loss"), "none")
            .description("The expected loss of reward per decision if you stop now and keep this variant.")
            .span(12)
        )
        .with_row(dashboard.Row("Other goals"))
        .with_panel(
            build_label_panel(
                "Suspended variants",
                "{{variant}}",
                _query_labels("variant_suspended", "variant"),
                color="red",
            )
            .description("They have breached a guardrail, and their units get the control.")
            .span(8)
        )
        .with_panel(
            build_label_panel(
                "Guardrails",
                "{{goal}}, {{variant}}: {{status}}",
                _query_value("guardrail", by="goal, variant, status"),
            )
            .no_value("This experiment has no guardrail")
            .span(16)
        )
        .with_panel(
            build_interval_panel(
                "Estimates by goal", *_query_with_interval("goal_estimate", GOAL_LABELS), "none", GOAL_LEGEND
            )
            .description("Corrected for late rewards and drift. The dashed lines are the 95% interval.")
            .span(12)
        )
        .with_panel(
            build_interval_panel(
                "Lift by goal", *_query_with_interval("goal_lift", GOAL_LABELS), "percentunit", GOAL_LEGEND
            )
            .description("Over the control. The dashed lines are the 95% interval.")
            .span(12)
        )
        .with_row(dashboard.Row("Rewards"))
        .with_panel(build_graph_panel("Conversions", _query_by_variant("conversions_total"), "locale"))
        .with_panel(
            build_graph_panel("Revenue", _query_by_variant("net_reward"), "locale").description(
                "All rewards, less refunds."
            )
        )
        .with_panel(
            build_graph_panel(
                "Reward outcomes", {"{{status}}": _query_rate("rewards_total", by="status")}, "cps"
            ).description(
                "Unmatched rewards are normal beside counted ones, if a checkout reports every buyer."
            )
        )
    )


def _query_total_rate(metric: str, by: str = "") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate(banditd_{metric}[$__rate_interval]))"


def _query_latency(quantile: float) -> dict[str, str]:
    buckets = _query_total_rate(f"request_duration_seconds_bucket{HOT_PATH_SELECTOR}", by="route, le")
    return {"{{route}}": f"histogram_quantile({quantile}, {buckets}) >= 0"}


def build_service_dashboard() -> dashboard.Dashboard:
    requests, failed = _query_total_rate("requests_total"), _query_total_rate('requests_total{status=~"5.."}')
    # Staleness spikes briefly when an idle experiment receives an event. `min_over_time` hides those spikes.
    lag = "min_over_time(banditd_weights_staleness_seconds[$__rate_interval])"
    return (
        _create_dashboard("service", time_range="1h")
        .variables([])
        .with_panel(build_number_panel("Instances up", 'sum(up{job="banditd"})'))
        .with_panel(build_number_panel("Request rate", requests, "reqps"))
        .with_panel(
            build_threshold_panel("Failing", f"{failed} / ({requests} > 0)", "percentunit", threshold=0.01)
        )
        .with_panel(
            build_threshold_panel(
                "Instances without a store", "count(min by (instance) (banditd_store_up) == 0) or vector(0)"
            )
        )
        .with_panel(build_threshold_panel("Rewards waiting", "max(banditd_journal_depth)"))
        .with_panel(
            build_number_panel(
                "Running experiments",
                'count(max by (experiment) (banditd_experiment_info{state="running"})) or vector(0)',
            )
        )
        .with_row(dashboard.Row("Requests"))
        .with_panel(
            build_graph_panel(
                "Requests", {"{{route}}": _query_total_rate("requests_total", by="route")}, "reqps"
            ).span(12)
        )
        .with_panel(
            build_graph_panel(
                "Errors",
                {"{{status}}": _query_total_rate('requests_total{status=~"[45].."}', by="status")},
                "reqps",
            )
            .description("4xx is the caller's mistake or a limit. 503 is overload or an outage.")
            .span(12)
        )
        .with_panel(build_graph_panel("Median latency", _query_latency(0.5), "s").span(12))
        .with_panel(build_graph_panel("99th percentile latency", _query_latency(0.99), "s").span(12))
        .with_row(dashboard.Row("Faults"))
        .with_panel(
            build_graph_panel(
                "Degraded answers",
                {
                    "control served": _query_total_rate("degraded_total"),
                    "rewards queued": _query_total_rate("queued_total"),
                },
                "cps",
            ).description("Responses sent while the database was unreachable.")
        )
        .with_panel(
            build_graph_panel(
                "Journal depth",
                {"waiting": "max(banditd_journal_depth)", "set aside": "max(banditd_journal_set_aside)"},
                "locale",
            ).description("Rewards that Redis holds until the database is reachable.")
        )
        .with_panel(
            build_graph_panel("Staleness of weights", {"worst experiment": f"max({lag})"}, "s").description(
                "The age of weights for which newer evidence is waiting."
            )
        )
        .with_panel(
            build_graph_panel(
                "Faults by kind", {"{{kind}}": _query_total_rate("faults_total", by="kind")}, "cps"
            ).span(12)
        )
        .with_panel(
            build_graph_panel(
                "Stores reached", {"{{store}}": "avg by (store) (banditd_store_up)"}, "percentunit"
            )
            .description("The share of instances that reach each store.")
            .max(1)
            .span(12)
        )
        .with_row(dashboard.Row("Webhooks"))
        .with_panel(
            build_graph_panel(
                "Webhook events",
                {"{{source}} {{outcome}}": _query_total_rate("webhook_events_total", by="source, outcome")},
                "cps",
            )
            .description(
                "bad_signature is a wrong secret or a stranger. unusable is mostly a purchase without a unit."
            )
            .span(24)
        )
    )


def render_dashboards() -> dict[str, str]:
    """Return the JSON text of each dashboard, by file name."""
    texts = {}
    builders = {"experiment.json": build_experiment_dashboard(), "service.json": build_service_dashboard()}
    for file_name, builder in builders.items():
        model = builder.build()
        for panel_id, panel in enumerate(model.panels or [], 1):
            panel.id_val = panel_id
        texts[file_name] = JSONEncoder(sort_keys=True, indent=2).encode(model) + "\n"
    return texts


if __name__ == "__main__":
    for name, text in render_dashboards().items():
        (OUTPUT_DIRECTORY / name).write_text(text)
