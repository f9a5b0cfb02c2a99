"""The distribution functions of a scalar point, and their inverses."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from expfam_jax.data.arrays import Numbers, read_floats


class DistributionFunctionsMixin:
    """Six methods for any distribution that can compute and invert both of its tails."""

    family: Any

    def cdf(self, x: ArrayLike | Sequence[float]) -> Array:
        """Return the distribution function P(X <= x). On a circle, it is the mass from -pi up to x.

        Args:
            x: any real numbers, in an array that broadcasts against `batch_shape`.

        Returns:
            Probabilities with relative accuracy, or NaN where that cannot be verified.

        Raises:
            ValueError: if the points of the support are not scalars.

        Examples:
            >>> print(f"{ef.named.Normal().from_params(mu=0, sigma=1).cdf(-10):.6e}")
            7.619853e-24
        """
        return self._compute_tail(self._read_scalars(x, "x", "cdf"), upper=False, log=False)

    def sf(self, x: ArrayLike | Sequence[float]) -> Array:
        """Return the survival function P(X > x), which stays accurate where `1 - cdf(x)` rounds to 0.

        Args:
            x: any real numbers, in an array that broadcasts against `batch_shape`.

        Returns:
            Probabilities with relative accuracy, or NaN where that cannot be verified.

        Raises:
            ValueError: if the points of the support are not scalars.

        Examples:
            >>> print(f"{ef.named.Gamma().from_params(shape=2, rate=1).sf(45):.6e}")
            1.316759e-18
        """
        return self._compute_tail(self._read_scalars(x, "x", "sf"), upper=True, log=False)

    def log_cdf(self, x: ArrayLike | Sequence[float]) -> Array:
        """Return log P(X <= x), which stays accurate where the probability underflows or rounds to 1.

        Args:
            x: any real numbers, in an array that broadcasts against `batch_shape`.

        Returns:
            Logarithms with relative accuracy, or NaN where that cannot be verified.

        Raises:
            ValueError: if the points of the support are not scalars.

        Examples:
            >>> print(f"{ef.named.Normal().from_params(mu=0, sigma=1).log_cdf(-50):.6f}")
            -1254.831361
        """
        return self._compute_tail(self._read_scalars(x, "x", "log_cdf"), upper=False, log=True)

    def log_sf(self, x: ArrayLike | Sequence[float]) -> Array:
        """Return log P(X > x), which stays accurate where the probability underflows or rounds to 1.

        Args:
            x: any real numbers, in an array that broadcasts against `batch_shape`.

        Returns:
            Logarithms with relative accuracy, or NaN where that cannot be verified.

        Raises:
            ValueError: if the points of the support are not scalars.

        Examples:
            >>> print(f"{ef.named.Gamma().from_params(shape=2, rate=1).log_sf(2000):.6f}")
            -1992.398598
        """
        return self._compute_tail(self._read_scalars(x, "x", "log_sf"), upper=True, log=True)

    def quantile(self, q: ArrayLike | Sequence[float]) -> Array:
        """Return the smallest x with P(X <= x) >= q.

        Args:
            q: probabilities, in an array that broadcasts against `batch_shape`.

        Returns:
            Points; the ends of the support for q = 0 and q = 1. NaN for q outside [0, 1], and where the
            result cannot be verified.

        Raises:
            ValueError: if the points of the support are not scalars.

        Examples:
            >>> print(ef.named.Poisson().from_params(rate=3).quantile(0.9))
            5.0
        """
        return self._invert_tail(self._read_scalars(q, "q", "quantile"), upper=False)

    def isf(self, q: ArrayLike | Sequence[float]) -> Array:
        """Return the smallest x with P(X > x) <= q: `quantile(1 - q)` without the rounding of 1 - q.

        Args:
            q: probabilities, in an array that broadcasts against `batch_shape`.

        Returns:
            Points; the ends of the support for q = 1 and q = 0. NaN for q outside [0, 1], and where the
            result cannot be verified.

        Raises:
            ValueError: if the points of the support are not scalars.

        Examples:
            >>> print(f"{ef.named.Normal().from_params(mu=0, sigma=1).isf(1e-100):.6f}")
            21.273454
        """
        return self._invert_tail(self._read_scalars(q, "q", "isf"), upper=True)

    def _compute_tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        """Return P(X > x) if `upper` and otherwise P(X <= x), as a logarithm if `log`."""
        raise NotImplementedError

    def _invert_tail(self, q: Numbers, upper: bool) -> Array:
        """Return the smallest x with P(X > x) <= q if `upper`, and otherwise with P(X <= x) >= q."""
        raise NotImplementedError

    def _read_scalars(self, values: ArrayLike | Sequence[float], name: str, method: str) -> Numbers:
        """Read the argument `name` of a `method` that needs an ordered support."""
        if shape := self.family.support.event_shape:
            raise ValueError(f"{method} needs points that are numbers, but these have shape {shape}.")
        return read_floats(values, name)
