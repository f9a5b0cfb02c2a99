"""Variable elimination, against enumeration in NumPy, transfer matrices and Kaufman's solution."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logit, logsumexp, softmax

import expfam_jax as ef
from expfam_jax.integration.discrete.elimination import Elimination
from expfam_jax.integration.discrete.ordering import build_schedule, find_order
from expfam_jax.integration.discrete.sums import find_sums
from expfam_jax.integration.discrete.walsh import Walsh

from reference import load

KEY = jax.random.key(0)
CHAIN = ef.named.Ising(64, ef.features.lattice(64))


def enumerate_points(support):
    states = np.indices((len(support.values),) * support.site_count, np.int8)
    return np.array(support.values, np.int8)[states.reshape(support.site_count, -1).T]


def draw_edges(rng, site_count, edge_count):
    return rng.permutation(list(itertools.combinations(range(site_count), 2)))[:edge_count]


def compute_pairwise_statistics(support, edges, x):
    first, second = x[:, edges[:, 0]], x[:, edges[:, 1]]
    if isinstance(support, ef.Strings):
        indicators = x[:, :, None] == np.arange(1, support.symbols)
        return np.hstack([indicators.reshape(len(x), -1), first == second]).astype(float)
    return np.hstack([x, first * second]).astype(float)


def get_sums(family):
    return find_sums(family._structured_integrand, family.size)


def sum_neighbor_products(s):
    return s[1:] @ s[:-1]


def forbid_adjacent_ones(x):
    return jnp.sum(jnp.where(x[1:] * x[:-1] > 0, -jnp.inf, 0.0)) + 0.3 * x[0]


@pytest.mark.parametrize(
    ("support", "edge_count"),
    [(ef.Spins(9), 14), (ef.Binary(10), 7), (ef.Strings(3, 6), 9), (ef.Strings(2, 7), 21), (ef.Spins(3), 0)],
    ids=str,
)
def test_random_graph_in_random_order_matches_enumeration(support, edge_count):
    rng = np.random.default_rng(edge_count)
    edges = draw_edges(rng, support.site_count, edge_count)
    is_potts = isinstance(support, ef.Strings)
    family = (
        ef.named.Potts(support.site_count, support.symbols, edges)
        if is_potts
        else ef.Family(ef.features.pairwise(support, edges), support)
    )
    order = rng.permutation(support.site_count)
    sums = Elimination.from_order(family._integrand.structure, np.zeros((0, 2), int), order)
    statistics = compute_pairwise_statistics(support, edges, enumerate_points(support))
    compute_cumulants = jax.jit(sums.compute_cumulants)
    for scale in 1, 1000:
        eta = rng.normal(0, scale, family.size)
        probabilities, (value, mean, fisher) = softmax(statistics @ eta), compute_cumulants(eta)
        np.testing.assert_allclose(value, logsumexp(statistics @ eta), rtol=1e-13)
        np.testing.assert_allclose(mean, probabilities @ statistics, rtol=0, atol=1e-11)
        covariance = np.cov(statistics.T, aweights=probabilities, ddof=0)
        np.testing.assert_allclose(fisher, covariance, rtol=0, atol=1e-11)


def build_potts_case():
    edges = draw_edges(np.random.default_rng(0), 11, 15)
    family = ef.named.Potts(11, 3, edges)
    return family, lambda x: compute_pairwise_statistics(family.support, edges, x), lambda x: 0


def build_constrained_case():
    family = ef.Family(lambda x: [x.sum(), x[2:] @ x[:-2], x[3]], ef.Binary(17), forbid_adjacent_ones)
    return (
        family,
        lambda x: np.column_stack([x.sum(axis=1), np.sum(x[:, 2:] * x[:, :-2], axis=1), x[:, 3]]),
        lambda x: np.where(np.any(x[:, 1:] * x[:, :-1], axis=1), -np.inf, 0.3 * x[:, 0]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("build_case", [build_potts_case, build_constrained_case])
def test_distribution_matches_enumeration(build_case):
    family, compute_statistics, compute_log_base = build_case()
    assert isinstance(get_sums(family), Elimination)
    points = enumerate_points(family.support)
    eta, other_eta = np.random.default_rng(1).normal(0, 0.5, (2, family.size))
    points = points[np.isfinite(compute_log_base(points) + points[:, 0])]
    statistics, distribution = compute_statistics(points), family(eta)
    p, q = (softmax(statistics @ vector + compute_log_base(points)) for vector in (eta, other_eta))
    covariance = np.cov(statistics.T, aweights=p, ddof=0)
    np.testing.assert_allclose(distribution.prob(points[::97]), p[::97], rtol=1e-11)
    np.testing.assert_allclose(jax.grad(family.log_partition)(eta), p @ statistics, rtol=0, atol=1e-11)
    np.testing.assert_allclose(family.fisher(eta), covariance, rtol=0, atol=1e-11)
    np.testing.assert_allclose(distribution.entropy(), -p @ np.log(p), rtol=1e-11)
    np.testing.assert_allclose(ef.kl(distribution, family(other_eta)), p @ np.log(p / q), rtol=1e-11)
    np.testing.assert_allclose(distribution.mean(), p @ points, rtol=0, atol=1e-11)
    draws = np.asarray(distribution.sample(KEY, 20_000))
    assert np.isfinite(compute_log_base(draws)).all()
    errors = compute_statistics(draws).mean(axis=0) - p @ statistics
    assert np.all(np.abs(errors) < 4.5 * np.sqrt(np.diag(covariance) / len(draws)))


def test_torus_matches_kaufman_solution():
    torus = ef.named.Ising((8, 8), ef.features.lattice((8, 8), periodic=True))
    case = [case for case in load("published")["ising"]["expected"] if case["L"] == 8][1]
    eta = torus.from_params(fields=0, couplings=case["beta"]).eta
    np.testing.assert_allclose(torus.log_partition(eta), case["log_Z"], rtol=1e-12)


def test_long_chain_matches_closed_form():
    chain = ef.named.Ising(10_000, ef.features.lattice(10_000))
    couplings = np.random.default_rng(0).normal(0, [[1], [500]], (2, 9999))
    eta = chain.from_params(fields=0, couplings=couplings).eta
    expected = np.log(2) + np.logaddexp(couplings, -couplings).sum(axis=1)
    np.testing.assert_allclose(chain.log_partition(eta), expected, rtol=1e-13)
    np.testing.assert_allclose(chain.moments(eta)[:, 10_000:], np.tanh(couplings), rtol=0, atol=1e-11)


def test_program_size_is_independent_of_site_count():
    def count_lines(site_count):
        chain = ef.named.Ising(site_count, ef.features.lattice(site_count))
        return str(jax.jit(get_sums(chain).log_partition).lower(np.zeros(chain.size)).as_text()).count("\n")

    assert count_lines(30) == count_lines(3000)


def draw_tree(site_count):
    parents = np.random.default_rng(0).integers(np.arange(1, site_count))
    return np.column_stack([parents, np.arange(1, site_count)])


@pytest.mark.parametrize(
    ("edges", "max_width"),
    [
        (draw_tree(1000), 1),
        (ef.features.lattice(100, periodic=True), 2),
        (ef.features.lattice((2, 100)), 2),
        (ef.features.lattice((8, 100)), 8),
        (ef.features.lattice((100, 8)), 8),
    ],
)
def test_order_attains_treewidth_for_any_numbering(edges, max_width):
    site_count = edges.max() + 1
    for numbering in np.arange(site_count), np.random.default_rng(0).permutation(site_count):
        order, width = find_order(numbering[edges], site_count, 20)
        schedule = build_schedule(numbering[edges], order, 2)
        assert schedule.separators.shape[1] <= width <= max_width
        assert schedule.stack_indices.max() <= np.log2(site_count)


def test_wide_graph_error_names_width_and_limit():
    lattice = ef.named.Ising((32, 32), ef.features.lattice((32, 32)))
    with pytest.raises(ValueError, match=r"width 32, but the limit for this support is 15.*mcmc"):
        lattice.log_partition(np.zeros(lattice.size))


def test_dense_or_small_graph_keeps_transform():
    assert isinstance(get_sums(ef.named.Ising(18)), Walsh)
    assert isinstance(get_sums(ef.named.Ising(12, ef.features.lattice(12))), Walsh)
    assert isinstance(get_sums(ef.named.Ising(24, ef.features.lattice(24))), Elimination)


def compute_chain_estimate(x, weights):
    """Return the couplings and the fields of the Markov chain with the observed pair frequencies."""
    states = (x[..., None] == [-1, 1]).astype(float)
    log_pairs = np.log(np.einsum("n,nia,nib->iab", weights, states[:, :-1], states[:, 1:]))
    log_sites, signs = np.log(np.einsum("n,nia->ia", weights, states)), np.array([-1, 1])
    fields = np.pad(log_pairs.sum(axis=2) @ signs, (0, 1)) + np.pad(log_pairs.sum(axis=1) @ signs, (1, 0))
    fields[1:-1] -= 2 * log_sites[1:-1] @ signs
    return np.append(fields, log_pairs @ signs @ signs) / 4


def draw_chain(rng, shape):
    return np.cumprod(rng.choice([-1.0, 1.0], shape, p=[0.3, 0.7]), axis=-1)


def test_weighted_batch_of_fits_matches_markov_chain():
    rng = np.random.default_rng(0)
    x, weights = draw_chain(rng, (2, 300, 64)), rng.uniform(0.5, 2, (2, 300))
    result = ef.fit(CHAIN, x, weights=weights)
    assert np.all(result.status == ef.Status.OK)
    np.testing.assert_allclose(result.eta, list(map(compute_chain_estimate, x, weights)), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_matrix_free_fit_matches_markov_chain_and_reports_boundary():
    chain, x = ef.named.Ising(600, ef.features.lattice(600)), draw_chain(np.random.default_rng(0), (300, 600))
    result = ef.fit(chain, x)
    assert result.status == ef.Status.OK
    np.testing.assert_allclose(result.eta, compute_chain_estimate(x, np.ones(300)), rtol=0, atol=1e-7)
    x[:, 5] = x[:, 4]
    assert ef.fit(chain, x, throw=False).status == ef.Status.BOUNDARY


@pytest.mark.slow
def test_maxent_of_plain_statistics_has_derivative():
    family = ef.Family(sum_neighbor_products, ef.Spins(41))
    eta, derivative = jax.jit(jax.value_and_grad(lambda target: ef.maxent(family, target).eta[0]))(20.0)
    assert eta == pytest.approx(np.arctanh(0.5), rel=1e-10)
    assert derivative == pytest.approx(1 / (40 * (1 - 0.5**2)), rel=1e-8)


@pytest.mark.slow
def test_penalized_fit_of_plain_statistics_is_stationary():
    family = ef.Family(sum_neighbor_products, ef.Spins(41))
    eta = ef.maxent(family, 20.0, penalty=ef.ElasticNet(3.0, 0.0)).eta[0]
    assert 40 * np.tanh(eta) + 3 * eta == pytest.approx(20, rel=1e-10)


def test_fixed_fields_are_eliminated():
    family = ef.fix(CHAIN, dict.fromkeys(CHAIN.names[:64], 0.0))
    expected = np.log(2) + 63 * np.log(2 * np.cosh(0.5))
    assert family.log_partition(np.full(63, 0.5)) == pytest.approx(expected, rel=1e-13)


def test_term_hidden_by_rounding_prevents_elimination():
    family = ef.Family(sum_neighbor_products, ef.Binary(40), lambda x: 0.3 * x[1] - 1e30 * x[0])
    with pytest.raises(ValueError, match=r"magnitude 1e\+30, but the limit .* float64 is 7.04e\+08"):
        family.log_partition(0.5)


def build_masked_spins(site_count, mask):
    log_base = lambda s: jnp.where((s[1:] > 0) & (s[:-1] > 0), mask, 0.0).sum()
    return ef.Family(jnp.sum, ef.Spins(site_count), log_base)


def compute_masked_log_partition(site_count, eta):
    weights = np.exp([-eta, eta])
    return np.log(weights @ np.linalg.matrix_power([[1, 1], [1, 0]] * weights, site_count - 1) @ [1, 1])


def test_finite_pair_mask_on_spins_is_accurate_or_raises():
    moderate, large, larger = (build_masked_spins(40, np.array(mask)) for mask in (-1e3, -1e12, -1e15))
    assert moderate.log_partition(0.3) == pytest.approx(compute_masked_log_partition(40, 0.3), abs=1e-10)
    for family in large, larger:
        with pytest.raises(ValueError, match=r"magnitude 1e\+1[25], but the limit"):
            family.log_partition(0.3)
    enumerated = build_masked_spins(17, -1e15).log_partition(0.3)
    assert enumerated == pytest.approx(compute_masked_log_partition(17, 0.3), rel=1e-12)


def test_cancelling_messages_are_inaccurate():
    support = ef.Binary(40)
    family = ef.Family(ef.features.pairwise(support, ef.features.lattice(40)), support)
    etas = np.tile(np.append(np.full(40, 0.3), np.zeros(39)), (2, 1))
    # Site 20 is always 0, so its couplings have no effect. They enter the message from either neighbor.
    etas[:, [20, 59, 60]] = np.outer([1e3, 1e15], [-3, 1, 1])
    np.testing.assert_allclose(family.log_partition(etas), [39 * np.logaddexp(0, 0.3), np.nan], rtol=1e-12)
    np.testing.assert_allclose(family(etas).mean()[:, 19], [1 / (1 + np.exp(-0.3)), np.nan], rtol=1e-12)


def test_cancelling_ngram_messages_are_inaccurate():
    family = ef.named.MarkovChain(3, 12)
    # Only the strings 0 2 2 ... 2 have mass. A first transition to 1 is favored, but no string continues it.
    build_eta = lambda large: family._integrand.structure.join(
        large * np.array([0, -3, -3]), large * np.array([[-3, 1, 0], [-3, -3, -3], [-3, -3, 0]]) + 0.3
    )
    values = family.log_partition(np.stack([build_eta(1e3), build_eta(1e15)]))
    np.testing.assert_allclose(values, [11 * 0.3, np.nan], rtol=1e-11)


@pytest.mark.slow
def test_fit_on_large_fixed_terms_is_inaccurate():
    fields = np.append(1e12, np.zeros(63))
    family = ef.fix(CHAIN, dict(zip(CHAIN.names[:64], fields, strict=True)))
    x = draw_chain(np.random.default_rng(0), (300, 64))
    assert ef.fit(family, x * x[:, :1], throw=False).status > ef.Status.BOUNDARY


@pytest.mark.parametrize("method", ["exact", "pseudolikelihood"])
def test_large_mask_on_one_site_gives_accurate_or_failed_fit(method):
    x = 1.0 * (np.random.default_rng(0).random((200, 17)) < 0.5)
    x[:, 0] = 0
    build_family = lambda mask: ef.Family(jnp.sum, ef.Binary(17), lambda x: 2 * x[1:].sum() + x @ mask)
    family = build_family(-1e30 * np.eye(17)[0])
    np.testing.assert_allclose(ef.fit(family, x, method=method).eta, logit(x[:, 1:].mean()) - 2, rtol=1e-9)
    # With the opposite sign, every value of log h that has mass rounds to 1e30.
    x[:, 0] = 1
    result = ef.fit(build_family(1e30 * np.eye(17)[0]), x, method=method, throw=False)
    assert result.status > ef.Status.BOUNDARY


def test_changed_arrays_of_family_do_not_reuse_elimination():
    couplings = np.ones(39)
    family = ef.Family(lambda s: couplings @ (s[1:] * s[:-1]), ef.Spins(40))
    assert family.log_partition(0.5) == pytest.approx(np.log(2) + 39 * np.log(2 * np.cosh(0.5)))
    doubled = jax.tree.map(lambda leaf: 2 * leaf, family)
    assert doubled.log_partition(0.5) == pytest.approx(np.log(2) + 39 * np.log(2 * np.cosh(1)))
    with pytest.raises(ValueError, match="must not be an argument of jit"):
        jax.jit(lambda family: family.log_partition(0.5))(family)
