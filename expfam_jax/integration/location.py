"""The location and scale of a sample."""

from typing import NamedTuple

from jax import Array


class Location(NamedTuple):
    """The mean, variance and extremes of `Support.coordinates` over a sample."""

    mean: Array
    variance: Array
    """The variances, or in a `Space` the full covariance matrix."""
    minimum: Array
    maximum: Array
