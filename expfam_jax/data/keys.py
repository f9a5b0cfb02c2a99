"""Reading JAX random keys."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def read_key(key: Any, name: str = "key") -> Array:
    """Return one typed key, from a typed key or from a legacy `uint32` key held in a JAX or NumPy array.

    Raises:
        TypeError: if `key` is not a key, or is a batch of keys.
    """
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and key.dtype == jnp.uint32:
        with contextlib.suppress(TypeError):  # An invalid shape is reported below.
            key = jax.random.wrap_key_data(jnp.asarray(key.copy() if isinstance(key, np.ndarray) else key))
    if not (is_array and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        actual = f"an array of dtype {key.dtype} and shape {key.shape}" if is_array else f"{key!r:.60}"
        raise TypeError(f"{name} must be one random key, such as {name}=jax.random.key(0), but is {actual}.")
    if key.shape:
        raise TypeError(
            f"{name} must be one random key, but is a batch of shape {key.shape}. Index it, or use jax.vmap."
        )
    return key


def create_generator(key: Any) -> np.random.Generator:
    """Return a NumPy generator that is seeded by a JAX key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(read_key(key))))


def convert_to_threefry(key: Array) -> Array:
    """Return a threefry key that is determined by `key`, for use in a loop of data-dependent length.

    Under `vmap`, an `rbg` key draws every batch element's bits from the first element's key. Once that
    element has left a loop its key stops changing, and the others repeat a rejected proposal forever.
    """
    if jax.random.key_impl(key) == "threefry2x32":
        return key
    return functools.reduce(
        jax.random.fold_in, jax.random.key_data(key), jax.random.key(0, impl="threefry2x32")
    )
