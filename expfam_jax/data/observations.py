"""Checking the shapes of observations, and of arguments that have one number for each observation."""

from collections.abc import Callable
from typing import Any

from expfam_jax.data import frames
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.arrays import Numbers, read_exact_numbers

Converter = Callable[[Any, str], Numbers]


def read_observations(
    support: Any, x: Any, weights: Any, name: str = "x", convert: Converter = read_exact_numbers
) -> tuple[Numbers, Numbers | None]:
    """Return points of `support` with shape `(*batch, n, *event)`, and weights `(*batch, n)` or None."""
    require_same_index(**{name: x, "weights": weights})
    event_shape = support.event_shape
    x = read_point_array(support.encode(x), event_shape, name, convert)
    row_count = x.shape[-1 - len(event_shape)]
    if weights is not None:
        weights = read_row_values(weights, "weights", convert)
        if weights.shape[-1:] != (row_count,):
            raise ValueError(
                f"The last axis of weights must have one entry for each of the {row_count} observations in "
                f"{name} of shape {x.shape}, but its shape is {weights.shape}."
            )
        if weights.size == 0:
            raise ValueError(f"The batch is empty: weights has shape {weights.shape}.")
    return x, weights


def read_row_values(value: Any, name: str, convert: Converter = read_exact_numbers) -> Any:
    """Read one number for each observation. The rows of a data frame are observations, not data sets."""
    array = convert(value, name)
    if array.ndim != 2 or not frames.is_data_frame(value):
        return array
    if array.shape[1] != 1:
        raise ValueError(
            f"{name} is a data frame with {array.shape[1]} columns, but each observation has one number. "
            "Pass one column, or pass `frame.to_numpy().T` to make each column its own data set."
        )
    return array[:, 0]


def read_point_array(
    value: Any, event_shape: tuple[int, ...], name: str = "x", convert: Converter = read_exact_numbers
) -> Any:
    """Read a non-empty array of observations, of shape `(*batch, n, *event_shape)`."""
    x = convert(value, name) if event_shape else read_row_values(value, name, convert)
    if x.size == 0:
        raise ValueError(f"{name} is empty: its shape is {x.shape}.")
    if x.ndim <= len(event_shape) or x.shape[x.ndim - len(event_shape) :] != event_shape:
        expected = ", ".join(["*batch", "n", *map(str, event_shape)])
        raise ValueError(
            f"{name} must have shape ({expected}) for n observations, but its shape is {x.shape}."
        )
    return x


def describe_column_vector(x: Any, event_shape: tuple[int, ...]) -> str:
    """Return a message if `x` is an array of scalar observations with shape `(n, 1)`, and otherwise ""."""
    shape = frames.get_shape(x)
    if event_shape or shape[1:] != (1,) or shape[0] < 2 or frames.is_data_frame(x):
        return ""
    return (
        f"x has shape {shape}, which is a batch of {shape[0]:,} data sets with one observation each. "
        f"For one data set, pass np.ravel(x), of shape {shape[:1]}."
    )
