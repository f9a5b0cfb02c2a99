"""Validation of the arguments of every function that runs Markov chains."""

from typing import Any

from expfam_jax.execution.batching import is_transformed
from expfam_jax.family import Family
from expfam_jax.sampling.chains.settings import MCMC


def read_settings(method: Any) -> MCMC:
    """Return `method` if it is an `MCMC`, or the default settings if it is "mcmc"."""
    if not isinstance(method, MCMC) and method != "mcmc":
        raise ValueError(f"method must be 'mcmc' or an ef.MCMC, but is {method!r}.")
    return method if isinstance(method, MCMC) else MCMC()


def require_eager(caller: str, family: Any, *inputs: Any) -> None:
    """Raise `TypeError` under a JAX transformation, or unless `family` is one `Family`."""
    if not isinstance(family, Family) or family._batch_shape:
        raise TypeError(f"{caller} needs one ef.Family, but family is {family!r}.")
    if is_transformed(family, inputs):
        raise TypeError(
            f"{caller} runs a Python loop of adaptive length, so it cannot be under jit, vmap or grad."
        )
