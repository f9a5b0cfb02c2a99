"""Hypothesis tests, and the adjustment of p-values for multiple testing."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import is_traced
from expfam_jax.core.settings import is_cpu_backend
from expfam_jax.data.arrays import read_floats
from expfam_jax.data.types import DataLike
from expfam_jax.execution.batching import to_jax_array
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize_scalar
from expfam_jax.fitting import FitResult
from expfam_jax.inference.criteria import require_same_measure
from expfam_jax.regression.same_data import have_equal_n, require_same_data
from expfam_jax.solvers.roots import find_least_argument
from expfam_jax.special.incomplete import compute_beta_tails

if TYPE_CHECKING:
    from expfam_jax.regression.result import GLMResult


class HypothesisTest(NamedTuple):
    """The result of a test, or of a batch of tests.

    Examples:
        >>> test = ef.glm(ef.named.Poisson(), [0, 0, 1, 1], [1, 3, 5, 7]).wald([0, 1])
        >>> print(f"{test.statistic:.4f} {test.df:.0f} {test.pvalue:.4f}")
        3.6208 1 0.0571
    """

    statistic: Array
    """The statistic, on the scale of a chi-squared. If a dispersion was estimated, it is `df` times F."""
    df: Array
    """The number of restrictions that are tested."""
    pvalue: Array
    """The probability of a greater statistic under the null hypothesis."""


@cached_jit
def compute_upper_tail(statistic: Array, df: Array, dispersion_df: Array | None) -> Array:
    """Return the upper tail of `df` times F(df, dispersion_df), or of a chi-squared if that is None."""
    return _compute_f_tail(statistic, df, jnp.inf if dispersion_df is None else dispersion_df)


@vectorize_scalar
def _compute_f_tail(statistic: Array, df: Array, dispersion_df: Array) -> Array:
    huge = get_precision().huge
    dispersion_df, statistic = jnp.minimum(dispersion_df, huge**0.4), jnp.minimum(statistic, huge)
    total = statistic + dispersion_df
    return compute_beta_tails(df / 2, dispersion_df / 2, statistic / total, dispersion_df / total)[1]


@cached_jit
def compute_two_sided_pvalues(ratios: Array, dispersion_df: Array | None) -> Array:
    """Return the p-values of t statistics on a last axis, or of z statistics if `dispersion_df` is None."""
    if dispersion_df is None:  # This compiles many times faster than the incomplete beta function.
        return jax.scipy.special.erfc(jnp.abs(ratios) / math.sqrt(2))
    return _compute_f_tail(ratios**2, jnp.ones((), ratios.dtype), dispersion_df[..., None])


@cached_jit
def compute_critical_value(level: Array, dispersion_df: Array | None) -> Array:
    """Return the half-width in standard errors of a Student interval, or of a normal one for None."""
    level, dispersion_df = jax.lax.stop_gradient((level, dispersion_df))
    if dispersion_df is None:
        return -jax.scipy.special.ndtri((1 - level) / 2)
    return _compute_student_critical_value(level, dispersion_df)


@vectorize_scalar
def _compute_student_critical_value(level: Array, df: Array) -> Array:
    compute_negative_tail = lambda square: -_compute_f_tail(square, jnp.ones_like(square), df)
    return jnp.sqrt(find_least_argument(compute_negative_tail, level - 1))


def likelihood_ratio(restricted: "FitResult | GLMResult", full: "FitResult | GLMResult") -> HypothesisTest:
    """Test a fit against a larger one of the same data, by `2 * (full.loglik - restricted.loglik)`.

    If a GLM's dispersion was estimated, this is the F test of the deviances. A fit on the BOUNDARY has its
    limiting likelihood, so the test is valid even if a group has only zeros.

    Args:
        restricted: a result of `glm` or of `fit`, whose model is nested in that of `full`.
        full: a result of the same function. The batch axes of the two broadcast.

    Returns:
        The test, which is NaN for an element of a batch whose fits are not nested.

    Raises:
        TypeError: if only one of the results is a regression.
        ValueError: if the fits have different rows or weights, or if no data set's first fit is nested.

    Examples:
        >>> group, counts = [0, 0, 1, 1], [0, 0, 3, 5]
        >>> full = ef.glm(ef.named.Poisson(), group, counts, throw=False)
        >>> print(f"{ef.likelihood_ratio(full.null, full).statistic:.4f}")  # 16 log 2
        11.0904
    """
    names = "The first fit", "the second"
    if isinstance(restricted, FitResult) != isinstance(full, FitResult):
        raise TypeError(
            "restricted and full must be two results of ef.glm or two of ef.fit, but are a "
            f"{type(restricted).__name__} and a {type(full).__name__}."
        )
    if isinstance(full, FitResult):
        require_same_measure({names[0]: restricted.family.support, names[1]: full.family.support})
    require_same_data({names[0]: restricted, names[1]: full}, is_nested=True)
    statistic, magnitude, dispersion_df = _compute_likelihood_ratio(restricted, full)
    df = (full._parameter_count - restricted._parameter_count).astype(statistic.dtype)
    rounding_error = get_precision().eps ** 0.5 * (1 + magnitude)
    is_nested = (df > 0) & have_equal_n(full, restricted) & (statistic > -rounding_error)
    if not is_traced(is_nested) and not np.any(is_nested | jnp.isnan(statistic)):
        raise ValueError(
            "The first fit must be nested in the second, with the same n, fewer parameters and no greater "
            f"likelihood, but n is {restricted.n} and {full.n}, df is {df}, and the statistic is {statistic}."
        )
    statistic = jnp.where(is_nested, jnp.maximum(statistic, 0), jnp.nan)
    return HypothesisTest(statistic, df, compute_upper_tail(statistic, df, dispersion_df))


def _compute_likelihood_ratio(restricted: Any, full: Any) -> tuple[Array, Array, Array | None]:
    """Return the statistic, the magnitude of its terms, and the degrees of freedom of the dispersion."""
    if not getattr(full, "_is_scaled", False):
        return 2 * (full.loglik - restricted.loglik), jnp.abs(full.loglik), None
    deviance, dispersion = full.deviance, full.dispersion
    return (restricted.deviance - deviance) / dispersion, deviance / dispersion, full._dispersion_df


def adjust_pvalues(pvalues: DataLike) -> Array:
    """Apply Benjamini and Hochberg's adjustment along the last axis.

    The i-th smallest of m p-values becomes the minimum over j >= i of `m * p_j / j`. Keeping the tests whose
    adjusted value is at most q bounds the false discovery rate by q.

    Args:
        pvalues: an array of shape `(*batch, m)`. NaN stays NaN, and does not count as a test.

    Returns:
        The adjusted p-values, of the same shape.

    Raises:
        ValueError: if `pvalues` is one number, or has an entry outside [0, 1].

    Examples:
        >>> print(ef.adjust_pvalues([0.01, 0.04, 0.03, jnp.nan]))
        [0.03 0.04 0.04  nan]
    """
    values = read_floats(pvalues, "pvalues")
    if values.ndim == 0 or (not is_traced(values) and np.any((values < 0) | (values > 1))):
        raise ValueError(f"pvalues must be an array of numbers from 0 to 1, or NaN, but is {values}.")
    if is_cpu_backend() and not is_traced(values):  # XLA sorts several times slower than NumPy on a CPU.
        return to_jax_array(_apply_benjamini_hochberg(np, np.asarray(values)))
    return _adjust_compiled(jnp, values)


def _apply_benjamini_hochberg(xp: Any, pvalues: Any) -> Any:
    order, count = xp.argsort(pvalues, axis=-1), xp.sum(~xp.isnan(pvalues), axis=-1, keepdims=True)
    fractions = (xp.arange(1, pvalues.shape[-1] + 1) / xp.maximum(count, 1)).astype(pvalues.dtype)
    descending = xp.fmin(xp.take_along_axis(pvalues, order, -1) / fractions, 1)[..., ::-1]
    if xp is np:
        adjusted: Any = np.empty_like(pvalues)
        np.put_along_axis(adjusted, order, np.minimum.accumulate(descending, -1)[..., ::-1], -1)
    else:
        minima = jax.lax.cummin(descending, pvalues.ndim - 1)[..., ::-1]
        adjusted = jnp.put_along_axis(pvalues, order, minima, -1, inplace=False)
    return xp.where(xp.isnan(pvalues), xp.nan, adjusted)


_adjust_compiled = cached_jit(_apply_benjamini_hochberg, static_argnums=0)
