"""Score matching, against estimates that are derived by hand for each support."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special, stats

import expfam_jax as ef
from expfam_jax.fitting.approximate.regularity import _describe_nonsmoothness

ROW_COUNT = 200
GAMMA_X = np.random.default_rng(0).gamma(3, 0.5, ROW_COUNT)
NORMAL_X = np.random.default_rng(1).normal(1, 2, ROW_COUNT)
WEIGHTS = np.random.default_rng(2).integers(0, 4, ROW_COUNT).astype(float)
GAMMA = ef.named.Gamma()
NORMAL = ef.named.Normal()


def fit(family, x, **options):
    return ef.fit(family, x, method="score_matching", **options)


def estimate_gamma(x, weights):
    """In log x the score is shape - rate x, which gives the estimates of the method of moments."""
    mean = jnp.average(x, weights=weights)
    rate = mean / jnp.average((x - mean) ** 2, weights=weights)
    return jnp.stack([rate * mean, rate])


def fit_gamma(x, weights):
    params = fit(GAMMA, x, weights=weights).params
    return jnp.stack([params["shape"], params["rate"]])


def build_quadratic(dim):
    rows, columns = np.triu_indices(dim)
    return ef.Family(lambda x: [x, x[rows] * x[columns]], ef.Real(dim))


def test_multivariate_normal_matches_sample_moments():
    x = np.random.default_rng(0).normal(size=(ROW_COUNT, 5)) @ np.tri(5) + 1
    precision = np.linalg.inv(np.cov(x.T, bias=True))
    expected = np.append(
        precision @ x.mean(0), (np.diag(np.diag(precision)) / 2 - precision)[np.triu_indices(5)]
    )
    result = fit(build_quadratic(5), x)
    np.testing.assert_allclose(result.eta, expected, rtol=1e-9)
    assert "by score matching" in str(result)


def test_weighted_gamma_matches_closed_form():
    np.testing.assert_allclose(fit_gamma(GAMMA_X, WEIGHTS), estimate_gamma(GAMMA_X, WEIGHTS), rtol=1e-11)


def test_beta_matches_closed_form():
    x = np.append(np.random.default_rng(0).beta(0.5, 2, ROW_COUNT - 1), 0.5)
    # In the log odds, the score is a (1 - x) - b x, and its derivative is -(a + b) x (1 - x).
    gradients = np.stack([1 - x, -x])
    expected = np.linalg.solve(gradients @ gradients.T, np.full(2, np.sum(x * (1 - x))))
    np.testing.assert_allclose(list(fit(ef.named.Beta(), x).params.values()), expected, rtol=1e-10)


@pytest.mark.slow
def test_dirichlet_matches_closed_form():
    x = np.random.default_rng(0).dirichlet([0.5, 1, 2, 3, 4], ROW_COUNT)
    x[0] = [0.5, 0.125, 0.125, 0.125, 0.125]
    # In the log ratios, the score is alpha - sum(alpha) x, and its divergence is -sum(alpha) (1 - x @ x).
    gradients = np.eye(5) - x[:, :, None]
    expected = np.linalg.solve(
        np.einsum("nij,nik->jk", gradients, gradients), np.full(5, np.sum(x * (1 - x)))
    )
    np.testing.assert_allclose(fit(ef.Family(jnp.log, ef.Simplex(5)), x).eta + 1, expected, rtol=1e-10)


def estimate_von_mises_fisher(x):
    """Mardia, Kent and Laha's estimate: the gradient of x is I - x x', and its Laplacian is -(dim - 1) x."""
    dim = x.shape[1]
    return np.linalg.solve(np.eye(dim) - x.T @ x / len(x), (dim - 1) * x.mean(0))


def test_sphere_matches_closed_form_and_reports_constant_statistic():
    x = stats.vonmises_fisher(np.ones(6) / 6**0.5, 5).rvs(ROW_COUNT, random_state=0)
    with pytest.warns(ef.FitWarning, match=r"REDUNDANT.*: phi\[6\]\."):
        result = fit(ef.Family(lambda x: [x, x @ x - 1], ef.Sphere(6)), x)
    np.testing.assert_allclose(result.eta[:6], estimate_von_mises_fisher(x), rtol=1e-10)


@pytest.mark.slow
def test_product_with_base_measure_matches_each_factor():
    angles = np.random.default_rng(0).vonmises(3, 2, ROW_COUNT)
    family = ef.Family(
        lambda x: [jnp.cos(x[0]), jnp.sin(x[0]), x[1], x[2], jnp.log(x[3])],
        ef.Product(ef.Circle(), ef.Interval(-np.inf, 2), ef.Real(), ef.Interval(0, 1)),
        log_base=lambda x: -(x[2] ** 2) / 8,
    )
    distances, fractions = np.append(GAMMA_X[1:], 0), GAMMA_X / (1 + GAMMA_X)
    expected = [
        *estimate_von_mises_fisher(np.column_stack([np.cos(angles), np.sin(angles)])),
        2 * distances.mean() / np.mean(distances**2),
        NORMAL_X.mean() / 4,
        2 * np.mean(fractions * (1 - fractions)) / np.mean((1 - fractions) ** 2) - 1,
    ]
    result = fit(family, np.column_stack([angles, 2 - distances, NORMAL_X, fractions]))
    np.testing.assert_allclose(result.eta, expected, rtol=1e-10)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e15])
def test_estimate_does_not_depend_on_units(scale):
    params = fit(NORMAL, scale * NORMAL_X).params
    np.testing.assert_allclose(
        [params["mu"], params["sigma"]], scale * np.array(stats.norm.fit(NORMAL_X)), 1e-11
    )


@pytest.mark.slow
def test_confidence_intervals_have_nominal_coverage():
    x = np.random.default_rng(0).gamma(3, 0.5, (1000, 1000))
    low, high = np.moveaxis(fit(GAMMA, x).confint(), -1, 0)
    true_eta = GAMMA.from_params(shape=3, rate=2).eta
    np.testing.assert_allclose(np.mean((low < true_eta) & (true_eta < high), axis=0), 0.95, atol=0.021)


def test_standard_errors_match_delta_method():
    influences = jax.jacobian(estimate_gamma, 1)(GAMMA_X, WEIGHTS)
    expected = np.sqrt(influences**2 @ WEIGHTS * WEIGHTS.sum() / (WEIGHTS.sum() - 1))
    np.testing.assert_allclose(fit(GAMMA, GAMMA_X, weights=WEIGHTS).stderr, expected, rtol=1e-9)


@pytest.mark.slow
def test_redundant_statistics_leave_other_standard_errors_unchanged():
    x = np.random.default_rng(0).vonmises(1, 2, ROW_COUNT)
    family = ef.Family(lambda x: [jnp.cos(x), jnp.sin(x), 2 * jnp.sin(x)], ef.Circle())
    result, expected = fit(family, x, throw=False), fit(ef.named.VonMises(), x)
    assert (result.status, result.rank) == (ef.Status.REDUNDANT, 2)
    np.testing.assert_allclose(result.stderr, [expected.stderr[0], np.nan, np.nan], rtol=1e-8)


@pytest.mark.slow
def test_redundant_fit_has_first_and_second_derivatives():
    x = np.random.default_rng(0).vonmises(1, 2, ROW_COUNT)
    family = ef.Family(lambda x: [jnp.cos(x), jnp.sin(x), 2 * jnp.sin(x)], ef.Circle())
    fit_cosine = lambda shift: fit(family, x + shift, throw=False).eta[0]
    # A shift of the data rotates the estimate.
    cosine, sine = estimate_von_mises_fisher(np.column_stack([np.cos(x), np.sin(x)]))
    actual = jax.jit(jax.value_and_grad(jax.grad(fit_cosine)))(0.0)
    np.testing.assert_allclose(actual, [-sine, -cosine], rtol=1e-8)


def test_derivatives_in_data_and_weights_match_closed_form():
    actual = jax.jit(jax.jacrev(fit_gamma, (0, 1)))(GAMMA_X, WEIGHTS)
    expected = jax.jacrev(estimate_gamma, (0, 1))(GAMMA_X, WEIGHTS)
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-13)


@pytest.mark.slow
def test_derivative_in_array_of_phi_matches_closed_form():
    x = np.random.default_rng(0).vonmises(1, 2, ROW_COUNT)

    def fit_concentration(center):
        return fit(ef.Family(Partial(lambda c, x: jnp.cos(x - c), center), ef.Circle()), x).eta[0]

    estimate_concentration = lambda c: jnp.mean(jnp.cos(x - c)) / jnp.mean(jnp.sin(x - c) ** 2)
    actual, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(function)))(jnp.array([0.5, 1.2]))
        for function in (fit_concentration, estimate_concentration)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.slow
def test_failed_element_does_not_affect_gradient_of_others():
    x = np.stack([GAMMA_X, GAMMA_X])
    x[1, 3] = np.nan
    gradient = jax.jit(jax.grad(lambda x: fit(GAMMA, x).eta[0, 1]))(x)
    expected = -jax.grad(lambda x: estimate_gamma(x, None)[1])(GAMMA_X)
    np.testing.assert_allclose(gradient, [expected, 0 * expected], rtol=1e-8)


def test_penalties_match_closed_forms():
    hessian = np.array([[1, 2 * NORMAL_X.mean()], [2 * NORMAL_X.mean(), 4 * np.mean(NORMAL_X**2)]])
    ridge, lasso = (fit(NORMAL, NORMAL_X, penalty=ef.ElasticNet(0.5, ratio)).eta for ratio in (0.0, 1.0))
    np.testing.assert_allclose(ridge, np.linalg.solve(hessian + 0.5 * np.eye(2), [0, -2]), rtol=1e-11)
    np.testing.assert_allclose(lasso, [0, -1.5 / hessian[1, 1]], rtol=1e-11)


@pytest.mark.parametrize(
    ("family", "x", "status", "message"),
    [
        (GAMMA, np.append(GAMMA_X[1:], -1), "INVALID_DATA", "Row 199 is outside"),
        (GAMMA, np.append(GAMMA_X[1:], np.nan), "INVALID_DATA", "Row 199 is NaN"),
        (GAMMA, np.append(GAMMA_X[1:], 0), "INVALID_DATA", "At row 199, log"),
        (NORMAL, np.full(ROW_COUNT, 3.0), "NO_SOLUTION", "too few distinct values"),
        (NORMAL, NORMAL_X + 1e8, "NO_SOLUTION", "rounding error"),
        (ef.Family(lambda x: [jnp.cos(x), x**2], ef.Circle()), NORMAL_X, "INACCURATE", r"kink in phi\[1\] "),
        (
            ef.Family(lambda x: jnp.linalg.norm(x - jnp.eye(3)[0]), ef.Sphere(3)),
            np.eye(3)[::-1],
            "INVALID_DATA",
            "At row 2, a first or second derivative",
        ),
        (
            ef.Family(lambda x: [x[:3] ** 2, x[3] ** 3, x[3]], ef.Real(4)),
            NORMAL_X.reshape(-1, 4),
            "DIVERGENT",
            "Z is infinite",
        ),
    ],
)
def test_failure_has_status_and_message(family, x, status, message):
    with pytest.raises(ef.FitError, match=f"{status}: .*{message}") as error:
        fit(family, x)
    assert np.isnan(error.value.result.eta).all()


@pytest.mark.slow
def test_unnormalizable_estimate_on_line_is_divergent():
    result = fit(ef.Family(lambda x: [x, x**2, x**3], ef.Real()), NORMAL_X, throw=False)
    assert result.status == ef.Status.DIVERGENT


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (ef.named.Poisson(), "continuous support"),
        (ef.Family(lambda x: x, ef.Product(ef.Real(), ef.Finite([0, 1]))), "continuous support"),
        (ef.named.Wishart(2), "not implemented"),
        (ef.named.Laplace(), "smooth phi"),
        (ef.Family(lambda x: jnp.abs(x - 2), ef.Real()), "at x = 2"),
        (ef.Family(lambda x: jnp.sqrt((x - 2) ** 2), ef.Real()), "at x = 2"),
        (ef.Family(lambda x: x**2, ef.Real(), log_base=lambda x: 1.0 * (x > 3)), "at x = 3"),
        (ef.Family(lambda x: [x**2, jax.nn.relu(x.sum())], ef.Real(6)), "piecewise operation"),
        (ef.Family(lambda x: jnp.sqrt(x**2), ef.Real(6)), "piecewise operation"),
        (ef.Family(lambda x: jnp.sum((x**2) ** 0.5), ef.Real(4)), "piecewise operation"),
        (ef.Family(lambda x: jnp.sqrt(2 * x**2.0), ef.Real(4)), "piecewise operation"),
        (ef.Family(lambda x: jnp.linalg.norm(x[:1] - x[1:2]), ef.Real(4)), "piecewise operation"),
        (ef.Family(lambda x: jnp.floor(jnp.exp(x[0])), ef.Real(4)), "piecewise operation"),
        (ef.Family(lambda x: jnp.arccos(jnp.cos(x[0] - x[1])), ef.Real(4)), "piecewise operation"),
        (ef.Family(lambda x: jnp.arccos(jnp.cos(x)), ef.Interval(-1, 2)), "smooth phi"),
        (ef.Family(lambda x: jnp.abs(x[0] + 0j), ef.Real(4)), "piecewise operation abs"),
        (ef.Family(lambda x: jnp.abs(x + 0j), ef.Real()), "piecewise operation abs"),
        (ef.Family(lambda x: jnp.sqrt(1 - jnp.cos(x - 1)), ef.Interval(0, 3)), "at x = 1"),
        (build_quadratic(90), "up to 4,096 statistics"),
    ],
)
def test_unsupported_family_raises(family, message):
    with pytest.raises(ValueError, match=message):
        fit(family, np.ones((3, *family.support.event_shape)))


def test_smooth_function_that_is_computed_by_cases_is_accepted():
    x = np.random.default_rng(0).normal(size=(ROW_COUNT, 4))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    result = fit(ef.Family(jax.nn.logsumexp, ef.Sphere(4)), x)
    gradients = special.softmax(x, axis=1)
    radial = np.sum(gradients * x, axis=1)
    # The Laplace-Beltrami operator is tr(H) - x' H x - (dim - 1) x · gradient.
    laplacians = 1 - np.sum(gradients**2 + gradients * x**2, axis=1) + radial**2 - 3 * radial
    expected = -laplacians.mean() / np.mean(np.sum(gradients**2, axis=1) - radial**2)
    np.testing.assert_allclose(result.eta, [expected], rtol=1e-10)


@pytest.mark.parametrize(
    "statistics",
    [
        lambda x: (1 + x**2) ** 0.5,
        lambda x: (x**2) ** 2.0,
        lambda x: jnp.arccos(jnp.cos(x) / 2),
        lambda x: jnp.exp(1j * x).real,
    ],
)
def test_smooth_composition_is_accepted(statistics):
    assert _describe_nonsmoothness(ef.Family(statistics, ef.Real(4))) == ""


def test_loss_over_several_tiles_matches_sample_variances():
    x = np.random.default_rng(0).normal(size=(301, 128))
    family = ef.Family(
        lambda x: x**2, ef.Real(128), log_partition=lambda eta: jnp.log(-np.pi / eta).sum() / 2
    )
    np.testing.assert_allclose(fit(family, x).eta, -0.5 / np.mean(x**2, axis=0), rtol=1e-10)


def test_moments_raise():
    with pytest.raises(ValueError, match="observations themselves"):
        ef.maxent(NORMAL, [0, 1], method="score_matching")
