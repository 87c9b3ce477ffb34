"""A factorial design, in which each combination of the factors' levels is a variant."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, JsonValue, StringConstraints

from banditd import limits
from banditd.learning.totals import Floats, Mask
from banditd.presentation.conditions import format_value

MAX_LEVEL_LENGTH = 1_000
_SEPARATOR = "|"

type FactorLevels = Mapping[str, Sequence[JsonValue]]


def _check_levels(factors: dict[str, list[JsonValue]]) -> dict[str, list[JsonValue]]:
    for name, levels in factors.items():
        if not levels:
            raise ValueError(f"{name!r} must list at least one level")
        for level in levels:
            is_scalar = isinstance(level, str | int) or (isinstance(level, float) and math.isfinite(level))
            if not (is_scalar and 0 < len(text := format_value(level)) <= MAX_LEVEL_LENGTH and text.strip()):
                raise ValueError(
                    f"a level of {name!r} must be a number, a boolean or text of 1 to {MAX_LEVEL_LENGTH:,}"
                    f" characters, got {json.dumps(level)[:80]}"
                )
        [(level_name, count)] = Counter(map(format_value, levels)).most_common(1)
        if count > 1:
            raise ValueError(f"{name!r} lists the level {level_name[:80]!r} twice")
    return factors


_FactorName = Annotated[
    str, StringConstraints(max_length=limits.MAX_NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f]+$")
]
Factors = Annotated[dict[_FactorName, list[JsonValue]], AfterValidator(_check_levels)]


def check_combination_count(factors: FactorLevels, max_count: int) -> None:
    """Raise `ValueError` unless every factor has two levels or more, and at most `max_count` combinations."""
    for name, levels in factors.items():
        if len(levels) < 2:
            raise ValueError(f"{name!r} must have at least 2 levels, got {len(levels)}")
    if (count := math.prod(map(len, factors.values()))) > max_count:
        shape = " x ".join(str(len(levels)) for levels in list(factors.values())[:12])
        raise ValueError(
            f"{shape} levels make {min(count, 10**12):,} combinations, and an experiment may have"
            f" {max_count} variants at most; remove a level or a factor"
        )


def format_combination_id(levels: Sequence[JsonValue]) -> str:
    """Return the variant id of a combination: its levels joined by `|`.

    If that is not a valid and unambiguous id, it is abbreviated and ends with a hash of the levels.
    """
    names = [format_value(level) for level in levels]
    joined = _SEPARATOR.join(names)
    if len(joined) <= limits.MAX_NAME_LENGTH and joined.isprintable() and joined.split(_SEPARATOR) == names:
        return joined
    digest = hashlib.blake2b(json.dumps(names).encode(), digest_size=4).hexdigest()
    max_length = (limits.MAX_NAME_LENGTH - len(digest)) // len(names) - 1
    prefixes = ("".join(filter(str.isprintable, name))[:max_length] for name in names)
    return f"{_SEPARATOR.join(prefixes)}~{digest}"


def list_combinations(factors: FactorLevels) -> dict[str, dict[str, Any]]:
    """Return each combination's level by factor, under its variant id. The first is the control."""
    return {
        format_combination_id(levels): dict(zip(factors, levels, strict=True))
        for levels in product(*factors.values())
    }


def add_levels(factors: FactorLevels, additions: FactorLevels) -> dict[str, list[JsonValue]]:
    """Return `factors` with the new levels of `additions` appended. Raise `ValueError` for a new factor."""
    if unknown_names := [name for name in additions if name not in factors]:
        known = f"its factors are {', '.join(factors)}" if factors else "it has none"
        raise ValueError(
            f"{unknown_names[0]!r} cannot be added to an experiment that has started, since it would change"
            f" every variant ({known}); create a new experiment"
        )
    merged = {}
    for name, levels in factors.items():
        level_names = set(map(format_value, levels))
        new_levels = [level for level in additions.get(name, ()) if format_value(level) not in level_names]
        merged[name] = [*levels, *new_levels]
    return merged


@dataclass(frozen=True)
class Factorial:
    """The factors of an experiment, and the levels of each of its variants."""

    level_names: Mapping[str, tuple[str, ...]]
    level_indexes: tuple[tuple[int, ...] | None, ...]
    """By variant, the index of its level in each factor. None for a variant that is not a combination."""

    @classmethod
    def from_factors(cls, factors: FactorLevels, variant_ids: Sequence[str]) -> Self | None:
        """Return None if there are no factors."""
        if not factors:
            return None
        all_indexes = product(*(range(len(levels)) for levels in factors.values()))
        indexes_by_id = dict(zip(list_combinations(factors), all_indexes, strict=True))
        return cls(
            {name: tuple(map(format_value, levels)) for name, levels in factors.items()},
            tuple(map(indexes_by_id.get, variant_ids)),
        )

    @cached_property
    def indicators(self) -> list[Floats]:
        """For each factor, a matrix by [level, variant] that is 1 where the variant has the level."""
        absent = (-1,) * len(self.level_names)
        indexes = np.array([levels or absent for levels in self.level_indexes]).T
        return [
            (np.arange(len(names))[:, None] == factor_indexes).astype(float)
            for names, factor_indexes in zip(self.level_names.values(), indexes, strict=True)
        ]

    @cached_property
    def is_combination(self) -> Mask:
        return np.array([levels is not None for levels in self.level_indexes])

    @cached_property
    def shared_level_counts(self) -> Floats:
        """By [variant, variant], the number of factors in which the two have the same level."""
        stacked = np.concatenate(self.indicators)
        return np.asarray(stacked.T @ stacked)
