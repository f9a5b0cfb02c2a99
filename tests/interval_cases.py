"""Functions that together use every interval rule. Each takes an array of shape (2, 3)."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy import linalg, special, stats


def collect_functions(module, operand_count, names):
    """Return those of the functions `names` that the installed JAX has, applied to entries of the array."""
    return {
        name: functools.partial(apply_to_entries, getattr(module, name), operand_count)
        for name in names.split()
        if hasattr(module, name)
    }


def apply_to_entries(function, operand_count, x):
    return function(*(x[0, column] for column in range(operand_count)))


def wrap_scalar_functions(functions):
    count_operands = lambda function: len(inspect.signature(function).parameters)
    return {name: functools.partial(apply_to_entries, f, count_operands(f)) for name, f in functions.items()}


def to_int(x, dtype=np.int32):
    return x.astype(dtype)


def to_index(x):
    return to_int(2 * x)


def normalize_layer(h):
    return (h - h.mean()) * lax.rsqrt(h.var() + 1e-5)


def apply_network(x, weights, table):
    hidden = jax.nn.gelu(normalize_layer(x.ravel() @ weights.reshape(6, 4) + 0.1))
    return jax.nn.softplus(jax.nn.relu(hidden @ table) @ table.T).sum()


def scan_rows(x, knots, reverse):
    step = lambda carry, row: ((carry[0] * row[0] + x[0, 0], carry[1] + 1), (carry[0] - row[1], row[0]))
    (value, count), (first, second) = lax.scan(step, (x[1, 1], 0), (x[0], knots[:3]), reverse=reverse)
    return value * first + count * second


# These have one rounding error or a few, whatever the magnitude of their operands.
ELEMENTARY = {
    **collect_functions(lax, 1, "abs neg sign floor ceil round square sqrt rsqrt is_finite"),
    **collect_functions(lax, 1, "exp expm1 log log2 logistic tanh asinh acosh"),
    **collect_functions(lax, 1, "sin cos tan asin acos atan sinpi cospi tanpi asinpi acospi atanpi"),
    **collect_functions(lax, 1, "one_minus_square stop_gradient"),
    **collect_functions(lax, 2, "add sub mul div rem pow max min atan2 atan2pi nextafter eq ne lt le gt ge"),
    **collect_functions(lax, 3, "clamp"),
    **collect_functions(jnp, 1, "rint signbit isnan isinf copy"),
    **collect_functions(jnp, 2, "hypot remainder copysign"),
    **wrap_scalar_functions(
        {
            "name": lambda a: checkpoint_name(a, "a"),
            "self_product": lambda a: a * a,
            "scaled": lambda a: jnp.stack([a * 3, -0.5 * a, a / 4, a / -2, 0 * a, a * jnp.inf, 2 / a]),
            "integer_powers": lambda a: jnp.stack([a**n for n in (-3, -2, -1, 0, 2, 3)]),
            "float_powers": lambda a: jnp.stack([a**p for p in (-2.0, -1.0, -0.3, 0.0, 1.5, 3.0)]),
            "array_of_powers": lambda a: a ** np.array([-3, -2, -0.5, 0, 1, 2.5, np.inf]),
            "rounded_exponent": lambda a, b: a ** jnp.floor(b),
            "constant_base": lambda a: 0.5**a,
            "constant_divisor": lambda a: jnp.stack([a % 1.5, a % -0.7, lax.rem(a, 0.1)]),
            "ldexp": lambda a, b: jnp.ldexp(a, to_int(jnp.clip(b, -20, 20))),
            "where": lambda a, b, c: jnp.where(a < 0.5, b, c),
            "where_nan": lambda a, b: jnp.where(a < 0.5, b, jnp.nan),
            "logic": lambda a, b: jnp.stack([f(a > 0.5, b > 0.5) for f in (lax.bitwise_and, lax.bitwise_or)]),
            "xor_not": lambda a, b: ~(a > 0.5) ^ (b > 0.5),
            "to_bool": lambda a: a.astype(bool),
            "to_single": lambda a: (1 + a).astype(np.float32),
            "to_integers": lambda a: jnp.stack([to_int(to_int(a, t)) for t in (np.int8, np.uint8, np.int32)]),
        }
    ),
}

# JAX's approximations of these lose digits, most of all near their zeros.
SPECIAL = {
    **collect_functions(
        lax, 1, "cbrt log1p log2p1 atanh exp2 exp2m1 sinh cosh lgamma digamma erf erfc erf_inv"
    ),
    **collect_functions(special, 1, "ndtr log_ndtr ndtri erfcinv logit cosm1 dawsn"),
    **collect_functions(special, 1, "i0e i1e i0 i1 gamma gammasgn"),
    **collect_functions(jnp, 1, "sinc"),
    **collect_functions(jnp, 2, "logaddexp logaddexp2"),
    **collect_functions(jax.nn, 1, "log1mexp softplus"),
    **wrap_scalar_functions({"jnp_i0": lambda a: jnp.i0(a), "polygamma": lambda a: special.polygamma(2, a)}),
    "erfcx": lambda x: special.erfcx(jnp.minimum(x[0, 0], 9)),  # JAX 0.10 returns 0 at 9.4 in float32
}
if hasattr(special, "ndtri_exp"):
    SPECIAL["ndtri_exp"] = lambda x: special.ndtri_exp(-x[0, 0])


def build_composite_cases():
    """Return functions that may cancel or iterate, so that their finite operands must be of moderate size.

    Each call makes new arrays, since JAX caches the type of an array across changes of its precision.
    """
    generator = np.random.default_rng(0)
    matrix, weights, table = (generator.normal(size=shape) for shape in ((3, 3), (2, 3, 4), (4, 5)))
    covariance, knots = matrix @ matrix.T + np.eye(3), np.array([-2.0, -0.5, 0.0, 0.3, 0.7, 3.0])
    cases = {
        **collect_functions(special, 2, "betaln gammainc gammaincc xlogy"),
        **collect_functions(special, 3, "betainc"),
        **collect_functions(lax, 3, "fma fmuladd"),
        "constant_parameter": lambda x: special.zeta(2.0, x[0] ** 2 + 1) + special.gammainc(2.0, x[1]),
        "zeta": lambda x: special.zeta(x[0, 0] + 1, x[0, 1] + 1),
        "polyval": lambda x: jnp.polyval(knots, x[0, 0]),
        "add_any": jax.grad(lambda x: (jnp.sin(x) * x).sum()),
        **wrap_scalar_functions(
            {
                "integer_wrap": lambda a, b: to_int(9 * a, np.int8) * to_int(9 * b, np.int8) + 60,
                "integer_narrowing": lambda a: to_int(to_int(99 * a), np.uint8),
                "integer_div": lambda a, b: lax.div(to_int(99 * a), to_int(5 * b) | 1),
                "integer_div_by_constant": lambda a: lax.div(49 * to_int(jnp.clip(a, -9, 9)), np.int32(49)),
                "integer_rem": lambda a, b: lax.rem(to_int(99 * a), to_int(99 * b)),
                "integer_remainder": lambda a: to_int(99 * a) % -7,
                "integer_and": lambda a, b: to_int(9 * a) & to_int(9 * b),
                "integer_xor_not": lambda a, b: ~to_int(9 * a) ^ to_int(9 * b),
                "unsigned_not": lambda a: ~to_int(9 * a, np.uint8),
                "shift_left": lambda a, b: to_int(9 * a) << to_int(4 * b),
                "shift_right": lambda a, b: to_int(99 * a) >> to_int(4 * b),
                "shift_right_logical": lambda a, b: lax.shift_right_logical(to_int(99 * a), to_int(4 * b)),
                "cond": lambda a, b: lax.cond(a > 0.5, jnp.sin, lambda b: a * b, b),
                "switch": lambda a, b: lax.switch(to_index(a), [jnp.sin, jnp.negative, jnp.square], b),
                "interp": lambda a: jnp.interp(a, knots, knots**2),
            }
        ),
        "scan": functools.partial(scan_rows, knots=knots, reverse=False),
        "reverse_scan": functools.partial(scan_rows, knots=knots, reverse=True),
        "fori_loop": lambda x: lax.fori_loop(0, 3, lambda i, a: a / 2 + i, x[0, 0]),
        "checkpoint": jax.checkpoint(jnp.sin),
        "reshape": lambda x: lax.reshape(x, (3, 2), (1, 0)) + x.reshape(3, 2),
        "broadcast": lambda x: jnp.broadcast_to(x[:, None], (2, 2, 3)).T,
        "concatenate": lambda x: jnp.concatenate([x, matrix, x[::-1]]),
        "stack": lambda x: jnp.stack([*jnp.unstack(x, axis=1), knots[:2]], axis=1),
        "split": lambda x: jnp.split(x, [1], axis=1)[1],
        "tile": lambda x: jnp.tile(x, (2, 2))[:, 1::2],
        "pad": lambda x: lax.pad(x, x[1, 1], [(1, 0, 1), (-1, 2, 0)]),
        "sort": lambda x: jnp.sort(x, axis=1),
        "iota": lambda x: x + lax.broadcasted_iota(x.dtype, (2, 3), 1),
        "reductions": lambda x: jnp.stack([x.sum(0), x.prod(0), x.max(0), x.min(0)]) + x.prod(),
        "all_any": lambda x: jnp.stack([(x > 0.3).all(1), (x > 0.7).any(1)]),
        "argmax": lambda x: jnp.append(x.argmax(1), jnp.floor(x).argmin(0)),
        "cumulative": lambda x: jnp.stack([f(x, 1) for f in (lax.cumsum, lax.cumprod, lax.cummax)]),
        "reverse_cumulative": lambda x: jnp.stack([f(x, 1, True) for f in (lax.cumprod, lax.cummin)]),
        "cumlogsumexp": lambda x: lax.cumlogsumexp(x, 1),
        "searchsorted": lambda x: jnp.searchsorted(knots, x) + jnp.searchsorted(knots, x, side="right"),
        "variable_knots": lambda x: jnp.searchsorted(jnp.sort(x[0]), x[1]),
        "sorter": lambda x: jnp.searchsorted(
            knots[::-1], x[0], sorter=np.arange(6)[::-1], method="compare_all"
        ),
        "right_sorter": lambda x: jnp.searchsorted(
            knots, x[0, 0], "right", np.arange(6), method="compare_all"
        ),
        "constant_left": lambda x: matrix @ x.T,
        "constant_right": lambda x: jnp.einsum("bi,bij->bj", x, weights),
        "batched_left": lambda x: jnp.einsum("bij,bi->ij", weights, x),
        "inner": lambda x: x[0] @ x[0] + x[0] @ x[1],
        "gram": lambda x: x @ x.T,
        "row_norms": lambda x: lax.dot_general(x, x, (((1,), (1,)), ((0,), (0,)))),
        "outer": lambda x: lax.dot_general(x[0], x[1], (((), ()), ((), ()))),
        "trace_of_square": lambda x: jnp.einsum("ij,ji", *[x[:, :2]] * 2),
        "boolean_product": lambda x: (x > 0.5) @ (x > 0.3).T,
        "constant_indices": lambda x: x[np.array([1, 0, 1]), np.array([2, 2, 0])] + x[:, np.array([2, 0, 1])],
        "table_rows": lambda x: jnp.asarray(table)[to_index(x[0])],
        "table_entry": lambda x: jnp.asarray(table)[to_index(x[0, 0]), to_index(x[0, 1])],
        "table_fill": lambda x: jnp.take(knots[:3], to_index(x), fill_value=7.0),
        "table_nan": lambda x: jnp.take(table, to_index(x[0]), axis=1),
        "take_along_axis": lambda x: jnp.take_along_axis(x, to_index(x[::-1]), axis=1, mode="clip"),
        "dynamic_slice": lambda x: lax.dynamic_slice(x, (to_index(x[0, 0]), to_index(x[0, 1])), (1, 2)),
        "update_slice": lambda x: lax.dynamic_update_slice(jnp.asarray(table), x, (1, 9)),
        "update_variable_slice": lambda x: lax.dynamic_update_slice(x[0], x[1, :2], (to_index(x[0, 0]),)),
        "set": lambda x: jnp.asarray(table).at[1:3, np.array([4, 0, 9])].set(x).at[0, 0].set(x[0, 0]),
        "add_at": lambda x: x.at[:, np.array([1, 1, 7])].add(x, mode="clip"),
        "set_variable": lambda x: x.at[:, to_index(x[0, 0])].set(x[:, 1]),
        "histogram": lambda x: jnp.zeros(3).at[to_index(x[0])].add(x[1]),
        "batched_scatter": jax.vmap(lambda row: row.at[to_index(row[0])].add(1.0)),
        "convolve": lambda x: jnp.convolve(x[0], knots[:2]) + jnp.convolve(knots[:2], x[1]),
        "solve": lambda x: jnp.linalg.solve(matrix, x.T),
        "inverse": lambda x: x @ jnp.linalg.inv(matrix) + jnp.linalg.slogdet(matrix)[1],
        "triangular_solve": lambda x: linalg.solve_triangular(matrix, x[0], trans=1, unit_diagonal=True),
        "multivariate_normal": lambda x: stats.multivariate_normal.logpdf(x[0], knots[:3], covariance),
        "logsumexp": lambda x: special.logsumexp(x, axis=1),
        "weighted_logsumexp": lambda x: special.logsumexp(x[0], b=x[1] + 4),
        "softmax": lambda x: jax.nn.softmax(x[0]),
        "network": functools.partial(apply_network, weights=weights, table=table),
    }
    if hasattr(lax, "polynomial"):
        cases["polynomial"] = lambda x: lax.polynomial(x[0, 0], [1.0, x[0, 1], -2.0])
    return cases


# These are tight only between 0 and 1: elsewhere they have poles, invalid shifts or integers that wrap.
PARTLY_BOUNDED = {"lgamma", "digamma", "polygamma", "gamma", "gammasgn", "betaln", "zeta"}
PARTLY_BOUNDED |= {"shift_left", "shift_right", "shift_right_logical"}
PARTLY_BOUNDED |= {"integer_narrowing", "integer_rem", "integer_wrap"}
