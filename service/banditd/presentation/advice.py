"""Derive the headline of an experiment from the JSON of `/stats`: the advice, the lift and the time left."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from banditd.presentation.numbers import format_days, format_interval, format_lift, format_number

MAX_LISTED_VARIANTS = 5
PROVISIONAL_NOTE = "A provisional lift can still change by any amount, because no reward window has closed."
NO_OVERLAP_REASON = "was never served at the same time as the control"

type AdviceStatus = Literal["draft", "finished", "unhealthy", "ship", "keep_control", "paused", "wait"]


class Statement(NamedTuple):
    headline: str
    detail: str


class Advice:
    """What leads every presentation of an experiment. `status` names the one fact that takes precedence."""

    def __init__(self, stats: Mapping[str, Any], state: str, winner: str | None) -> None:
        """`state` is the experiment's, and `winner` is the variant that it was finished with."""
        self._stats, self._state, self._winner = stats, state, winner
        self._verdict = stats["verdict"]
        self._control, *self._treatments = stats["variants"]
        variants_by_id = {variant["id"]: variant for variant in self._treatments}
        self.challenger = variants_by_id.get(winner) or variants_by_id.get(self._verdict["challenger"])
        """The variant whose lift is the headline: the shipped one, or else the verdict's `challenger`."""

    @classmethod
    def from_stats(cls, stats: Mapping[str, Any]) -> Advice:
        """Take the state from `stats`, in which a finished experiment's winner has all the weight."""
        served_id = max(stats["variants"], key=lambda variant: variant["weight"])["id"]
        return cls(stats, stats["state"], served_id if stats["state"] == "finished" else None)

    @property
    def status(self) -> AdviceStatus:
        if self._state == "finished":
            return "finished"
        if self._state == "draft":
            return "draft"
        if any(check["affects_result"] for check in self._stats["health"]):
            return "unhealthy"
        action: AdviceStatus = self._verdict["action"]
        return "paused" if action == "wait" and self._state == "paused" else action

    @property
    def action(self) -> Statement:
        """The one thing to do or, for a finished experiment, what was done."""
        days = self._verdict["days_remaining"]
        match self.status:
            case "finished":
                is_control = self._winner == self._control["id"]
                if self._stats.get("superseded_at"):
                    headline = "Replaced" if is_control else f"Shipped {self._winner}"
                    return Statement(headline, "A later run has begun")
                headline = "Kept the control" if is_control else f"Shipped {self._winner}"
                return Statement(headline, f"Everyone gets {self._winner}{self._describe_agreement()}")
            case "draft":
                return Statement(
                    "Preview it, then start it", "While it is a draft, everyone gets the control"
                )
            case "unhealthy":
                return Statement("Fix the warning first", "Until then, the numbers may mislead")
            case "ship":
                return Statement(f"Ship {self._verdict['variant']}", "It is proven better than the control")
            case "keep_control":
                if any(variant["suspended"] for variant in self._treatments):
                    return Statement("Keep the control", "No variant within the guardrails beats it")
                return Statement("Keep the control", "No variant beats it by the margin")
            case "paused":
                return Statement("Resume to learn more", "While paused, everyone gets the control")
            case "wait":
                guardrails = _join_items(self._verdict["waiting_for_guardrails"])
                reason = guardrails and f"The leader has not passed the guardrail on {guardrails}"
                if days is None:
                    return Statement("Wait", reason or "There is no verdict yet")
                return Statement(f"Wait {format_days(days)}", reason or "Keep it running")

    @property
    def lift(self) -> Statement:
        """The challenger's lift over the control and its interval, or the reason why there is none."""
        variant = self.challenger
        if variant is None or variant["lift"] is None:
            return Statement("No lift", self._explain_missing_lift())
        interval = variant["lift_interval"]
        detail = f"95% interval {format_interval(interval)}" if interval else "Its interval is unbounded"
        return Statement(format_lift(variant["lift"]), detail)

    @property
    def time_remaining(self) -> Statement:
        if self._state == "finished":
            return Statement("None", "The experiment is finished")
        if self._state == "draft":
            return Statement("Unknown", "The experiment has not started")
        if self.status == "unhealthy":
            return Statement("Unknown", "The warning could change the result")
        if self._verdict["action"] != "wait":
            return Statement("None", "The verdict is reached")
        if self._state == "paused":
            return Statement("Unknown", "The experiment is paused")
        if (days := self._verdict["days_remaining"]) is None:
            return Statement("Unknown", "No verdict is in sight")
        return Statement(format_days(days).capitalize(), "An estimate, at the current traffic")

    @property
    def summary(self) -> str:
        """The verdict's sentence, with an introduction if its advice is not the headline."""
        if self._state == "draft":
            return "There are no results, because the experiment has not started."
        if self._stats.get("superseded_at") and self._verdict["variant"] is None:
            return "This run has no verdict."
        summary: str = self._verdict["summary"]
        if (advised_id := self._verdict["variant"]) is None:
            return summary
        if self.status == "unhealthy":
            return f"This verdict holds only if the data is correct. {summary}"
        return summary if self._winner in (None, advised_id) else f"The verdict advises otherwise. {summary}"

    def explain_objection(self, variant_id: str) -> str | None:
        """Return why finishing with `variant_id` is against the advice, or None if it is advised."""
        advised_id = self._verdict["variant"]
        if self.status == "unhealthy":
            reason = "fix the warning first"
        elif advised_id is None:
            reason = "wait for a verdict"
        elif advised_id == variant_id:
            return None
        else:
            reason = "keep the control" if advised_id == self._control["id"] else f"ship {advised_id}"
        return f"Shipping {variant_id} is against the advice, which is to {reason}."

    def list_notes(self, currency: str | None = None) -> list[str]:
        """Return sentences on why estimates differ from plain means, and why lifts are missing or unsure."""
        variants = self._stats["variants"]
        ids_by_message: dict[str, list[str]] = defaultdict(list)
        for variant in variants:
            if variant["lift"] is not None and variant["lift_provisional"]:
                ids_by_message[PROVISIONAL_NOTE].append(variant["id"])
            for note in variant["notes"]:
                if note["code"] not in ("capped_orders", "no_overlap"):  # These are detailed below.
                    ids_by_message[note["message"]].append(variant["id"])
            if not variant["served_with_control"]:
                ids_by_message[f"There is no lift, because it {NO_OVERLAP_REASON}."].append(variant["id"])
        notes = [f"{_join_items(ids)}: {message}" for message, ids in ids_by_message.items()]
        notes += self._describe_linked_people()
        return self._describe_capped_orders(currency) + self._explain_interval_conflict() + notes

    def _describe_linked_people(self) -> list[str]:
        linking = self._stats.get("linking")
        if not (linking and linking["later_decisions"]):
            return []
        people = (
            "1 person" if linking["two_variant_people"] == 1 else f"{linking['two_variant_people']:,} people"
        )
        return [
            f"{people} saw two variants before their ids were linked. The counts include the later decisions"
            f" of linked people ({linking['later_decisions']:,}), whose rewards count for their earliest."
        ]

    def _describe_agreement(self) -> str:
        if self._verdict["variant"] is None:
            return ", without a verdict"
        return ", as advised" if self._verdict["variant"] == self._winner else ", against the advice"

    def _explain_missing_lift(self) -> str:
        active = [variant for variant in self._treatments if not variant["retired"]]
        candidates = [self.challenger] if self.challenger else active
        if candidates and all(variant["suspended"] for variant in candidates):
            return "Every other variant is suspended"
        if not candidates:
            return "There is no other variant"
        if not any(variant["served_with_control"] for variant in candidates):
            return f"{candidates[0]['id']} {NO_OVERLAP_REASON}"
        if self.challenger and self._control["estimate"] == 0 and self.challenger["estimate"]:
            return "The control's mean is 0"
        return "There is not enough data yet"

    def _describe_capped_orders(self, currency: str | None) -> list[str]:
        if (cap := self._stats["order_cap"]) is None:
            return []
        counts = [
            f"{count:,} order{'s' if count > 1 else ''} of {variant['id']}"
            for variant in self._stats["variants"]
            if (count := variant["capped_orders"])
        ]
        lifts = [
            f"{format_lift(variant['uncapped_lift'])} for {variant['id']}"
            for variant in self._treatments
            if variant["uncapped_lift"] is not None
        ]
        cap_text = " ".join(filter(None, (format_number(cap, 2), currency)))
        text = f"Only the estimates and the verdict limit an order to {cap_text}. "
        text += f"That caps {_join_items(counts)}."
        return [f"{text} Without the cap, the lift would be {_join_items(lifts)}." if lifts else text]

    def _explain_interval_conflict(self) -> list[str]:
        """Explain an interval that seems to contradict the verdict, which is a separate test."""
        variant = self.challenger
        if not (variant and variant["lift_interval"]):
            return []
        lower, upper = variant["lift_interval"]
        is_proven = variant["id"] in self._verdict["beats_control"]
        if is_proven and lower <= 0 <= upper:
            reason = "includes 0, but it is not the verdict's test, which has passed"
        elif not is_proven and lower * upper > 0 and variant["id"] == self._verdict["leader"]:
            reason = "excludes 0, but it relies on a model. The verdict's own test has not passed yet"
        else:
            return []
        return [f"{variant['id']}: The lift's interval {reason}."]


def _join_items(items: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_VARIANTS` items with commas, and count the others."""
    omitted_count = len(items) - MAX_LISTED_VARIANTS
    return ", ".join(items[:MAX_LISTED_VARIANTS]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
