"""Statistics of a scalar point."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax.data.arrays import read_numbers
from expfam_jax.data.types import DataLike
from expfam_jax.features.base import Features


def polynomial(degree: int, *, center: float = 0.0, scale: float = 1.0) -> Features:
    """Return the statistics ((x - center) / scale)^k for k from 1 to `degree`.

    A fit needs no `center` or `scale`, unless the mean of the data is very large relative to their standard
    deviation.

    Args:
        degree: the highest power.
        center: the value that is subtracted from x.
        scale: the value that divides x - center.

    Returns:
        `degree` statistics, in increasing order of the power.

    Raises:
        ValueError: if `degree` is not a positive integer, `center` is not finite, or `scale` is not positive
            and finite.

    Examples:
        >>> ef.features.polynomial(3)
        Features(x, x^2, x^3)
    """
    _require_positive_integer(degree, "degree")
    if not (np.isfinite(center) and 0 < scale < np.inf):
        raise ValueError(f"center must be finite and scale positive, but center={center} and scale={scale}.")
    base = "x" if center == 0 else _format_shift(center)
    base = base if scale == 1 else f"({base}/{_format_number(scale)})"
    names = [base] + [f"{base}^{power}" for power in range(2, degree + 1)]
    return Features(Partial(_evaluate_powers, int(degree), float(center), float(scale)), names)


def fourier(order: int, *, period: float = 2 * np.pi) -> Features:
    """Return the statistics cos(2 pi k x / period) and sin(2 pi k x / period) for k from 1 to `order`.

    Args:
        order: the number of harmonics.
        period: the period of the first harmonic.

    Returns:
        `2 * order` statistics: the cosine and then the sine of each harmonic.

    Raises:
        ValueError: if `order` is not a positive integer, or `period` is not positive and finite.

    Examples:
        >>> ef.features.fourier(2)
        Features(cos(x), sin(x), cos(2x), sin(2x))
    """
    _require_positive_integer(order, "order")
    if not 0 < period < np.inf:
        raise ValueError(f"period must be positive and finite, but is {period}.")
    harmonics = range(1, order + 1)
    if period == 2 * np.pi:
        angles = ["x"] + [f"{harmonic}x" for harmonic in harmonics[1:]]
    else:
        angles = [f"{2 * harmonic}pi x/{_format_number(period)}" for harmonic in harmonics]
    names = [f"{function}({angle})" for angle in angles for function in ("cos", "sin")]
    return Features(Partial(_evaluate_harmonics, int(order), 2 * np.pi / period), names)


def spline(knots: DataLike, degree: int = 3) -> Features:
    """Return a basis for log densities that are splines of `degree` between the knots, and linear beyond.

    The linear ends give exponential tails, so the family can be normalized on any interval. Degree 3 is the
    natural cubic spline. Degree 1 has a kink at every knot.

    Args:
        knots: a strictly increasing vector of at least `degree` finite numbers.
        degree: the degree of the polynomial between adjacent knots.

    Returns:
        `len(knots) - degree + 2` statistics, of which the first is x. The knots are their breakpoints.

    Raises:
        ValueError: if `degree` is not a positive integer, or `knots` is not as described.

    Examples:
        >>> ef.features.spline([0, 1, 2.5], degree=1)
        Features(x, spline(0), spline(1), spline(2.5))
    """
    _require_positive_integer(degree, "degree")
    knots = _as_increasing(knots, "knots")
    if len(knots) < degree or not np.isfinite(knots).all():
        raise ValueError(
            f"A spline of degree {degree} needs at least {degree} finite knots, but knots is {knots}."
        )
    names = ["x"] + [f"spline({_format_number(knot)})" for knot in knots[: len(knots) - degree + 1]]
    return Features(Partial(_evaluate_spline_basis, int(degree), knots), names, knots)


def indicator(values: DataLike | None = None, *, edges: DataLike | None = None) -> Features:
    """Return indicators of x == values[i] or, given `edges`, of edges[i] <= x < edges[i + 1].

    Indicators that cover the whole support are linearly dependent, so omit one of them.

    Args:
        values: one or more finite numbers.
        edges: a strictly increasing vector of at least two bin edges, which may be infinite.

    Returns:
        One statistic for each value or bin. The values or the finite edges are their breakpoints.

    Raises:
        ValueError: unless exactly one of `values` and `edges` is given, and is as described.

    Examples:
        >>> ef.features.indicator([0]) + ef.features.indicator(edges=[1, 5, 10])
        Features(x == 0, 1 <= x < 5, 5 <= x < 10)
    """
    if (values is None) == (edges is None):
        raise ValueError(
            f"Give either values, for single points, or edges, for bins, "
            f"but values={values} and edges={edges}."
        )
    if edges is None:
        values = np.asarray(read_numbers(values, "values"), float).reshape(-1)
        if not values.size or not np.isfinite(values).all():
            raise ValueError(f"values must hold at least one number, all finite, but is {values}.")
        names = [f"x == {_format_number(value)}" for value in values]
        return Features(Partial(_evaluate_value_indicators, values), names, values)
    edges = _as_increasing(edges, "edges")
    if len(edges) < 2:
        raise ValueError(f"A bin needs two edges, but edges is {edges}.")
    names = [
        f"{_format_number(low)} <= x < {_format_number(high)}" for low, high in itertools.pairwise(edges)
    ]
    return Features(Partial(_evaluate_bin_indicators, edges), names, edges[np.isfinite(edges)])


def _evaluate_powers(degree: int, center: float, scale: float, x: Array) -> list[Array]:
    return [((x - center) / scale) ** power for power in range(1, degree + 1)]


def _evaluate_harmonics(order: int, frequency: float, x: Array) -> list[Array]:
    """Evaluate the harmonics by the addition formulas, which cost far less than further sines."""
    values = [jnp.cos(frequency * x), jnp.sin(frequency * x)]
    for _ in range(order - 1):
        cosine, sine = values[-2:]
        values += [cosine * values[0] - sine * values[1], sine * values[0] + cosine * values[1]]
    return values


def _evaluate_spline_basis(degree: int, knots: Array, x: Array) -> Array:
    """Return x, and the divided differences of (x - knot)_+^degree over each window of `degree` knots.

    Each is a B-spline integrated twice: zero before its knots, and a line of slope 1 after them.
    """
    count = len(knots) - degree + 1
    windows = jnp.stack([knots[offset : offset + count] for offset in range(degree)])
    clipped = jnp.minimum(x, windows[-1])
    differences = jnp.where(clipped > windows, clipped - windows, 0) ** degree
    for order in range(1, degree):
        differences = (differences[:-1] - differences[1:]) / (windows[order:] - windows[:-order])
    return jnp.append(x, differences[0] / degree + jnp.where(x > windows[-1], x - windows[-1], 0))


def _evaluate_value_indicators(values: Array, x: Array) -> Array:
    return values == x


def _evaluate_bin_indicators(edges: Array, x: Array) -> Array:
    return (edges[:-1] <= x) & (x < edges[1:])


def _format_number(number: float) -> str:
    return f"{number:.12g}"


def _format_shift(center: float) -> str:
    return f"(x {'-' if center > 0 else '+'} {_format_number(abs(center))})"


def _as_increasing(value: DataLike, name: str) -> np.ndarray:
    points = np.asarray(read_numbers(value, name), float)
    if points.ndim != 1 or not np.all(points[1:] > points[:-1]):
        raise ValueError(f"{name} must be a list of numbers in strictly increasing order, but is {points}.")
    return points


def _require_positive_integer(value: object, name: str) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive integer, but is {value!r}.")
