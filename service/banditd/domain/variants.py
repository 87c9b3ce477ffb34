"""A stored variant of an experiment."""

import json
from datetime import datetime
from typing import Any

from pydantic import JsonValue, field_serializer
from pydantic_core import from_json, to_json

from banditd.domain.settings import NewVariant


class Variant(NewVariant):
    added_at: datetime
    retired_at: datetime | None = None
    suspended: bool = False
    """Whether a guardrail has stopped it. Its units get the control until it is resumed."""
    suspended_at: datetime | None = None
    breached_goals: list[str] = []
    """The guardrails that it was suspended for. Once it is resumed, they do not suspend it again."""

    @field_serializer("payload")
    def _serialize_payload(self, _: object) -> JsonValue:
        return self.payload  # The stored field of a `CompactVariant` is not the payload itself.

    def encode_payload(self) -> bytes:
        return to_json(self.payload)

    def has_same_settings(self, other: Variant) -> bool:
        """Compare everything but `added_at`, which each start resets."""
        return self.model_copy(update={"added_at": other.added_at}) == other and self.has_same_payload(other)

    def has_same_payload(self, other: Variant) -> bool:
        """Compare the payloads as JSON, because Python considers 1 and true equal and a web page does not."""
        return json.dumps(self.payload, sort_keys=True) == json.dumps(other.payload, sort_keys=True)


class CompactVariant(Variant):
    """A variant that holds its payload as JSON, and parses it on each access.

    A parsed payload takes up to 25 times the memory, and a worker holds every variant of every experiment.
    """

    @classmethod
    def from_variant(cls, variant: Variant) -> Variant:
        fields: dict[str, Any] = dict(variant) | {"payload": variant.encode_payload()}
        return cls.model_construct(**fields)

    def encode_payload(self) -> bytes:
        encoded: bytes = self.__dict__["payload"]
        return encoded


# In the class body, Pydantic would take the property for the field's default.
CompactVariant.payload = property(lambda self: from_json(self.encode_payload()))  # type: ignore[assignment]
