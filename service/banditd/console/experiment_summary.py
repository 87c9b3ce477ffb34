"""What pages derive from an experiment's results: status, variant order, colours and axis range."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median

from banditd.domain.experiment import Experiment
from banditd.domain.stats import Stats
from banditd.learning.analysis.report import VariantReport
from banditd.presentation.advice import Advice

COLORS = ("blue", "orange", "green", "pink", "purple", "yellow", "cyan", "brown")
"""Class names in results.css. More colours than these would be hard to distinguish."""


@dataclass(frozen=True)
class ExperimentSummary:
    """An experiment's definition together with its latest results."""

    experiment: Experiment
    stats: Stats

    @property
    def leader(self) -> VariantReport | None:
        return next(
            (variant for variant in self.stats.variants if variant.id == self.stats.verdict.leader), None
        )

    @property
    def segmenting_attributes(self) -> list[str]:
        """The names of the significant context attributes, or none if all segments share a leader."""
        context = self.stats.context
        if context is None or len({segment.leader for segment in context.segments} - {None}) < 2:
            return []
        return [attribute.name for attribute in context.attributes if attribute.matters]

    @cached_property
    def advice(self) -> Advice:
        stats = self.stats.model_dump(
            include={"verdict", "variants", "health", "linking", "order_cap", "superseded_at"}
        )
        return Advice(stats, self.experiment.state, self.experiment.winner)

    @property
    def has_verdict(self) -> bool:
        """Whether the advice is to finish now, with the verdict's variant."""
        return self.advice.status in ("ship", "keep_control")

    @property
    def needs_attention(self) -> bool:
        return self.has_verdict or self.advice.status == "unhealthy" or bool(self.experiment.start_error)

    def sort_variants(self) -> list[VariantReport]:
        """Return the variants in display order, with the control first.

        The order of definition is kept while every variant has a colour. With more variants, those that the
        advice names follow the control, then the other active ones by relevance, then the retired.
        """
        control, *treatments = self.stats.variants
        if len(treatments) >= len(COLORS):
            verdict = self.stats.verdict
            pinned_ids = (verdict.leader, verdict.challenger, self.experiment.winner)
            treatments.sort(
                key=lambda variant: (
                    variant.id not in pinned_ids,
                    variant.retired,
                    -self._compute_relevance(variant),
                )
            )
        return [control, *treatments]

    def assign_colors(self) -> dict[str, str]:
        """Return a colour by variant id for the first variants in display order. Pages draw the rest grey.

        A variant that is named after a colour, such as "green", gets that colour.
        """
        top_ids = {variant.id for variant in self.sort_variants()[: len(COLORS)]}
        variant_ids = [variant.id for variant in self.stats.variants if variant.id in top_ids]
        ids_by_color = {name.lower(): name for name in variant_ids if name.lower() in COLORS}
        unused_colors = (color for color in COLORS if color not in ids_by_color)
        return {
            name: name.lower() if name in ids_by_color.values() else next(unused_colors)
            for name in variant_ids
        }

    def compute_axis_range(self) -> tuple[float, float] | None:
        """Return the range of the axis on which estimates are drawn, or None if there are no intervals.

        The range extends at most 0.75 median interval widths beyond the estimates, so the very wide interval
        of a variant with little data is clipped and does not compress the others.
        """
        rows = [
            (variant.estimate, *variant.interval)
            for variant in self.sort_variants()[: len(COLORS)]
            if variant.estimate is not None and variant.interval
        ]
        if not rows:
            return None
        estimates, lower_bounds, upper_bounds = zip(*rows, strict=True)
        padding = 0.75 * median(upper - lower for _, lower, upper in rows)
        minimum = max(min(lower_bounds), min(estimates) - padding)
        maximum = min(max(upper_bounds), max(estimates) + padding)
        return (minimum, maximum) if maximum > minimum else None

    def _compute_relevance(self, variant: VariantReport) -> float:
        """Return the variant's probability of being best plus its share of all decisions."""
        return (variant.probability_best or 0) + variant.count / max(self.stats.count, 1)
