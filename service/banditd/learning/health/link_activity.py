"""The counters of an experiment's linked people, who have several unit ids."""

from collections import Counter

from pydantic import BaseModel


class LinkActivity(BaseModel):
    two_variant_people: int = 0
    later_decisions: int = 0
    """The decisions that people had besides their earliest one."""
    gained_conversions: Counter[int] = Counter()
    """By the variant index that they count for, the conversions of people with several devices."""
    lost_conversions: Counter[int] = Counter()
    """By variant index, those of them that followed a later decision of that variant."""

    def add_conversion(self, variant_index: int, later_variant_index: int | None) -> None:
        """`later_variant_index` is that of the person's latest decision, or None if it had only one."""
        if variant_index != later_variant_index:
            self.gained_conversions[variant_index] += 1
            if later_variant_index is not None:
                self.lost_conversions[later_variant_index] += 1
