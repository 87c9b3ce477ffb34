"""Compute the API requests that make the service's experiments match a manifest.

Each change is first applied to the domain models in memory, so errors are found before any change is sent.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import IO, Any, NamedTuple

from pydantic import ValidationError

from banditd.cli.api_client import ApiClient
from banditd.cli.arguments import parse_share
from banditd.cli.goal_options import parse_number
from banditd.cli.manifest.dependencies import (
    list_dependency_errors,
    order_experiments,
    parse_related_experiments,
)
from banditd.cli.manifest.patch import PlanError, build_patch, reject_alternate_spelling
from banditd.cli.manifest.yaml_loader import ManifestError, NodePath, YamlFile
from banditd.domain.changes import apply_change
from banditd.domain.differences import list_incompatible_changes
from banditd.domain.experiment import Experiment
from banditd.domain.lifecycle import start_draft
from banditd.domain.settings import Change, NewExperiment
from banditd.errors import BanditdError
from banditd.validation import format_validation_errors

_EXPERIMENT_PATH_PATTERN = re.compile(r"^\d+/((experiments/)?\d+/)?")
_IDENTIFIER_PATH_PATTERN = re.compile(
    r"(id|description|owner|tags/\d+|variants/\d+(/id)?|context/[^/]+(/\d+)?|reward/(goal|other_goals/\d+(/id)?)"
    r"|exclusion_group|holdout|audience/[^/]+/(version_gte|version_lt|starts_with(/\d+)?))"
)


class PlannedRequest(NamedTuple):
    method: str
    path: tuple[str, ...]
    body: object = None


@dataclass
class ExperimentPlan:
    """The requests for one experiment, and the notes that describe them to the user."""

    experiment_id: str
    result: Experiment
    """The experiment as it will be after the requests."""
    is_new: bool = False
    etag: str | None = None
    """The version of the existing experiment that the requests were planned for."""
    requests: list[PlannedRequest] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def plan_manifest(
    file: IO[bytes], api: ApiClient, prune: bool
) -> tuple[list[ExperimentPlan], list[ManifestError]]:
    """Return the plans and the errors of a manifest. It sends only GET requests.

    With `prune`, the plans retire the variants that the manifest omits.
    """
    try:
        manifest = YamlFile(file, _is_identifier)
        entries = list(_iterate_entries(manifest))
    except ManifestError as error:
        return [], [error]
    if not entries:
        return [], [ManifestError(None, "the file has no experiments")]
    listing = api.send_request("GET", "experiments")
    existing_by_id = {item["id"]: item for item in listing["experiments"]}
    plans: dict[str, ExperimentPlan] = {}
    paths_by_id: dict[str, NodePath] = {}
    errors = []
    line_number_by_id: dict[str, int] = {}
    for path, entry in entries:
        try:
            desired = NewExperiment.model_validate(_expand_shorthands(entry))
            if first_line_number := line_number_by_id.get(desired.id):
                raise PlanError(f"the experiment {desired.id!r} is already on line {first_line_number}", "id")
            line_number_by_id[desired.id] = manifest.get_line_number(path)
            paths_by_id[desired.id] = path
            reject_alternate_spelling(desired.id, existing_by_id, "id")
            if desired.id in existing_by_id:
                current = Experiment.model_validate(existing_by_id[desired.id])
                plans[desired.id] = _plan_update(current, desired, api, prune)
                plans[desired.id].etag = listing["etags"][desired.id]
            else:
                plans[desired.id] = _plan_creation(desired)
        except (ValidationError, PlanError, BanditdError) as error:
            for field_path, message in _list_field_errors(error):
                errors.append(ManifestError(manifest.get_line_number((*path, *field_path)), message))
    if errors:  # An entry that has an error would seem to be missing as a holdout.
        return [], errors
    planned = {experiment_id: plan.result for experiment_id, plan in plans.items()}
    existing = parse_related_experiments(existing_by_id, planned)
    for experiment_id, cause in list_dependency_errors(existing, planned):
        [(field_path, message)] = _list_field_errors(cause)
        errors.append(
            ManifestError(manifest.get_line_number((*paths_by_id[experiment_id], *field_path)), message)
        )
    return [plans[experiment_id] for experiment_id in order_experiments(existing, planned)], errors


def _list_field_errors(error: ValidationError | PlanError | BanditdError) -> list[tuple[NodePath, str]]:
    """Return the path, relative to the experiment, and the message of each error that `error` contains."""
    if isinstance(error, ValidationError):
        return [(detail["loc"], format_validation_errors([detail])) for detail in error.errors()]
    if isinstance(error, PlanError):
        return [(error.path, str(error))]
    return [(_parse_field_path(error.field) if error.field else (), str(error))]


def _parse_field_path(dotted_path: str) -> NodePath:
    return tuple(int(segment) if segment.isdecimal() else segment for segment in dotted_path.split("."))


def _is_identifier(path: NodePath) -> bool:
    """Return whether the scalar at `path` is always a string, such as an id, a goal or a context value."""
    relative_path = _EXPERIMENT_PATH_PATTERN.sub("", "/".join(map(str, path)))
    return bool(_IDENTIFIER_PATH_PATTERN.fullmatch(relative_path))


def _iterate_entries(manifest: YamlFile) -> Iterator[tuple[NodePath, Any]]:
    """Yield the path and the value of each experiment.

    A YAML document is one experiment, a list of experiments, or a mapping with that list in `experiments`.
    """
    for document_index, value in enumerate(manifest.documents):
        path: NodePath = (document_index,)
        if isinstance(value, dict) and "experiments" in value:
            for key in value:
                if key != "experiments" and not key.startswith("x-"):
                    message = f"{key}: unknown field; a top-level key that holds anchors must start with x-"
                    raise ManifestError(manifest.get_line_number((*path, key)), message)
            path, value = (*path, "experiments"), value["experiments"]
            if not isinstance(value, list):
                message = "experiments: must be a list whose items start with `- id:`"
                raise ManifestError(manifest.get_line_number(path), message)
        if isinstance(value, list):
            yield from (((*path, index), entry) for index, entry in enumerate(value))
        elif value is not None:
            yield path, value


def _expand_shorthands(entry: Any) -> dict[str, Any]:
    """Expand `policy: ucb` to `policy: {type: ucb}`, likewise `reward`, and `traffic: 50%` to 0.5."""
    if not isinstance(entry, dict):
        raise PlanError("expected an experiment with the fields `id` and `variants`")
    fields: dict[str, Any] = dict(entry)
    if isinstance(entry.get("traffic"), str):
        try:
            fields["traffic"] = parse_share(entry["traffic"])
        except ValueError as error:
            raise PlanError(f"traffic: {error}", "traffic") from None
    policy = entry.get("policy")
    if isinstance(policy, dict) and isinstance(policy.get("control_share"), str):
        try:
            fields["policy"] = policy | {"control_share": parse_share(policy["control_share"])}
        except ValueError as error:
            raise PlanError(f"policy.control_share: {error}", "policy") from None
    reward = entry.get("reward")
    if isinstance(reward, dict) and isinstance(reward.get("other_goals"), list):
        fields["reward"] = reward | {"other_goals": list(map(_expand_guardrail, reward["other_goals"]))}
    return fields | {
        name: {"type": entry[name]} for name in ("policy", "reward") if isinstance(entry.get(name), str)
    }


def _expand_guardrail(goal: object) -> object:
    """Expand `guardrail: 10%` to 0.1. Other text is left for the model to refuse."""
    if isinstance(goal, dict) and isinstance(goal.get("guardrail"), str):
        return goal | {"guardrail": parse_number(goal["guardrail"])}
    return goal


def _plan_creation(desired: NewExperiment) -> ExperimentPlan:
    created = Experiment.from_settings(desired, datetime.now(UTC))  # Raises if the service would reject it.
    request = PlannedRequest("POST", ("experiments",), desired.model_dump(mode="json"))
    note = f"{', '.join(variant.id for variant in desired.variants)} under {desired.policy.type}"
    note += ", as a draft" if created.state == "draft" else ""
    return ExperimentPlan(desired.id, created, is_new=True, requests=[request], notes=[note])


def _plan_update(current: Experiment, desired: NewExperiment, api: ApiClient, prune: bool) -> ExperimentPlan:
    now = datetime.now(UTC)
    url_path = ("experiments", current.id)
    body, notes = build_patch(current, desired)
    updated = apply_change(current, Change.model_validate(body), now)
    plan = ExperimentPlan(current.id, updated, notes=notes)

    # New variants are appended, so the service's order can differ from the manifest's.
    desired_ids = [variant.id for variant in desired.variants]
    updated_ids = [variant.id for variant in updated.variants]
    has_list_parameter = any(
        isinstance(value, list) for value in desired.policy.model_dump(mode="json").values()
    )
    if has_list_parameter and updated_ids[: len(desired_ids)] != desired_ids:
        message = f"policy: a list follows the variants' order, which is {', '.join(updated_ids)}"
        raise PlanError(message, "policy")

    incompatible_changes = list(list_incompatible_changes(updated, current))
    if incompatible_changes and api.send_request("GET", *url_path, "stats")["count"]:
        first_change = incompatible_changes[0]
        field_path = (
            first_change.split(".") if first_change.startswith(("reward", "context")) else ["variants"]
        )
        changed_fields = " and ".join(incompatible_changes)
        raise PlanError(
            f"{current.id} has decisions, so {changed_fields} cannot change; use a new id, or first run"
            " `banditd restart --draft`",
            *field_path,
        )
    if body:
        plan.requests.append(PlannedRequest("PATCH", url_path, body))

    for variant in updated.variants:
        if variant.id in desired_ids or variant.retired_at:
            continue
        if prune or current.state == "draft":
            updated = updated.retire_variant(variant.id, now)  # Raises if the service would reject it.
            plan.requests.append(PlannedRequest("DELETE", (*url_path, "variants", variant.id)))
            plan.notes.append(f"retire {variant.id}")
        else:
            plan.notes.append(f"{variant.id} is not in the file; --prune retires it")
    if current.state == "draft" and desired.state == "running":
        plan.result = start_draft(updated, now)  # Raises if the service would reject it.
        plan.requests.append(PlannedRequest("POST", (*url_path, "start")))
        plan.notes.append("start")
    return plan
