import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from expfam_jax import named

from families import von_mises_fisher


def compute_poisson_levels(draws):
    """Return the randomized probability integral transform, which is uniform for Poisson(20) draws."""
    jitter = np.random.default_rng(0).random(draws.shape)
    return stats.poisson.cdf(draws, 20) - jitter * stats.poisson.pmf(draws, 20)


@pytest.mark.parametrize(
    ("implementation", "key_count", "draw_count"),
    [("rbg", 1000, 2), ("unsafe_rbg", 1000, 2), ("rbg", 6, 4096)],
)
def test_rejection_loops_terminate_for_a_batch_of_rbg_keys(implementation, key_count, draw_count):
    distribution = named.Poisson().from_params(rate=20.0)
    keys = jax.random.split(jax.random.key(0, impl=implementation), key_count)
    levels = compute_poisson_levels(
        np.asarray(jax.jit(jax.vmap(lambda key: distribution.sample(key, draw_count)))(keys))
    )
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 1e-3
    assert stats.pearsonr(levels[1:].ravel(), levels[:-1].ravel()).pvalue > 1e-3


def test_one_rbg_key_is_valid_under_vmap_over_parameters():
    sample = lambda shape: (
        named.Gamma().from_params(shape=shape, rate=1.0).sample(jax.random.key(0, impl="rbg"), 300)
    )
    shapes = np.linspace(1, 3, 50)
    for shape, draws in zip(shapes, jax.jit(jax.vmap(sample))(shapes), strict=True):
        assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 1e-5


def test_rejection_in_several_dimensions_draws_from_threefry_inside_its_loop():
    distribution = von_mises_fisher([0.0, 0.0, 5.0])
    program = str(jax.make_jaxpr(distribution.sample)(jax.random.key(0, impl="rbg")))
    splits = [line for line in program.splitlines() if "= random_split" in line]
    assert splits
    assert all("key<fry>" in line for line in splits)


def test_legacy_key_is_accepted_as_numpy_array():
    distribution, key = named.Poisson().from_params(rate=20.0), jax.random.PRNGKey(3)
    assert_array_equal(distribution.sample(np.asarray(key), 2), distribution.sample(jax.random.key(3), 2))
    with pytest.raises(TypeError, match="key must be one random key"):
        distribution.sample(3)
