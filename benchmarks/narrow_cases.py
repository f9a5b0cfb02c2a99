"""Seeded random integrals with narrow features, and their values from closed forms or SciPy's Gauss rule."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp
from scipy import signal, special, stats

import expfam_jax as ef

EPSILON = np.finfo(float).eps
# A feature this wide relative to |x| spans about a million floats, and none is narrower.
MIN_RELATIVE_WIDTH = 2.5e-10
NODES, WEIGHTS = special.roots_legendre(20)


class Expected(NamedTuple):
    """Log Z and the mean of phi, each with the largest absolute error that counts as right."""

    log_z: float
    mean: np.ndarray
    log_z_tolerance: float
    mean_tolerance: np.ndarray


class Case(NamedTuple):
    """`params` is what phi, log h and the support are built from. No family is given `breakpoints`."""

    params: np.ndarray
    eta: np.ndarray
    expected: Expected
    description: str
    breakpoints: tuple = ()


class Kind(NamedTuple):
    """`draw(rng)` returns a `Case`, and `build_family(params)` its family. The cases share one program."""

    draw: Callable
    build_family: Callable
    case_count: int


def build_expected(log_z, mean, std, eta, x_rounding=0.0, mean_rounding=0.0, dimension=1):
    """Attach the tolerances. The two roundings are the effects of rounding x on log Z and on `mean`."""
    rounding = 100 * EPSILON * np.abs(eta * mean).sum()
    if dimension == 1:
        log_z_tolerance, moment_tolerance = 1e-8 * max(1, abs(log_z)), 1e-6
    else:
        log_z_tolerance, moment_tolerance = 1e-6 + 1e-13 * abs(log_z), 1e-4
    mean_tolerance = (moment_tolerance + rounding) * std + 100 * mean_rounding
    return Expected(log_z, mean, log_z_tolerance + rounding + 100 * x_rounding, mean_tolerance)


def draw_log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(math.log(low), math.log(high), size))


def draw_height(rng, log_probability):
    """The height in the log density of a feature on a set of that background probability.

    One feature in ten is a dip, three are perturbations, and six hold from 0.1% to 99.9% of the mass.
    """
    regime = rng.random()
    if regime < 0.1:
        return -draw_log_uniform(rng, 0.1, 10)
    if regime < 0.4:
        return draw_log_uniform(rng, 0.01, 5)
    return np.logaddexp(0, rng.uniform(-7, 7) - log_probability)


# Features on a line. Each is a function of the offset x - center, which is exact near the center.
SHAPES = {
    "bin": lambda numpy, offset, width: 1.0 * (numpy.abs(offset) < width),
    "bump": lambda numpy, offset, width: numpy.exp(-((offset / width) ** 2) / 2),
    "Lorentzian": lambda numpy, offset, width: 1 / (1 + (offset / width) ** 2),
}
BACKGROUNDS = "flat", "normal", "exponential", "trend", "log_base"


def build_line_family(shape, background, params, breakpoints=()):
    """`params` holds the feature's center, width and height, a slope, and the ends of an `Interval`."""

    def compute_feature(x):
        center, width = jnp.asarray(params)[:2]  # NumPy's indexing would make literals, which recompile
        if shape == "bin":
            return (x > center - width) & (x < center + width)
        return SHAPES[shape](jnp, x - center, width)

    scale_feature = lambda x: jnp.asarray(params)[2] * compute_feature(x)
    if background == "normal":
        return ef.Family(lambda x: [x, x**2, compute_feature(x)], ef.Real(breakpoints=breakpoints))
    if background == "log_base":
        return ef.Family(lambda x: [x, x**2], ef.Real(breakpoints=breakpoints), scale_feature)
    if background == "exponential":
        return ef.Family(lambda x: [x, compute_feature(x)], ef.Positive(breakpoints=breakpoints))
    support = ef.Interval(params[4], params[5], breakpoints)
    if background == "flat":
        return ef.Family(lambda x: [x, compute_feature(x)], support)
    return ef.Family(lambda x: jnp.asarray(params)[3] * x + scale_feature(x), support)


