"""Describe goals and suspensions from their JSON."""

from collections.abc import Mapping
from typing import Any

_DEFAULT_SETTINGS = {"type": "binary", "direction": "maximize", "source": "server"}


def format_goal_settings(entry: str | Mapping[str, Any]) -> str:
    """Return an entry of `other_goals` with the settings that are not the default."""
    if isinstance(entry, str):
        return entry
    settings = (
        f"{name}={value:.15g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in entry.items()
        if name != "id" and value not in (None, _DEFAULT_SETTINGS.get(name))
    )
    return f"{entry['id']} ({' '.join(settings) or 'type=binary'})"


def format_logged_variant(variant: Mapping[str, Any]) -> str:
    """Return the id of a variant in the change log, with the reason if it is suspended."""
    if variant.get("suspended") and not variant["retired_at"]:
        return f"{variant['id']} (breached {' and '.join(variant['breached_goals'])})"
    return str(variant["id"])
