"""The base class of families that have conventional parameters as well as natural ones."""

import abc
import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax.core.autodiff import detach_unless, replace_invalid
from expfam_jax.core.pytree import Batched, Function, is_traced
from expfam_jax.data.alignment import require_same_index
from expfam_jax.data.types import DataLike
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import get_batch_shape, vectorize
from expfam_jax.family import Distribution, Family
from expfam_jax.family.family import require_names
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.features import NO_FEATURES
from expfam_jax.named.constraints import REAL, Constraint
from expfam_jax.supports import Support

Params = types.SimpleNamespace
"""One distribution's `eta`, conventional parameters, `valid` flag, and any values that its family derives."""

ParamDict = dict[str, Any]
"""Parameter values by name."""

State = Array | ParamDict
"""What a distribution stores: eta, or the conventional parameters that it was built from."""


class Named(Family, abc.ABC):
    """A family defined by phi, h, a support and the maps between its two parameterizations.

    A hook takes one point and one batch element. The fields are the arguments that are fixed in advance:
    sizes, which are static, and numbers, which may be batched.
    """

    def __post_init__(self) -> None:
        self._set(names=self._names())
        self._set(_core_ndims=(0,) * len(jax.tree.leaves(self)))

    @abc.abstractmethod
    def _support(self) -> Support:
        """Return the support."""

    @abc.abstractmethod
    def _names(self) -> tuple[str, ...]:
        """Return the names of the statistics."""

    @abc.abstractmethod
    def _phi(self, x: Array) -> Array:
        """Return the statistics at one point `x`."""

    def _log_base(self, x: Array) -> Array:
        """Return log h at one point `x`."""
        return jnp.zeros((), x.dtype)

    @abc.abstractmethod
    def _constraints(self) -> dict[str, Constraint]:
        """Return the constraint on each conventional parameter, in the order of `params`."""

    def _get_aliases(self) -> Mapping[str, str]:
        """Map the name of each alternative parameter to the conventional parameter that it replaces."""
        return {}

    @abc.abstractmethod
    def _of_eta(self, eta: Array) -> ParamDict:
        """Return the attributes of `Params` other than `eta`."""

    @abc.abstractmethod
    def _of_params(self, *args: Any, **params: Any) -> ParamDict:
        """Return `eta`, and the other attributes of `Params` that are not among the arguments."""

    @functools.cached_property
    def support(self) -> Support:
        return self._support()

    @property
    def _integrand(self) -> Integrand:
        self._require_exponential()
        log_base = self._bind_method("_log_base") if self._is_overridden("_log_base") else None
        return Integrand(self._bind_method("_phi"), log_base, self.support, None, features=NO_FEATURES)

    @property
    def _is_smooth(self) -> bool:
        return True

    @property
    def _is_differentiable(self) -> bool:
        return True

    @property
    def _closed_form(self) -> Function | None:
        return None

    def from_params(self, **params: DataLike) -> Distribution:
        """Return the distribution with the given conventional parameters.

        Args:
            **params: the parameters that the family's docstring names, each of shape
                `(*batch, *parameter_shape)`. The batch axes broadcast.

        Returns:
            A distribution of batch shape `batch`. Under `jit` or `vmap`, a batch element with a value
            out of range is NaN.

        Raises:
            TypeError: if a parameter is missing, unknown or not numeric.
            ValueError: if a parameter has the wrong shape, or a concrete value is out of range.

        Examples:
            >>> print(ef.named.ConwayMaxwellPoisson().from_params(lambda_=1.0, nu=2.0).eta)
            [ 0. -2.]
        """
        state = self._read_params(params)
        return self(_compute_attributes(self, state, ("eta",))["eta"])

    def __repr__(self) -> str:
        field_names = [field.name for field in dataclasses.fields(self) if field.init]
        arguments = [f"{name}={value}" for name in field_names if (value := getattr(self, name)) is not None]
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def _has_conventional_params(self) -> bool:
        return True

    def _compute_params(self, state: State) -> ParamDict:
        names = tuple(self._constraints())
        values = _compute_attributes(self, state, names)
        return {name: values[name] for name in names}

    def _bind_method(self, name: str) -> Function:
        """Return the method `name`, bound to this family, as a pytree."""
        return Function(Partial(getattr(type(self), name), self))

    def _is_overridden(self, name: str) -> bool:
        """Return True if a subclass overrides the optional hook `name`."""
        return sum(name in vars(cls) for cls in type(self).__mro__) > 1

    def _read_params(self, params: ParamDict) -> ParamDict:
        """Convert the user's `params` to arrays, and check the range of those that are not traced."""
        constraints, aliases = self._constraints(), self._get_aliases()
        params = {name.removesuffix("_"): value for name, value in params.items()}
        hint = "".join(f" (or {alias} for {name})" for alias, name in aliases.items())
        require_names(self, [aliases.get(name, name) for name in params], list(constraints), hint)
        require_same_index(**params)
        state = {
            name: constraints[aliases.get(name, name)].read(value, name) for name, value in params.items()
        }
        get_batch_shape((self, Batched(state, self._get_state_core_ndims(state))))
        validity = _check_batch(self, state)
        if is_traced(validity):
            return state
        for keyword, value in params.items():
            name = aliases.get(keyword, keyword)
            is_valid = np.asarray(validity[name])
            if not is_valid.all():
                location = f" for batch element {np.argwhere(~is_valid)[0].tolist()}" if is_valid.ndim else ""
                raise ValueError(
                    f"{name} must be {constraints[name].description}, but is not{location}: "
                    f"got {keyword}={value}."
                )
        return state

    def _get_state_core_ndims(self, state: State) -> tuple[int, ...]:
        """Return the number of non-batch axes of each leaf of `state`."""
        if not isinstance(state, dict):
            return (1,)
        constraints, aliases = self._constraints(), self._get_aliases()
        return tuple(len(constraints.get(aliases.get(name, name), REAL).shape) for name in sorted(state))

    def _build_example(self) -> Distribution:
        """Return an arbitrary valid distribution of this family."""
        return self.from_params(
            **{name: constraint.build_example() for name, constraint in self._constraints().items()}
        )

    def _check_constraints(self, m: Params) -> ParamDict:
        """Return True for each conventional parameter whose value satisfies its constraint."""
        return {
            name: jnp.all(constraint.is_satisfied(getattr(m, name)))
            for name, constraint in self._constraints().items()
        }

    def _build_unchecked_params(self, state: State) -> Params:
        """Build the `Params` of one `state` without checking the constraints."""
        if isinstance(state, dict):
            return Params(**{**state, **self._of_params(**state)})
        return Params(eta=state, **self._of_eta(state))

    def _build_params(self, state: State) -> Params:
        """Build the `Params` of one `state`, with `valid` set. An invalid state gets zero derivatives."""
        detached = jax.lax.stop_gradient(self)._build_unchecked_params(jax.lax.stop_gradient(state))
        is_valid = getattr(detached, "valid", None)
        if is_valid is None:
            is_valid = jnp.all(jnp.stack(list(self._check_constraints(detached).values())))
        m = self._build_unchecked_params(detach_unless(is_valid, state))
        m.valid = is_valid
        return m


@cached_jit
def _check_batch(family: Named, state: ParamDict) -> ParamDict:
    """Evaluate the constraint on each conventional parameter across the batch."""

    def check_element(family: Named, state: ParamDict) -> ParamDict:
        return family._check_constraints(family._build_unchecked_params(state))

    return vectorize(check_element, family, Batched(state, family._get_state_core_ndims(state)))


@cached_jit(static_argnums=2)
def _compute_attributes(family: Named, state: State, names: tuple[str, ...]) -> ParamDict:
    """Compute the attributes `names` of `Params` across the batch. Invalid elements are NaN."""

    def compute_element(family: Named, state: State) -> ParamDict:
        m = family._build_params(state)
        return replace_invalid({name: getattr(m, name) for name in names}, m.valid, state)

    return vectorize(compute_element, family, Batched(state, family._get_state_core_ndims(state)))