def draw_line_case(shape, background, rng):
    """`scale` is the background's length, standard deviation or decay length."""
    scale, relative_width = draw_log_uniform(rng, 1e-3, 1e3), draw_log_uniform(rng, 1e-9, 1e-1)
    max_position = relative_width / MIN_RELATIVE_WIDTH  # of |center| / scale, and at least 4
    shift = rng.choice([-1, 1]) * min(draw_log_uniform(rng, 0.1, 100), max_position - 4) * scale
    if background == "flat":
        low, high, center = shift, shift + scale, shift + rng.uniform(0.001, 0.999) * scale
        linear, quadratic, log_density = rng.choice([0, rng.uniform(-1, 1)]) / scale, 0.0, 0.0
    elif background in ("normal", "log_base"):
        position = rng.uniform(-4, 4)
        low, high, center = shift - 14 * scale, shift + 14 * scale, shift + position * scale
        linear, quadratic, log_density = shift / scale**2, -0.5 / scale**2, stats.norm.logpdf(position)
    else:
        position = min(draw_log_uniform(rng, 0.05, 30), max_position)
        low, high, center = 0.0, rng.uniform(100, 1000) * scale, position * scale
        linear, quadratic, log_density = -1 / scale, 0.0, -position
    width = relative_width * scale / 2
    height = draw_height(rng, log_density + math.log(relative_width))
    params = np.array([center, width, height, linear, low, high])

    # A bin is bounded by the rounded center - width and center + width, as it is in phi.
    breakpoints = (center - width, center + width) if shape == "bin" else (center,)
    offset, weights = build_offset_rule(low - center, high - center, width, np.array(breakpoints) - center)
    x, feature = center + offset, SHAPES[shape](np, offset, width)
    if shape == "bin":
        feature = 1.0 * ((offset > breakpoints[0] - center) & (offset < breakpoints[1] - center))
    eta, phi = {
        "normal": ([linear, quadratic, height], [x, x**2, feature]),
        "log_base": ([linear, quadratic], [x, x**2]),
        "trend": ([1.0], [linear * x + height * feature]),
    }.get(background, ([linear, height], [x, feature]))
    eta, phi = np.array(eta), np.array(phi)
    log_integrand = (linear + 2 * quadratic * center + quadratic * offset) * offset + height * feature
    log_z = special.logsumexp(log_integrand, b=weights)
    density = np.exp(log_integrand - log_z)
    mean = phi @ (density * weights)
    deviation = phi - mean[:, None]
    # Moving each x by a relative EPSILON changes the integral of g by at most EPSILON * integral |x dg|.
    compute_rounding = lambda values: EPSILON * np.abs(np.diff(values)) @ np.abs(x[1:])
    expected = build_expected(
        log_z + (linear + quadratic * center) * center,
        mean,
        np.sqrt(deviation**2 @ (density * weights)),
        eta,
        compute_rounding(density),
        compute_rounding(density * deviation),
    )
    description = f"{relative_width=:.1e}, {scale=:.3g}, {center=:.6g}, {height=:.3g}"
    return Case(params, eta, expected, description, breakpoints)


def build_offset_rule(low, high, width, breakpoints):
    """Sorted nodes and weights of a composite Gauss rule on [low, high], graded from width / 64 about 0."""
    graded = width * 2 ** np.arange(-6, 45, 0.25)
    endpoints = np.concatenate([-graded, graded, breakpoints, np.linspace(low, high, 200)])
    endpoints = np.unique(np.clip(endpoints, low, high))
    half_widths = np.diff(endpoints)[:, None] / 2
    return (endpoints[:-1, None] + half_widths * (1 + NODES)).ravel(), (half_widths * WEIGHTS).ravel()


def build_spike_family(params, log_base=None):
    return ef.Family(lambda x: [x, x == jnp.asarray(params)[0]], ef.Integers(0), log_base)


def build_poisson_spike_family(params):
    return build_spike_family(params, lambda x: -gammaln(x + 1))


def build_periodic_family(params):
    return ef.Family(lambda x: [x, x % jnp.asarray(params)[1] == jnp.asarray(params)[0]], ef.Integers(0))


def compute_geometric_cumulants(slope):
    """Log Z, the mean and the variance of exp(slope * x) on x = 0, 1, 2, ..."""
    mean = 1 / math.expm1(-slope)
    return -math.log(-math.expm1(slope)), mean, mean * (1 + mean)


