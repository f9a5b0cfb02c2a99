"""Tail probabilities, quantiles and draws of batches of distributions on a line, by numerical integration.

One lookup table for each distribution covers nearly all arguments. The others get tables of a window around
them, from a second program that an eager call compiles only when it has such an argument.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.autodiff import recompute_under_jvp, replace_invalid
from expfam_jax.core.pytree import Batched, is_traced
from expfam_jax.data.arrays import Numbers
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import broadcast_batch_shapes, map_row_blocks, map_with_values
from expfam_jax.integration.line import inverse
from expfam_jax.integration.line.cumulative import tabulate_tails
from expfam_jax.integration.line.curve import Curve
from expfam_jax.integration.line.queries import InverseQuery, Problem, Query, answer_in_windows
from expfam_jax.integration.line.steps import Steps

if TYPE_CHECKING:
    from expfam_jax.family.distribution import Distribution

# The working set of one table lookup, in array entries, which sets the number of arguments in a block.
_LOOKUP_WORKING_SET_SIZE = 256


class Lookup(NamedTuple):
    """The results from the tables that cover each distribution's whole support."""

    results: Array
    """The result for each argument, or NaN where it cannot be verified."""
    summary: Array
    """log Z and `Query.find_median`, along a last axis after the batch."""
    needs_windows: Array
    """True if any valid argument has no result yet."""


def answer_query(query: Query, distribution: "Distribution", arguments: Numbers) -> Array:
    """Answer `query` for `arguments`, which broadcast against the batch."""
    shape = broadcast_batch_shapes([arguments.shape, distribution.batch_shape])
    if not math.prod(shape):
        return jnp.zeros(shape, arguments.dtype)
    lookup = look_up(query, distribution, arguments)
    if distribution.family.support.is_enumerable or not (
        is_traced(lookup.needs_windows) or lookup.needs_windows
    ):
        return lookup.results
    return _complete_lookup(query, distribution, arguments, lookup)


@cached_jit
def look_up(query: Query, distribution: "Distribution", arguments: Array) -> Lookup:
    """Tabulate each distribution once, and look up all the arguments that broadcast against it."""

    def answer_all(query: Query, element: "Distribution", arguments: Array, interpolate: bool) -> Array:
        table = _tabulate(element)
        answer = functools.partial(query.answer, element.family.support, table)
        results = replace_invalid(
            _map_arguments(answer, arguments, interpolate), table.sentinel == 0, element.eta
        )
        summary = jnp.stack([table.log_partition + table.sentinel, query.find_median(table)])
        return jnp.concatenate([results[:, None], jnp.broadcast_to(summary, (len(results), 2))], axis=1)

    outputs = _map_elements(answer_all, query, distribution, arguments, isinstance(query, InverseQuery))
    results, batch = outputs[..., 0], distribution.batch_shape
    summary = outputs[(0,) * (results.ndim - len(batch)) + tuple(map(slice, batch))][..., 1:]
    return Lookup(results, summary, jnp.any(_is_pending(query, arguments, results, summary)))


def transform_uniform(distribution: "Distribution", uniform: Array) -> Array:
    """Map uniform variates to draws by inversion."""

    def draw_all(_: None, element: "Distribution", uniform: Array, interpolate: bool) -> Array:
        table = _tabulate(element)
        return _map_arguments(table.draw, uniform, interpolate) + table.sentinel

    return _map_elements(draw_all, None, distribution, uniform, True)


@cached_jit
def _complete_lookup(query: Query, distribution: "Distribution", arguments: Array, lookup: Lookup) -> Array:
    """Replace the pending results of `lookup` by those from tables of windows around their arguments."""

    def answer_all(inputs: tuple[Query, "Distribution", Array], arguments: Array) -> Array:
        query, element, (log_partition, median) = inputs
        problem = Problem(
            element.family._integrand, element.eta, element._extra_breakpoints, log_partition, median
        )
        return answer_in_windows(query, problem, arguments)

    is_pending = _is_pending(query, arguments, lookup.results, lookup.summary)
    inputs = query, distribution, Batched(lookup.summary, 1)

    results = map_with_values(answer_all, inputs, jnp.where(is_pending, arguments, jnp.nan))
    return jnp.where(is_pending, results, lookup.results)


def _is_pending(query: Query, arguments: Array, results: Array, summary: Array) -> Array:
    return jnp.isnan(results) & query.is_valid(arguments) & ~jnp.isnan(summary[..., 0])


def _tabulate(element: "Distribution") -> Steps | Curve:
    return tabulate_tails(element.family._integrand, element.eta, element._extra_breakpoints)


def _map_arguments(function: Callable[[Array], Array], arguments: Array, interpolate: bool) -> Array:
    if interpolate:
        return inverse.interpolate_quantiles(function, arguments)
    return map_row_blocks(jax.vmap(function), arguments, _LOOKUP_WORKING_SET_SIZE)


def _map_elements(
    function: Callable[..., Array],
    query: Query | None,
    distribution: "Distribution",
    arguments: Array,
    is_inverse: bool,
) -> Array:
    """Call `function(query, element, its arguments, interpolate)` for each element of the batch.

    A continuous inverse with at least `inverse.MIN_QUANTILE_COUNT` arguments is interpolated, unless it is
    differentiated.
    """
    compute_exactly = functools.partial(function, interpolate=False)

    def map_element(element: "Distribution", arguments: Array) -> Array:
        inputs = query, element, arguments
        if not is_inverse or element.family.support.discrete or len(arguments) < inverse.MIN_QUANTILE_COUNT:
            return compute_exactly(*inputs)
        return recompute_under_jvp(
            function(*lax.stop_gradient(inputs), interpolate=True), compute_exactly, *inputs
        )

    return map_with_values(map_element, distribution, arguments)
