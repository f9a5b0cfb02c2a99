"""A family after a change of variables."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Batched, Function, are_trees_equal, is_traced
from expfam_jax.data.arrays import Numbers
from expfam_jax.data.types import DataLike, PointFunction
from expfam_jax.derived.base import FamilyOrDistribution, as_family
from expfam_jax.derived.composite import Composite, CompositeDistribution
from expfam_jax.derived.image_tails import compute_image_tail, invert_image_tail
from expfam_jax.execution.program_cache import cached_jit
from expfam_jax.execution.vectorize import vectorize
from expfam_jax.family import Distribution, kl
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.locate import find_sampled_primitives, is_searched
from expfam_jax.supports import CoordinateKind, Interval, Simplex, Support
from expfam_jax.supports.coordinates import CoordinateSystem
from expfam_jax.tracing.capture import capture_function

PointMap = Callable[[Array], Array]

# The standard deviations of the test points' coordinates. Only the first group must survive a round trip.
_TEST_POINT_STDS = 0.7, 10.0, 1e4
_TEST_POINT_COUNT = 32
# The rounding error of a mapped point, in units of eps, before the inverse map magnifies it.
_ROUNDING_ULPS = 1e3


def transform(
    family: FamilyOrDistribution,
    forward: PointFunction,
    inverse: PointFunction,
    support: Support | None = None,
) -> FamilyOrDistribution:
    """Return the family or the distribution of y = forward(x), with the same eta and `params`.

    The density is p(y) = p_x(inverse(y)) |det d inverse / dy|, where JAX computes the Jacobian. A discrete
    support has no Jacobian term.

    Args:
        family: the family or the distribution of x.
        forward: a one-to-one function from a point x to a point y.
        inverse: the inverse function of `forward`.
        support: the support of y. If that of x is an interval, the default is the interval between the images
            of its endpoints.

    Returns:
        A family if `family` is one, and otherwise a distribution.

    Raises:
        TypeError: if `family` or `support` is of another class, or JAX cannot trace a function.
        ValueError: if `support` is missing and cannot be inferred, if the supports differ in kind or
            dimension, or if the functions are not mutual inverses between them at some test point.

    Examples:
        >>> from jax.scipy.special import expit, logit
        >>> logit_normal = ef.transform(ef.named.Normal(), expit, logit)
        >>> print(logit_normal.support, logit_normal.from_params(mu=0, sigma=1).quantile(0.5))
        Interval(0.0, 1.0) 0.5
    """
    base = as_family(family, "transform")
    forward_function, shape = capture_function(
        forward, "forward", base.support.event_shape, discrete=base.support.discrete
    )
    support = _infer_image(base.support, forward_function) if support is None else support
    if not isinstance(support, Support):
        raise TypeError(f"support must be a support such as ef.Positive(), but is {support!r}.")
    inverse_function, inverse_shape = capture_function(
        inverse, "inverse", support.event_shape, discrete=support.discrete
    )
    if (shape, inverse_shape) != (support.event_shape, base.support.event_shape):
        raise ValueError(
            f"forward must return a point of {support}, and inverse one of {base.support}, "
            f"but they return shapes {shape} and {inverse_shape}."
        )
    transformed: Any = Transformed((base,), forward_function, inverse_function, support)
    _require_one_to_one(base.support, support, transformed._apply_forward, transformed._apply_inverse)
    return transformed._build_distribution((family,)) if isinstance(family, Distribution) else transformed


class Transformed(Composite):
    """The family that `transform` returns."""

    forward_function: Function
    inverse_function: Function
    _support: Support

    def __post_init__(self) -> None:
        self._initialize(self.parts[0].names)

    @property
    def support(self) -> Support:
        return self._support

    def from_params(self, **params: DataLike) -> Distribution:
        return self._build_distribution((self.parts[0].from_params(**params),))

    def __repr__(self) -> str:
        return f"transform({self.parts[0]!r}, to {self.support!r})"

    def _apply_forward(self, x: Array) -> Array:
        """Map one point x to y."""
        return self.forward_function(x).reshape(self.support.event_shape)

    def _apply_inverse(self, y: Array) -> Array:
        """Map one point y to x."""
        return self.inverse_function(y).reshape(self.parts[0].support.event_shape)

    def _split_point(self, x: Array) -> list[Array]:
        return [self._apply_inverse(self.support.canonicalize(x))]

    def _log_jacobian(self, x: Array) -> Array:
        if self.support.discrete:
            return jnp.zeros((), x.dtype)
        # The measure of a simplex is the volume in all its entries but the last.
        dimension = self.support.dimension
        jacobian = jax.jacfwd(self.inverse_function)(self.support.canonicalize(x))
        jacobian = jacobian.reshape(-1, x.size)[:dimension]
        jacobian = jacobian[:, :-1] - jacobian[:, -1:] if isinstance(self.support, Simplex) else jacobian
        return jnp.log(jnp.abs(jacobian[0, 0])) if dimension == 1 else jnp.linalg.slogdet(jacobian)[1]

    def _log_base(self, x: Array) -> Array:
        return super()._log_base(x) + self.parts[0].support.log_measure(self._split_point(x)[0][None])[0]

    @property
    def _has_log_base(self) -> bool:
        return True

    @property
    def _is_smooth(self) -> bool:
        return False

    def _find_sampled_primitives(self) -> set[str]:
        names = super()._find_sampled_primitives()
        if self._batch_shape or not is_searched(self.support):
            return names
        return names.union(
            find_sampled_primitives(Integrand(self.inverse_function, None, self.support, None))
        )

    def _get_breakpoints(self) -> Any:
        points = self.parts[0]._integrand.breakpoints
        return None if points is None or self.support.event_shape else jax.vmap(self._apply_forward)(points)

    def _build_distribution(self, components: tuple[Distribution, ...]) -> Distribution:
        return _TransformedDistribution._from_state(self, components)


class _TransformedDistribution(CompositeDistribution):
    """The distribution of y. Its expectations are integrals over x, whose integrand the user defined."""

    def entropy(self) -> Array:
        log_jacobian = Function(Partial(_evaluate_log_jacobian, self.family))
        return self.parts[0].entropy() - self._integrate_function(1, log_jacobian)[..., 0]

    def _compute_tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        if not self._is_monotonic:
            return super()._compute_tail(x, upper, log)
        return compute_image_tail(self.family, self.parts[0], x, upper, log)

    def _invert_tail(self, q: Numbers, upper: bool) -> Array:
        if not self._is_monotonic:
            return super()._invert_tail(q, upper)
        return invert_image_tail(self.family, self.parts[0], q, upper)

    @property
    def _is_monotonic(self) -> bool:
        """True if the supports of both x and y are intervals, so that the map is monotonic."""
        return all(isinstance(family.support, Interval) for family in (self.family, *self.family.parts))

    def _integrate_function(self, order: int, function: Function) -> Array:
        composition = Function(Partial(_evaluate_composition, function, self.family))
        return self.parts[0]._to_integrable()._integrate_function(order, composition)

    def _compute_entry_cumulants(self, order: int) -> Array:
        shape = self.batch_shape + self.family.support.event_shape
        return self._integrate_function(order, Function(jnp.ravel)).reshape(shape)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return _map_forward(self.family, self._sample_components(key, shape)[0])

    def _compute_closed_form_kl(self, other: Distribution) -> Array | None:
        if isinstance(other, _TransformedDistribution) and are_trees_equal(
            self.family.forward_function, other.family.forward_function
        ):
            return kl(self.parts[0], other.parts[0])
        return None


def _evaluate_composition(function: Function, family: Transformed, x: Array) -> Array:
    return function(family.support.canonicalize(family._apply_forward(x)))


def _evaluate_log_jacobian(family: Transformed, y: Array) -> Array:
    return family._log_jacobian(y)[None]


@cached_jit
def _map_forward(family: Transformed, x: Array) -> Array:
    return vectorize(Transformed._apply_forward, family, Batched(x, len(family.parts[0].support.event_shape)))


def _infer_image(support: Support, forward: PointMap) -> Support:
    """Return the interval between the images of the endpoints of `support`, or raise `ValueError`."""
    if isinstance(support, Interval):
        with jax.ensure_compile_time_eval():
            ends = jnp.concatenate([forward(jnp.asarray(end, get_precision().dtype)) for end in support.ends])
        if not is_traced(ends) and len(ends) == 2 and np.ptp(np.asarray(jnp.arctan(ends))) > 0:
            return Interval(*sorted(ends.tolist()))
    raise ValueError(f"The image of {support} cannot be found from its ends. Give it as `support`.")


def _require_one_to_one(source: Support, image: Support, forward: PointMap, inverse: PointMap) -> None:
    """Raise `ValueError` if a map fails at a test point of either support. Traced maps are not checked."""
    has_jacobian = _has_volume(source) and _has_volume(image) and source.dimension == image.dimension
    if not has_jacobian and not (source.discrete and image.discrete):
        raise ValueError(
            "A change of variables needs two discrete supports, or two of one dimension that are each made "
            f"of intervals or are a circle or a simplex. But it is from {source} to {image}."
        )
    if image._is_weighted:
        raise ValueError(f"support is {image} with weights, but an image takes its weights from {source}.")
    _check_map("forward", source, image, forward, inverse)
    _check_map("inverse", image, source, inverse, forward)


def _has_volume(support: Support) -> bool:
    """Return whether `support` is a product of intervals, a circle or a simplex."""
    is_box = support._has_coordinates and all(
        factor._coordinate_kind is CoordinateKind.REAL
        and not factor.discrete
        and not isinstance(factor, Simplex)
        for factor in support.factors
    )
    return is_box or support.is_periodic or isinstance(support, Simplex)


def _check_map(name: str, domain: Support, codomain: Support, function: PointMap, inverse: PointMap) -> None:
    """Raise `ValueError` if `function` maps a test point outside `codomain` or `inverse` cannot undo it."""
    with jax.ensure_compile_time_eval():
        points = CoordinateSystem(domain).sample_points(_TEST_POINT_STDS, _TEST_POINT_COUNT)[0]
        masks = _find_failures(points, domain, codomain, function, inverse)
    descriptions = f"outside {codomain}", "that the other function does not map back"
    for mask, description in zip(masks, descriptions, strict=True):
        if not is_traced(mask) and mask.any():
            raise ValueError(
                f"{name} takes {points[np.argmax(mask)]}, a point of {domain}, to one {description}."
            )


def _find_failures(
    points: Array, domain: Support, codomain: Support, function: PointMap, inverse: PointMap
) -> tuple[Array, Array]:
    """Return masks of the `points` that are mapped outside `codomain`, and of those not mapped back."""
    has_any = lambda mask: jnp.any(mask.reshape(len(points), -1), axis=1)
    images = jax.vmap(function)(points)
    restored = domain.canonicalize(jax.vmap(inverse)(codomain.canonicalize(images)))
    is_central = jnp.arange(len(points)) < _TEST_POINT_COUNT
    # At a distant point a function may overflow, which is not a failure.
    is_outside = ~codomain.contains(images) & ~has_any(~jnp.isfinite(images))
    is_outside |= is_central & has_any(jnp.isnan(images))
    sensitivities = jnp.abs(jax.vmap(lambda y: jax.jvp(inverse, (y,), (y,))[1])(images))
    eps = get_precision().eps
    tolerances = eps**0.5 * (1 + jnp.abs(points)) + _ROUNDING_ULPS * eps * sensitivities
    return is_outside, is_central & has_any(jnp.abs(restored - points) > tolerances)