def draw_indicator_case(rng, params, slope, background, subset):
    """The case phi = [x, x in subset], given log Z and the mean and variance of x on the two sets."""
    log_probability = subset[0] - background[0]
    eta = np.array([slope, draw_height(rng, log_probability)])
    excess = math.expm1(eta[1]) * math.exp(log_probability)
    fractions = np.array([1, excess]) / (1 + excess)
    means, variances = np.transpose([background[1:], subset[1:]])
    mean, probability = fractions @ means, math.exp(eta[1] + log_probability) / (1 + excess)
    variance = [fractions @ (variances + (means - mean) ** 2), probability * (1 - probability)]
    log_z = background[0] + math.log1p(excess)
    expected = build_expected(log_z, np.array([mean, probability]), np.sqrt(variance), eta)
    return Case(np.array(params, float), eta, expected, f"{params=}, eta={eta.tolist()}")


def draw_geometric_spike_case(rng):
    scale = draw_log_uniform(rng, 10, 1e9)
    slope, value = -1 / scale, int(draw_log_uniform(rng, 0.05, 30) * scale)
    background = compute_geometric_cumulants(slope)
    return draw_indicator_case(rng, [value], slope, background, (slope * value, value, 0))


def draw_poisson_spike_case(rng):
    slope = rng.uniform(math.log(30), math.log(1e7))
    rate = math.exp(slope)
    value = int(rate + rng.uniform(-4, 4) * rate**0.5)
    subset = slope * value - special.gammaln(value + 1), value, 0
    return draw_indicator_case(rng, [value], slope, (rate, rate, rate), subset)


def draw_periodic_case(rng):
    """The decay length is from 0.3 to 10 periods."""
    period = int(draw_log_uniform(rng, 2, 1e5))
    remainder = int(rng.choice([0, rng.integers(period)]))
    slope = -1 / (period * draw_log_uniform(rng, 0.3, 10))
    log_z, mean, variance = compute_geometric_cumulants(slope * period)
    subset = log_z + slope * remainder, remainder + period * mean, period**2 * variance
    return draw_indicator_case(rng, [remainder, period], slope, compute_geometric_cumulants(slope), subset)


LOG_SUMS = {
    "logsumexp": logsumexp,
    "logaddexp": lambda terms: functools.reduce(jnp.logaddexp, terms),
    "log of a sum": lambda terms: jnp.log(jnp.sum(jnp.exp(terms))),
}
# The ranges of a component's distance from the first and of its width, in units of the first's width.
LAYOUTS = {
    "distant": ((10, 1e4), (0.5, 2)),
    "narrow": ((0.3, 5), (1e-3, 0.1)),
    "distant and narrow": ((5, 100), (0.01, 0.3)),
}


def build_mixture_family(dimension, is_correlated, log_sum, params):
    """A row of `params` holds a component's log coefficient, its center and its flat whitening matrix."""

    def compute_log_base(x):
        log_coefficients, centers, whitening = jnp.split(jnp.asarray(params), [1, 1 + dimension], axis=1)
        if is_correlated:
            whitened = jnp.einsum("kij,kj->ki", whitening.reshape(-1, dimension, dimension), x - centers)
        else:
            whitened = whitening[:, :1] * (x - centers)
        return LOG_SUMS[log_sum](log_coefficients[:, 0] - jnp.sum(whitened**2, axis=1) / 2)

    return ef.Family(lambda x: x, ef.Real(dimension), compute_log_base)


def draw_mixture_case(dimension, is_correlated, component_count, rng, layouts=LAYOUTS):
    """Each component holds at least about 1e-3 of the mass under eta."""
    layout, scale = str(rng.choice(list(layouts))), draw_log_uniform(rng, 0.1, 10)
    distances, widths = (draw_log_uniform(rng, *bounds, component_count) for bounds in layouts[layout])
    distances[0], widths[0] = 0, 1
    directions = rng.normal(size=(component_count, dimension))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    centers = scale * (rng.normal(size=dimension) + distances[:, None] * directions)
    whitening = np.eye(dimension) / (scale * widths[:, None, None])
    if is_correlated:  # the principal axes differ by factors of up to 9
        rotations = stats.special_ortho_group.rvs(dimension, component_count, random_state=rng)
        whitening = draw_log_uniform(rng, 1 / 3, 3, (component_count, dimension, 1)) * whitening @ rotations
    eta = rng.choice([0, 1, 1, 1]) * rng.normal(size=dimension) / (scale * max(1, distances.max() / 10))
    factors = np.linalg.inv(whitening)
    covariances = factors @ factors.mT
    log_integrals = (centers + covariances @ eta / 2) @ eta + np.linalg.slogdet(math.tau**0.5 * factors)[1]
    log_masses = np.log(draw_log_uniform(rng, 3e-3, 1, component_count))
    params = np.column_stack([log_masses - log_integrals, centers, whitening.reshape(component_count, -1)])
    fractions, means = special.softmax(log_masses), centers + covariances @ eta
    mean = fractions @ means
    std = np.sqrt(fractions @ (np.diagonal(covariances, axis1=1, axis2=2) + (means - mean) ** 2))
    expected = build_expected(special.logsumexp(log_masses), mean, std, eta, dimension=dimension)
    description = f"{layout}, max distance {distances.max():.3g}, min width {widths.min():.2g}"
    return Case(params, eta, expected, description)


