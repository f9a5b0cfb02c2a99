"""An exponential family, from its statistics and its support."""

import collections
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import (
    Batched,
    Function,
    Pytree,
    are_trees_equal,
    get_ndims,
    is_traced,
    static,
)
from expfam_jax.data.alignment import order_by_statistic, require_same_index
from expfam_jax.data.arrays import Numbers, read_floats
from expfam_jax.data.types import DataLike, NamedValues, PointFunction
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import get_batch_shape, vectorize
from expfam_jax.family.check import Check
from expfam_jax.family.cumulants import dispatch_cumulants, is_closed_form_confirmed
from expfam_jax.family.distribution import Distribution
from expfam_jax.family.structured import StructuredDistribution
from expfam_jax.features import Features
from expfam_jax.integration.discrete.elimination import Elimination
from expfam_jax.integration.discrete.sums import analyze_integrand, is_elimination_candidate, plan_elimination
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.features import NarrowFeatures
from expfam_jax.integration.search.locate import find_sampled_primitives, is_searched, locate_features
from expfam_jax.integration.space.limits import is_within_size_limit
from expfam_jax.supports import Sites, Space, Support
from expfam_jax.supports.continuous import as_breakpoints
from expfam_jax.tracing.capture import capture_function

# The maximum number of entries in the matrix of statistics of a finite support: 1 GiB in float64.
_MAX_MATRIX_SIZE = 2**27
_MAX_PRINTED_NAMES = 30
# Maps each family and dtype to the copy that has narrow features, to keep it out of pickles and pytrees.
_LOCATED_FAMILIES: "weakref.WeakKeyDictionary[Family, dict[Any, Any]]" = weakref.WeakKeyDictionary()


