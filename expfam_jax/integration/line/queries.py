"""Queries of tabulated tails, and the refinement for arguments that the first table cannot verify."""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from expfam_jax.core.autodiff import attach_jvp
from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, static
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import make_sequential
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.line.cumulative import tabulate_window
from expfam_jax.integration.line.curve import Curve
from expfam_jax.integration.line.segments import Window
from expfam_jax.integration.line.steps import Steps
from expfam_jax.special.tails import extend_inverse, reduce_to_smaller_tail
from expfam_jax.supports import Line, Support

# The most arguments that are looked up in one window's table.
_CHUNK_SIZE = 1024


class Problem(NamedTuple):
    """One distribution, with the log Z and the median from the table of its full mass."""

    integrand: Integrand
    eta: Array
    extra_breakpoints: Array | None
    log_partition: Array
    median: Array


class Query(Pytree, abc.ABC):
    """A function of one tail. `upper` is an array, so that both tails share their compiled programs."""

    upper: ArrayLike

    @abc.abstractmethod
    def answer(self, support: Support, table: Steps | Curve, argument: Array) -> Array:
        """Return the result for one argument, or NaN if the table cannot verify it."""

    @abc.abstractmethod
    def is_valid(self, arguments: Array) -> Array:
        """Return True for the arguments that have a result."""

    @abc.abstractmethod
    def build_window(self, problem: Problem, argument: Array) -> Window:
        """Return the part of the smaller tail that decides the result."""

    def find_median(self, table: Steps | Curve) -> Array:
        """Return the median if `build_window` uses it, and otherwise NaN."""
        return jnp.full_like(table.log_partition, jnp.nan)


class TailQuery(Query):
    """A query for `cdf`, `sf`, or their logarithms."""

    log: bool = static()

    def answer(self, support: Support, table: Steps | Curve, argument: Array) -> Array:
        tail = table.evaluate(argument, jnp.asarray(self.upper), self.log)
        return jnp.where(jnp.isnan(argument), jnp.nan, tail)

    def is_valid(self, arguments: Array) -> Array:
        return ~jnp.isnan(arguments)

    def build_window(self, problem: Problem, argument: Array) -> Window:
        # A probability near 1 is never refined, but its logarithm needs the opposite tail.
        is_upper = argument >= problem.median if self.log else jnp.asarray(self.upper)
        boundary = jnp.floor(argument) + 1 if problem.integrand.support.discrete else argument
        return Window(is_upper, boundary, jnp.full_like(argument, jnp.inf))

    def find_median(self, table: Steps | Curve) -> Array:
        if not self.log:
            return super().find_median(table)
        return lax.stop_gradient(table).draw(jnp.full_like(lax.stop_gradient(table.log_partition), 0.5))


class InverseQuery(Query):
    """A query for `quantile` or `isf`."""

    def answer(self, support: Support, table: Steps | Curve, argument: Array) -> Array:
        upper = jnp.asarray(self.upper)
        # Two meshes agree only to the tolerance, and a window's differs from the one that evaluated the tail.
        has_window = isinstance(table, Curve) and table.window is not None
        tolerance = get_precision().tolerance if has_window else 8 * get_precision().eps

        def invert(q: Array) -> Array:
            x, is_accurate = table.invert(
                *reduce_to_smaller_tail(q, upper, tolerance if support.discrete else None)
            )
            return jnp.where(is_accurate, x, jnp.nan)

        ends = support.ends if isinstance(support, Line) else table.ends  # type: ignore[union-attr]
        return extend_inverse(invert, ends, argument, upper)

    def is_valid(self, arguments: Array) -> Array:
        return (arguments > 0) & (arguments < 1)

    def build_window(self, problem: Problem, argument: Array) -> Window:
        target, is_upper = reduce_to_smaller_tail(argument, jnp.asarray(self.upper))
        boundary = jnp.where(is_upper, -jnp.inf, jnp.inf).astype(argument.dtype)
        return Window(is_upper, boundary, jnp.log(target) + problem.log_partition)