def list_powers(dimension, degree):
    """The exponents of each monomial but the constant, as rows."""
    rows = itertools.product(range(degree + 1), repeat=dimension)
    return np.array([row for row in rows if 0 < sum(row) <= degree])


class Embedding(NamedTuple):
    """A polynomial in y = `transform(x)` on `support`, with its mass within `radius` of y = 0.

    `compute_log_weights(y)` is the log density in y of h times the measure of `support`.
    """

    support: ef.Support
    radius: float
    transform: Callable = lambda x: x
    compute_log_weights: Callable = lambda y: 0
    log_base: Callable | None = None


EMBEDDINGS = {
    "with a hyperbolic h": Embedding(
        ef.Real(2),
        3.0,
        compute_log_weights=lambda y: -np.sqrt(1 + np.sum(y**2, axis=1)),
        log_base=lambda x: -jnp.sqrt(1 + x @ x),
    ),
    "on a square": Embedding(ef.Product(ef.Interval(-1, 1), ef.Interval(-1, 1)), 0.95),
    "in log x": Embedding(ef.Product(ef.Positive(), ef.Positive()), 3.0, jnp.log, lambda y: y.sum(axis=1)),
    "on a sphere": Embedding(
        ef.Sphere(3), 0.95, lambda x: x[:2], lambda y: np.log(2 / np.sqrt(1 - np.sum(y**2, axis=1)))
    ),
}


def build_polynomial_family(dimension, degree, embedding, params=None):
    embedding = embedding or Embedding(ef.Real(dimension), math.inf)

    def compute_monomials(x):
        y = embedding.transform(x)
        table = jnp.stack([y**power for power in range(degree + 1)], axis=1)
        return math.prod(
            row[powers] for row, powers in zip(table, list_powers(dimension, degree).T, strict=True)
        )

    return ef.Family(compute_monomials, embedding.support, embedding.log_base)


class Wells(NamedTuple):
    """The log density slope · x - sum_j prod_k |matrices[j, k] (x - origins[j, k])|^2.

    The sum is zero at each row of `centers`.
    """

    matrices: np.ndarray
    origins: np.ndarray
    centers: np.ndarray
    slope: np.ndarray

    def compute_factors(self, x):
        offsets = x[..., None, None, :] - self.origins
        return np.sum(np.einsum("jkab,...jkb->...jka", self.matrices, offsets) ** 2, axis=-1)

    def compute_curvatures(self):
        """Minus the Hessian at each center."""
        is_same = np.eye(self.origins.shape[1], dtype=bool)
        others = np.where(is_same, 1, self.compute_factors(self.centers)[:, :, None]).prod(axis=-1)
        return 2 * np.einsum("cjk,jkab->cab", others, self.matrices.mT @ self.matrices)

    def build_rule(self, node_count):
        """The points and log masses of a Gauss-Hermite rule around each center."""
        dimension, (nodes, weights) = len(self.slope), special.roots_hermitenorm(node_count)
        z = np.array(list(itertools.product(nodes, repeat=dimension)))
        log_weights = np.sum(list(itertools.product(np.log(weights) + nodes**2 / 2, repeat=dimension)), 1)
        factors = np.linalg.inv(np.linalg.cholesky(self.compute_curvatures()))
        x = self.centers[:, None] + z @ factors
        log_density = x @ self.slope - self.compute_factors(x).prod(axis=-1).sum(axis=-1)
        log_masses = log_density + log_weights + np.linalg.slogdet(factors)[1][:, None]
        return x.reshape(-1, dimension), log_masses.ravel()

    def expand_coefficients(self):
        """The coefficient of each monomial, indexed by its exponents."""
        dimension, multiply = len(self.slope), functools.partial(signal.convolve, method="direct")
        linear_indices = tuple(np.eye(dimension, dtype=int))

        def expand_square(row, origin):
            linear = np.zeros((2,) * dimension)
            linear.flat[0], linear[linear_indices] = -row @ origin, row
            return multiply(linear, linear)

        coefficients = 0
        for term in zip(self.matrices, self.origins, strict=True):
            factors = [sum(expand_square(row, x) for row in matrix) for matrix, x in zip(*term, strict=True)]
            coefficients -= functools.reduce(multiply, factors)
        coefficients[linear_indices] += self.slope
        return coefficients


