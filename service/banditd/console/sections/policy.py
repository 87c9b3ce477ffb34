"""The form fields of every policy, generated from its JSON schema. A new policy needs no code here."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from banditd.console.form import Form, format_percent_field
from banditd.console.formatting import format_duration, format_json
from banditd.console.sections.section import Section
from banditd.learning.policies import AnyPolicy, Policy


@dataclass(frozen=True)
class PolicyParameter:
    """One parameter of a policy, and its form field. The JSON type "string" always means a duration."""

    name: str
    field: str
    hint: str
    default: object
    json_types: frozenset[str]
    max_percent: int | None
    """Set for a share, whose field is a percentage."""

    @property
    def label(self) -> str:
        return self.name.replace("_", " ").capitalize() + (" (%)" if self.max_percent else "")

    def format_value(self, value: object) -> str:
        if value is None:
            return ""
        if self.max_percent and isinstance(value, float):
            return format_percent_field(value)
        if isinstance(value, float):
            return format_duration(value) if "string" in self.json_types else str(value).removesuffix(".0")
        return value if isinstance(value, str) else format_json(value)

    def parse_value(self, form: Form) -> object:
        """Return the field as input for the policy's model, which converts numeric strings itself."""
        text = form[self.field]
        if self.max_percent:
            return form.parse_percent(self.field, maximum=self.max_percent) if text else self.default
        if text.startswith(("[", "{")):
            return form.parse_json(self.field)
        if "array" in self.json_types:
            return [item.removesuffix("%") for item in form.parse_list(self.field)]
        if "integer" in self.json_types and re.fullmatch(r"\d+|\d{1,3}([, ]\d{3})+", text):
            return re.sub(r"\D", "", text)
        if "string" in self.json_types:
            return form.parse_duration(self.field)
        return form.parse_number(self.field) if "number" in self.json_types else text


@dataclass(frozen=True)
class PolicyOption:
    """A policy that the operator can select."""

    type: str
    summary: str
    reward_types: tuple[str, ...]
    parameters: list[PolicyParameter]


@cache
def get_policy_options() -> dict[str, PolicyOption]:
    """Return an option for each member of the `AnyPolicy` union, by policy type."""
    models = get_args(get_args(AnyPolicy)[0])
    return {option.type: option for option in map(_build_option, models)}


def build_policy_fields(policy: Policy) -> dict[str, str]:
    """Return the text of all policy fields: the settings of `policy`, and the other policies' defaults."""
    options = get_policy_options()
    fields = {
        parameter.field: parameter.format_value(parameter.default)
        for option in options.values()
        for parameter in option.parameters
    }
    settings = policy.model_dump(by_alias=True)
    for parameter in options[policy.type].parameters:
        fields[parameter.field] = parameter.format_value(settings[parameter.name])
    return fields | {"policy": policy.type}


def parse_policy(form: Form) -> dict[str, object]:
    """Return the selected policy's type and parameters. An empty field gets the parameter's default."""
    option = get_policy_options().get(form["policy"])
    parameters = option.parameters if option else []
    values = {
        parameter.name: parameter.parse_value(form)
        for parameter in parameters
        if form[parameter.field] or parameter.max_percent
    }
    return {"type": form["policy"]} | values


def _build_option(model: type[Policy]) -> PolicyOption:
    schema = model.model_json_schema()
    policy_type = schema["properties"]["type"]["const"]
    parameters = [
        _build_parameter(policy_type, name, property_schema)
        for name, property_schema in schema["properties"].items()
        if name != "type"
    ]
    return PolicyOption(policy_type, schema["description"].partition("\n\n")[0], model.rewards, parameters)


def _build_parameter(policy_type: str, name: str, schema: dict[str, Any]) -> PolicyParameter:
    json_types = frozenset(member.get("type", "") for member in schema.get("anyOf", [schema]))
    hint = schema.get("description", "")
    if "array" in json_types:
        hint += " For example: 70, 30."
    elif "string" in json_types:
        hint += " You can write a duration as 28\N{NO-BREAK SPACE}days."
    max_percent = round(100 * schema["maximum"]) if name.endswith("_share") else None
    field = f"policy.{policy_type}.{name}"
    return PolicyParameter(name, field, hint, schema.get("default"), json_types, max_percent)


SECTION = Section(
    "policy",
    "Policy",
    "The policy allocates traffic while the experiment runs. Changing it keeps all data and assignments.",
    lambda settings: build_policy_fields(settings.policy),
    lambda form, current: {"policy": parse_policy(form)},
)
