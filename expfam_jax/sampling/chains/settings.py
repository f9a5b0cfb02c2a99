"""The user's settings for Markov chains."""

import dataclasses
import math

from expfam_jax.data.arrays import read_size


@dataclasses.dataclass(frozen=True)
class MCMC:
    """Settings for Markov chains. Pass an instance as `method`, instead of "mcmc".

    Args:
        ess: the effective sample size that a fit must reach. The default is 16 n, up to a million, so that
            the Monte Carlo error is a quarter of the standard error; but it is at least 8,192, and at least
            32 times the number of statistics.
        chains: the number of parallel chains, which is rounded up to a multiple of 64. The default is 256, or
            512 for pairwise statistics.
        max_sweeps: the maximum total number of sweeps, each of which updates every chain once.
        tempering: whether to use parallel tempering. By default it starts if the chains fail to mix.

    Raises:
        ValueError: if `ess` is not positive and finite, or if `chains` or `max_sweeps` is below 1.

    Examples:
        >>> print(ef.MCMC(ess=2000, chains=128))
        MCMC(ess=2000, chains=128, max_sweeps=100000, tempering=None)
    """

    ess: float | None = None
    chains: int | None = None
    max_sweeps: int = 100_000
    tempering: bool | None = None

    def __post_init__(self) -> None:
        read_size(self.max_sweeps, "max_sweeps", 1)
        if self.chains is not None:
            read_size(self.chains, "chains", 1)
        if self.ess is not None and not 0 < self.ess < math.inf:
            raise ValueError(f"ess must be positive and finite, but is {self.ess}.")
