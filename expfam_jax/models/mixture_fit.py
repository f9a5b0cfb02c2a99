"""`fit_mixture`, which validates its arguments, runs the search and builds the result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.status import Reason, has_estimate, select_reason
from expfam_jax.data.arrays import read_size
from expfam_jax.data.keys import read_key
from expfam_jax.data.types import DataLike
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.progress import show_progress
from expfam_jax.execution.vectorize import get_batch_shapes
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting import summarize
from expfam_jax.fitting.approximate.arguments import require_eager
from expfam_jax.fitting.data_record import DataRecord
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.fitting.priors import Conjugate
from expfam_jax.fitting.reading import require_family
from expfam_jax.fitting.summaries.data import Moments
from expfam_jax.fitting.summaries.means import compute_moments
from expfam_jax.inference.diagnosis import Diagnosis
from expfam_jax.inference.errors import raise_or_warn
from expfam_jax.models.components import ComponentFitter, SharedParameters, read_conjugate_prior
from expfam_jax.models.em import CachedModel, EMModel
from expfam_jax.models.expectation import StatisticsCache, build_statistics_cache
from expfam_jax.models.mixture import Mixture
from expfam_jax.models.mixture_result import MixtureResult, Termination
from expfam_jax.models.rowwise import RowwiseModel
from expfam_jax.models.search import PrecisionLossError, SearchSettings, find_maximum
from expfam_jax.models.squarem import Run
from expfam_jax.named import MultivariateNormal, Normal


def fit_mixture(
    family: Family,
    x: DataLike,
    components: int,
    *,
    key: Array,
    weights: DataLike | None = None,
    shared: SharedParameters = (),
    prior: Conjugate | Distribution | None = None,
    restarts: int = 9,
    max_steps: int = 5000,
    throw: bool = True,
) -> MixtureResult:
    """Fit a mixture by EM, which maximizes sum_i weights_i log sum_j pi_j p(x_i | eta_j) over pi and eta.

    Args:
        family: the family of every component.
        x: observations of shape `(*batch, n, *event)`. Each data set of a batch is fitted separately.
        components: the number of components.
        key: a JAX random key for the starts.
        weights: frequency weights, of shape `(*batch, n)` or `(n,)`.
        shared: the statistics, by name or index, whose natural parameters are equal in all components. For
            a normal or gamma family, "cov", "variance", "sigma" or "shape" selects them.
        prior: an `ef.conjugate_prior`, or a batch with one for each component. It prevents a collapse.
        restarts: the number of starts, which is also the number of runs in each batch of re-seeded trials.
        max_steps: the maximum number of EM steps from the best start.
        throw: whether a single failed fit raises `FitError`, and a failure in a batch issues a warning.

    Returns:
        The `MixtureResult` at the highest regular maximum that the search found.

    Raises:
        FitError: if `throw` is set, and the only data set is invalid, degenerate or not converged.
        ValueError: if `components`, `restarts` or `max_steps` is below 1, or `prior` has a wrong shape.
        TypeError: if `prior` is not conjugate, or if the call is under `jit`, `vmap` or `grad`.

    Examples:
        >>> counts = [0, 1, 1, 2, 1, 0, 2, 19, 21, 20]
        >>> result = ef.fit_mixture(ef.named.Poisson(), counts, 2, key=jax.random.key(0))
        >>> print(result.params["rate"].round(3))
        [ 1. 20.]
    """
    require_family(family)
    family._require_exponential()
    sample = HostObservations.from_arguments("fit_mixture", family, x, weights)
    fitter, prior = ComponentFitter.from_shared(family, shared), read_conjugate_prior(family, prior)
    model: EMModel = CachedModel(fitter._replace(family=family._locate_features()), prior)
    require_eager("fit_mixture", family, key, prior)
    settings = SearchSettings(
        read_size(components, "components", 1),
        read_size(restarts, "restarts", 1),
        read_size(max_steps, "max_steps", 1),
        read_key(key),
    )
    if prior is not None and prior.totals.shape[:-1] not in ((), (1,), (components,)):
        raise ValueError(
            f"prior must be one prior, or one for each of the {components} components, "
            f"but its batch shape is {prior.totals.shape[:-1]}."
        )
    data = jax.device_get(summarize(family, x, weights)._to_moments())
    rows, row_weights = _flatten_data_sets(sample, data, should_rescale=prior is None)
    origins = _select_origins(family, data) if prior is None else None
    # A run that has failed holds NaN, so floating-point warnings are expected.
    with show_progress("EM", "steps") as progress, np.errstate(all="ignore"):
        try:
            centered_rows = rows if origins is None else rows - origins[:, None]
            cache = build_statistics_cache(family._integrand, centered_rows, row_weights, components)
            run = find_maximum(model, cache, settings, progress)
        except PrecisionLossError:
            model, origins = RowwiseModel(model.fitter, prior), None
            cache = build_statistics_cache(family._integrand, rows, row_weights, components)
            run = find_maximum(model, cache, settings, progress)
    result = _build_result(fitter, model, cache, run, data, origins)
    result = result._replace(_data_record=DataRecord.from_data(family, sample.observations))
    return raise_or_warn(result) if throw else result


def _flatten_data_sets(
    sample: HostObservations, data: Moments, should_rescale: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return x and the weights with one axis for the data sets. An invalid data set has NaN weights."""
    is_valid, batch_ndim = np.reshape(data.data_error, -1) == 0, len(sample.batch_shape)
    x, weights = (
        array.reshape(len(is_valid), *array.shape[batch_ndim:]) for array in (sample.x, sample.weights)
    )
    weights = np.where(is_valid[:, None], weights, np.nan)
    if should_rescale:
        # The search compares counts with numbers of parameters, so the mean weight must be at least 1.
        mean_weights = np.sum(weights, axis=1) / np.count_nonzero(weights, axis=1).astype(weights.dtype)
        weights /= np.minimum(mean_weights, 1)[:, None]
    return x, weights


