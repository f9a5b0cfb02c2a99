"""The entry points: `glm` and `glm_path`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched, is_traced
from expfam_jax.core.status import has_estimate
from expfam_jax.data.alignment import order_by_name
from expfam_jax.data.arrays import read_floats, read_size
from expfam_jax.data.types import ChunkSource, DataLike, NamedValues
from expfam_jax.derived.fixed import get_statistic_index
from expfam_jax.execution.devices import get_mesh_sharding
from expfam_jax.family import Family
from expfam_jax.fitting import fit
from expfam_jax.fitting.reading import require_family
from expfam_jax.fitting.starts import build_initial_etas
from expfam_jax.inference.errors import raise_or_warn
from expfam_jax.named import NegativeBinomial
from expfam_jax.named.constraints import POSITIVE
from expfam_jax.regression import classical
from expfam_jax.regression.data import Data
from expfam_jax.regression.host_integration import can_integrate_on_host, compute_pooled_fisher
from expfam_jax.regression.links import Link, as_link
from expfam_jax.regression.measures import FittedModel
from expfam_jax.regression.model import Model
from expfam_jax.regression.natural import LinkedMean, Natural
from expfam_jax.regression.reading import generate_column_names, read_data, require_distinct_names
from expfam_jax.regression.response import Response
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.stages import fit_model
from expfam_jax.solvers import ElasticNet
from expfam_jax.solvers.penalties import align_penalty

MAX_PARAM_COUNT = 8192
"""The Hessian of this many coefficients takes 0.5 GiB."""
# The last strength of a default path, relative to the first.
_MIN_STRENGTH_RATIO = 1e-3
# No ridge sets a coefficient to zero, so a default path starts as if l1_ratio were at least this.
_MIN_L1_RATIO = 1e-3
# The first strength is raised by this fraction, so that rounding error cannot activate a column.
_STRENGTH_MARGIN = 1e-9


def glm(
    family: Family,
    X: DataLike | ChunkSource,
    y: DataLike | None = None,
    *,
    link: str | Link | None = None,
    intercept: bool = True,
    trials: DataLike | None = None,
    offset: DataLike | None = None,
    freq_weights: DataLike | None = None,
    var_weights: DataLike | None = None,
    dispersion: ArrayLike | str | None = None,
    penalty: ElasticNet | None = None,
    vary: Sequence[str | int] | None = None,
    init: NamedValues | None = None,
    throw: bool = True,
) -> GLMResult:
    """Fit the generalized linear model `link(mean) = intercept + X @ coef + offset` by maximum likelihood.

    Args:
        family: `Normal`, `Gamma`, `InverseGaussian`, `Bernoulli`, `Binomial`, `Poisson` and
            `NegativeBinomial` give the classical models. For any other, eta is linear in X.
        X: the design, of shape `(*batch, n, p)`, without a column for the intercept. It may be
            memory-mapped or sharded, or be a source of `Chunks` `(X, y)` that can be read again.
        y: the responses, of shape `(*batch, n, *event)`. For a binomial, the counts of successes.
        link: a name or an `ef.Link`. By default the canonical one, or the log for a negative binomial. For
            another family with one statistic, it links the mean of that statistic.
        intercept: whether to add an intercept.
        trials: for a binomial, the number of trials of each row, of shape `(*batch, n)`.
        offset: a term of the linear predictor, of shape `(*batch, n)`. If several natural parameters vary,
            it has a last axis for them.
        freq_weights: how often each row is repeated, of shape `(*batch, n)`. 0 omits even an invalid row.
        var_weights: the divisor of each row's variance, of shape `(*batch, n)`.
        dispersion: a known dispersion; or "estimate", which makes a Poisson or binomial model a quasi one.
        penalty: an `ef.ElasticNet` on the coefficients of X as it stands, added to deviance / (2 n).
        vary: the names or indices of the natural parameters that depend on X. The others are constants.
        init: an optional first `coef`, for a classical model.
        throw: whether a single failed fit raises `FitError`. If False, there is no error and no warning.

    Returns:
        One regression, or a batch with the broadcast batch axes of the arguments.

    Raises:
        FitError: if `throw` is set, and a single fit outside `jit` has invalid rows or no estimate.
        ValueError: if the shapes disagree, or if an option does not suit `family`.
        TypeError: if `y` is missing, or if chunks can be read only once.

    Examples:
        >>> result = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7])
        >>> print(jnp.exp(result.coef).round(9))
        [2. 3.]
    """
    response = _build_response(family, link, vary, dispersion)
    weights = {"freq_weights": freq_weights, "var_weights": var_weights}
    data, names = read_data(response, X=X, y=y, trials=trials, offset=offset, **weights)
    column_count, is_unnamed = data.X.shape[-1], names is None
    names = generate_column_names(column_count) if is_unnamed else tuple(map(str, names))
    require_distinct_names(names, bool(intercept))
    init = order_by_name(init, ("intercept",) * bool(intercept) + names, "init", generated_names=is_unnamed)
    model = Model(response, None, column_count, has_intercept=bool(intercept))
    if not 0 < model.param_count <= MAX_PARAM_COUNT:
        raise ValueError(
            f"The model has {model.param_count:,} coefficients, but needs from 1 to {MAX_PARAM_COUNT:,}."
        )
    if init is not None:
        data = data._replace(init=_read_init(model, init))
    if isinstance(response, classical.NegativeBinomial):
        model, data = _move_size_to_data(model, data)
    elif isinstance(response, Natural):
        data = _add_pooled_fit(model, data)
    if penalty is not None:
        penalty = align_penalty(penalty, names, generated_names=is_unnamed)
        model = model._replace(penalty=_expand_penalty(model, penalty))

    known_dispersion = (
        None
        if dispersion is None or isinstance(dispersion, str)
        else POSITIVE.read_fixed(dispersion, "dispersion")
    )
    estimates_dispersion = known_dispersion is None and (response.has_dispersion or dispersion is not None)
    estimate = fit_model(_locate_features(model), data)
    result = GLMResult(model, data, estimate, known_dispersion, estimates_dispersion, names)
    return raise_or_warn(result) if throw else result


def glm_path(
    family: Family,
    X: DataLike | ChunkSource,
    y: DataLike | None = None,
    *,
    l1_ratio: float = 1.0,
    strengths: int | DataLike = 50,
    throw: bool = True,
    **options: Any,
) -> GLMResult:
    """Fit a regression with a sequence of elastic-net penalties, starting each fit from the previous one.

    Args:
        family, X, y, throw, options: as in `glm`.
        l1_ratio: as in `ElasticNet`.
        strengths: a vector of strengths; or their number, which are then spaced geometrically from the least
            at which the lasso keeps no column down to a thousandth of that.

    Returns:
        A batch whose first axis is the path. Its `strength` holds the strengths.

    Raises:
        ValueError: if `strengths` is neither a positive count nor a vector, and as `glm` does.

    Examples:
        >>> path = ef.glm_path(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7], strengths=[2.0, 0.5])
        >>> print(jnp.exp(path.coef[:, 1]).round(4))
        [1.     1.6667]
    """
    is_count = isinstance(strengths, int | np.integer)
    values = (
        np.ones(read_size(strengths, "strengths", 1)) if is_count else read_floats(strengths, "strengths")
    )
    if values.ndim != 1 or not len(values):
        raise ValueError(f"strengths must be a count or a vector, but has shape {values.shape}.")
    first = glm(family, X, y, penalty=ElasticNet(values[0], l1_ratio), throw=False, **options)
    if is_count:
        gradient = first._evaluate(
            FittedModel.compute_null_gradient, (Batched(first.null._estimate.params, 1),)
        )
        max_gradient = jnp.nanmax(jnp.abs(gradient) / first.n[..., None, None], initial=0)
        max_strength = max_gradient * (1 + _STRENGTH_MARGIN) / jnp.maximum(l1_ratio, _MIN_L1_RATIO)
        values = max_strength * np.geomspace(1, _MIN_STRENGTH_RATIO, len(values))
    xp: Any = jnp if is_traced((first, values)) or get_mesh_sharding(first._estimate.reason) else np
    unit_strengths = xp.asarray(_expand_penalty(first._model, ElasticNet(1.0, l1_ratio)).strength)
    estimates = [first._estimate]
    for strength in xp.asarray(values, get_precision().dtype):
        model = first._model._replace(penalty=ElasticNet(strength * unit_strengths, l1_ratio))
        estimate = fit_model(_locate_features(model), first._data._replace(init=estimates[-1].params))
        estimates.append(estimate._replace(strength=xp.full(estimate.reason.shape, strength)))
    result = first._replace(_estimate=jax.tree.map(lambda *leaves: xp.stack(leaves), *estimates[1:]))
    return raise_or_warn(result) if throw else result


def _build_response(family: Family, link: Any, vary: Any, dispersion: Any) -> Response:
    if isinstance(dispersion, str) and dispersion != "estimate":
        raise ValueError(f'dispersion must be a number or "estimate", but is {dispersion!r}.')
    for family_type, response_type in classical.RESPONSE_TYPES.items():
        if isinstance(family, family_type) and vary is None:
            link = as_link(response_type.default_link if link is None else link)
            is_given = dispersion is not None
            is_known = is_given and not isinstance(dispersion, str)
            return response_type(family, link, is_quasi=is_given, is_dispersion_known=is_known)
    require_family(family)
    family._require_exponential()
    if dispersion is not None and family.size > 1:
        raise ValueError(f"A dispersion needs a family with one statistic, but {family!r} has {family.size}.")
    keys = range(family.size) if vary is None else [vary] if isinstance(vary, str | int) else vary
    indices = tuple(get_statistic_index(family, key) for key in keys)
    if not 0 < len(indices) == len(set(indices)):
        raise ValueError(f"vary must name at least one statistic, and none twice, but is {vary!r}.")
    if link is None:
        return Natural(family, indices)
    if family.size > 1:
        if link == "logit" and hasattr(family, "categories"):
            return Natural(family, indices)
        raise ValueError(f"A link needs a family with one statistic, but {family!r} has {family.size}.")
    return LinkedMean(family, indices, as_link(link))


def _read_init(model: Model, init: Any) -> jax.Array:
    init = read_floats(init, "init")
    if not isinstance(model.response, classical.Classical) or init.shape[-1:] != (model.param_count,):
        raise ValueError(
            f"init must be a classical model's {model.param_count} coefficients, not of shape {init.shape}."
        )
    return jnp.nan_to_num(init)


def _move_size_to_data(model: Model, data: Data) -> tuple[Model, Data]:
    """Put a negative binomial's size in the data, since it may have batch axes."""
    family: Any = model.response.family
    size = family.successes
    response = model.response._replace(family=family if np.ndim(size) == 0 else NegativeBinomial())
    data = data._replace(size=jnp.asarray(np.inf if size is None else size, get_precision().dtype))
    return model._replace(estimates_size=size is None, response=response), data


