"""Check and order a manifest's plans by the rules between experiments."""

from collections.abc import Iterator, Mapping
from typing import Any

from banditd.domain import dependencies
from banditd.domain.experiment import Experiment
from banditd.errors import BanditdError


def parse_related_experiments(
    existing_json: Mapping[str, dict[str, Any]], planned: Mapping[str, Experiment]
) -> dict[str, Experiment]:
    """Return the service's experiments that are in a group, have a holdout, or are one."""
    holdout_ids = {item["holdout"] for item in existing_json.values()} | {
        item.holdout for item in planned.values()
    }
    return {
        experiment_id: Experiment.model_validate(item)
        for experiment_id, item in existing_json.items()
        if item["exclusion_group"] or item["holdout"] or experiment_id in holdout_ids
    }


def list_dependency_errors(
    existing: Mapping[str, Experiment], planned: Mapping[str, Experiment]
) -> Iterator[tuple[str, BanditdError]]:
    """Yield (experiment id, error) for each of `planned` that the service would refuse in the final state."""
    final = {**existing, **planned}
    dependents = [experiment for experiment in final.values() if experiment.holdout]
    for experiment in planned.values():
        try:
            if experiment.holdout:
                dependencies.check_holdout(experiment, final.get)
            if experiment.policy.type != "fixed":
                dependencies.check_holdout_change(
                    experiment, [other for other in dependents if other.holdout == experiment.id]
                )
            if group := experiment.exclusion_group:
                members = [other for other in final.values() if other.exclusion_group == group]
                dependencies.check_share(experiment, members)
        except BanditdError as error:
            yield experiment.id, error


def order_experiments(existing: Mapping[str, Experiment], planned: Mapping[str, Experiment]) -> list[str]:
    """Return the ids of `planned`: first those that free a share or a holdout, and a holdout before its use.

    Otherwise the order of the manifest is kept.
    """

    def releases_dependency(experiment_id: str) -> bool:
        previous, updated = existing.get(experiment_id), planned[experiment_id]
        if previous is None:
            return False
        frees_share = (
            previous.exclusion_group != updated.exclusion_group or previous.traffic > updated.traffic
        )
        return bool((previous.exclusion_group and frees_share) or (previous.holdout and not updated.holdout))

    ordered_ids: dict[str, None] = {}
    for first_id in sorted(planned, key=releases_dependency, reverse=True):
        chain = [first_id]
        while (holdout_id := planned[chain[-1]].holdout) in planned and holdout_id not in chain:
            chain.append(str(holdout_id))
        ordered_ids |= dict.fromkeys(reversed(chain))
    return list(ordered_ids)
