"""Plots of results with matplotlib. Each function draws on `ax`, or on a new Axes, and returns it."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from expfam_jax.core.extras import import_extra
from expfam_jax.core.status import Status
from expfam_jax.data.types import DataLike
from expfam_jax.execution.interface import wrap_interface
from expfam_jax.family import Distribution
from expfam_jax.fitting import FitResult
from expfam_jax.fitting.host_observations import HostObservations
from expfam_jax.models import Mixture, MixtureResult
from expfam_jax.regression import GLMResult
from expfam_jax.selection import Comparison, Pursuit

import_extra("matplotlib", "expfam_jax.plot")

import matplotlib.pyplot as plt  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402
from matplotlib.ticker import MaxNLocator  # noqa: E402

__all__ = ["comparison", "convergence", "couplings", "fit", "pursuit", "qq", "residuals"]

DensityModel: TypeAlias = FitResult | MixtureResult | Distribution | Mixture

_BAR_COLOR, _MODEL_COLOR, _REFERENCE_COLOR = "0.7", "C0", "0.4"
_SCATTER_STYLE: dict[str, Any] = {"color": "0.55", "alpha": 0.6, "linewidths": 0}
_MIN_BAR_COUNT, _MAX_BAR_COUNT, _MAX_POINT_COUNT = 8, 80, 5000
# The fractions of the mass on the grid that lie outside each contour.
_CONTOUR_QUANTILES = 0.05, 0.25, 0.5, 0.75


class _PlotData(NamedTuple):
    """A distribution, and the observations that have positive weight."""

    distribution: Any
    support: Any
    points: np.ndarray
    weights: np.ndarray
    """The weights of `points`, normalized to sum to 1."""


def fit(
    result: DensityModel, x: DataLike, *, weights: DataLike | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a fitted density over its data: on a line, for counts, on a circle or in a plane.

    Args:
        result: a single fit, mixture or distribution.
        x: observations of shape `(n,)`, or `(n, 2)` on a continuous support.
        weights: the weight of each observation, of shape `(n,)`.
        ax: the Axes to draw on. The default is a new one, which is polar for a circle.

    Returns:
        The Axes, with a histogram and the density, or with a scatter plot and contours.

    Raises:
        ValueError: if `result` is a batch or a failed fit, a row of `x` is outside the support, or the points
            are neither numbers nor continuous pairs.

    Examples:
        >>> counts = [1, 2, 3, 9, 5, 7]
        >>> print(ef.plot.fit(ef.fit(ef.named.Poisson(), counts), counts).get_ylabel())
        probability
    """
    data = _read_plot_data(result, x, weights)
    support = data.support
    is_plane = support.event_shape == (2,) and not support.discrete and support.dimension == 2
    if support.event_shape and not is_plane:
        raise ValueError(f"Only numbers and continuous pairs can be drawn, but the support is {support}.")
    ax = ax or _create_axes(is_polar=support.is_periodic)
    draw = _draw_contours if is_plane else _draw_masses if support.discrete else _draw_density
    draw(ax, data)
    return ax


def _draw_density(ax: Axes, data: _PlotData) -> None:
    distribution, support, points, weights = data
    limits = support.ends if support.is_periodic else np.clip(_compute_limits(points), *support.ends)
    bins: Any = int(np.clip(np.sum(weights**2) ** -0.5 * 1.3, _MIN_BAR_COUNT, _MAX_BAR_COUNT))
    if not support.is_periodic and not np.any(points % 1):  # Each bin must hold equally many integers.
        width = math.ceil((np.ptp(points) + 1) / bins)
        bins = np.arange(points.min() - 0.5, points.max() + width, width)
    heights, edges = np.histogram(
        points, bins, limits if support.is_periodic else None, weights=weights, density=True
    )
    ax.bar(
        edges[:-1],
        heights,
        np.diff(edges),
        align="edge",
        color=_BAR_COLOR,
        edgecolor="white",
        linewidth=0.5,
        label="data",
    )
    grid = np.linspace(limits[0], limits[1], 801)[1:-1]
    ax.plot(
        grid, density := np.asarray(distribution.prob(grid)), color=_MODEL_COLOR, linewidth=2, label="fit"
    )
    # A density may be infinite at an endpoint.
    ax.set_ylim(0, 1.08 * max(heights.max(), min(np.nanmax(density), 2 * heights.max())))
    if ax.name == "polar":
        ax.set_yticklabels([])
    else:
        ax.set(xlabel="x", ylabel="density")
    ax.legend(frameon=False, loc=(0.95, 0.92) if ax.name == "polar" else "best")


