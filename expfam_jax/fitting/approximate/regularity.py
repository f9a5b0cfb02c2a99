"""The conditions that score matching assumes, and that its loss cannot show: smoothness and a finite Z."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Function, is_traced
from expfam_jax.core.status import Status
from expfam_jax.execution.batching import to_working_dtype
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.family import Family
from expfam_jax.fitting.summaries.data import Observations
from expfam_jax.fitting.summaries.means import clean_observations
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.locate import find_features
from expfam_jax.integration.search.operations import COMPARISONS, SINUSOIDS
from expfam_jax.integration.search.program import SearchProgram, trace_program
from expfam_jax.integration.space.limits import is_within_size_limit
from expfam_jax.sampling.chains.densities import ReferenceDensity, TargetDensity
from expfam_jax.sampling.chains.encoding import StateEncoding
from expfam_jax.sampling.chains.exploration import check_rays, find_modes
from expfam_jax.supports import CoordinateKind, Line, Support
from expfam_jax.tracing.graph import Graph

# The numbers of gradient ascents and of rays that search for a divergence of Z.
_ASCENT_COUNT, _RAY_COUNT = 16, 64
# The search for a double zero refines a grid this many times. An unbounded line is cut to this length.
_GRID_SIZE, _REFINEMENT_COUNT, _UNBOUNDED_GRID_LENGTH = 512, 4, 32

# Operations with a kink, a jump or a branch cut. The search does not follow them where they have no interval
# rule, as for complex numbers.
_NONSMOOTH = {"abs", "max", "min", "reduce_max", "reduce_min", "round", "sign", "sort", *COMPARISONS}
_NONSMOOTH |= {"acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "log", "log1p", "pow", "rsqrt"}
_NONSMOOTH |= {"approx_top_k", "eig", "eigh", "reduce_window_max", "reduce_window_min", "scatter-max"}
_NONSMOOTH |= {"scatter-min", "sqrt", "svd", "top_k"}
# For each function with a branch point, the operations that have an extremum at that value. On a line, the
# search finds the kinks of the roots, but not those of the inverses.
_ROOTS = {name: {"integer_pow", "square"} for name in ("cbrt", "pow", "rsqrt", "sqrt")}
_INVERSES = dict.fromkeys(("acos", "acospi", "asin", "asinpi", "atanh"), SINUSOIDS) | {"acosh": {"cosh"}}
_REARRANGEMENTS = {"broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice"}
_REARRANGEMENTS |= {"gather", "neg", "reshape", "rev", "slice", "squeeze", "stack", "transpose"}


def require_smooth(family: Family) -> None:
    """Raise `ValueError` unless the support is continuous, and phi and h have no jump or kink inside it."""
    support = family.support
    family._require_exponential()
    if any(factor.discrete for factor in support.factors):
        raise ValueError(
            f"method='score_matching' needs a continuous support, but {support} has discrete values. "
            "Use method='exact', 'pseudolikelihood' or 'mcmc'."
        )
    if not support._has_coordinates:
        raise ValueError(f"method='score_matching' is not implemented for the support {support}.")
    if defect := _describe_nonsmoothness(family):
        raise ValueError(
            f"method='score_matching' needs a smooth phi and h, but {defect}. A jump or a kink would bias "
            "the estimate. Use smooth operations, such as softplus for relu, or method='exact' or 'mcmc'."
        )


def _describe_nonsmoothness(family: Family) -> str:
    """Return where phi or h may have a jump or a kink, or "" if there is none."""
    integrand, support = family._integrand, family.support
    declared = [(factor, getattr(factor, "breakpoints", None)) for factor in support.factors]
    for factor, points in [(support, integrand.breakpoints), *declared]:
        if len(points := _select_interior_points(factor, points)):
            return f"there is a breakpoint at x = {points[0]}"
    if family._is_differentiable:
        return ""
    functions = _list_functions(integrand)
    program, arrays = trace_program(functions, support)
    if names := sorted(_NONSMOOTH.intersection(program.unsupported_primitives)):
        return f"they apply the piecewise operation {names[0]} to a function of x"
    if _has_composition(program.graph, _INVERSES, skip_factors=False):
        return "they use a piecewise operation on x such as arccos(cos(x)), which is an absolute value"
    if isinstance(support, Line) and not is_traced(functions):
        with jax.ensure_compile_time_eval():
            features = find_features(functions, support)
            zeros = _find_double_zeros(program, arrays, support)
        if len(points := np.append(_select_interior_points(support, features.jumps), zeros)):
            return f"they have a jump, a kink or a pole at x = {points[0]:.6g}"
        if features.unsearched is None:
            return ""
    # A root or a logarithm of a square is a function of an absolute value.
    has_absolute_value = any(
        switch.is_singular and program.graph.nodes[switch.argument].name in ("square", "integer_pow")
        for switch in program.switches.transitions
    )
    has_crossing = any(
        not (switch.is_continuous and _is_positive(program.graph, switch.residual))
        for switch in program.discontinuities
    )
    if has_crossing or has_absolute_value or _has_composition(program.graph, _ROOTS, skip_factors=True):
        return "they use a piecewise operation on x, such as abs, max, relu, floor or a comparison"
    return ""


def _find_double_zeros(program: SearchProgram, arrays: list[Any], support: Line) -> np.ndarray:
    """Return interior points at which the argument of a root, a logarithm or a quotient has a minimum of 0.

    Rounding widens a zero such as that of `1 - cos(x)` to an interval, which `find_features` does not list.
    """
    transitions = program.switches.transitions
    nodes = [switch.argument for switch in transitions if switch.is_singular and switch.argument != 0]
    if not nodes or is_traced(support.ends):
        return np.zeros(0)
    compute_arguments = jax.vmap(
        functools.partial(program.compute_entries, nodes, dict(enumerate(arrays, 1)))
    )

    def evaluate_grid(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        grid = get_precision().to_array(np.linspace(low, high, _GRID_SIZE))
        return grid, np.abs(np.asarray(compute_arguments(jnp.asarray(grid)))).T

    low, high = map(float, support.ends)
    if math.isinf(low):
        low = high - _UNBOUNDED_GRID_LENGTH if high < math.inf else -_UNBOUNDED_GRID_LENGTH / 2
    grid, magnitudes = evaluate_grid(low, high if high < math.inf else low + _UNBOUNDED_GRID_LENGTH)
    inner = magnitudes[:, 1:-1]
    # Two adjacent zeros are underflow, and not a minimum.
    minima = np.where(
        (inner < magnitudes[:, :-2]) & (inner <= magnitudes[:, 2:]) & ((inner > 0) | (magnitudes[:, 2:] > 0)),
        inner,
        np.inf,
    )
    for entry in np.flatnonzero(np.any(minima < np.inf, axis=1)):
        points, index = grid, 1 + np.argmin(minima[entry])
        for _ in range(_REFINEMENT_COUNT):
            points, values = evaluate_grid(points[index - 1], points[index + 1])
            index = 1 + np.argmin(values[entry, 1:-1])
            if values[entry, index] == 0:
                return points[index, None]
    return np.zeros(0)


def _has_composition(graph: Graph, inner_names: dict[str, set[str]], skip_factors: bool) -> bool:
    """Return True if a key of `inner_names`, other than an integer power, is applied to one of its values."""
    variables = graph.find_descendants([0])
    for index in variables.intersection(graph.find_ancestors(graph.outputs)):
        node = graph.nodes[index]
        if node.name not in inner_names or _has_exponent_multiple(graph, index, 1):
            continue
        if inner_names[node.name] & _find_source_operations(graph, node.operands[0], variables, skip_factors):
            return True
    return False


def _has_exponent_multiple(graph: Graph, index: int, divisor: int) -> bool:
    """Return True if the node is a `pow` whose exponent is a literal multiple of `divisor`."""
    if (node := graph.nodes[index]).name != "pow":
        return False
    exponent = graph.nodes[node.operands[1]].params.get("value")
    return isinstance(exponent, np.ndarray) and bool(np.all(exponent % divisor == 0))


def _find_source_operations(graph: Graph, index: int, variables: set[int], skip_factors: bool) -> set[str]:
    """Return the names of the last operations on x that change the values in the node `index`.

    If `skip_factors`, a product with a constant does not count as a change.
    """
    if index not in variables:
        return set()
    node = graph.nodes[index]
    operands = [operand for operand in node.operands if operand in variables]
    is_scaling = skip_factors and node.name in ("div", "mul") and len(operands) == 1
    is_single_term = node.name == "reduce_sum" and (
        math.prod(node.shape) == math.prod(graph.nodes[operands[0]].shape)
    )
    if node.name in _REARRANGEMENTS or is_scaling or is_single_term:
        return set().union(*(_find_source_operations(graph, i, variables, skip_factors) for i in operands))
    return {"square" if _has_exponent_multiple(graph, index, 2) else node.name}


def _is_positive(graph: Graph, index: int) -> bool:
    """Return True if the node is a sum of exponentials, of which `logsumexp` takes the absolute value."""
    node = graph.nodes[index]
    is_sum = node.name in ("broadcast_in_dim", "reduce_sum") and _is_positive(graph, node.operands[0])
    return is_sum or node.name == "exp"


def _list_functions(integrand: Integrand) -> list[Function]:
    return [*integrand.functions, Function(Partial(_evaluate_log_measure, integrand.support))]


def _evaluate_log_measure(support: Support, x: Array) -> Array:
    return support.log_measure(x[None])


def _select_interior_points(support: Support, points: Array | None) -> Array | np.ndarray:
    """Return the `points` that are not known to lie at or beyond the endpoints of `support`."""
    if points is None:
        return np.zeros(0)
    if not isinstance(support, Line) or is_traced((support.ends, points)):
        return points
    low, high = get_precision().to_array(support.ends)
    values = get_precision().to_array(points)
    return values[(low < values) & (values < high)]


def find_wraparound_discontinuities(integrand: Integrand, x: Array) -> Array:
    """Return whether log h and each statistic has a jump or a kink where an angle of the point `x` wraps."""
    factors = integrand.support.factors
    is_angle = np.repeat([f.is_periodic for f in factors], [math.prod(f.event_shape) for f in factors])
    evaluate = lambda point: integrand.evaluate(point[None])[:, 0]
    if not is_angle.any():
        return jnp.zeros(jax.eval_shape(evaluate, x).shape, bool)

    def compare_sides(axis: Array) -> Array:
        expand = lambda angle: jnp.stack(jax.jvp(evaluate, (x + axis * (angle - x),), (axis,)))
        # The value at one radian gives a scale to a function that is zero at -pi and pi.
        expansions = jax.vmap(expand)(get_precision().to_array([-math.pi, math.pi, 1]))
        tolerance = get_precision().eps ** 0.5 * jnp.max(jnp.abs(expansions), axis=(0, 1))
        return jnp.any(~(jnp.abs(expansions[0] - expansions[1]) <= tolerance), axis=0)

    axes = get_precision().to_array(np.eye(x.size)[is_angle]).reshape(-1, *x.shape)
    return jnp.any(jax.vmap(compare_sides)(axes), axis=0)


def check_normalizable(family: Family, eta: Array, observations: Observations) -> Array | np.ndarray:
    """Return the `Status` of Z for each row of `eta`. Beyond integration, it is that of a search."""
    support = family.support
    if all(factor._coordinate_kind is CoordinateKind.SPHERICAL for factor in support.factors):
        # A function without poles is bounded on a compact set.
        transitions = trace_program(_list_functions(family._integrand), support)[0].switches.transitions
        if not any(switch.is_singular for switch in transitions):
            return np.full(len(eta), int(Status.OK))
    if family._has_explicit_log_partition or is_within_size_limit(support):
        return family.check(eta).status
    StateEncoding.from_support(support)  # validates the dimension
    return _search_for_divergence(*lax.stop_gradient((family._integrand, eta, observations)))


@cached_jit
def _search_for_divergence(integrand: Integrand, etas: Array, observations: Observations) -> Array:
    return lax.map(functools.partial(_search_element, integrand), (etas, to_working_dtype(observations)))


def _search_element(integrand: Integrand, element: tuple[Array, Observations]) -> Array:
    """Search by gradient ascent, and along rays through the observations, as a run of Markov chains does."""
    eta, observations = element
    x, weights = clean_observations(integrand.support, observations)
    rows = lax.top_k(weights, min(len(x), _RAY_COUNT))[1]
    state = StateEncoding(integrand.support).encode_points(x[rows])
    center, stds = jnp.mean(state.coordinates, axis=1), jnp.std(state.coordinates, axis=1)
    stds = jnp.where(stds > 0, stds, 1)
    reference = ReferenceDensity(center, jnp.diag(stds), jnp.diag(1 / stds))
    target = TargetDensity(integrand, eta, reference, jnp.ones((), eta.dtype), None)
    is_unbounded = find_modes(target, jax.random.key(0), _ASCENT_COUNT)[1]
    is_divergent = is_unbounded | (check_rays(target, state) == Status.DIVERGENT)
    return jnp.where(is_divergent, Status.DIVERGENT, Status.OK)
