"""Any family as the response: its natural parameters are linear in X, or a link of its one moment is."""

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import static
from expfam_jax.family import Distribution
from expfam_jax.regression.data import Data
from expfam_jax.regression.links import Link
from expfam_jax.regression.moment_matching import CUMULANT_NAMES, match_means
from expfam_jax.regression.response import Response, RowDerivatives, compute_link_bounds
from expfam_jax.solvers.roots import attach_root_derivatives
from expfam_jax.special.elementary import elementwise_grad

# A larger support is not tested for separation point by point.
_MAX_MARGIN_COUNT = 64
_UNBOUNDED_LINKS = "logit", "probit", "cloglog"


class Natural(Response):
    """A response whose linear predictors z are its natural parameters."""

    vary: tuple[int, ...] = static()

    @property
    def predictor_count(self) -> int:
        return self.family.size

    @property
    def varying_indices(self) -> tuple[int, ...]:
        return self.vary

    @property
    def needs_integration(self) -> bool:
        return not (self.family._has_explicit_log_partition or self.family.support.is_enumerable)

    @property
    def margin_count(self) -> int:
        support = self.family.support
        return support.count if support.is_enumerable and support.count <= _MAX_MARGIN_COUNT else 0

    def compute_margins(self, data: Data) -> Array:
        """Return each row's statistics minus those of each point of the support that has mass."""
        points = data._replace(y=self.family.support.all_points())
        margins = self.compute_statistics(data)[:, None] - self.compute_statistics(points)
        return jnp.where(self.is_in_support(points)[:, None], margins, 0)

    def is_in_support(self, data: Data) -> Array:
        return self.family.support.contains(data.y) & jnp.all(jnp.isfinite(self._evaluate(data)), axis=0)

    def get_valid_y(self) -> Array:
        return self.family.support.any_point()

    def compute_statistics(self, data: Data) -> Array:
        """Return phi(y), with the rows on the first axis."""
        return self.family.statistics(self.family.support.decode(data.y))

    def compute_derivatives(self, z: Array, data: Data) -> RowDerivatives:
        log_partition, moments, fisher = self._get_cumulants(CUMULANT_NAMES, z.T, data)
        statistics = self.compute_statistics(data)
        loss = log_partition - jnp.sum(z.T * statistics, axis=1)
        return RowDerivatives(loss, (moments - statistics).T, fisher.T, None)

    def approximate_derivatives(self, z: Array, data: Data) -> RowDerivatives:
        if not self.needs_integration:
            return self.compute_derivatives(z, data)
        return RowDerivatives(0 * z[0], 0 * z, self._to_information(z, data.pooled_fisher[..., None]), None)

    def compute_pooled_predictor(self, data: Data) -> Array:
        return data.pooled_eta

    def compute_means(self, z: Array, data: Data) -> Array:
        distribution = self.build_distribution(z, data, 1)
        if (category_count := getattr(self.family, "categories", None)) is not None:
            return distribution.params["probs"].reshape(-1, category_count)
        return distribution.mean()

    def compute_residuals(self, z: Array, data: Data) -> tuple[Array, Array]:
        moments, fisher = self._get_cumulants(CUMULANT_NAMES[1:], self._to_eta(z, data), data)
        residuals = self.compute_statistics(data) - moments
        pearson = residuals / jnp.sqrt(jnp.where(residuals == 0, 1, jnp.diagonal(fisher, axis1=1, axis2=2)))
        return (residuals, pearson) if self.predictor_count > 1 else (residuals[:, 0], pearson[:, 0])

    def compute_deviances(self, z: Array, data: Data) -> Array:
        """With several statistics one observation has no best fit, so return -2 log likelihood."""
        if self.predictor_count > 1:
            return -2 * self.compute_log_probs(z, data, 1)
        if data.cumulants is not None:
            return 2 * jnp.maximum(self.compute_derivatives(z, data).loss - data.cumulants.min_loss, 0)
        eta, statistics = self._to_eta(z, data), self.compute_statistics(data)
        # The loss is stationary at the saturated eta, which therefore needs no derivative.
        etas = jnp.stack([eta, match_means(self.family, statistics, eta)[0]])
        losses = self.family.log_partition(etas) - (etas * statistics)[..., 0]
        return 2 * jnp.maximum(losses[0] - losses[1], 0)

    def compute_log_probs(self, z: Array, data: Data, dispersion: Array | float) -> Array:
        if data.cumulants is None:
            return super().compute_log_probs(z, data, dispersion)
        return self._evaluate(data)[0] - self.compute_derivatives(z, data).loss

    def build_distribution(self, z: Array, data: Data, dispersion: Array | float) -> Distribution:
        return self.family(self._to_eta(z, data))

    def _evaluate(self, data: Data) -> Array:
        """Return log h(y) as the first row of a matrix, and phi(y) as the others."""
        return self.family._integrand.evaluate(self.family.support.canonicalize(data.y))

    def _get_cumulants(self, names: tuple[str, ...], eta: Array, data: Data) -> list[Array]:
        if data.cumulants is None:
            return self.family._compute_cumulants(names, eta)
        return [getattr(data.cumulants, name) for name in names]

    def _to_eta(self, z: Array, data: Data) -> Array:
        return jnp.moveaxis(z, 0, -1)

    def _to_information(self, z: Array, fisher: Array) -> Array:
        """Convert the Fisher information in eta to that in z."""
        return fisher + 0 * z


class LinkedMean(Natural):
    """A response whose linear predictor z is a link of the mean of its one statistic."""

    link: Link

    @property
    def is_convex(self) -> bool:
        return False

    @property
    def margin_count(self) -> int:
        return 0

    @property
    def has_bounds(self) -> bool:
        is_discrete = self.family.support.discrete
        return is_discrete and not self.needs_integration and self.link.name not in _UNBOUNDED_LINKS

    def compute_bounds(self, data: Data) -> tuple[Array, Array]:
        # A large enough eta puts all the mass on an extreme value of the statistic.
        family = lax.stop_gradient(self.family)
        extreme_means = family.moments(jnp.array([[-1.0], [1.0]]) * get_precision().eps ** -0.5)[:, 0]
        interior = lax.stop_gradient(self.compute_pooled_predictor(data)[0])
        return compute_link_bounds(self.link, extreme_means, interior)

    def compute_derivatives(self, z: Array, data: Data) -> RowDerivatives:
        loss, _, fisher, _ = super().compute_derivatives(self._to_eta(z, data).T, data)
        excess = self.link.mean(z) - self.compute_statistics(data).T
        gradient = excess * elementwise_grad(self.link.mean)(z) / fisher[0]
        return RowDerivatives(loss, gradient, self._to_information(z, fisher), None)

    def compute_pooled_predictor(self, data: Data) -> Array:
        return self.link.predictor(self.family.moments(data.pooled_eta))

    def _to_eta(self, z: Array, data: Data) -> Array:
        means = jnp.moveaxis(self.link.mean(z), 0, -1)
        start = jnp.broadcast_to(data.pooled_eta[..., None, :], means.shape)
        eta, converged = match_means(self.family, means, start)
        compute_residual = lambda eta, family, means: family.moments(eta) - means
        return attach_root_derivatives(
            jnp.where(converged, eta, jnp.nan), compute_residual, self.family, means
        )

    def _to_information(self, z: Array, fisher: Array) -> Array:
        return elementwise_grad(self.link.mean)(z) ** 2 / fisher
