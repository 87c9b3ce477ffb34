"""Apply a partial update of the settings to an experiment."""

from datetime import datetime

from banditd.domain.experiment import Experiment, get_default_visibility
from banditd.domain.factor_changes import expand_factor_change
from banditd.domain.flag_values import check_added_payloads
from banditd.domain.settings import CLEARABLE_SETTINGS, Change, NewVariant
from banditd.domain.variants import Variant
from banditd.errors import ConflictError, InvalidInputError


def apply_change(experiment: Experiment, change: Change, now: datetime) -> Experiment:
    if change.replace_variants and experiment.state != "draft":
        raise ConflictError(f"{experiment.id} is {experiment.state}; only a draft's variants can be replaced")
    change = expand_factor_change(change, experiment.factors, is_draft=experiment.state == "draft")
    fields = {name: value for name, value in change if value is not None}
    replaces_variants = fields.pop("replace_variants")
    if "audience" in change.model_fields_set:
        fields["audience"] = change.audience or {}
    fields |= {name: getattr(change, name) for name in CLEARABLE_SETTINGS & change.model_fields_set}
    if fields.get("starts_at", experiment.starts_at) != experiment.starts_at:
        fields["start_error"] = None
    if change.policy is not None:
        fields["policy"] = change.policy.inherit_settings(experiment.policy)
    if change.reward is not None:
        fields["reward"] = dict(experiment.reward) | change.reward
    if change.visibility:
        fields["visibility_stated"] = True
    variants = {variant.id: variant for variant in experiment.variants}
    for update in change.variants or []:
        variant = variants.get(update.id) or Variant(id=update.id, added_at=now)
        variants[update.id] = variant.model_copy(update=update.model_dump(exclude_unset=True))
    if replaces_variants:
        variants = {update.id: variants[update.id] for update in change.variants or ()}
        control = next(iter(variants.values()))
        variants[control.id] = control.model_copy(update={"retired_at": None})
    changed = experiment.from_fields(dict(experiment) | fields | {"variants": list(variants.values())})
    if change.policy or changed.reward.type != experiment.reward.type or replaces_variants:
        changed.check_policy()
    if not replaces_variants and len(changed.variants) > len(experiment.variants):
        payloads = [variant.payload for variant in changed.variants]
        check_added_payloads(payloads[: len(experiment.variants)], payloads[len(experiment.variants) :])
    changed.check_schedule(experiment, now)
    _check_unstated_visibility(changed)
    return _forget_removed_guardrails(changed) if change.reward else changed


def append_variant(experiment: Experiment, new_variant: NewVariant, now: datetime) -> Experiment:
    """Add a variant. A draft takes back one that an earlier run retired."""
    existing = next((variant for variant in experiment.variants if variant.id == new_variant.id), None)
    if existing and existing.retired_at and experiment.state == "draft":
        experiment = experiment.update_variant(existing, retired_at=None)
    elif existing:
        raise ConflictError(f"{experiment.id} already has or had a variant {new_variant.id!r}")
    return apply_change(experiment, Change(variants=[new_variant]), now)


def _forget_removed_guardrails(experiment: Experiment) -> Experiment:
    """End the overrides of goals that are no guardrails, so that they apply if they become one again."""
    guardrail_ids = {goal.id for goal in experiment.reward.goal_objects if goal.guardrail is not None}
    updated = experiment
    for variant in experiment.variants:
        if variant.breached_goals and not variant.suspended:
            goals = [goal for goal in variant.breached_goals if goal in guardrail_ids]
            updated = updated.update_variant(variant, breached_goals=goals)
    return updated


def _check_unstated_visibility(experiment: Experiment) -> None:
    """Reject a change that would silently expose payloads, or hide an experiment that a page uses."""
    default = get_default_visibility(experiment)
    if not experiment.visibility_stated and default != experiment.visibility:
        raise InvalidInputError(
            f"this change would turn the default for {experiment.id} from {experiment.visibility!r} to"
            f" {default!r}; set visibility to 'browser', which lets the public browser key read its payloads,"
            " or to 'server', which hides it from that key",
            field="visibility",
        )
