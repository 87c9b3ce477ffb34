"""Integration code for one experiment, which an operator can copy and run."""

import shlex
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from banditd.domain.experiment import Experiment
from banditd.presentation.conditions import format_value

LANGUAGES = ("Browser", "Python", "curl")
_EXAMPLE_REWARD_FIELDS: dict[str, dict[str, object]] = {
    "amount": {"value": 59.9, "event_id": "order-1001"},
    "score": {"value": 4.5},
}

# Autoescaping is off because these templates produce code. They quote each value for their language, and the
# page that shows a snippet HTML-escapes all of it.
_templates = Environment(
    loader=PackageLoader("banditd.console", "examples"), undefined=StrictUndefined, trim_blocks=True
)
# `tojson` returns Markup. Without `str`, it would HTML-escape the quotes that `shlex.quote` adds.
_templates.filters["quote_shell"] = lambda text: shlex.quote(str(text))
_templates.policies["json.dumps_kwargs"] = {"ensure_ascii": False}


def render_script_tag(origin: str, browser_key: str) -> str:
    """Return the HTML that loads the browser client from the service at `origin` without blocking a page."""
    return _templates.get_template("script_tag.txt").render(origin=origin, key=browser_key)


def render_snippets(experiment: Experiment, origin: str) -> dict[str, str]:
    """Return a snippet that calls the service at `origin`, for each language that can use the experiment."""
    active_ids = [variant.id for variant in experiment.variants if not variant.retired_at]
    variables = {
        "origin": origin,
        "script_tag": render_script_tag(origin, "BROWSER_KEY"),
        "id": experiment.id,
        "control": active_ids[0],
        "context": {name: values[0] for name, values in experiment.context.items()}
        | _build_admitted_context(experiment),
        "reward_fields": _EXAMPLE_REWARD_FIELDS.get(experiment.reward.type, {}),
        "ranking": active_ids[:2] if experiment.reward.type == "preference" else None,
        "browser_rewards": experiment.reward.source == "browser",
    }
    return {
        language: _templates.get_template(f"{language}.txt").render(variables)
        for language in LANGUAGES
        if language != "Browser" or experiment.visibility == "browser"
    }


def _build_admitted_context(experiment: Experiment) -> dict[str, str]:
    """Return attributes that meet the audience's conditions, so that the snippet enrols its visitor."""
    context = {}
    for attribute, condition in experiment.audience.items():
        operands: dict[str, Any] = condition if isinstance(condition, dict) else {"in": condition}
        bounds = [
            operands[name] + step
            for name, step in (("gt", 1), ("gte", 0), ("lt", -1), ("lte", 0))
            if name in operands
        ]
        example = operands.get("in") or operands.get("starts_with") or operands.get("version_gte")
        if bounds:
            context[attribute] = f"{fmean(bounds):g}"
        elif example or "version_lt" in operands:
            context[attribute] = format_value(example[0] if isinstance(example, list) else example or "0")
    return context
