"""The reward settings."""

from banditd.console.form import Form, format_percent_field
from banditd.console.formatting import format_duration
from banditd.console.sections.section import Section
from banditd.domain.settings import RewardSettings, Settings


def _build_fields(settings: Settings) -> dict[str, str]:
    reward = settings.reward
    return {
        "reward.type": reward.type,
        "reward.window": format_duration(reward.window),
        "reward.direction": reward.direction,
        "reward.margin": format_percent_field(reward.margin),
        "reward.goal": reward.goal,
        "reward.currency": reward.currency or "",
        "reward.source": reward.source,
    }


def _parse_fields(form: Form, current: Settings) -> dict[str, object]:
    """Return the reward settings, ignoring the fields that the page hides for the selected reward type."""
    reward_type = form["reward.type"]
    fields: dict[str, object] = {
        "type": reward_type,
        "window": form.parse_duration("reward.window"),
        "margin": form.parse_percent("reward.margin"),
        "goal": form["reward.goal"],
        "direction": form["reward.direction"] if reward_type in ("binary", "score") else "maximize",
        "source": form["reward.source"] if reward_type == "binary" else "server",
        "currency": (form["reward.currency"] or None) if reward_type == "amount" else current.reward.currency,
    }
    with form.capture_errors(prefix="reward"):
        RewardSettings.model_validate(fields)
    return {"reward": fields}


SECTION = Section(
    "reward",
    "Reward",
    "The outcome by which variants are compared. Most of these settings are locked after the first decision.",
    _build_fields,
    _parse_fields,
)
