"""An experiment as a worker holds it in memory, with everything that a request needs precomputed."""

import hashlib

import orjson
from pydantic import BaseModel, Field, JsonValue, ValidationError

from banditd.cache.catalog_copy import DIGEST_PREFIX
from banditd.cache.decisions import build_key_prefix
from banditd.cache.snapshots import Snapshot
from banditd.database.revisions import ExperimentRow
from banditd.domain.assignment import SamplingTable, UnitHasher, build_sampling_table, get_decision_id
from banditd.domain.audience import AudienceFilter
from banditd.domain.capacity import measure_experiment
from banditd.domain.eligibility import enrols_every_unit
from banditd.domain.exclusion import GroupHasher
from banditd.domain.experiment import Experiment
from banditd.domain.id_formats import IdFormats
from banditd.domain.runs import get_experiment_id
from banditd.domain.settings import RewardSettings
from banditd.domain.storage_format import deserialize_definition, serialize_definition
from banditd.domain.unit_ids import list_id_spellings, normalize_unit_id
from banditd.domain.variants import CompactVariant, Variant
from banditd.errors import UnreadableDefinitionError
from banditd.learning.design import Segments
from banditd.runtime.clock import get_datetime

MAX_KEPT_DEFINITION_LENGTH = 4_096


class LoadedExperiment:
    """If `unreadable_reason` is set, `definition` has only what serving the control requires."""

    def __init__(
        self,
        row: ExperimentRow,
        definition: Experiment,
        cache_epoch: str,
        unreadable_reason: str | None = None,
    ) -> None:
        if not unreadable_reason:
            variants = [CompactVariant.from_variant(variant) for variant in definition.variants]
            definition = definition.model_copy(update={"variants": variants})
        self._row = row
        self.definition_digest: str | None = None
        """Set if the stored definition is too large to keep beside the parsed one."""
        if not unreadable_reason and row.definition and len(row.definition) > MAX_KEPT_DEFINITION_LENGTH:
            # The text is normalised, so that a worker that loads it from Redis computes the same digest.
            text = serialize_definition(definition)
            self.definition_digest = DIGEST_PREFIX + hashlib.sha256(text.encode()).hexdigest()
            self._row = row._replace(definition=None)
        self.key = row.key
        self.id = get_experiment_id(row.id)
        self.storage_id = row.id
        self.is_earlier_run = self.id != row.id
        self.definition = definition
        self.unreadable_reason = unreadable_reason
        self.is_visible_to_browsers = definition.visibility == "browser"
        self.segments = Segments(definition.context)
        self.hasher = UnitHasher(row.salt)
        self.has_case_sensitive_ids = definition.has_case_sensitive_ids
        self.audience = AudienceFilter(definition.audience) if definition.audience else None
        self.enrols_every_unit = not unreadable_reason and enrols_every_unit(definition)
        self.stores_unit_ids = definition.store_unit_ids
        self.group_seed = definition.membership.seed if definition.membership else ""
        self._group_hasher = GroupHasher(self.group_seed) if self.group_seed else None
        self.cache_prefix = build_key_prefix(cache_epoch, row.key, row.erasure_count)
        self.variant_ids = [variant.id for variant in definition.variants]
        self.payloads = [orjson.Fragment(variant.encode_payload()) for variant in definition.variants]
        self.size = measure_experiment(definition)
        self.active_flags = [not (variant.retired_at or variant.suspended) for variant in definition.variants]
        self.last_window_closes_at = definition.last_window_closes_at
        self.id_formats = IdFormats()
        self.snapshot_version = -1
        self.decision_count = 0
        self._weights_by_segment: list[list[float]] = []
        self._sampling_tables: dict[int, SamplingTable] = {}

    @property
    def row(self) -> ExperimentRow:
        """The stored row. A large definition is serialized again on each access."""
        if self.definition_digest:
            return self._row._replace(definition=serialize_definition(self.definition))
        return self._row

    def build_reference_row(self) -> ExperimentRow:
        """Return the row with the digest in place of a large definition."""
        return self._row._replace(definition=self.definition_digest or self._row.definition)

    def apply_snapshot(self, snapshot: Snapshot) -> None:
        """Serve the snapshot's weights from now on, unless later ones have been applied."""
        if snapshot["version"] > self.snapshot_version:
            self.snapshot_version = snapshot["version"]
            self.decision_count = sum(stats["count"] for stats in snapshot["variants"].values())
            self._weights_by_segment = snapshot["weights"]
            self._sampling_tables = {}

    def compute_decision_id(self, unit_id: str | int) -> str:
        """Return the first of `list_decision_ids`."""
        spelling = str(unit_id) if self.has_case_sensitive_ids else normalize_unit_id(unit_id)
        return get_decision_id(self.hasher.hash_spelling(spelling.encode()))

    def list_decision_ids(self, unit_id: str | int) -> list[str]:
        """Return the ids that the unit's decision can have, of which the first that exists is the one.

        There are several only for a UUID in an experiment with `has_case_sensitive_ids`.
        """
        spellings = (
            list_id_spellings(unit_id) if self.has_case_sensitive_ids else [normalize_unit_id(unit_id)]
        )
        return [get_decision_id(self.hasher.hash_spelling(spelling.encode())) for spelling in spellings]

    def compute_exclusion_key(self, unit_id: str | int) -> int | None:
        """Return None if the experiment is in no exclusion group."""
        return self._group_hasher.compute_key(unit_id) if self._group_hasher else None

    def get_sampling_table(self, segment: int) -> SamplingTable:
        if table := self._sampling_tables.get(segment):
            return table
        weights = self._weights_by_segment[segment] if segment < len(self._weights_by_segment) else []
        table = self._sampling_tables[segment] = build_sampling_table(weights, self.active_flags)
        return table

    def raise_if_unreadable(self) -> None:
        if self.unreadable_reason:
            raise UnreadableDefinitionError(
                f"experiment {self.id!r} is unavailable: {self.unreadable_reason}"
            )


