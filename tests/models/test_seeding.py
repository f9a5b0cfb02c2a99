import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef
from expfam_jax.models import seeding
from expfam_jax.models.expectation import build_statistics_cache

CLUSTERS = np.arange(90) % 3
X = np.random.default_rng(0).normal([[0], [5]], 1, (2, 90)) + 1000 * CLUSTERS
WEIGHTS = np.tile(np.arange(90) < 84, (2, 1)).astype(float)


def build_cache():
    return build_statistics_cache(ef.named.Normal()._integrand, X, WEIGHTS, 3)


@pytest.mark.parametrize("rows_per_chunk", [1, 2**14])
def test_kmeans_starts_recover_separated_clusters(rows_per_chunk, monkeypatch):
    monkeypatch.setattr(seeding, "_ROWS_PER_CHUNK", rows_per_chunk)
    labels = seeding.draw_labels(build_cache(), np.random.default_rng(0), 7, 3)
    assert labels.shape == (2, 7, 90)
    for start_labels in labels[:, [0, 1, 3, 4, 6], :84].reshape(-1, 84):
        assert_array_equal(start_labels[:, None] == start_labels, CLUSTERS[:84, None] == CLUSTERS[:84])


@pytest.mark.parametrize("is_cached", [True, False])
def test_standardized_statistics_match_numpy(is_cached):
    cache, statistics = build_cache(), np.stack([X[1, :84], X[1, :84] ** 2])
    cache = cache if is_cached else cache._replace(statistics=None)
    expected = (statistics - statistics.mean(axis=1, keepdims=True)) / statistics.std(axis=1, keepdims=True)
    assert_allclose(cache.standardize_statistics(slice(1, 2))[0, :, :84], expected, atol=1e-12)