def draw_wells(layout, dimension, factor_count, rng):
    """Return a product of squared distances, multiple wells on sheared axes, or crossing valleys."""
    if layout == "distances":
        centers = rng.normal(size=(factor_count, dimension)) * draw_log_uniform(
            rng, 0.01, 1, (factor_count, 1)
        )
        scales = draw_log_uniform(rng, 1, draw_log_uniform(rng, 1, 100), (factor_count, dimension, 1))
        rotations = stats.special_ortho_group.rvs(dimension, factor_count, random_state=rng)
        return Wells((scales * rotations)[None], centers[None], centers, np.zeros(dimension))
    normals = rng.normal(size=(dimension, factor_count, dimension))
    if layout == "separable":
        normals[:] = normals[:, :1]
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    offsets = rng.normal(size=normals.shape[:2]) * draw_log_uniform(rng, 0.01, 1, normals.shape[:2])
    choices = range(dimension), np.array(list(itertools.product(range(factor_count), repeat=dimension)))
    centers = np.linalg.solve(normals[choices], offsets[choices][..., None])[..., 0]
    scales = draw_log_uniform(rng, 1, 100, (dimension, 1, 1, 1)) ** (1 / factor_count)
    return Wells(scales * normals[:, :, None], offsets[..., None] * normals, centers, np.zeros(dimension))