class Family(Pytree):
    """The densities p(x) = h(x) exp(eta · phi(x) - A(eta)) on a support.

    Every method broadcasts over leading axes, and works under `jit`, `vmap` and `grad`.

    Args:
        statistics: phi, a function of one point that returns a number, an array, or a list or a dict of
            those. They are flattened into one vector, a dict in its own order.
        support: the set of points x, with its measure.
        log_base: log h, a function of one point. By default h = 1.
        log_partition: a closed form of A, a function of eta. It is compared with the integral wherever
            the support can be integrated over, and a result that differs is NaN.
        names: a name for each statistic. The default is the keys of a dict, with indices for an array; the
            names of `Features`; or `phi[0]`, `phi[1]`, ...

    Raises:
        TypeError: if `support` is not a `Support`, or JAX cannot trace one of the functions.
        ValueError: if `statistics` returns no values, if `log_base` or `log_partition` does not return one
            number, if `names` has the wrong length, or if an enumerable support times the number of
            statistics has more than 2^27 entries.

    Examples:
        >>> gamma = ef.Family(lambda x: [jnp.log(x), x], ef.Positive())
        >>> print(f"{gamma.log_partition([2.0, -1.0]):.9f}")  # log Gamma(3)
        0.693147181
    """

    # The user's functions. A named or derived family leaves both None, and builds them from its own fields.
    _user_integrand: Any = dataclasses.field(init=False, default=None)
    _user_closed_form: Any = dataclasses.field(init=False, default=None)
    # Set only on the copy that `_locate_features` makes, since a user may change the other leaves.
    _features: NarrowFeatures | None = dataclasses.field(init=False, default=None)
    _elimination: Any = dataclasses.field(init=False, default=None)
    names: tuple[str, ...] = static(init=False)
    """The name of each statistic."""
    # This is recorded at construction, since `vmap` may add axes to any leaf.
    _core_ndims: tuple[int, ...] = static(init=False, default=())
    _is_spot_checked: bool = static(init=False, default=False)

    _is_exponential = True
    """False for a family without sufficient statistics, such as the negative binomial of unknown size."""

    def __init__(
        self,
        statistics: PointFunction,
        support: Support,
        log_base: PointFunction | None = None,
        log_partition: PointFunction | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(support, Support):
            raise TypeError(f"support must be a support such as ef.Real(), but is {support!r}.")
        capture = functools.partial(capture_function, shape=support.event_shape, discrete=support.discrete)
        keys: list[str] = []
        phi, shape = capture(statistics, "statistics", output_names=keys)
        default_names = tuple(keys) or getattr(statistics, "names", None)
        size = _validate_size(math.prod(shape), support)
        log_h = closed_form = None
        if log_base is not None:
            log_h, _ = capture(log_base, "log_base", scalar=True)
        if log_partition is not None:
            closed_form, _ = capture_function(log_partition, "log_partition", (size,), scalar=True)
        structure = statistics._structure if isinstance(statistics, Features) and log_h is None else None
        if structure is not None and not are_trees_equal(structure.support, support):
            structure = None
        breakpoints = merge_breakpoints(support, statistics, log_base)
        integrand = Integrand(phi, log_h, support, breakpoints, structure)
        if log_partition is None:
            integrand = plan_elimination(integrand, size)
        self._set(
            _user_integrand=integrand,
            _user_closed_form=closed_form,
            names=_validate_names(default_names if names is None else names, size),
            _core_ndims=get_ndims((integrand, closed_form)),
        )
        # An integral in several dimensions takes too long to repeat for every eta.
        if self._has_verifiable_closed_form and isinstance(support, Space) and not support.is_enumerable:
            self._set(_is_spot_checked=is_closed_form_confirmed(self))

    @property
    def _integrand(self) -> Integrand:
        """phi, h and the support, in the form that the integrators take."""
        if self._features is None and self._elimination is None:
            return self._user_integrand
        return self._user_integrand._replace(features=self._features, elimination=self._elimination)

    @property
    def _closed_form(self) -> Function | None:
        """A as a function of one eta, or None if it needs integration."""
        return self._user_closed_form

    @property
    def support(self) -> Support:
        """The set of points x, with its measure."""
        return self._integrand.support

    @property
    def size(self) -> int:
        """The number of statistics, which is the length of eta."""
        return len(self.names)

    def __call__(self, eta: NamedValues) -> Distribution:
        """Return the distribution with the natural parameters `eta`.

        Args:
            eta: natural parameters of shape `(*batch, size)`, or a mapping from `names` to values.

        Returns:
            A `Distribution` with the batch shape `batch`.

        Raises:
            ValueError: if `eta` does not have one entry for each statistic.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
            >>> coin([[0.0], [1.0]]).batch_shape
            (2,)
        """
        has_structure = self._user_integrand is not None and self._integrand.structure is not None
        if has_structure or isinstance(self._attach_elimination()._elimination, Elimination):
            return StructuredDistribution._from_state(self, jnp.asarray(self._as_eta(eta)))
        return Distribution(self, eta)

    def from_params(self, **params: DataLike) -> Distribution:
        """Return the distribution with these `params`, which inverts `Distribution.params`.

        Args:
            **params: the conventional parameters of a named family, and otherwise the entries of eta by the
                names of the statistics. Their batch axes broadcast.

        Returns:
            A `Distribution` with the broadcast batch shape.

        Raises:
            TypeError: if a parameter is missing or unknown.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]), names=["heads"])
            >>> print(coin.from_params(heads=0.5).eta)
            [0.5]
        """
        require_names(self, params, self.names)
        require_same_index(**params)
        values = jnp.broadcast_arrays(*(read_floats(params[name], name) for name in self.names))
        return self(jnp.stack(values, axis=-1))

    def statistics(self, x: DataLike) -> Array:
        """Evaluate the sufficient statistics phi(x).

        Args:
            x: points of shape `(*batch, *event)`.

        Returns:
            An array of shape `(*batch, size)`.

        Raises:
            ValueError: if the shape of `x` does not end with the support's `event_shape`.

        Examples:
            >>> print(ef.Family(lambda x: [x, x**2], ef.Real()).statistics(3.0))
            [3. 9.]
        """
        return _evaluate_statistics(self, self._as_points(x))

    def log_partition(self, eta: NamedValues) -> Array:
        """Compute A(eta) = log Z, where Z is the integral of h(x) exp(eta · phi(x)) over the support.

        Args:
            eta: natural parameters of shape `(*batch, size)`, or a mapping from `names` to values.

        Returns:
            An array of shape `batch`: `inf` where Z diverges, and NaN where the result cannot be verified.

        Raises:
            ValueError: if `eta` does not have one entry for each statistic.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
            >>> print(f"{coin.log_partition([0.0]):.4f}")  # log 2
            0.6931
        """
        return self._compute_cumulant("log_partition", self._as_eta(eta))

    def moments(self, eta: NamedValues) -> Array:
        """Compute E[phi(x)], which is the gradient of A.

        Args:
            eta: natural parameters of shape `(*batch, size)`, or a mapping from `names` to values.

        Returns:
            An array of shape `(*batch, size)`. An entry is infinite or NaN if that moment is not finite.

        Raises:
            ValueError: if `eta` does not have one entry for each statistic.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
            >>> print(coin.moments([0.0]))
            [0.5]
        """
        return self._compute_cumulant("moments", self._as_eta(eta))

    def fisher(self, eta: NamedValues) -> Array:
        """Compute the Fisher information Cov[phi(x)], which is the Hessian of A.

        Args:
            eta: natural parameters of shape `(*batch, size)`, or a mapping from `names` to values.

        Returns:
            An array of shape `(*batch, size, size)`.

        Raises:
            ValueError: if `eta` does not have one entry for each statistic.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
            >>> print(coin.fisher([0.0]))
            [[0.25]]
        """
        return self._compute_cumulant("fisher", self._as_eta(eta))

    def check(self, eta: NamedValues) -> Check:
        """Report whether A(eta) is finite and accurate.

        Args:
            eta: natural parameters of shape `(*batch, size)`, or a mapping from `names` to values.

        Returns:
            A `Check` with the status and the estimated error, each of shape `batch`, and a message that names
            any operation of phi or h in which narrow features were searched for by sampling alone.

        Raises:
            ValueError: if `eta` does not have one entry for each statistic.

        Examples:
            >>> coin = ef.Family(lambda x: x, ef.Finite([0, 1]))
            >>> print(coin.check([0.0]).status == ef.Status.OK)
            True
        """
        family, eta = self, self._as_eta(eta)
        if is_traced((family, eta)):
            family, eta = jax.lax.stop_gradient((family, eta))
        status, error = family._compute_cumulants(("status", "error"), eta)
        return Check(status, error, self._search_message)

    def __repr__(self) -> str:
        names = self.names[:_MAX_PRINTED_NAMES] + ("...",) * (self.size > _MAX_PRINTED_NAMES)
        return f"Family([{', '.join(names)}], {self.support!r})"

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return get_batch_shape(self)

    @property
    def _structured_integrand(self) -> Integrand:
        """The integrand, with any pairwise structure in the user's functions, and with its elimination."""
        cache, dtype = vars(self).setdefault("_structured_integrands", {}), get_precision().dtype
        if dtype not in cache:
            integrand = self._integrand
            if integrand.elimination or is_traced(integrand):
                return integrand
            with jax.ensure_compile_time_eval():
                cache[dtype] = analyze_integrand(integrand, self.size)
        return cache[dtype]

    def _attach_elimination(self) -> Self:
        """Return this family with the elimination of its detected structure, if it has one."""
        if not isinstance(self.support, Sites) or self._has_explicit_log_partition:
            return self
        integrand = self._integrand
        if integrand.elimination or not is_elimination_candidate(integrand, self.size) or self._batch_shape:
            return self
        if (elimination := self._structured_integrand.elimination) is None:
            return self
        planned = self._replace(_elimination=elimination)
        planned._set(_core_ndims=get_ndims(planned))
        return planned

    def _locate_features(self) -> Self:
        """Return this family with its narrow features or its elimination, for compiled code to use."""
        if isinstance(self.support, Sites):
            return self._attach_elimination()
        if located := _LOCATED_FAMILIES.get(self, {}).get(get_precision().dtype):
            return located
        if (
            self._features is not None
            or self._is_smooth
            or not is_searched(self.support)
            or self._batch_shape
        ):
            return self
        located = self._replace(_features=locate_features(self._integrand).features)
        located._set(_core_ndims=get_ndims(located))
        if not is_traced(located):
            _LOCATED_FAMILIES.setdefault(self, {})[get_precision().dtype] = located
        return located

    def _find_sampled_primitives(self) -> set[str]:
        """Return the operations of phi and h that have no interval rule."""
        if self._user_integrand is None or not is_searched(self.support):
            return set()
        leaves, structure = jax.tree.flatten(self._user_integrand)
        types = [
            jax.ShapeDtypeStruct(np.shape(leaf)[np.ndim(leaf) - core_ndim :], getattr(leaf, "dtype", float))
            for leaf, core_ndim in zip(leaves, self._core_ndims, strict=False)
        ]
        return set(find_sampled_primitives(jax.tree.unflatten(structure, types)))

    @functools.cached_property
    def _search_message(self) -> str:
        """A sentence on the operations that are only sampled, or an empty string if there are none."""
        names = ", ".join(f"`{name}`" for name in sorted(self._find_sampled_primitives()))
        return names and (
            f"Narrow features were searched for by sampling, since there is no interval rule for {names}. "
            "If phi or h has one there, give the support a breakpoint at it."
        )

    @property
    def _is_smooth(self) -> bool:
        """True if phi and h are known to have no narrow feature."""
        return False

    @property
    def _is_differentiable(self) -> bool:
        """True if phi and h are known to have no jump or kink, even if they are computed by cases."""
        return False

    @property
    def _has_conventional_params(self) -> bool:
        """True if `params` holds conventional parameters, and not eta by name."""
        return False

    @property
    def _has_explicit_log_partition(self) -> bool:
        """True if A is computed without integrating over this family's support."""
        return self._closed_form is not None

    @property
    def _has_verifiable_closed_form(self) -> bool:
        """True if the user gave a closed form, on a support that can be integrated over."""
        return self._user_closed_form is not None and is_within_size_limit(self.support)

    def _require_exponential(self) -> None:
        """Raise `ValueError` if the family has no natural parameters until another parameter is fixed."""

    def _compute_params(self, eta: Array) -> dict[str, Array]:
        """Return the value of `Distribution.params` at `eta`."""
        return {name: eta[..., j] for j, name in enumerate(self.names)}

    def _compute_cumulant(self, name: str, eta: Numbers, extra_breakpoints: Array | None = None) -> Array:
        """Compute the one field `name` of `PartitionResult`."""
        return self._compute_cumulants((name,), eta, extra_breakpoints)[0]

    def _compute_cumulants(
        self, names: tuple[str, ...], eta: Any, extra_breakpoints: Array | None = None
    ) -> list[Array]:
        """Compute the fields `names` of `PartitionResult`.

        `extra_breakpoints` are further points at which the integrand has a narrow feature.
        """
        return dispatch_cumulants(self, names, eta, extra_breakpoints)

    def _as_eta(self, value: Any, name: str = "eta") -> Numbers:
        """Convert the argument `name`, given by position or by name, to floats of shape `(*batch, size)`."""
        return self._as_vectors(read_floats(order_by_statistic(value, self.names, name), name), name)

    def _as_vectors(self, array: Numbers, name: str) -> Numbers:
        """Return `array` with one entry for each statistic on its last axis, or raise `ValueError`."""
        self._require_exponential()
        if array.ndim == 0 and self.size == 1:
            return array[None]
        if array.shape[-1:] != (self.size,):
            raise ValueError(
                f"The last axis of {name} must have one entry for each of the {self.size} statistics, "
                f"but its shape is {array.shape}."
            )
        return array

    def _as_points(self, value: Any) -> Numbers:
        """Encode the argument x as floats of shape `(*batch, *event)`."""
        support = self.support
        x, event_shape = read_floats(support.encode(value), "x"), support.event_shape
        if x.shape[x.ndim - len(event_shape) :] != event_shape:
            raise ValueError(
                f"The points of this support have shape {event_shape}, but x has shape {x.shape}."
            )
        return x


def require_names(family: Family, given: Iterable[str], expected: Sequence[str], hint: str = "") -> None:
    """Raise `TypeError` unless a call of `from_params` gives each expected parameter exactly once."""
    if sorted(given) != sorted(expected):
        actual = ", ".join(given) or "none"
        raise TypeError(f"{family!r} takes the parameters {', '.join(expected)}{hint}, but got {actual}.")


@cached_jit
def _evaluate_statistics(family: Family, x: Array) -> Array:
    evaluate_point = lambda family, x: family._integrand.statistics(family.support.canonicalize(x))
    return vectorize(evaluate_point, family, Batched(x, len(family.support.event_shape)))


def _validate_size(size: int, support: Support) -> int:
    if size == 0:
        raise ValueError("statistics returns nothing. A family needs at least one statistic.")
    count = support.count
    if count * size > _MAX_MATRIX_SIZE:
        raise ValueError(
            f"{size} statistics on {count:,} points make a matrix of {count * size:,} entries, "
            f"but the limit is {_MAX_MATRIX_SIZE:,}. Use fewer points or statistics."
        )
    return size


def _validate_names(names: Sequence[str] | None, size: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"phi[{j}]" for j in range(size))
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(names) != size:
        raise ValueError(f"There are {size} statistics, but {len(names)} names: {names}.")
    # `params` is keyed by name, so a repeated name gets the number of its occurrence.
    counters: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))
    return tuple(name if (number := next(counters[name])) == 1 else f"{name} ({number})" for name in names)


def merge_breakpoints(*sources: object) -> Numbers | None:
    """Return the union of the breakpoints of supports, statistics and integrands, or None if it is empty."""
    declared = [getattr(source, "breakpoints", None) for source in sources]
    converted = [as_breakpoints(points) for points in declared if points is not None]
    vectors = [points for points in converted if points is not None]
    if not vectors:
        return None
    return jnp.concatenate(vectors) if is_traced(vectors) else np.unique(np.concatenate(vectors))
