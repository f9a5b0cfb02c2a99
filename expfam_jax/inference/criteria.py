"""Information criteria, and the conditions under which they can be compared."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from expfam_jax.supports import Support

# With fewer observations for each parameter, a printed result has a note on overfitting.
_MIN_OBSERVATIONS_PER_PARAMETER = 5


class CriteriaMixin:
    """The information criteria of any result that has `loglik`, `n` and `rank`."""

    loglik: Any
    n: Any
    rank: Any
    _data_record: Any
    """The `DataRecord` by which a comparison checks that fits had the same data, or None."""

    @property
    def aic(self) -> Array:
        """Akaike's criterion, 2 k - 2 loglik, for k free parameters."""
        return _compute_criterion(self.loglik, self._parameter_count, 2)

    @property
    def aicc(self) -> Array:
        """`aic` plus Hurvich and Tsai's correction, 2 k (k + 1) / (n - k - 1); `inf` if n <= k + 1."""
        count = self._parameter_count
        denominator = self.n - count - 1
        return self.aic + jnp.where(denominator > 0, 2 * (count + 1.0) * count / denominator, jnp.inf)

    @property
    def bic(self) -> Array:
        """Schwarz's criterion, k log n - 2 loglik, for k free parameters."""
        return _compute_criterion(self.loglik, self._parameter_count, jnp.log(self.n))

    @property
    def _parameter_count(self) -> Array:
        return self.rank

    @property
    def _footer(self) -> str:
        """The line under a printed table."""
        n, loglik, count = map(float, (self.n, self.loglik, self._parameter_count))
        aic = _compute_criterion(loglik, count, 2)
        bic = _compute_criterion(loglik, count, math.log(n) if n > 0 else math.nan)
        return f"n = {n:.10g}, log likelihood = {loglik:.8g}, AIC = {aic:.8g}, BIC = {bic:.8g}"


def _compute_criterion(loglik: Any, parameter_count: Any, cost_per_parameter: Any) -> Any:
    return cost_per_parameter * parameter_count - 2 * loglik


def format_sample_size_note(n: Any, rank: Any) -> str:
    """Return a note if `n` observations are few for `rank` parameters, and otherwise an empty string."""
    n, rank = float(n), float(rank)
    if not 0 < n < _MIN_OBSERVATIONS_PER_PARAMETER * rank:
        return ""
    return f"Note: there are only {n / rank:.2g} observations a parameter, so the fit may not generalise."


def require_same_measure(supports: dict[str, Support]) -> None:
    """Raise `ValueError` unless the likelihoods on all `supports` are relative to the same measure."""
    measures = {name: _get_measures(support) for name, support in supports.items()}
    first = next(iter(measures))
    for name, measure in measures.items():
        if measure != measures[first]:
            raise ValueError(
                f"{first} is on {supports[first]} and {name} is on {supports[name]}. A probability mass "
                "cannot be ranked against a density, nor can densities in different dimensions."
            )


def _get_measures(support: Support) -> list[str]:
    """Return the name of the reference measure for each entry of a point of `support`."""
    measures = []
    for factor in support.factors:
        entry_count = math.prod(factor.event_shape)
        continuous_measure = "Lebesgue" if factor.dimension == entry_count else type(factor).__name__
        measures += ["counting" if factor.discrete else continuous_measure] * entry_count
    return measures