def answer_in_windows(query: Query, problem: Problem, arguments: Array) -> Array:
    """Answer `query` for a vector of arguments far out in the tails. One that is NaN costs nothing."""
    sweep = make_sequential(functools.partial(_call_unless_nan, _sweep_tails))
    return attach_jvp(
        sweep(*lax.stop_gradient((query, problem, arguments))), _answer_separately, query, problem, arguments
    )


def _call_unless_nan(
    function: Callable[..., Array], query: Query, problem: Problem, arguments: Array
) -> Array:
    """Return `function` of the other parameters, or zeros if all `arguments` are NaN.

    `function` must be jitted. Otherwise its constants become operands of the `cond`, `vmap` batches those,
    and `custom_vmap` refuses batched constants.
    """
    skip = lambda query, problem, arguments: jnp.zeros_like(arguments)
    return lax.cond(jnp.all(jnp.isnan(arguments)), skip, function, query, problem, arguments)


@cached_jit
def _sweep_tails(query: Query, problem: Problem, arguments: Array) -> Array:
    """Move outwards through each tail. One argument's window also serves the next ones that it verifies."""
    windows = jax.vmap(functools.partial(query.build_window, problem))(arguments)
    order = jnp.lexsort((windows.depth, jnp.where(jnp.isnan(arguments), 2, windows.upper)))
    count = jnp.sum(~jnp.isnan(arguments))

    def answer_chunk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, results = state
        positions = start + jnp.arange(min(len(arguments), _CHUNK_SIZE))
        indices = order[jnp.minimum(positions, count - 1)]
        chunk, window = arguments[indices], jax.tree.map(lambda leaf: leaf[indices[0]], windows)
        table = _tabulate_window(problem, window)
        answers = jax.vmap(functools.partial(query.answer, problem.integrand.support, table))(chunk)
        is_final = ~jnp.isnan(answers) | (chunk == chunk[0]) | ~table.has_panels
        is_final &= (positions < count) & (windows.upper[indices] == window.upper)
        # Results past the leading run of final ones are overwritten by a later step.
        results = results.at[jnp.where(is_final, indices, len(results))].set(answers, mode="drop")
        return start + jnp.argmin(jnp.append(is_final, False)), results

    initial = jnp.zeros_like(count), jnp.full_like(arguments, jnp.nan)
    return lax.while_loop(lambda state: state[0] < count, answer_chunk, initial)[1]


def _tabulate_window(problem: Problem, window: Window) -> Curve:
    return tabulate_window(
        problem.integrand, problem.eta, problem.extra_breakpoints, window, problem.log_partition
    )


def _answer_separately(query: Query, problem: Problem, arguments: Array) -> Array:
    """Return the result of `_sweep_tails` in differentiable form, with a window for each argument."""
    return _call_unless_nan(jax.checkpoint(_answer_each), query, problem, arguments)


@cached_jit
def _answer_each(query: Query, problem: Problem, arguments: Array) -> Array:
    answer = make_sequential(functools.partial(_call_unless_nan, _answer_with_jacobian))
    return jax.vmap(answer, (None, None, 0))(query, problem, arguments)


@cached_jit
def _answer_with_jacobian(query: Query, problem: Problem, argument: Array) -> Array:
    """Answer one argument with the Jacobian as the only residual, so that a skipped one stores no mesh."""
    return make_sequential(_answer_one)(query, problem, argument)


def _answer_one(query: Query, problem: Problem, argument: Array) -> Array:
    table = _tabulate_window(problem, query.build_window(problem, argument))
    result = query.answer(problem.integrand.support, table, argument)
    return result + attach_jvp(
        jnp.zeros_like(result), _compute_derivative_sentinel, jnp.isnan(result), problem.eta, argument
    )


def _compute_derivative_sentinel(is_failed: Array, eta: Array, argument: Array) -> Array:
    return jnp.where(is_failed, jnp.nan, 0) * (jnp.sum(eta) + argument)
