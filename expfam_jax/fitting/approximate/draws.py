"""Draws from a distribution whose support is too large for exact sampling."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax.core.pytree import Function
from expfam_jax.core.status import Status
from expfam_jax.data.arrays import read_size
from expfam_jax.data.keys import read_key
from expfam_jax.execution.progress import show_progress
from expfam_jax.family import Distribution
from expfam_jax.fitting.approximate.arguments import read_settings, require_eager
from expfam_jax.inference.errors import FitError
from expfam_jax.integration.integrand import Integrand
from expfam_jax.sampling.chains.sampler import MIN_SWEEP_COUNT, Sampler
from expfam_jax.sampling.chains.settings import MCMC


class Draws(NamedTuple):
    """The draws of `sample_mcmc`, with the diagnostics of the chains.

    Examples:
        >>> print(ef.Draws(jnp.zeros(100), 95.0, 1.01, ef.Status.OK).message)
        OK: The chains mixed.
    """

    x: Array
    """The draws, of shape `(count, *event)`."""
    ess: float
    """The minimum effective sample size over the entries of x and the log density."""
    r_hat: float
    """The maximum Gelman-Rubin statistic over the entries of x and the log density."""
    status: Status
    """OK if the chains mixed, DIVERGENT if Z is infinite, and otherwise INACCURATE."""

    @property
    def ok(self) -> bool:
        """True if the status is `Status.OK`."""
        return self.status == Status.OK

    @property
    def message(self) -> str:
        """The cause of the status, and a remedy."""
        failure = "The chains did not mix, or not for long enough. Raise max_sweeps in method=ef.MCMC(...)."
        messages = {Status.OK: "The chains mixed.", Status.DIVERGENT: "Z is infinite."}
        return f"{self.status.name}: {messages.get(self.status, failure)}"


def sample_mcmc(
    distribution: Distribution, key: Array, count: int, *, method: MCMC | str = "mcmc", throw: bool = True
) -> Draws:
    """Draw from Markov chains, with enough thinning that the draws are nearly independent.

    Args:
        distribution: one distribution, not a batch.
        key: a JAX random key.
        count: the number of draws.
        method: "mcmc", or an `ef.MCMC` that sets the number of chains or sweeps.
        throw: whether chains that have not mixed raise `FitError`. If False, their draws are returned with
            that status.

    Returns:
        `Draws`, whose `x` has shape `(count, *event)`.

    Raises:
        FitError: if `throw` is true and the chains did not mix, or Z is infinite.
        TypeError: if `distribution` is not one `Distribution`, or under `jit`, `vmap` or `grad`.
        ValueError: if `count` or `method` is invalid.

    Examples:
        >>> spins = ef.named.Ising(40).from_params(fields=0.5, couplings=0.0)
        >>> print(f"{ef.sample_mcmc(spins, jax.random.key(0), 5000).x.mean():.1f}")  # tanh 0.5
        0.5
    """
    if not isinstance(distribution, Distribution) or distribution.batch_shape:
        raise TypeError(f"sample_mcmc takes one Distribution, but distribution is {distribution!r:.200}.")
    family, eta = distribution.family, distribution.eta
    require_eager("sample_mcmc", family, eta, key)
    settings, count, integrand = (
        read_settings(method),
        read_size(count, "count", 1),
        family._structured_integrand,
    )
    monitor = integrand._replace(
        statistics=Function(Partial(_compute_monitored_values, integrand, eta)), structure=None
    )
    draws = Draws(jnp.full((count, *family.support.event_shape), jnp.nan), np.nan, np.nan, Status.INACCURATE)
    with show_progress("sampling", "sweeps") as progress:
        sampler = Sampler(integrand, eta, read_key(key), settings, progress)
        status = sampler.initialize_chains()
        draws, center = draws._replace(status=status), jnp.zeros(draws.x[0].size + 1, eta.dtype)
        sweeps: Any = MIN_SWEEP_COUNT if status == Status.OK else None
        while sweeps is not None:
            sweeps = max(sweeps, -(-count // sampler.chains))
            progress.set_remaining(1.25 * sweeps)
            sampler.warm_up(sweeps // 4)
            measurement, x = sampler.measure_statistics(sweeps, count, monitor, center)
            is_sufficient = measurement.is_mixed and np.min(measurement.ess) >= 1.5 * count
            status = Status.OK if is_sufficient else Status.INACCURATE
            draws = Draws(
                jnp.asarray(x),
                min(float(np.min(measurement.ess)), count),
                float(np.max(measurement.r_hat)),
                status,
            )
            required_ess = 1.5 * count * measurement.harmonic_mean_ess / np.min(measurement.ess)
            sweeps = None if is_sufficient else sampler.plan_next_run(sweeps, measurement, required_ess)
            center = measurement.mean.astype(eta.dtype)
    if throw and not draws.ok:
        raise FitError(draws)
    return draws._replace(x=family.support.decode(draws.x))


def _compute_monitored_values(integrand: Integrand, eta: Array, x: Array) -> Array:
    return jnp.append(x, integrand.compute_projection(x[None], jnp.append(1, eta)))
