"""Panel builders for the dashboards. No panel names a data source, so all use Grafana's default one."""

from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.builders.table import Panel as TablePanel
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat


def _build_query(expression: str, legend: str = "", index: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(ascii_uppercase[index])


def _build_fixed_color(color: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(FieldColorModeId.FIXED).fixed_color(color)


def _build_stat_panel(title: str, query: prometheus.Dataquery) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .with_target(query.instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .span(4)
        .height(4)
    )


def build_number_panel(title: str, expression: str, unit: str = "short") -> stat.Panel:
    return (
        _build_stat_panel(title, _build_query(expression)).unit(unit).color_scheme(_build_fixed_color("text"))
    )


def build_range_panel(title: str, legend: str, estimate: str, low: str, high: str, unit: str) -> stat.Panel:
    """Return a panel of three numbers: an estimate, which `legend` names, and the limits of its interval."""
    return (
        _build_stat_panel(title, _build_query(estimate, legend))
        .with_target(_build_query(low, "from", 1).instant())
        .with_target(_build_query(high, "to", 2).instant())
        .text_mode(styles.BigValueTextMode.VALUE_AND_NAME)
        .unit(unit)
        .color_scheme(_build_fixed_color("text"))
    )


def build_threshold_panel(
    title: str, expression: str, unit: str = "short", threshold: float = 1
) -> stat.Panel:
    """Return a number panel that turns red when the value is at least `threshold`."""
    steps = [Threshold(color="green"), Threshold(value=threshold, color="red")]
    return (
        _build_stat_panel(title, _build_query(expression))
        .unit(unit)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )


def build_label_panel(title: str, text: str, expression: str, color: str = "text") -> stat.Panel:
    """Return a panel that shows the legend template `text`, in `color` if the value is at least 1."""
    steps = [Threshold(color="text"), Threshold(value=1, color=color)]
    return (
        _build_stat_panel(title, _build_query(expression, text))
        .text_mode(styles.BigValueTextMode.NAME)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )


def _build_time_series_panel(title: str, series: list[tuple[str, str]], unit: str) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    tooltip = (
        common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING)
    )
    return (
        timeseries.Panel()
        .title(title)
        .targets([_build_query(expression, name, i).range() for i, (name, expression) in enumerate(series)])
        .unit(unit)
        # Choosing colors by series name gives a variant the same color in every panel.
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
        .legend(legend)
        .tooltip(tooltip)
        .line_width(2)
        .show_points(styles.VisibilityMode.NEVER)
        .span(8)
        .height(8)
    )


def build_graph_panel(title: str, series: dict[str, str], unit: str) -> timeseries.Panel:
    """Return a line graph. `series` maps each legend template to its PromQL expression."""
    return _build_time_series_panel(title, list(series.items()), unit).axis_soft_min(0)


def build_share_panel(title: str, expression: str) -> timeseries.Panel:
    # Replicas are scraped at different moments, so the shares are scaled to add up.
    stacking = common.StackingConfig().mode(styles.StackingMode.PERCENT)
    return (
        build_graph_panel(title, {"{{variant}}": expression}, "percentunit")
        .stacking(stacking)
        .fill_opacity(60)
        .line_width(0)
    )


def build_interval_panel(
    title: str, estimate: str, low: str, high: str, unit: str, legend: str = "{{variant}}"
) -> timeseries.Panel:
    dashed_style = [
        DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [4, 4]}),
        DynamicConfigValue("custom.lineWidth", 1),
        DynamicConfigValue("custom.hideFrom", {"legend": True, "tooltip": False, "viz": False}),
    ]
    panel = _build_time_series_panel(
        title, [(legend, expression) for expression in (estimate, low, high)], unit
    )
    return panel.override_by_query("B", dashed_style).override_by_query("C", dashed_style)


def build_table_panel(title: str, columns: dict[str, tuple[str, str]]) -> TablePanel:
    """Return a table with one row per variant. `columns` maps each heading to an expression and a unit."""
    column_options = {
        "excludeByName": {"Time": True, "experiment": True},
        "renameByName": {"variant": "Variant"},
    }
    panel = (
        TablePanel()
        .title(title)
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(DataTransformerConfig("organize", options=column_options))
        .span(24)
        .height(7)
    )
    for index, (heading, (expression, unit)) in enumerate(columns.items()):
        panel.with_target(_build_query(expression, heading, index).instant().format(PromQueryFormat.TABLE))
        panel.override_by_name(
            f"Value #{ascii_uppercase[index]}",
            [DynamicConfigValue("displayName", heading), DynamicConfigValue("unit", unit)],
        )
    return panel
