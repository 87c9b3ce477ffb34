"""Compute the change that makes a stored experiment match its entry in a manifest."""

import json
from collections.abc import Collection
from typing import Any
from unicodedata import normalize

from banditd.cli.output import format_change
from banditd.domain.experiment import Experiment
from banditd.domain.settings import NewExperiment
from banditd.learning.factors import add_levels

_SETTING_NAMES = (
    "description",
    "policy",
    "reward",
    "traffic",
    "context",
    "audience",
    "exclusion_group",
    "holdout",
    "store_unit_ids",
)
_LIFECYCLE_NAMES = ("starts_at", "ends_at", "auto_finish", "owner", "tags", "preview_url")


class PlanError(Exception):
    """An error in one experiment. `path` locates the invalid value, relative to that experiment."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


def reject_alternate_spelling(new_id: str, existing_ids: Collection[str], *path: str | int) -> None:
    """Raise if `new_id` differs from an existing id only in letter case or Unicode normalization.

    Such an id is probably a typo, which would silently create a second experiment or variant.
    """
    if new_id in existing_ids:
        return
    for existing_id in existing_ids:
        if normalize("NFKC", existing_id).casefold() == normalize("NFKC", new_id).casefold():
            raise PlanError(
                f"{new_id!a} is another spelling of the existing {existing_id!a}; use that", *path
            )


def build_patch(current: Experiment, desired: NewExperiment) -> tuple[dict[str, Any], list[str]]:
    """Return the PATCH body with the settings and variants that differ, and the notes that describe it."""
    control_id = current.variants[0].id
    if desired.variants[0].id != control_id and current.state != "draft":
        raise PlanError(f"the control of {current.id} is {control_id!r}, and must stay first", "variants")

    desired = desired.model_copy(update={"policy": desired.policy.inherit_settings(current.policy)})
    if "store_unit_ids" not in desired.model_fields_set:  # Turning it off deletes data, so it must be stated.
        desired = desired.model_copy(update={"store_unit_ids": current.store_unit_ids})
    # A time that a start, resume or restart has made obsolete stays in the file, and is no change.
    obsolete_names = [name for name, time in current.cleared_times.items() if getattr(desired, name) == time]
    desired = desired.model_copy(update={name: getattr(current, name) for name in obsolete_names})
    current_json = current.model_dump(mode="json")
    desired_json = desired.model_dump(mode="json")
    body = {
        name: desired_json[name]
        for name in _SETTING_NAMES + _LIFECYCLE_NAMES
        if not _is_same_json(desired_json[name], current_json[name])
    }
    notes = [f"{name}: {format_change(current_json[name], value)}" for name, value in body.items()]
    # An omitted visibility is kept, so that applying a file never hides or exposes an experiment by itself.
    if desired.visibility and not (current.visibility_stated and current.visibility == desired.visibility):
        body["visibility"] = desired.visibility
        previous = current.visibility if current.visibility_stated else "default"
        notes.append(f"visibility: {format_change(previous, desired.visibility)}")

    if desired.factors:
        factors = desired.factors
        if current.state != "draft" and factors.keys() == current.factors.keys():
            factors = add_levels(current.factors, factors)
        # The order of the factors and of their levels determines the variants.
        if json.dumps(factors) != json.dumps(current.factors):
            body["factors"] = factors
            notes.append(f"factors: {format_change(current.factors, factors)}")
        return body, notes

    current_variants = {variant.id: variant for variant in current.variants}
    desired_ids = [variant.id for variant in desired.variants]
    if current.state == "draft":
        payloads = [variant.payload for variant in current.variants]
        desired_payloads = [variant.payload for variant in desired.variants]
        if list(current_variants) != desired_ids or not _is_same_json(payloads, desired_payloads):
            body |= {"variants": desired_json["variants"], "replace_variants": True}
            notes.append(f"variants: {', '.join(desired_ids)}")
        return body, notes
    for index, variant in enumerate(desired.variants):
        reject_alternate_spelling(variant.id, current_variants, "variants", index)
        existing = current_variants.get(variant.id)
        if existing is None or not _is_same_json(existing.payload, variant.payload):
            body.setdefault("variants", []).append(desired_json["variants"][index])
            notes.append(f"change the payload of {variant.id}" if existing else f"add {variant.id}")
        elif existing.retired_at:
            notes.append(f"{variant.id} remains retired")
    return body, notes


def _is_same_json(value: object, other: object) -> bool:
    """Compare as JSON, because Python considers 1 and true equal and a web page does not."""
    return json.dumps(value, sort_keys=True) == json.dumps(other, sort_keys=True)
