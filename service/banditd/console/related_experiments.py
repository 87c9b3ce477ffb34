"""What a page shows about an experiment's relations to others. Nothing is computed until a page asks."""

from collections.abc import Mapping
from functools import cached_property

from banditd.domain.exclusion_groups import ExclusionGroup, list_exclusion_groups
from banditd.domain.experiment import Experiment
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.presentation.conditions import OPERATOR_PHRASES


class RelatedExperiments:
    def __init__(self, experiments: Mapping[str, LoadedExperiment]) -> None:
        self._experiments = experiments
        self.operator_options = {
            "" if name == "in" else name: text for name, text in OPERATOR_PHRASES.items()
        }

    @cached_property
    def definitions(self) -> list[Experiment]:
        return [experiment.definition for experiment in self._experiments.values()]

    @cached_property
    def groups(self) -> list[ExclusionGroup]:
        return list_exclusion_groups(self.definitions)

    def find_group(self, name: str | None) -> ExclusionGroup | None:
        return next((group for group in self.groups if group.name == name), None)

    def list_dependents(self, holdout_id: str) -> list[Experiment]:
        return [experiment for experiment in self.definitions if experiment.holdout == holdout_id]

    def build_holdout_options(self, current: Experiment | None, selected_id: str) -> dict[str, str]:
        """Return the label of each experiment that can be chosen as a holdout, by the field's value."""
        candidate_ids = [
            experiment.id
            for experiment in self.definitions
            if experiment.policy.type == "fixed"
            and experiment.state != "finished"
            and experiment.id != (current and current.id)
        ]
        return {name: name or "None" for name in ("", *candidate_ids, selected_id)}
