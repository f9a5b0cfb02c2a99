"""A family with some natural parameters held fixed."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import is_traced, static
from expfam_jax.data.arrays import Numbers, read_floats
from expfam_jax.data.types import DataLike, NamedValues
from expfam_jax.derived.base import DerivedDistribution, DerivedFamily, evaluate_log_base
from expfam_jax.family import Distribution, Family
from expfam_jax.integration.integrand import compute_exponent
from expfam_jax.supports import Support


def fix(family: Family, values: Mapping[str | int, ArrayLike]) -> Family:
    """Return the subfamily in which some natural parameters are fixed.

    The fixed terms `eta[j] phi[j](x)` become a part of log h.

    Args:
        family: the full family.
        values: maps the name or the index of each fixed statistic to its natural parameter, a finite scalar.

    Returns:
        A family whose eta has an entry for each remaining statistic.

    Raises:
        TypeError: if `family` is not a `Family`, or `values` is not a mapping.
        ValueError: if a key is unknown or repeated, if no statistic is fixed or none is left free, or if a
            value is not a finite scalar.

    Examples:
        >>> unit_variance = ef.fix(ef.named.Normal(), {"x^2": -0.5})
        >>> print(unit_variance([3.0]).mean())
        3.0
    """
    if not isinstance(family, Family) or not isinstance(values, Mapping):
        raise TypeError(
            "fix takes a Family, and a dict from names or indices of statistics to numbers, but family is of "
            f"type {type(family).__name__} and values is of type {type(values).__name__}."
        )
    indices = tuple(get_statistic_index(family, key) for key in values)
    if not 0 < len(set(indices)) == len(indices) < family.size:
        raise ValueError(
            f"values must fix some of the {family.size} statistics, each once, and leave at least one free, "
            f"but its keys are {list(values)}."
        )
    numbers = [read_floats(value, f"The value for {key!r}") for key, value in values.items()]
    if any(number.ndim or not (is_traced(number) or np.isfinite(float(number))) for number in numbers):
        raise ValueError(f"Each value must be one finite number, but values is {dict(values)}.")
    return Fixed((family,), jnp.stack(numbers) if is_traced(numbers) else np.stack(numbers), indices)


def get_statistic_index(family: Family, key: str | int) -> int:
    """Return the nonnegative index of the statistic whose name or index is `key`."""
    if key in family.names:
        return family.names.index(key)
    if isinstance(key, int | np.integer) and -family.size <= key < family.size:
        return int(key) % family.size
    raise ValueError(f"There is no statistic {key!r}. The names are {list(family.names)}.")


class Fixed(DerivedFamily):
    """The family that `fix` returns. The natural parameters at the fixed indices equal `values`."""

    values: Any
    fixed_indices: tuple[int, ...] = static()

    def __post_init__(self) -> None:
        self._initialize([self.parts[0].names[j] for j in self._free_indices])

    @property
    def support(self) -> Support:
        return self.parts[0].support

    def __call__(self, eta: NamedValues) -> Distribution:
        if not self._has_explicit_log_partition:
            return super().__call__(eta)
        return _FixedDistribution._from_state(self, (self.parts[0](self._to_full_eta(self._as_eta(eta))),))

    def from_params(self, **params: DataLike) -> Distribution:
        """Return the distribution with all the full family's `params`, which must match the fixed values."""
        if not self._has_conventional_params:
            return super().from_params(**params)
        distribution = self.parts[0].from_params(**params)
        implied = distribution.eta[..., np.array(self.fixed_indices)]
        eps = get_precision().eps
        is_consistent = jnp.all(jnp.isclose(implied, self.values, rtol=eps**0.5, atol=eps), axis=-1)
        if not is_traced(is_consistent) and not is_consistent.all():
            raise ValueError(f"params gives {implied} for the natural parameters that {self!r} holds fixed.")
        return self(jnp.where(is_consistent[..., None], distribution.eta[..., self._free_indices], jnp.nan))

    def __repr__(self) -> str:
        names = [self.parts[0].names[j] for j in self.fixed_indices]
        values = ", ".join(f"{name!r}: {self.values[..., j]}" for j, name in enumerate(names))
        return f"fix({self.parts[0]!r}, {{{values}}})"

    @property
    def _free_indices(self) -> np.ndarray:
        return np.delete(np.arange(self.parts[0].size), self.fixed_indices)

    @property
    def _has_explicit_log_partition(self) -> bool:
        return self.parts[0]._has_explicit_log_partition

    @property
    def _has_log_base(self) -> bool:
        return True

    def _to_full_eta(self, eta: Numbers) -> Array:
        """Insert the fixed values into `eta`, which gives the eta of the full family."""
        shape = np.broadcast_shapes(eta.shape[:-1], self.values.shape[:-1])
        blocks = [jnp.broadcast_to(block, shape + block.shape[-1:]) for block in (eta, self.values)]
        return jnp.concatenate(blocks, axis=-1)[
            ..., np.argsort(np.append(self._free_indices, self.fixed_indices))
        ]

    def _compute_params(self, eta: Array) -> dict[str, Array]:
        if not self._has_conventional_params:
            return super()._compute_params(eta)
        return self.parts[0](self._to_full_eta(eta)).params

    def _compute_cumulants(
        self, names: tuple[str, ...], eta: Any, extra_breakpoints: Array | None = None
    ) -> list[Array]:
        if not self._has_explicit_log_partition:
            return super()._compute_cumulants(names, eta, extra_breakpoints)
        selectors = {
            "moments": (..., self._free_indices),
            "fisher": (..., self._free_indices[:, None], self._free_indices),
        }
        cumulants = self.parts[0]._compute_cumulants(names, self._to_full_eta(eta))
        return [value[selectors.get(name, ...)] for name, value in zip(names, cumulants, strict=True)]

    def _phi(self, x: Array) -> Array:
        return self.parts[0]._integrand.statistics(x)[self._free_indices]

    def _log_base(self, x: Array) -> Array:
        statistics = self.parts[0]._integrand.statistics(x)[np.array(self.fixed_indices)]
        if self.parts[0]._integrand.structure is not None:
            # These statistics are finite and h is 1. Only a plain sum can be proved pairwise.
            return jnp.sum(self.values * statistics)
        return compute_exponent(
            self.values, jnp.append(evaluate_log_base(self.parts[0], x), statistics)[:, None]
        )[0]

    def _get_breakpoints(self) -> Any:
        return self.parts[0]._integrand.breakpoints


class _FixedDistribution(DerivedDistribution):
    """A distribution of the full family, whose `eta` omits the fixed entries."""

    @property
    def eta(self) -> Array:
        return self.parts[0].eta[..., self.family._free_indices]

    @property
    def params(self) -> dict[str, Array]:
        return self.family._compute_params(self.eta)

    def log_prob(self, x: Any) -> Array:
        return self.parts[0].log_prob(x)

    def mean(self) -> Array:
        return self.parts[0].mean()

    def variance(self) -> Array:
        return self.parts[0].variance()

    def entropy(self) -> Array:
        return self.parts[0].entropy()

    def _compute_tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        return self.parts[0]._compute_tail(x, upper, log)

    def _invert_tail(self, q: Numbers, upper: bool) -> Array:
        return self.parts[0]._invert_tail(q, upper)

    def _to_integrable(self) -> Distribution:
        return self.parts[0]._to_integrable()

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.parts[0]._sample(key, shape)

    def _unwrap(self) -> Distribution:
        return self.parts[0]._unwrap()
