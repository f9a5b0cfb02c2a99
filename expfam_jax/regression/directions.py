"""The directions of coefficient space at an estimate, and which linear functions are estimable."""

import enum

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.linalg import dot
from expfam_jax.core.precision import get_precision
from expfam_jax.regression.linalg import compute_inverse_factor, compute_variance_inflation
from expfam_jax.solvers.penalties import restrict_matrix

# Powers of eps. A relative loading below the first is far above the error of an eigenvector, and far below a
# real loading. The others are the least eigenvalues that count as nonzero, in a Gram matrix of constraints
# with a trace of 1, and in a standardized Hessian.
_LOADING_EXPONENT, _CONSTRAINT_EXPONENT, _SINGULAR_EXPONENT = 0.3, 0.7, 0.5


class Direction(enum.IntEnum):
    """The kind of a column of a regression's basis."""

    ESTIMATED = 0
    """The data determine it. These columns are a factor of the covariance."""
    SINGULAR = 1
    """The Hessian vanishes along it, as it does where coefficients diverge."""
    ALIASED = 2
    """It changes no linear predictor, because columns of X are dependent."""
    CONSTRAINED = 3
    """It moves rows off a bound of the linear predictor that is active at the estimate."""
    ZEROED = 4
    """A lasso holds it at zero."""


def select_directions(basis: Array, kinds: Array, *selected: Direction) -> Array:
    """Return `basis`, with zeros in each column whose kind is not `selected`."""
    return jnp.where(jnp.any(jnp.stack([kinds == kind for kind in selected]), axis=0)[..., None, :], basis, 0)


def is_negligible(loadings: Array, reference: Array) -> Array:
    """Return whether each vector along the last axis is rounding error beside that of `reference`."""
    tolerance = get_precision().eps ** _LOADING_EXPONENT
    return jnp.linalg.norm(loadings, axis=-1) <= tolerance * jnp.linalg.norm(reference, axis=-1)


def is_identified(loadings: Array, kinds: Array, checks_aliased: Array | bool = True) -> Array:
    """Return whether each function is constant along the singular directions.

    If `checks_aliased`, it must be constant along the aliased directions too.
    `loadings` has the derivatives of each function along the columns of the basis in its last axis.
    """
    is_null = (kinds == Direction.SINGULAR) | (kinds == Direction.ALIASED) & checks_aliased
    is_known = (kinds == Direction.ESTIMATED) | (kinds == Direction.CONSTRAINED)
    return is_negligible(jnp.where(is_null, loadings, 0), jnp.where(is_known, loadings, 0))


def is_fixed_by_constraints(loadings: Array, kinds: Array) -> Array:
    """Return whether active constraints leave each function of `is_identified` no variance."""
    estimated = jnp.where(kinds == Direction.ESTIMATED, loadings, 0)
    constrained = jnp.where(kinds == Direction.CONSTRAINED, loadings, 0)
    return is_negligible(estimated, constrained) & jnp.any(constrained != 0, axis=-1)


def split_constrained_directions(gram: Array, kinds: Array) -> tuple[Array, Array]:
    """Return an orthogonal matrix and its columns' kinds. The CONSTRAINED ones span the range of `gram`."""
    values, vectors, kinds = _decompose_by_kind(
        gram / jnp.maximum(jnp.trace(gram), get_precision().tiny), kinds
    )
    return vectors, jnp.where(
        values > get_precision().eps ** _CONSTRAINT_EXPONENT, _as_kind(Direction.CONSTRAINED), kinds
    )


def factor_hessian(hessian: Array, kinds: Array, may_be_singular: Array) -> tuple[Array, Array, Array]:
    """Return a basis whose ESTIMATED columns whiten `hessian`, their kinds, and the variance inflation."""
    hessian = restrict_matrix(kinds == Direction.ESTIMATED, hessian)
    factor = compute_inverse_factor(hessian)
    inflation = compute_variance_inflation(hessian, factor)

    def factor_by_eigenvalues() -> tuple[Array, Array, Array]:
        values, vectors, sorted_kinds = _decompose_by_kind(hessian, kinds)
        is_singular = (sorted_kinds == Direction.ESTIMATED) & (
            values < get_precision().eps ** _SINGULAR_EXPONENT
        )
        sorted_kinds = jnp.where(is_singular, _as_kind(Direction.SINGULAR), sorted_kinds)
        scales = jnp.sqrt(jnp.where(sorted_kinds == Direction.ESTIMATED, values, 1))
        return vectors / scales, sorted_kinds, jnp.ones_like(inflation)

    return lax.cond(may_be_singular, factor_by_eigenvalues, lambda: (factor, kinds, inflation))


def _as_kind(direction: Direction) -> Array:
    return jnp.int8(direction.value)


def _decompose_by_kind(matrix: Array, kinds: Array) -> tuple[Array, Array, Array]:
    """Return the eigenvalues and eigenvectors of the ESTIMATED block of `matrix`, and each one's kind.

    Every other kind gets a negative eigenvalue of its own, so that no eigenvector mixes two kinds.
    """
    is_estimated, codes = kinds == Direction.ESTIMATED, kinds.astype(matrix.dtype)
    values, vectors = jnp.linalg.eigh(
        jnp.where(is_estimated & is_estimated[:, None], matrix, -jnp.diag(codes))
    )
    return values, vectors, jnp.round(dot(codes, vectors**2)).astype(kinds.dtype)
