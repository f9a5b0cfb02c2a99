"""A family on a smaller support."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax.core.pytree import is_traced
from expfam_jax.data.types import DataLike
from expfam_jax.derived.base import DerivedFamily, FamilyOrDistribution, as_family, evaluate_log_base
from expfam_jax.family import Distribution
from expfam_jax.family.family import merge_breakpoints
from expfam_jax.supports import Interval, Line, Real, Support
from expfam_jax.supports.vectors import Euclidean


def truncate(family: FamilyOrDistribution, support: Support) -> FamilyOrDistribution:
    """Restrict a family or a distribution to a subset of its support, with the same phi and h.

    `params` are those of the distribution before truncation. They are NaN for an eta that is valid only after
    truncation, such as that of a U-shaped density in the truncated normal family.

    Args:
        family: the family or the distribution to truncate.
        support: a subset of its support. Both must be discrete or both continuous.

    Returns:
        A family if `family` is one, and otherwise a distribution with the same eta.

    Raises:
        TypeError: if `family` or `support` is of another class.
        ValueError: if `support` is not a subset of the family's support with the same kind of measure.

    Examples:
        >>> counts = ef.truncate(ef.named.Poisson(), ef.Integers(1))
        >>> print(f"{counts.from_params(rate=1.0).prob(1):.6f}")  # 1 / (e - 1)
        0.581977
    """
    base = as_family(family, "truncate")
    if not isinstance(support, Support):
        raise TypeError(f"support must be a support such as ef.Interval(0, 1), but is {support!r}.")
    with jax.ensure_compile_time_eval():
        if not _is_subset(support, base.support):
            raise ValueError(
                f"support={support} is not a part of {base.support} with the same kind of measure."
            )
    truncated: Any = Truncated((base,), support)
    return truncated(family.eta) if isinstance(family, Distribution) else truncated


class Truncated(DerivedFamily):
    """The family that `truncate` returns."""

    _support: Support

    def __post_init__(self) -> None:
        self._initialize(self.parts[0].names)

    @property
    def support(self) -> Support:
        return self._support

    def from_params(self, **params: DataLike) -> Distribution:
        return self(self.parts[0].from_params(**params).eta)

    def __repr__(self) -> str:
        return f"truncate({self.parts[0]!r}, {self.support!r})"

    def _compute_params(self, eta: Array) -> dict[str, Array]:
        return self.parts[0](eta).params

    def _phi(self, x: Array) -> Array:
        return self.parts[0]._integrand.statistics(self.parts[0].support.canonicalize(x))

    def _log_base(self, x: Array) -> Array:
        base = self.parts[0]
        return evaluate_log_base(base, base.support.canonicalize(x)) + base.support.log_measure(x[None])[0]

    @property
    def _has_log_base(self) -> bool:
        return super()._has_log_base or self.parts[0].support._is_weighted

    def _get_breakpoints(self) -> Any:
        return merge_breakpoints(self.support, self.parts[0]._integrand)


def _is_subset(subset: Support, superset: Support) -> bool:
    """Return whether `subset` lies in `superset`. Traced endpoints and points are not checked."""
    if subset.event_shape != superset.event_shape or subset.discrete != superset.discrete:
        return False
    if isinstance(subset, Line) and isinstance(superset, Line):
        (low, high), (outer_low, outer_high) = subset.ends, superset.ends
        if is_traced((subset.ends, superset.ends)):
            return True
        if superset.is_periodic or subset.is_periodic:
            return superset.is_periodic and bool(high - low <= math.tau)
        return bool(np.all(outer_low <= low) and np.all(high <= outer_high))
    if subset.is_enumerable:
        is_inside = superset.contains(subset.all_points())
        return is_traced(is_inside) or bool(np.all(is_inside))
    factors, outer_factors = _expand_factors(subset), _expand_factors(superset)
    if len(factors) > 1 or isinstance(factors[0], Interval):
        return len(factors) == len(outer_factors) and all(map(_is_subset, factors, outer_factors))
    return repr(subset) == repr(superset)


def _expand_factors(support: Support) -> list[Support]:
    """Return the factors of `support`, with each `Real(dim)` expanded into `dim` real lines."""
    return [
        expanded
        for factor in support.factors
        for expanded in ([Real()] * factor.dim if type(factor) is Euclidean else [factor])
    ]