class _VariantOutline(BaseModel):
    id: str
    payload: JsonValue = None


class _ExperimentOutline(BaseModel):
    """The part of a definition that is read when the rest is not understood."""

    variants: list[_VariantOutline] = Field(min_length=1)
    visibility: JsonValue = None
    reward: JsonValue = None

    def build_reward_settings(self) -> RewardSettings:
        """Return the goals that a browser key may report, so that it is told to retry those."""
        reward = self.reward if isinstance(self.reward, dict) else {}
        fields = {name: reward[name] for name in ("source", "goal", "other_goals") if name in reward}
        try:
            return RewardSettings.model_validate(fields)
        except ValidationError:
            return RewardSettings()


def load_experiment(row: ExperimentRow, cache_epoch: str, unreadable_reason: str | None) -> LoadedExperiment:
    """Load a row that has a definition. With `unreadable_reason`, the definition is not trusted."""
    assert row.definition is not None
    if not unreadable_reason:
        try:
            return LoadedExperiment(row, deserialize_definition(Experiment, row.definition), cache_epoch)
        except UnreadableDefinitionError as error:
            unreadable_reason = str(error)
    try:
        outline = _ExperimentOutline.model_validate_json(row.definition)
    except ValidationError:
        outline = _ExperimentOutline.model_construct(variants=[])
    now = get_datetime()
    definition = Experiment.model_construct(
        id=row.id,
        variants=[Variant.model_construct(**dict(variant), added_at=now) for variant in outline.variants],
        # A missing or unknown visibility hides the experiment.
        visibility="browser" if outline.visibility == "browser" else "server",
        reward=outline.build_reward_settings(),
        created_at=now,
    )
    return LoadedExperiment(row, definition, cache_epoch, unreadable_reason)
