"""The fit of one distribution for each component of a mixture, or for each class of a classifier."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from expfam_jax.core.pytree import Pytree, static
from expfam_jax.core.status import Reason
from expfam_jax.derived.fixed import get_statistic_index
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting.dispatch import fit_problem, summarize_observations
from expfam_jax.fitting.priors import Conjugate, merge_pseudo_observations, require_conjugate, to_log_prior
from expfam_jax.fitting.problem import FitProblem
from expfam_jax.fitting.summaries.base import Summary
from expfam_jax.fitting.summaries.closed_form import ClosedFormSummary
from expfam_jax.fitting.summaries.data import Moments, Observations
from expfam_jax.fitting.summaries.means import compute_moments
from expfam_jax.inference.result import FitResult
from expfam_jax.models.tied import fit_tied
from expfam_jax.named import Gamma, InverseGaussian, LogNormal, MultivariateNormal, Normal

SharedParameters: TypeAlias = str | int | Sequence[str | int]
"""The names or indices of statistics, or the name of a dispersion parameter such as "cov"."""

_DISPERSION_PARAMETERS: dict[type, tuple[str, tuple[int, ...]]] = {
    Normal: ("sigma", (1,)),
    LogNormal: ("sigma", (1,)),
    Gamma: ("shape", (0,)),
    InverseGaussian: ("shape", (1,)),
}


class ComponentFitter(Pytree):
    """Fits the components, which are the last batch axis of the data, with some parameters in common."""

    family: Family
    shared_indices: tuple[int, ...] = static()
    """The entries of eta that are equal in all components."""

    @classmethod
    def from_shared(cls, family: Family, shared: SharedParameters) -> "ComponentFitter":
        """Resolve the names in `shared` to indices of eta."""
        (dispersion_name, dispersion_indices), indices = _get_dispersion_parameter(family), set[int]()
        for name in [shared] if isinstance(shared, str | int) else shared:
            is_dispersion = dispersion_indices and name == dispersion_name
            indices.update(dispersion_indices if is_dispersion else [get_statistic_index(family, name)])
        if indices:
            family._require_exponential()
        return cls(family, tuple(sorted(indices)))

    @property
    def is_pooled(self) -> bool:
        """True if exactly the dispersion parameter is shared, in which case the fit has a closed form."""
        return bool(self.shared_indices) and self.shared_indices == _get_dispersion_parameter(self.family)[1]

    def count_parameters(self, result: FitResult) -> np.ndarray:
        """Return the number of free parameters of all the components of `result` together."""
        ranks = np.asarray(result._estimate.rank)
        return np.sum(ranks, axis=-1) - (ranks.shape[-1] - 1) * len(self.shared_indices)

    def fit(self, data: Observations | Summary | Moments, init: Any = None) -> FitResult:
        """Fit each component to its `data`. With shared parameters, the standard errors are not valid."""
        family: Any = self.family
        if not self.shared_indices:
            return fit_problem(FitProblem(family), data, init)
        if self.is_pooled:
            summary: Any = data
            if not isinstance(summary, ClosedFormSummary):
                summary = ClosedFormSummary.from_data(family, summary)
            return fit_problem(FitProblem(family), _pool_divergences(summary), None)
        return fit_tied(family, self.shared_indices, compute_moments(family, _summarize(family, data)), init)


def add_pseudo_observations(
    family: Family, data: Observations | Summary | Moments, prior: Conjugate | None
) -> Any:
    """Merge the pseudo-observations of `prior` into the `data` of each component."""
    return data if prior is None else merge_pseudo_observations(_summarize(family, data), prior)


def read_conjugate_prior(family: Family, prior: Conjugate | Distribution | None) -> Conjugate | None:
    """Return `prior` as pseudo-observations, or raise `TypeError` if it is not conjugate to `family`."""
    density: Any = to_log_prior(family, prior) if isinstance(prior, Distribution) else prior
    if density is not None:
        if not isinstance(density, Conjugate):
            raise TypeError(
                "prior must be conjugate, such as ef.conjugate_prior(family, x, weights=...), "
                f"but is {prior!r:.200}."
            )
        require_conjugate(density, family)
    return density


def _summarize(family: Family, data: Observations | Summary | Moments) -> Summary | Moments:
    return summarize_observations(family, data) if isinstance(data, Observations) else data


def _get_dispersion_parameter(family: Family) -> tuple[str, tuple[int, ...]]:
    """Return the name and the eta indices of the parameter that can be pooled. Both are empty if none can."""
    if isinstance(family, MultivariateNormal):
        return list(family._constraints())[1], tuple(range(family.dim, family.size))
    return _DISPERSION_PARAMETERS.get(type(family), ("", ()))


@cached_jit
def _pool_divergences(summary: ClosedFormSummary) -> ClosedFormSummary:
    """Replace each component's mean divergence by the weighted average over the components."""
    n, divergences = summary.reduced.n, summary.reduced.mean_divergence
    weights = (n / jnp.sum(n, axis=-1, keepdims=True)).reshape(n.shape + (1,) * (divergences.ndim - n.ndim))
    pooled = jnp.broadcast_to(jnp.sum(weights * divergences, n.ndim - 1, keepdims=True), divergences.shape)
    # After pooling, it is no error if one component's own divergence is lost in rounding.
    reasons = jnp.where(summary.data_error.reason == Reason.PRECISION_LOSS, 0, summary.data_error.reason)
    return summary._replace(
        reduced=summary.reduced._replace(mean_divergence=pooled),
        data_error=summary.data_error._replace(reason=reasons),
    )