def _draw_masses(ax: Axes, data: _PlotData) -> None:
    distribution, support, points, weights = data
    if support.is_enumerable:
        values = np.asarray(support.all_points())
        step = np.diff(values).min() if len(values) > 1 else 1
    else:
        low, high = np.clip(np.round(_compute_limits(points)), *support.ends)
        step = math.ceil((high - low + 1) / _MAX_BAR_COUNT)
        values = np.arange(low, high + 1, step)
    # If there are too many integers, a bar shows the mean over a bin of them.
    bin_size = 1 if support.is_enumerable else step
    heights = np.bincount(np.searchsorted(values, points, "right") - 1, weights, len(values)) / bin_size
    if bin_size == 1:
        probabilities = distribution.prob(values)
    else:
        probabilities = (distribution.cdf(values + bin_size - 1) - distribution.cdf(values - 1)) / bin_size
    centers = values + (bin_size - 1) / 2
    ax.bar(centers, heights, 0.85 * step, color=_BAR_COLOR, label="data")
    ax.plot(centers, probabilities, "o", color=_MODEL_COLOR, markersize=5, label="fit")
    ax.xaxis.set_major_locator(MaxNLocator(integer=bool(np.all(values % 1 == 0))))
    ax.set(xlabel="x", ylabel="probability")
    ax.legend(frameon=False)


def _draw_contours(ax: Axes, data: _PlotData) -> None:
    distribution, _, points, weights = data
    axis_grids = (np.linspace(*_compute_limits(column), num=120) for column in points.T)
    grid = np.stack(np.meshgrid(*axis_grids), axis=-1)
    density = np.asarray(distribution.prob(grid))
    ordered = np.sort(density[np.isfinite(density)])
    levels = np.unique(np.interp(_CONTOUR_QUANTILES, np.cumsum(ordered) / ordered.sum(), ordered))
    rows = slice(None, None, math.ceil(len(points) / _MAX_POINT_COUNT))
    ax.scatter(points[rows, 0], points[rows, 1], 10 * weights[rows] / weights.mean(), **_SCATTER_STYLE)
    ax.contour(grid[..., 0], grid[..., 1], density, levels, colors=_MODEL_COLOR)
    ax.set(xlabel="x[0]", ylabel="x[1]")


def qq(result: DensityModel, x: DataLike, *, weights: DataLike | None = None, ax: Axes | None = None) -> Axes:
    """Draw the quantiles of the data against those of a fit.

    Args:
        result: a single fit, mixture or distribution, whose points are numbers.
        x: observations of shape `(n,)`.
        weights: the weight of each observation, of shape `(n,)`.
        ax: the Axes to draw on. The default is a new one.

    Returns:
        The Axes, with at most 5,000 points and the diagonal.

    Raises:
        ValueError: if `result` is a batch or a failed fit, a row of `x` is outside the support, or the points
            are not numbers.

    Examples:
        >>> x = [0.1, 0.2, 0.4, 0.5, 1.3, 4.0]
        >>> print(ef.plot.qq(ef.fit(ef.named.Normal(), x), x).get_xlabel())
        quantile of the fit
    """
    data = _read_plot_data(result, x, weights)
    if data.support.event_shape:
        raise ValueError(f"A Q-Q plot needs points that are numbers, but the support is {data.support}.")
    order = np.argsort(data.points)
    ranks = np.unique(np.linspace(0, len(order) - 1, _MAX_POINT_COUNT).round().astype(int))
    probabilities = np.cumsum(data.weights[order]) - data.weights[order] / 2
    expected = np.asarray(data.distribution.quantile(probabilities[ranks]))
    ax = ax or _create_axes()
    ax.axline((expected[0], expected[0]), slope=1, color=_REFERENCE_COLOR, linewidth=1)
    ax.plot(expected, data.points[order][ranks], "o", color=_MODEL_COLOR, markersize=3)
    ax.set(xlabel="quantile of the fit", ylabel="quantile of the data")
    return ax


