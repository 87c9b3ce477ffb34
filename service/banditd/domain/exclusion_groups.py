"""The exclusion groups as operators see them."""

from collections import defaultdict
from collections.abc import Iterable

from banditd.domain.dependencies import compute_free_share, holds_share
from banditd.domain.experiment import Experiment, State
from banditd.validation import OutputModel


class GroupMember(OutputModel):
    id: str
    state: State
    share: float
    """Its `traffic`, or 0 if it is a draft or has finished."""


class ExclusionGroup(OutputModel):
    name: str
    free_share: float
    """The share of new units that is left for other experiments."""
    experiments: list[GroupMember]


def list_exclusion_groups(experiments: Iterable[Experiment]) -> list[ExclusionGroup]:
    members_by_group = defaultdict(list)
    for experiment in experiments:
        if experiment.exclusion_group:
            members_by_group[experiment.exclusion_group].append(experiment)
    return [
        ExclusionGroup(
            name=name,
            free_share=compute_free_share(members),
            experiments=[
                GroupMember(id=member.id, state=member.state, share=member.traffic * holds_share(member))
                for member in members
            ],
        )
        for name, members in sorted(members_by_group.items())
    ]
