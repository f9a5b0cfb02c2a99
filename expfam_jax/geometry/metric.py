"""Products and solves with the Fisher matrix, and the natural gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from expfam_jax.core.linalg import dot, solve_positive_definite
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched
from expfam_jax.data.types import NamedValues
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Curved, Family
from expfam_jax.family.curved import TreeLayout


def fisher_product(family: Family, eta: NamedValues, vector: NamedValues) -> Array:
    """Compute `F(eta) @ vector`, the derivative of the moments as eta moves along `vector`.

    Args:
        family: the model, whose Fisher matrix is F.
        eta: natural parameters of shape `(*batch, size)`.
        vector: an array of shape `(*batch, size)`. The two batch shapes broadcast.

    Returns:
        An array of shape `(*batch, size)`.

    Raises:
        ValueError: if the last axis of `eta` or `vector` does not have one entry for each statistic.

    Examples:
        >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
        >>> print(ef.fisher_product(coin, 0.0, 1.0))
        [0.25]
    """
    return dot(family.fisher(eta), family._as_eta(vector, "vector")[..., None])[..., 0]


def fisher_solve(family: Family, eta: NamedValues, vector: NamedValues, *, damping: float = 0.0) -> Array:
    """Compute `(F(eta) + damping * diag(F(eta)))^-1 @ vector`.

    Args:
        family: the model, whose Fisher matrix is F.
        eta: natural parameters of shape `(*batch, size)`.
        vector: an array of shape `(*batch, size)`. The two batch shapes broadcast.
        damping: the multiple of the diagonal that is added to F.

    Returns:
        An array of shape `(*batch, size)`. It is NaN where the matrix is numerically singular, as it is for
        redundant statistics with no damping.

    Raises:
        ValueError: if the last axis of `eta` or `vector` does not have one entry for each statistic.

    Examples:
        >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
        >>> print(ef.fisher_solve(coin, 0.0, 1.0))
        [4.]
    """
    return _solve_batch(family.fisher(eta), family._as_eta(vector, "vector"), damping)


def natural_gradient(family: Family | Curved, *, damping: float = 0.0) -> optax.GradientTransformation:
    """Build an optax transformation that replaces a gradient g by `F^-1 g`, for the Fisher matrix F.

    Args:
        family: the model. For a `Family`, each leaf of the parameters is an eta of shape `(*batch, size)`.
            For a `Curved` family, the parameters are its theta.
        damping: the multiple of its diagonal that is added to F, as in `fisher_solve`.

    Returns:
        A stateless transformation, whose `update` requires `params`. Chain a step after it, such as
        `optax.sgd`.

    Raises:
        TypeError: if `family` is neither a `Family` nor a `Curved` family.

    Examples:
        >>> import optax
        >>> coin, eta = ef.Family(lambda x: x, ef.Finite([0, 1])), jnp.zeros(1)
        >>> optimizer = optax.chain(ef.natural_gradient(coin), optax.sgd(0.5))
        >>> print(optimizer.update(jnp.ones(1), optimizer.init(eta), eta)[0])
        [-2.]
    """
    if not isinstance(family, Family | Curved):
        raise TypeError(f"family must be an ef.Family or ef.Curved, but is of type {type(family).__name__}.")

    def precondition_gradients(gradients: Any, params: Any) -> Any:
        if params is None:
            raise ValueError(
                "params is None, but the Fisher matrix depends on the parameters: pass them to `update`."
            )
        if isinstance(family, Curved):
            layout = TreeLayout.from_tree(params)
            return layout.unflatten(_solve_batch(family.fisher(params), layout.flatten(gradients), damping))
        return jax.tree.map(
            lambda gradient, eta: fisher_solve(family, eta, gradient, damping=damping).reshape(
                jnp.shape(eta)
            ),
            gradients,
            params,
        )

    return optax.stateless(precondition_gradients)


@cached_jit
def _solve_batch(fisher: Array, vector: Array, damping: ArrayLike) -> Array:
    return vectorize(_solve_element, Batched(fisher, 2), Batched(vector, 1), Batched(damping, 0))


def _solve_element(fisher: Array, vector: Array, damping: Array) -> Array:
    """Solve with the matrix scaled to a unit diagonal, whose inverse then bounds the rounding error."""
    scales, identity = jax.lax.stop_gradient(jnp.sqrt(jnp.diagonal(fisher))), jnp.eye(len(fisher))
    inverse = solve_positive_definite(fisher * (1 + damping * identity) / scales / scales[:, None], identity)
    rounding_error = jnp.max(jnp.diagonal(inverse)) * get_precision().eps
    is_regular = rounding_error < get_precision().max_rounding_error * 10
    return jnp.where(is_regular, dot(inverse, vector / scales) / scales, jnp.nan)
