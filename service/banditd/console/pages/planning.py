"""The estimate of the time until a verdict, which the creation form requests while the operator types."""

import math

from starlette.responses import PlainTextResponse, Response

from banditd.console.form import Form
from banditd.console.routing import PageRequest, register_page
from banditd.console.sections.policy import parse_policy
from banditd.domain.planning import PlanRequest

_LABELS_BY_FIELD = {
    "daily_visitors": "Visitors a day",
    "base_rate": "Conversion rate",
    "lift": "Expected lift",
    "factors": "Factors",
    "traffic": "Traffic",
    "reward.window": "Window",
    "reward.margin": "Margin",
    "policy": "Policy",
}


@register_page("POST", "/console/new/plan", "editor", has_side_effects=False)
async def show_plan(page: PageRequest) -> Response:
    """Return one or two sentences for the fields of the creation form. Nothing is stored."""
    return PlainTextResponse(_describe_plan(page.form))


def _count_variants(form: Form) -> int:
    if factor_rows := form.compact_rows("factors", "name", "levels"):
        return math.prod(len(form.parse_list(f"{row}.levels")) for row in factor_rows)
    return len(form.compact_rows("variants", "id", "payload"))


def _describe_plan(form: Form) -> str:
    if form["reward.type"] != "binary":
        return "This estimate is for conversions. For revenue or scores, use banditd simulate."
    if not (form["daily_visitors"] and form["base_rate"] and form["lift"]):
        return "Fill in all three to see how long a verdict will take."
    if not (traffic := form.parse_percent("traffic")):
        form.add_error("traffic", "no visitor is enrolled at 0%")
    fields = {
        "daily_visitors": form.parse_count("daily_visitors") * traffic,
        "base_rate": form.parse_percent("base_rate"),
        "lift": form.parse_percent("lift", minimum=-100, maximum=10_000),
        "variant_count": max(_count_variants(form), 2),
        "window": form.parse_duration("reward.window"),
        "margin": form.parse_percent("reward.margin"),
        "policy": parse_policy(form),
    }
    if fields["base_rate"] in (0, 1):
        form.add_error("base_rate", "enter a percentage above 0 and below 100")
    with form.capture_errors():
        plan_request = PlanRequest.model_validate(fields)
        if not form.errors:
            return plan_request.build_plan().summary
    field, message = next(iter(form.errors.items()))
    label = _LABELS_BY_FIELD.get(field) or _LABELS_BY_FIELD.get(field.partition(".")[0], "Settings")
    return f"{label}: {message}"
