"""JAX's settings: those that the library's own code needs, and the caller's, for other threads."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

Params = ParamSpec("Params")
Result = TypeVar("Result")


def with_standard_promotion(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Run `function` with NumPy's promotion of ranks and dtypes, which a user may have turned off.

    It wraps the public interface, and the custom rules that JAX calls after the interface has returned.
    """

    @functools.wraps(function)
    def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        if jax.numpy_rank_promotion.value == "allow" and jax.numpy_dtype_promotion.value == "standard":
            return function(*args, **kwargs)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return call


def with_current_settings(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Make `function` run under this thread's settings, which other threads do not inherit."""
    values = [(setting, setting.value) for setting in _list_settings()]

    def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        with contextlib.ExitStack() as stack:
            for setting, value in values:
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(*args, **kwargs)

    return call


@functools.cache
def _list_settings() -> list[Any]:
    """Return JAX's public context managers that have a value, such as `jax.default_device`."""
    return [value for value in vars(jax).values() if isinstance(value, type(jax.enable_x64))]


def is_cpu_backend() -> bool:
    """Return True if blocks should suit a CPU's cache, and not an accelerator's width."""
    return jax.default_backend() == "cpu"