def convergence(result: FitResult, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the Newton decrement, the distance of the moments from their targets, at each step of a fit.

    Args:
        result: a single fit that was made with `history=True`.
        label: the name of the curve in a legend.
        ax: the Axes to draw on. The default is a new one.

    Returns:
        The Axes, with a logarithmic y axis.

    Raises:
        ValueError: if `result` has no history, or is a batch.

    Examples:
        >>> result = ef.maxent(ef.Family(lambda x: x, ef.Integers(1, 6)), [4.5], history=True)
        >>> print(ef.plot.convergence(result).get_ylabel())
        Newton decrement
    """
    if result.history is None:
        raise ValueError("result.history is None. Fit with history=True.")
    _require_unbatched(result.status.shape)
    ax, decrement = ax or _create_axes(), np.asarray(result.history.decrement)
    ax.semilogy(np.where(decrement > 0, decrement, np.nan), "o-" if len(decrement) < 60 else "-", label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="Newton decrement")
    if label is not None:
        ax.legend(frameon=False)
    return ax


def pursuit(result: Pursuit, *, ax: Axes | None = None) -> Axes:
    """Draw the criterion after each step of `ef.pursue`.

    Args:
        result: the result of `ef.pursue`.
        ax: the Axes to draw on. The default is a new one.

    Returns:
        The Axes, with one row for each step.

    Examples:
        >>> die = ef.Family(ef.features.indicator([1, 2]), ef.Integers(0, 3), names=["one", "two"])
        >>> result = ef.pursue(die, [0, 1, 2, 3], weights=[20, 20, 60, 20])
        >>> print(ef.plot.pursuit(result).get_xlabel())
        BIC (lower is better)
    """
    ax, steps = ax or _create_axes(), range(len(result.path))
    ax.plot([step.score for step in result.path], steps, "o-", color=_MODEL_COLOR)
    ax.set_yticks(steps, [step.change for step in result.path], parse_math=False)
    ax.set(
        xlabel=f"{result.criterion.upper().replace('_', ' ')} (lower is better)",
        ylim=(len(steps) - 0.5, -0.5),
    )
    return ax


def comparison(result: Comparison, *, ax: Axes | None = None) -> Axes:
    """Draw the difference between each model's score and the best score, labeled with the model's weight.

    Args:
        result: the result of `ef.compare` for one data set.
        ax: the Axes to draw on. The default is a new one.

    Returns:
        The Axes, with one bar for each model and the best model at the top.

    Raises:
        ValueError: if `result` is a batch.

    Examples:
        >>> families = {"normal": ef.named.Normal(), "gamma": ef.named.Gamma()}
        >>> ax = ef.plot.comparison(ef.compare(families, [0.1, 0.2, 0.4, 0.5, 1.3, 4.0]))
        >>> print([label.get_text() for label in ax.get_yticklabels()])
        ['gamma', 'normal']
    """
    _require_unbatched(result.scores.shape[:-1])
    ax, order = ax or _create_axes(), np.argsort(result.scores)
    deltas, weights = result.delta[order], result.weights[order]
    bars = ax.barh(range(len(order)), np.nan_to_num(deltas, posinf=0), color=_MODEL_COLOR)
    labels = [
        f"weight {weight:.2g}" if np.isfinite(delta) else "no score"
        for delta, weight in zip(deltas, weights, strict=True)
    ]
    ax.bar_label(bars, labels, padding=4)
    ax.set_yticks(range(len(order)), [result.names[j] for j in order], parse_math=False)
    ax.set(xlabel=f"{result.criterion.upper()} minus the lowest", ylim=(len(order) - 0.5, -0.5))
    ax.set_xlim(0, 1.6 * max(bar.get_width() for bar in bars) or 1)
    return ax


def residuals(result: GLMResult, kind: str = "deviance", *, ax: Axes | None = None) -> Axes:
    """Draw a regression's residuals against its fitted means, with their binned averages.

    Args:
        result: a single regression with one mean for each row.
        kind: the kind of residual, as in `GLMResult.residuals`.
        ax: the Axes to draw on. The default is a new one.

    Returns:
        The Axes, with at most 5,000 points.

    Raises:
        ValueError: if `result` is a batch or a failed fit, or has several means or residuals for each row.

    Examples:
        >>> result = ef.glm(ef.named.Poisson(), [0, 1, 1, 3, 2, 4], [1, 2, 3, 9, 5, 7])
        >>> print(ef.plot.residuals(result).get_ylabel())
        deviance residual
    """
    _require_unbatched(result.status.shape)
    _require_estimate(result)
    means, values = np.asarray(result.predict()), np.asarray(result.residuals(kind))
    if means.ndim > 1 or values.ndim > 1:
        raise ValueError(
            "result must have one mean and one residual for each row, but their shapes are "
            f"{means.shape} and {values.shape}."
        )
    rows = np.flatnonzero(~np.isnan(values))
    order = rows[np.argsort(means[rows])]
    bins = np.array_split(order, min(max(len(order) // 30, 1), 20))
    ax, subsample = ax or _create_axes(), order[:: math.ceil(len(order) / _MAX_POINT_COUNT)]
    ax.axhline(0, color=_REFERENCE_COLOR, linewidth=1)
    ax.scatter(means[subsample], values[subsample], 10, **_SCATTER_STYLE)
    bin_means, bin_residuals = ([array[indices].mean() for indices in bins] for array in (means, values))
    ax.plot(bin_means, bin_residuals, color=_MODEL_COLOR, linewidth=2)
    ax.set(xlabel="fitted mean", ylabel=f"{kind} residual")
    return ax


def couplings(result: FitResult | Distribution, *, ax: Axes | None = None) -> Axes:
    """Draw the coupling matrix of an Ising or Potts model as an image.

    Args:
        result: a single fit or distribution of `ef.named.Ising` or `ef.named.Potts`.
        ax: the Axes to draw on. The default is a new one.

    Returns:
        The Axes. Its figure gains a color bar.

    Raises:
        ValueError: if `result` is of another family, is a batch, or is a failed fit.

    Examples:
        >>> model = ef.named.Ising(3, [(0, 2)]).from_params(fields=0.0, couplings=0.8)
        >>> print(ef.plot.couplings(model).images[0].get_array().shape)
        (3, 3)
    """
    distribution: Any = getattr(result, "distribution", result)
    if not hasattr(family := distribution.family, "coupling_matrix"):
        raise ValueError(f"result must be of ef.named.Ising or ef.named.Potts, but its family is {family!r}.")
    _require_unbatched(distribution.batch_shape)
    _require_estimate(result)
    ax, matrix = ax or _create_axes(), np.asarray(family.coupling_matrix(distribution.eta))
    limit = np.abs(matrix).max() or 1
    ax.figure.colorbar(ax.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit), ax=ax, label="coupling")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="site", ylabel="site")
    return ax


def _read_plot_data(result: DensityModel, x: DataLike, weights: DataLike | None) -> _PlotData:
    _require_estimate(result)
    distribution: Any = getattr(result, "distribution", result)
    _require_unbatched(distribution.batch_shape)
    sample = HostObservations.from_arguments("A plot", distribution.family, x, weights).require_single(
        "A plot"
    )
    support: Any = sample.support
    has_weight = sample.weights > 0
    if len(outside := np.flatnonzero(has_weight & ~np.asarray(support.contains(sample.x)))):
        row = outside[0]
        raise ValueError(
            f"Row {row} of x is {sample.x[row]}, which is missing or outside the support, {support}."
        )
    points = np.asarray(support.canonicalize(sample.x[has_weight]))
    return _PlotData(
        distribution, support, points, sample.weights[has_weight] / sample.weights[has_weight].sum()
    )


def _require_unbatched(batch_shape: tuple[int, ...]) -> None:
    if batch_shape:
        raise ValueError(f"result is a batch of shape {batch_shape}, but a plot shows one element. Index it.")


def _require_estimate(result: Any) -> None:
    if np.all(getattr(result, "status", Status.OK) > Status.BOUNDARY):
        raise ValueError(f"result is a failed fit, which cannot be drawn. {result.message}")


def _compute_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the range of `values`, with a margin on both sides."""
    margin = 0.08 * (np.ptp(values) or 1)
    return values.min() - margin, values.max() + margin


def _create_axes(is_polar: bool = False) -> Axes:
    return plt.figure(layout="constrained").add_subplot(polar=is_polar)


wrap_interface(globals())