def draw_polynomial_case(dimension, degree, embedding, rng):
    """The modes are from 30 to 30,000 widths apart. Draw until the reference value converges."""
    layout, powers = str(rng.choice(["distances", "separable", "valleys"])), list_powers(dimension, degree)
    while True:
        wells = draw_wells(layout, dimension, degree // 2, rng)
        gaps = wells.centers - wells.centers[:, None]
        distances = np.sqrt(np.einsum("cda,cab,cdb->cd", gaps, wells.compute_curvatures(), gaps))
        max_distance, scale = draw_log_uniform(rng, 1e2, 3e4), draw_log_uniform(rng, 0.01, 100)
        sharpness, shift = max_distance / distances.max(), rng.choice(wells.centers) * rng.choice([0, 1, 1])
        if sharpness * np.sort(distances)[:, 1].min() < 30:
            continue
        wells = wells._replace(
            matrices=wells.matrices * sharpness ** (2 / degree) / scale,
            origins=(wells.origins - shift) * scale,
            centers=(wells.centers - shift) * scale,
        )
        # The slope offsets the volumes of the modes, so that narrow ones hold mass too.
        heights = rng.uniform(-3, 3, len(gaps)) + np.linalg.slogdet(wells.compute_curvatures())[1] / 2
        slope = np.linalg.lstsq(wells.centers - wells.centers.mean(axis=0), heights - heights.mean())[0]
        wells = wells._replace(slope=slope)
        (x, log_masses), coefficients = wells.build_rule(16), wells.expand_coefficients()
        eta, log_z = coefficients[tuple(powers.T)], special.logsumexp(log_masses)
        phi, probabilities = np.prod(x[:, None] ** powers, axis=-1), special.softmax(log_masses)
        rounding = EPSILON * probabilities @ np.abs(phi) @ np.abs(eta)
        if rounding < 3e-6 and abs(log_z - special.logsumexp(wells.build_rule(12)[1])) < 1e-8:
            break
    if embedding:
        factor = embedding.radius / np.linalg.norm(x, axis=1).max()
        log_masses += dimension * math.log(factor) + embedding.compute_log_weights(factor * x)
        log_z, probabilities = special.logsumexp(log_masses), special.softmax(log_masses)
        phi, eta = phi * factor ** powers.sum(axis=1), eta / factor ** powers.sum(axis=1)
        rounding = EPSILON * probabilities @ np.abs(phi) @ np.abs(eta)
    mean = probabilities @ phi
    std = np.sqrt(probabilities @ (phi - mean) ** 2)
    expected = build_expected(log_z - coefficients.flat[0], mean, std, eta, rounding, dimension=dimension)
    return Case(np.zeros(0), eta, expected, f"{layout}, max distance {max_distance:.3g}")


def build_polynomial_kind(dimension, degree, case_count, embedding=None):
    functions = draw_polynomial_case, build_polynomial_family
    return Kind(*(functools.partial(f, dimension, degree, embedding) for f in functions), case_count)


def build_line_kind(shape, background):
    functions = draw_line_case, build_line_family
    return Kind(*(functools.partial(function, shape, background) for function in functions), 120)


def build_mixture_kind(dimension, is_correlated, component_count, log_sum):
    return Kind(
        functools.partial(draw_mixture_case, dimension, is_correlated, component_count),
        functools.partial(build_mixture_family, dimension, is_correlated, log_sum),
        50 if dimension == 2 else 20,
    )


KINDS = {
    **{f"{shape}, {name}": build_line_kind(shape, name) for name in BACKGROUNDS for shape in SHAPES},
    "spike, geometric": Kind(draw_geometric_spike_case, build_spike_family, 100),
    "spike, Poisson": Kind(draw_poisson_spike_case, build_poisson_spike_family, 100),
    "periodic, geometric": Kind(draw_periodic_case, build_periodic_family, 100),
    "2-D, 2 isotropic, logaddexp": build_mixture_kind(2, False, 2, "logaddexp"),
    "2-D, 3 isotropic, log of a sum": build_mixture_kind(2, False, 3, "log of a sum"),
    "2-D, 4 correlated, logsumexp": build_mixture_kind(2, True, 4, "logsumexp"),
    "3-D, 2 correlated, log of a sum": build_mixture_kind(3, True, 2, "log of a sum"),
    "3-D, 3 correlated, logaddexp": build_mixture_kind(3, True, 3, "logaddexp"),
    "3-D, 4 isotropic, logsumexp": build_mixture_kind(3, False, 4, "logsumexp"),
    "2-D, quartic polynomial": build_polynomial_kind(2, 4, 50),
    "2-D, sextic polynomial": build_polynomial_kind(2, 6, 25),
    **{f"2-D, quartic {name}": build_polynomial_kind(2, 4, 5, value) for name, value in EMBEDDINGS.items()},
}


def draw_case(name, index, seed=0):
    """Case `index` of the kind `name`. It does not depend on which other cases are drawn."""
    return KINDS[name].draw(np.random.default_rng([seed, zlib.crc32(name.encode()), index]))


def evaluate_family(family, eta):
    """Return log Z, the mean of phi and the status. A slow integral gives the first two, or NaN."""
    if family.support.event_shape == (3,) or family.size > 3:  # each call below would integrate again
        return jax.value_and_grad(family.log_partition)(eta)
    return family.log_partition(eta), family.moments(eta), family.check(eta).status


@functools.partial(jax.jit, static_argnums=0)
def evaluate_traced(name, params, eta):
    """Return log Z and its gradient, for a family that is built from traced `params`."""
    return jax.value_and_grad(KINDS[name].build_family(params).log_partition)(eta)


def evaluate_case(name, case, is_traced=False):
    if is_traced:
        return evaluate_traced(name, case.params, case.eta)
    return evaluate_family(KINDS[name].build_family(case.params), case.eta)


def compute_error_ratios(expected, log_z, mean):
    """The absolute errors of log Z and of each mean, over their tolerances."""
    errors = np.append(np.asarray(log_z) - expected.log_z, np.asarray(mean) - expected.mean)
    return np.abs(errors) / np.append(expected.log_z_tolerance, expected.mean_tolerance)


def grade_result(expected, log_z, mean, status=ef.Status.OK):
    """'right', 'flagged' or 'wrong'. A value outside its tolerance, inf included, is wrong at any status."""
    ratios = compute_error_ratios(expected, log_z, mean)
    if (ratios > 1).any():
        return "wrong"
    return "flagged" if np.isnan(ratios).any() or status != ef.Status.OK else "right"
