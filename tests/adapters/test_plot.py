import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax import named, plot

rng = np.random.default_rng(0)
x = rng.normal(3, 2, 200)
plt.switch_backend("agg")


@pytest.fixture
def ax():
    figure, axes = plt.subplots()
    yield axes
    figure.canvas.draw()
    plt.close("all")


def test_fit_draws_density_over_normalized_histogram(ax):
    assert plot.fit(ef.fit(named.Normal(), x), x, ax=ax) is ax
    grid, density = ax.lines[0].get_data()
    assert_allclose(density, stats.norm(x.mean(), x.std()).pdf(grid))
    assert_allclose(sum(bar.get_width() * bar.get_height() for bar in ax.patches), 1)


@pytest.mark.parametrize("rate", [3, 3000])
def test_fit_draws_masses_over_weighted_counts(rate, ax):
    values, counts = np.unique(rng.poisson(rate, 500), return_counts=True)
    plot.fit(named.Poisson().from_params(rate=rate), values, weights=counts, ax=ax)
    centers, probabilities = ax.lines[0].get_data()
    assert_allclose(sum(bar.get_height() for bar in ax.patches) * (centers[1] - centers[0]), 1)
    assert_allclose(probabilities, stats.poisson(rate).pmf(np.round(centers)), rtol=0.05)


def test_fit_draws_polar_axes_for_circle_and_contours_for_plane(ax):
    assert plot.fit(named.VonMises().from_params(mu=3.0, kappa=1.0), x).name == "polar"
    distribution = named.MultivariateNormal(2).from_params(mean=[3, 3], cov=4 * np.eye(2))
    contours = plot.fit(distribution, x.reshape(-1, 2), ax=ax).collections[1]
    assert_allclose(contours.levels * 8 * np.pi, [0.05, 0.25, 0.5, 0.75], atol=0.04)


def test_qq_draws_mixture_quantiles(ax):
    mixture = ef.Mixture([0.3, 0.7], named.Normal().from_params(mu=[0, 4], sigma=1))
    expected, observed = plot.qq(mixture, x, ax=ax).lines[1].get_data()
    assert_allclose(
        0.3 * stats.norm.cdf(expected) + 0.7 * stats.norm.cdf(expected - 4), np.arange(0.5, 200) / 200
    )
    assert_allclose(observed, np.sort(x))
    discrete = ef.Mixture([0.5, 0.5], named.Poisson().from_params(rate=[1, 9]))
    cdf = (stats.poisson.cdf(np.arange(40), 1) + stats.poisson.cdf(np.arange(40), 9)) / 2
    assert_allclose(discrete.quantile([0.1, 0.3, 0.5, 0.9]), np.searchsorted(cdf, [0.1, 0.3, 0.5, 0.9]))


def test_convergence_draws_newton_decrement(ax):
    result = ef.maxent(ef.Family(lambda x: x, ef.Integers(1, 6)), [4.5], history=True)
    assert_allclose(plot.convergence(result, ax=ax).lines[0].get_ydata()[:2], result.history.decrement[:2])


def test_comparison_does_not_parse_names_as_mathtext(ax):
    models = {"$\\bad{$": named.Laplace(), "normal": named.Normal(), "fails": named.Gamma()}
    plot.comparison(comparison := ef.compare(models, x), ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["normal", "$\\bad{$", "fails"]
    assert [bar.get_width() for bar in ax.patches] == [0, comparison.delta[0], 0]


def test_residuals_and_means_sum_to_response(ax):
    plot.residuals(ef.glm(named.Normal(), x[:100], x[100:]), ax=ax)
    means, values = ax.collections[0].get_offsets().T
    assert_allclose(np.sort(means + values), np.sort(x[100:]))


@pytest.mark.slow
def test_couplings_and_pursuit_draw_result_values(ax):
    distribution = named.Ising(3, [(0, 2)]).from_params(fields=0.0, couplings=0.8)
    assert_allclose(plot.couplings(distribution).images[0].get_array(), [[0, 0, 0.8], [0, 0, 0], [0.8, 0, 0]])
    result = ef.pursue(named.Ising(3), distribution.sample(jax.random.key(0), 300))
    assert_allclose(plot.pursuit(result, ax=ax).lines[0].get_xdata(), [step.score for step in result.path])


def test_batch_failed_fit_or_invalid_data_raises():
    with pytest.raises(ValueError, match="batch of shape"):
        plot.fit(named.Normal().from_params(mu=[0, 1], sigma=1), x)
    with pytest.raises(ValueError, match="failed fit"):
        plot.qq(ef.fit(named.Gamma(), x, throw=False), x)
    with pytest.raises(ValueError, match="outside the support"):
        plot.fit(named.Gamma().from_params(shape=1, rate=1), x)
