"""The abstract base classes of supports."""

import abc
import enum
import math
from typing import Any, cast

import jax.numpy as jnp
from jax import Array, lax

from expfam_jax.core.pytree import Pytree
from expfam_jax.data.arrays import Numbers
from expfam_jax.data.types import DataLike
from expfam_jax.supports.charts import Chart, Identity, Log, Logit


class CoordinateKind(enum.Enum):
    """The set in which the coordinates of a support take their values."""

    REAL = enum.auto()
    """The coordinates are unconstrained real numbers."""
    INTEGER = enum.auto()
    """The coordinates are integers."""
    SPHERICAL = enum.auto()
    """The coordinates form a unit vector."""


class Support(Pytree, abc.ABC):
    """A set of points with a reference measure. The methods take `x` of shape `(n, *event_shape)`.

    A finite subclass defines `event_shape`, `discrete`, `count`, `all_points` and `contains`. For a
    continuous set, subclass `Line` or `Space`.

    Examples:
        >>> class Signs(ef.Support):
        ...     discrete, count = True, 2
        ...     def all_points(self):
        ...         return jnp.array([-1.0, 1.0])
        ...     def contains(self, x):
        ...         return jnp.abs(x) == 1
        >>> print(Signs().any_point())
        -1.0
    """

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one point."""
        return ()

    @property
    def discrete(self) -> bool:
        """True if single points have positive measure."""
        return False

    @property
    def count(self) -> int:
        """The number of points if they are few enough to enumerate, and otherwise 0."""
        return 0

    @property
    def is_enumerable(self) -> bool:
        """True if `all_points` enumerates the set."""
        return self.count > 0

    @property
    def is_periodic(self) -> bool:
        """True if the points are angles, with period 2 pi."""
        return False

    @property
    def factors(self) -> tuple["Support", ...]:
        """The supports of which this one is the Cartesian product."""
        return (self,)

    @property
    def dimension(self) -> int:
        """The number of free coordinates. An enumerable support has none."""
        return 0 if self.is_enumerable else 1

    @property
    def _coordinate_kind(self) -> CoordinateKind:
        """The set in which `coordinates` takes its values."""
        return (
            CoordinateKind.SPHERICAL
            if self.is_periodic
            else CoordinateKind.INTEGER
            if self.discrete
            else CoordinateKind.REAL
        )

    @property
    def _has_coordinates(self) -> bool:
        """True if the support is enumerable or has `coordinates` to integrate over."""
        return True

    @property
    def _is_weighted(self) -> bool:
        """True if the points of any factor have weights."""
        return any(getattr(factor, "weights", None) is not None for factor in self.factors)

    @property
    def _outside_hint(self) -> str:
        """The sentence that follows the error message for a point outside the support."""
        return "Remove the row, or use a larger support."

    def encode(self, x: DataLike) -> Any:
        """Convert points from the user's representation to real numbers. The default is the identity.

        Args:
            x: points with any leading axes.

        Returns:
            The points in the representation that the statistics receive.

        Examples:
            >>> ef.Complex().encode(1 + 2j).tolist()
            [1.0, 2.0]
        """
        return x

    def decode(self, x: Numbers) -> Array:
        """Convert points from real numbers to the user's representation. The default is the identity.

        Args:
            x: encoded points of shape `(*batch, *event_shape)`.

        Returns:
            The points in the representation that `sample` returns.

        Examples:
            >>> print(ef.Complex().decode(jnp.array([1.0, 2.0])))
            (1+2j)
        """
        return cast(Array, x)

    def any_point(self) -> Array:
        """Return one point of the set, away from its boundary if the set is continuous.

        Returns:
            An array of shape `event_shape`.

        Examples:
            >>> print(ef.Real().any_point())
            0.5
        """
        return self.all_points()[0]

    def all_points(self) -> Array:
        """Return every point of an enumerable support, in increasing order.

        Returns:
            An array of shape `(count, *event_shape)`.

        Raises:
            NotImplementedError: if the subclass does not enumerate its points.

        Examples:
            >>> print(ef.Integers(1, 3).all_points())
            [1. 2. 3.]
        """
        raise NotImplementedError

    def _slice_points(self, start: Array, count: int) -> Array:
        """Return `count` consecutive rows of `all_points`, from the index `start`."""
        return lax.dynamic_slice_in_dim(self.all_points(), start, count)

    def _compute_log_weights(self) -> Array:
        """Return `log_measure` at each row of `all_points`."""
        return self.log_measure(self.all_points())

    @abc.abstractmethod
    def contains(self, x: Array) -> Array:
        """Test which points lie in the set.

        Args:
            x: points of shape `(n, *event_shape)`.

        Returns:
            A boolean array of shape `(n,)`.

        Examples:
            >>> print(ef.Positive().contains(jnp.array([-1.0, 2.0])))
            [False  True]
        """

    def canonicalize(self, x: Array) -> Array:
        """Map points to the canonical form that the statistics receive. The default is the identity.

        Args:
            x: points of shape `(*batch, *event_shape)`.

        Returns:
            An array of the same shape: for example, wrapped angles or normalized vectors.

        Examples:
            >>> print(ef.Simplex(2).canonicalize(jnp.array([1.0, 3.0])))
            [0.25 0.75]
        """
        return x

    def log_measure(self, x: Array) -> Array:
        """Return the log density of the support's measure, relative to Lebesgue or counting measure.

        Args:
            x: points of shape `(n, *event_shape)`.

        Returns:
            An array of shape `(n,)`. The default is zero.

        Examples:
            >>> print(jnp.exp(ef.Finite([0, 1], weights=[1, 2]).log_measure(jnp.array([0.0, 1.0]))))
            [1. 2.]
        """
        return jnp.zeros(len(x), x.dtype)

    def coordinates(self, x: Array) -> Array:
        """Map points to the coordinates in which quadrature nodes are placed.

        Args:
            x: points of shape `(n, *event_shape)`.

        Returns:
            An array with one row for each coordinate and `n` columns.

        Examples:
            >>> print(ef.Positive().coordinates(jnp.array([1.0])))  # log x
            [[0.]]
        """
        return jnp.zeros((0, len(x)), x.dtype)

    def locate(self, coordinates: Array) -> tuple[Array, Array]:
        """Map coordinates to points, which inverts `coordinates`.

        Args:
            coordinates: an array with one row for each coordinate and `n` columns.

        Returns:
            The points, of shape `(n, *event_shape)`, and the log Jacobian of the map, of shape `(n,)`.

        Raises:
            NotImplementedError: if the subclass has no coordinates.

        Examples:
            >>> print(*ef.Positive().locate(jnp.array([[0.0]])))
            [1.] [0.]
        """
        raise NotImplementedError

    def limits(self) -> list[tuple[Any, Any]]:
        """Return the range of each coordinate in which floating point distinguishes the points.

        Returns:
            One pair `(low, high)` for each coordinate.

        Raises:
            NotImplementedError: if the subclass has no coordinates.

        Examples:
            >>> ef.Integers(0, 1000).limits()
            [(0.0, 1000.0)]
        """
        raise NotImplementedError

    def _join_components(self, components: list[Array]) -> Array:
        """Assemble points from their components, with one array for each of `factors`."""
        return components[0]

    def _split_components(self, x: Array) -> list[tuple["Support", Array]]:
        """Return each of `factors` with its component of the points `x`."""
        return [(self, x)]


class Space(Support):
    """A support of vectors or arrays, which is integrated over several axes unless it is enumerable.

    A subclass defines `event_shape`, `any_point`, `contains`, `coordinates`, `locate` and `limits`.

    Examples:
        >>> isinstance(ef.Simplex(3), ef.Space), ef.Simplex(3).dimension
        (True, 2)
    """

    @property
    def dimension(self) -> int:
        return 0 if self.is_enumerable else len(self.limits())


class Line(Support):
    """A support of scalars between two endpoints, which may be infinite. A subclass defines `ends`.

    Examples:
        >>> class Negative(ef.Line):
        ...     ends = (-jnp.inf, 0.0)
        >>> print(Negative().contains(jnp.array([-1.0, 2.0])))
        [ True False]
    """

    @property
    @abc.abstractmethod
    def ends(self) -> tuple[Any, Any]:
        """The lower and the upper endpoint. An infinite endpoint must be a Python float."""

    @property
    def chart(self) -> Chart:
        """The map from the real line onto the interval between `ends`, or the identity if it is discrete."""
        low, high = self.ends
        constants = tuple(end if isinstance(end, int | float) else None for end in (low, high))
        if self.discrete or constants == (-math.inf, math.inf):
            return Identity()
        if constants[0] == -math.inf:
            return Log(high, -1)
        if constants[1] == math.inf:
            return Log(low, 1)
        return Logit(low, high, is_unit_interval=constants == (0, 1))

    def any_point(self) -> Array:
        if self.discrete:
            return jnp.clip(jnp.ones(()), *self.ends)
        return self.chart.to_point(jnp.full((), 0.5))

    def contains(self, x: Array) -> Array:
        low, high = self.ends
        return (low <= x) & (x <= high) & jnp.isfinite(x)

    def coordinates(self, x: Array) -> Array:
        return self.chart.to_coordinate(x)[None]

    def locate(self, coordinates: Array) -> tuple[Array, Array]:
        return self.chart.to_point(coordinates[0]), self.chart.compute_log_jacobian(coordinates[0])

    def limits(self) -> list[tuple[Any, Any]]:
        low, high = self.chart.limits()
        return [(max(self.ends[0], low), min(self.ends[1], high)) if self.discrete else (low, high)]