def _select_origins(family: Family, data: Moments) -> np.ndarray | None:
    """Return the mean of each data set if `family` is normal, since squares far from zero lose precision."""
    if not isinstance(family, Normal | MultivariateNormal):
        return None
    event_shape = family.support.event_shape
    return data.moments[..., : event_shape[0] if event_shape else 1].reshape(-1, *event_shape)


def _build_result(
    fitter: ComponentFitter,
    model: EMModel,
    cache: StatisticsCache,
    run: Run,
    data: Moments,
    origins: np.ndarray | None,
) -> MixtureResult:
    """Repeat the last M-step of `run` in the batch shape of `data`, and sort the components."""
    batch_shape, component_count = np.shape(data.data_error), run.iterate.sums.shape[2]
    is_regular, converged = np.isfinite(run.iterate.objective[:, 0]), run.converged[:, 0]
    reasons = np.asarray(_classify_runs(np.reshape(data.data_error, -1), is_regular, converged))
    nan_mask = np.where(has_estimate(reasons), 1, np.nan).astype(get_precision().dtype)
    sums = run.iterate.input_sums * nan_mask[:, None, None, None]
    fit_data = model.build_fit_data(cache, sums, batch_shape)
    fits = fitter.fit(fit_data)
    order = np.argsort(np.asarray(compute_moments(fitter.family, fit_data).moments)[..., 0], axis=-1)
    proportions = (sums[..., 0] / sums[..., 0].sum(axis=-1, keepdims=True)).reshape(order.shape)
    components = fits.distribution if origins is None else _shift_means(fits.distribution, origins)
    loglik = (nan_mask * run.iterate.loglik[:, 0]).reshape(batch_shape) * data.n
    return MixtureResult(
        Mixture(np.take_along_axis(proportions, order, axis=-1), _sort_components(components, order)),
        jax.device_put(loglik),
        jax.device_put(data.n),
        jax.device_put(fitter.count_parameters(fits) + component_count - 1),
        Termination(reasons.reshape(batch_shape), np.asarray(data.row), run.steps.reshape(batch_shape)),
    )


@cached_jit
def _classify_runs(data_error: Array, is_regular: Array, converged: Array) -> Array:
    failure = select_reason((~is_regular, Reason.DEGENERATE), otherwise=0)
    return Diagnosis(data_error, failure, converged=converged).classify()


def _shift_means(components: Distribution, origins: np.ndarray) -> Distribution:
    """Add each data set's origin to the means of its normal `components`."""
    name = "mu" if origins.ndim == 1 else "mean"
    offsets = origins.reshape(*components.batch_shape[:-1], 1, *origins.shape[1:])
    return components._replace(
        _state=components._state | {name: np.asarray(components._state[name]) + offsets}
    )


def _sort_components(components: Distribution, order: np.ndarray) -> Distribution:
    """Permute the last batch axis by `order`, which has the batch shape of `components`."""

    def permute_leaf(leaf: Any, batch_shape: tuple[int, ...]) -> Array:
        if not batch_shape:  # The leaf is a constant of the family.
            return leaf
        core_shape = leaf.shape[len(batch_shape) :]
        indices = order.reshape(order.shape + (1,) * len(core_shape))
        values = np.broadcast_to(leaf, order.shape + core_shape)
        return jnp.asarray(np.take_along_axis(values, indices, axis=order.ndim - 1))

    leaves, structure = jax.tree.flatten(components)
    return jax.tree.unflatten(structure, map(permute_leaf, leaves, get_batch_shapes(components)))
