"""The choice of an exact summation method for a family on sites, and the size limits of those methods."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.autodiff import attach_expansion, attach_jvp
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, is_traced, static
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.features.monomials import MonomialStatistics, count_site_indicators
from expfam_jax.features.ngram_counts import NGramCounts
from expfam_jax.integration.discrete.chain import Chain
from expfam_jax.integration.discrete.discovery import count_detection_operations, detect_pairwise_structure
from expfam_jax.integration.discrete.elimination import Elimination, list_edges
from expfam_jax.integration.discrete.enumeration import Enumeration
from expfam_jax.integration.discrete.ordering import find_order
from expfam_jax.integration.discrete.walsh import Walsh, count_transform_products
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.space.limits import APPROXIMATIONS
from expfam_jax.supports import Sites

Sums = Chain | Elimination | Walsh | Enumeration

# A transform stores two arrays of 2^sites numbers, and a matrix over its monomials.
MAX_TRANSFORMED_SITES, MAX_MONOMIALS = 26, 4096
# A Fisher matrix by enumeration takes points * size^2 products, and 2^41 of those take about a minute.
MAX_POINT_BITS, MAX_WORK_BITS = 28, 41
# The derivatives of an elimination store about two numbers for each entry of its tables, which is 1 GiB at
# this limit. Its order is found in Python, which takes a second or two for this many sites.
MAX_TABLE_BITS, MAX_ELIMINATED_SITES = 26, 2**15
# Beyond this many operations, to detect the graph of a custom phi would delay a refusal by many seconds.
MAX_DETECTION_BITS = 31
# Any method sums this many points in about a millisecond, and the others compile sooner than an elimination.
_MAX_CHEAP_POINT_BITS = 16


class ExcessWidth(Pytree):
    """The record of a graph that is too wide for variable elimination."""

    width: int = static()
    max_width: int = static()


class ExcessMagnitude(Pytree):
    """The record of a phi or a log h whose values are too large for its terms to be computed accurately."""

    magnitude: float = static()
    max_magnitude: float = static()


def is_elimination_candidate(integrand: Integrand, size: int) -> bool:
    """Return True if the numbers of sites and of statistics allow variable elimination, and may repay it."""
    support, has_structure = integrand.support, integrand.structure is not None
    return (
        isinstance(support, Sites)
        and support._log2_count > _MAX_CHEAP_POINT_BITS
        and support.site_count <= MAX_ELIMINATED_SITES
        and (has_structure or count_detection_operations(support, size) <= 2**MAX_DETECTION_BITS)
    )


def analyze_integrand(integrand: Integrand, size: int) -> Integrand:
    """Return a concrete `integrand` with any pairwise structure that it has, and with its elimination."""
    if integrand.structure is not None or (found := detect_pairwise_structure(integrand, size)) is None:
        return plan_elimination(integrand, size)
    if found.magnitude >= found.max_magnitude:
        excess = ExcessMagnitude(found.magnitude, found.max_magnitude)
        return integrand if find_sums(integrand, size) else integrand._replace(elimination=excess)
    # Only an elimination allows for forbidden pairs, so no other method may see monomials that have any.
    analyzed = integrand._replace(structure=None if len(found.forbidden_pairs) else found.terms)
    if not is_elimination_candidate(integrand, size):
        return analyzed
    return analyzed._replace(
        elimination=_build_elimination(analyzed, size, found.terms, found.forbidden_pairs)
    )


def plan_elimination(integrand: Integrand, size: int) -> Integrand:
    """Return `integrand` with the elimination of its known structure, if that is pairwise and concrete."""
    terms = integrand.structure
    is_pairwise = isinstance(terms, MonomialStatistics) and terms.is_pairwise
    if not is_pairwise or is_traced(terms) or not is_elimination_candidate(integrand, size):
        return integrand
    return integrand._replace(elimination=_build_elimination(integrand, size, terms, np.zeros((0, 2), int)))


def _build_elimination(
    integrand: Integrand, size: int, terms: MonomialStatistics, forbidden_pairs: np.ndarray
) -> Elimination | ExcessWidth | None:
    """Return the elimination of `terms`, or None if another method for `integrand` is faster."""
    site_count, state_count = terms.support.site_count, len(terms.support.values)
    max_width = math.floor((MAX_TABLE_BITS - math.log2(site_count)) / math.log2(state_count)) - 1
    order, width = find_order(list_edges(terms, forbidden_pairs), site_count, max_width)
    alternative = find_sums(integrand, size)
    if width > max_width:
        return None if alternative else ExcessWidth(width, max_width)
    elimination = Elimination.from_order(terms, forbidden_pairs, order)
    is_slower = alternative and _estimate_cost(alternative, size) < _estimate_cost(elimination, size)
    return None if is_slower else elimination


def _estimate_cost(sums: Any, size: int) -> float:
    """Return the approximate time for the cumulants of `size` statistics, in nanoseconds on a CPU."""
    if isinstance(sums, Elimination):
        step_cost = 10_000 + 20 * (size + 2) * sums.stack_size * sums.table_size
        return sums.terms.support.site_count * step_cost
    if isinstance(sums, Walsh):
        return count_transform_products(sums.terms) / 10 + 4 * 2**sums.terms.support.site_count
    return sums.point_count * (sums.integrand.support.site_count + size + size**2 / 20)


def find_sums(integrand: Integrand, size: int) -> Sums | None:
    """Return the fastest exact method for `size` statistics, or None if all exceed their size limits."""
    support, structure = integrand.support, integrand.structure
    log2_count = getattr(support, "_log2_count", float("inf"))
    if isinstance(structure, NGramCounts):
        return Chain(structure)
    if isinstance(integrand.elimination, Elimination):
        return integrand.elimination
    if isinstance(structure, MonomialStatistics) and count_site_indicators(structure.support) == 1:
        is_small = (
            log2_count <= MAX_TRANSFORMED_SITES and max(len(structure.monomials), size) <= MAX_MONOMIALS
        )
        if is_small and count_transform_products(structure) <= min(
            2**MAX_WORK_BITS / 16, 2**log2_count * max(size**2, 1024)
        ):
            return Walsh(structure)
    is_small = (
        log2_count <= MAX_POINT_BITS
        and size <= MAX_MONOMIALS
        and size**2 <= 2 ** (MAX_WORK_BITS - log2_count)
    )
    return Enumeration(integrand, size) if is_small else None


def require_sums(integrand: Integrand, size: int) -> Sums:
    """Return the result of `find_sums`, or raise `ValueError` if that is None."""
    if (sums := find_sums(integrand, size)) is not None:
        return sums
    support: Any = integrand.support
    if isinstance(excess := integrand.elimination, ExcessWidth):
        elimination_limit = (
            f"The best elimination order that was found for their graph has width {excess.width:,}, "
            f"but the limit for this support is {excess.max_width}."
        )
    elif isinstance(excess, ExcessMagnitude):
        elimination_limit = (
            f"phi or log h has the magnitude {excess.magnitude:.3g}, but the limit for variable elimination "
            f"in {get_precision().dtype.__name__} is {excess.max_magnitude:.3g}, because of rounding error. "
            "To forbid a pair of values, set log h to -inf."
        )
    else:
        elimination_limit = (
            f"Variable elimination needs at most {MAX_ELIMINATED_SITES:,} sites and provably pairwise "
            "statistics. For a custom phi, the family must not be an argument of jit, vmap or grad, and "
            f"(sites * (values - 1))^2 * (sites + statistics) must be at most 2^{MAX_DETECTION_BITS}."
        )
    raise ValueError(
        f"{support} has {len(support.values)}^{support.site_count} points, too many to sum over "
        f"with {size:,} statistics. {elimination_limit} "
        f"Other exact sums reach {MAX_TRANSFORMED_SITES} sites for products of spins or bits, any "
        f"length for n-grams, and otherwise 2^{MAX_POINT_BITS} points, {MAX_MONOMIALS:,} statistics and "
        f"2^{MAX_WORK_BITS} for the points times the statistics squared. {APPROXIMATIONS}"
    )


class ExactSum(NamedTuple):
    """The exact sum at one eta, with the interface of a `Rule`."""

    sums: Sums
    eta: Array

    def log_partition(self, eta: Array) -> Array:
        """Return log Z. Only derivatives other than the first two in `eta` repeat the sum."""
        return attach_expansion(tuple(self.compute_cumulants()), _compute_log_partition, eta, self.sums)

    def compute_fisher(self, eta: Array) -> Array:
        """Return the Hessian of `log_partition`, without the cubic cost of differentiating that twice."""
        return attach_jvp(self.compute_cumulants()[2], jax.hessian(_compute_log_partition), eta, self.sums)

    def compute_cumulants(self) -> Any:
        """Return the cumulants without derivatives. XLA removes the unused ones."""
        return _compute_cumulants(lax.stop_gradient(self.sums), self.eta)

    def estimate_rounding_error(self) -> Array:
        """Return the rounding error of log Z, which includes that of large terms that cancel."""
        sums, (value, mean, _) = lax.stop_gradient(self.sums), self.compute_cumulants()
        magnitude = jnp.abs(value) + jnp.sum(jnp.abs(self.eta * mean))
        if not isinstance(sums, Enumeration):
            magnitude = jnp.maximum(magnitude, sums.compute_term_magnitude(self.eta))
        return get_precision().eps * magnitude

    def draw(self, key: Array, count: int) -> Array:
        """Draw `count` independent points."""
        return self.sums.draw(self.eta, key, count)


@cached_jit
def _compute_cumulants(sums: Sums, eta: Array) -> Any:
    return sums.compute_cumulants(eta)


def _compute_log_partition(eta: Array, sums: Sums) -> Array:
    return sums.log_partition(eta)