def _add_pooled_fit(model: Model, data: Data) -> Data:
    """Add an eta that is valid for all the rows, and its Fisher matrix if that needs integration."""
    family, (y, freq_weights) = jax.lax.stop_gradient((model.response.family, (data.y, data.freq_weights)))
    if family.support.is_enumerable:
        return data._replace(pooled_eta=jnp.zeros(family.size, get_precision().dtype))
    pooled = fit(family, family.support.decode(y), weights=freq_weights, throw=False)
    eta, is_failed = pooled.eta, ~has_estimate(pooled._estimate.reason)[..., None]
    if is_traced(is_failed) or is_failed.any():
        eta = jnp.where(is_failed, build_initial_etas(family)[0], eta)
    if can_integrate_on_host(model, data):
        return data._replace(
            pooled_eta=eta, pooled_fisher=compute_pooled_fisher(model.response.family, eta, data)
        )
    fisher = family.fisher(eta) if model.response.needs_integration else None
    return data._replace(pooled_eta=eta, pooled_fisher=fisher)


def _locate_features(model: Model) -> Model:
    """Search the family for narrow features once, and not at each step of the solver."""
    return model._replace(response=model.response._replace(family=model.response.family._locate_features()))


def _expand_penalty(model: Model, penalty: ElasticNet) -> ElasticNet:
    """Give each of the params a strength, which is 0 for the intercept and any constant predictor."""
    strengths = jnp.pad(jnp.broadcast_to(penalty.strength, model.column_count), (int(model.has_constant), 0))
    return penalty._replace(strength=model.repeat_for_params(strengths))
