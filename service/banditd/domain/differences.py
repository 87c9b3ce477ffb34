"""Compare an experiment's updated definition with its previous one."""

from collections.abc import Iterator

from banditd.domain.experiment import Experiment

_UNLOGGED_FIELDS = {"membership", "cleared_times", "pauses", "started_at", "variants", "visibility_stated"}


def list_incompatible_changes(updated: Experiment, previous: Experiment) -> Iterator[str]:
    """Yield the changed settings that would make earlier and later results incomparable."""
    for field in ("type", "window", "direction", "goal"):
        if getattr(updated.reward, field) != getattr(previous.reward, field):
            yield f"reward.{field}"
    if previous.reward.currency not in (None, updated.reward.currency):
        yield "reward.currency"
    # The order of the attributes determines the segment numbers, so it is compared too.
    if list(updated.context.items()) != list(previous.context.items()):
        yield "context"
    if not _extends_variants_of(updated, previous):
        yield "the order of the variants"
    for variant, previous_variant in zip(updated.variants, previous.variants, strict=False):
        # Writing 10 as 10.0 is how a flag of integers is opened for fractions.
        is_same_number = type(variant.payload) is float and type(previous_variant.payload) is int
        is_same_number = is_same_number and variant.payload == previous_variant.payload
        if not (is_same_number or variant.has_same_payload(previous_variant)):
            yield f"the payload of {variant.id!r}"


def diff_settings(updated: Experiment, previous: Experiment) -> dict[str, object]:
    """Return each changed setting with its old and new value, for the change log."""
    old_fields = previous.model_dump(mode="json", exclude=_UNLOGGED_FIELDS)
    new_fields = updated.model_dump(mode="json", exclude=_UNLOGGED_FIELDS)
    differences: dict[str, object] = {
        name: {"from": old_fields[name], "to": value}
        for name, value in new_fields.items()
        if value != old_fields[name]
    }
    if updated.visibility_stated != previous.visibility_stated:
        differences.setdefault("visibility", {"from": None, "to": updated.visibility})
    previous_variants = {variant.id: variant for variant in previous.variants}
    changed_variants = [
        variant
        for variant in updated.variants
        if not ((old := previous_variants.get(variant.id)) and variant.has_same_settings(old))
    ]
    if changed_variants:
        differences["variants"] = changed_variants
    if not _extends_variants_of(updated, previous):
        new_ids = [variant.id for variant in updated.variants]
        differences["variant_ids"] = {"from": list(previous_variants), "to": new_ids}
    return differences


def _extends_variants_of(updated: Experiment, previous: Experiment) -> bool:
    """Return whether each variant of `previous` keeps its index, as it must outside a draft."""
    kept_ids = [variant.id for variant in updated.variants[: len(previous.variants)]]
    return kept_ids == [variant.id for variant in previous.variants]
