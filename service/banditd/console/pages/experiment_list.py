"""The list of experiments, with search, filters and pagination."""

import asyncio
import math
from collections.abc import Callable, Mapping

from starlette.responses import Response

from banditd.console.experiment_summary import ExperimentSummary
from banditd.console.routing import PageRequest, register_page
from banditd.domain.experiment import Experiment
from banditd.domain.experiment_filter import ExperimentFilter
from banditd.domain.stats import Stats

PAGE_SIZE = 50
MAX_SEARCH_LENGTH = 200
VIEW_FILTERS: dict[str, Callable[[ExperimentSummary], bool]] = {
    "all": lambda summary: True,
    "attention": lambda summary: summary.needs_attention,
    "draft": lambda summary: summary.experiment.state == "draft",
    "running": lambda summary: summary.experiment.state == "running",
    "paused": lambda summary: summary.experiment.state == "paused",
    "finished": lambda summary: summary.experiment.state == "finished",
}


@register_page("GET", "/console", "signed_in")
async def show_experiment_list(page: PageRequest) -> Response:
    catalog = page.engine.catalog
    await catalog.try_refresh()
    report_rows, _ = await page.engine.queries.get_overview()
    reports = {row.experiment: row.report for row in report_rows}
    experiments = {experiment.key: experiment.definition for experiment in catalog.experiments.values()}
    search_text = page.get_query_text("q")[:MAX_SEARCH_LENGTH]
    owner, tag = (page.get_query_text(name)[:MAX_SEARCH_LENGTH] for name in ("owner", "tag"))
    label_filter = ExperimentFilter(owner=owner, tag=[tag])
    candidates = {
        key: experiment for key, experiment in experiments.items() if label_filter.matches(experiment)
    }
    # Parsing every report would block the event loop.
    matches = await asyncio.to_thread(_search_experiments, candidates, reports, search_text)
    views = {name: list(filter(predicate, matches)) for name, predicate in VIEW_FILTERS.items()}
    view = page.get_query_text("view") if page.get_query_text("view") in views else "all"
    page_count = max(1, math.ceil(len(views[view]) / PAGE_SIZE))
    page_number = min(page.get_query_integer("page") or 1, page_count)
    return await page.render_page(
        "experiment_list.html",
        has_experiments=bool(experiments),
        unavailable_ids=list(catalog.unreadable_experiments),
        search_text=search_text,
        owner=owner,
        tag=tag,
        owners=_list_labels([owner, *(experiment.owner for experiment in experiments.values())]),
        tags=_list_labels([tag, *(item for experiment in experiments.values() for item in experiment.tags)]),
        view=view,
        view_counts={name: len(summaries) for name, summaries in views.items()},
        summaries=views[view][(page_number - 1) * PAGE_SIZE : page_number * PAGE_SIZE],
        page_number=page_number,
        page_count=page_count,
    )


def _list_labels(labels: list[str | None]) -> list[str]:
    """Return the distinct labels in alphabetical order. Of several spellings, the first is kept."""
    by_folded = {label.casefold(): label for label in reversed(labels) if label}
    return [by_folded[folded] for folded in sorted(by_folded)]


def _search_experiments(
    experiments: Mapping[int, Experiment], reports: Mapping[int, str], search_text: str
) -> list[ExperimentSummary]:
    """Return the matches: those that need attention first, finished ones last, and otherwise newest first.

    Both mappings are indexed by experiment key. A report is the JSON of a `Stats`.
    """
    terms = search_text.casefold().split()
    matches = [
        ExperimentSummary(experiment, Stats.model_validate_json(reports[experiment_key]))
        for experiment_key, experiment in experiments.items()
        if experiment_key in reports and _matches_terms(experiment, terms)
    ]
    matches.sort(key=lambda summary: summary.experiment.created_at, reverse=True)
    matches.sort(key=lambda summary: (not summary.needs_attention, summary.experiment.state == "finished"))
    return matches


def _matches_terms(experiment: Experiment, terms: list[str]) -> bool:
    variant_ids = [variant.id for variant in experiment.variants]
    labels = experiment.owner or "", *experiment.tags, experiment.policy.type
    text = " ".join([experiment.id, experiment.description, *labels, *variant_ids]).casefold()
    return all(term in text for term in terms)
