import io
import sys

import jax
import numpy as np
import optax
import pytest

import expfam_jax as ef
from expfam_jax.execution import progress

from families import gaussian, quartic

pytestmark = pytest.mark.long_running
KEY = jax.random.key(0)
ISING = ef.named.Ising(12)
SPINS = np.asarray(ISING(np.random.default_rng(0).normal(0, 0.25, ISING.size)).sample(KEY, 2000))


def assert_within_mc_error(result, eta):
    assert result.ok
    z_scores = np.abs(result.eta - eta) / result.mc_stderr
    assert z_scores.max() < 4.5
    assert len(eta) < 20 or 0.6 < np.sqrt(np.mean(z_scores**2)) < 1.4


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"solver": optax.adam(0.01)}, {"penalty": ef.ElasticNet(0.05, 0)}])
def test_twelve_spin_fit_matches_exact_fit(options):
    exact = ef.fit(ISING, SPINS, penalty=options.get("penalty"))
    result = ef.fit(ISING, SPINS, method="mcmc", key=KEY, **options)
    assert_within_mc_error(result, exact.eta)
    np.testing.assert_allclose(result.stderr, np.hypot(exact.stderr, result.mc_stderr), rtol=0.1)
    assert result.ess.mean() > 16 * 2000
    assert result.aic == pytest.approx(2 * 78 - 2 * result.distribution.log_prob(SPINS).sum())


@pytest.mark.slow
def test_maxent_matches_exact_fit_and_flags_infeasible_moments():
    moments = ef.summarize(ISING, SPINS).moments
    assert_within_mc_error(ef.maxent(ISING, moments, method="mcmc", key=KEY), ef.maxent(ISING, moments).eta)
    failed = ef.maxent(ISING, moments.at[12].set(1.5), method="mcmc", key=KEY, max_steps=30, throw=False)
    assert np.isnan(failed.eta).all()


@pytest.mark.slow
def test_potts_batch_matches_exact_fits():
    family = ef.named.Potts(5, 3, ef.features.lattice(5))
    x = family(np.random.default_rng(0).normal(0, 0.4, family.size)).sample(KEY, (2, 500))
    results, exact = ef.fit(family, x, method="mcmc", key=KEY), ef.fit(family, x)
    for index in range(2):
        assert_within_mc_error(results[index], exact.eta[index])


@pytest.mark.slow
@pytest.mark.parametrize("mode_offset", [2, 12])
def test_continuous_fit_with_separated_modes_matches_exact_fit(mode_offset):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300) + rng.choice([70 - mode_offset, 70 + mode_offset], 300, p=[0.3, 0.7])
    assert_within_mc_error(ef.fit(quartic, x, method="mcmc", key=KEY), ef.fit(quartic, x).eta)


@pytest.mark.slow
def test_twenty_dimensional_gaussian_matches_closed_form():
    rng, upper = np.random.default_rng(0), np.triu_indices(20)
    x = rng.normal(size=(1000, 20)) @ (np.eye(20) + rng.normal(0, 0.3, (20, 20))) + rng.normal(0, 3, 20)
    family = gaussian(20)
    result, precision = ef.fit(family, x, method="mcmc", key=KEY), np.linalg.inv(np.cov(x.T, bias=True))
    eta = np.append(precision @ x.mean(axis=0), (np.diag(np.diag(precision)) / 2 - precision)[upper])
    assert result.ok
    assert np.max(np.abs(result.eta - eta) / result.mc_stderr) < 4.5
    # The errors of eta lie nearly along one direction, so KL, which sums over all directions, bounds them.
    normal = ef.named.MultivariateNormal(20)
    np.testing.assert_allclose(normal(eta).params["mean"], x.mean(axis=0))
    assert ef.kl(normal(eta), normal(result.eta)) < 2 * 230 / (2 * 16 * 1000)
    max_loglik = -500 * (20 * np.log(2 * np.pi * np.e) - np.linalg.slogdet(precision)[1])
    assert abs(result.loglik - max_loglik) < 4 * result.loglik_stderr + 15


@pytest.mark.slow
def test_unmixed_chain_is_flagged_and_tempering_mixes_it():
    ferromagnet = ef.Family(lambda s: [s.sum(), s.sum() ** 2], ef.Spins(20))
    x = ferromagnet([0.02, 0.075]).sample(KEY, 2000)
    with pytest.raises(ef.FitError, match=r"INACCURATE.*did not mix.*phi\[0\]") as caught:
        ef.fit(ferromagnet, x, method=ef.MCMC(tempering=False), key=KEY)
    assert caught.value.result.r_hat[0] > 1.5
    assert_within_mc_error(
        ef.fit(ferromagnet, x, method="mcmc", key=KEY, init=caught.value.result), ef.fit(ferromagnet, x).eta
    )


def test_boundary_warns_and_invalid_arguments_raise():
    boundary_spins = np.where((SPINS[:, [0]] > 0) & (SPINS[:, [1]] > 0), -SPINS, SPINS)
    with pytest.warns(ef.FitWarning, match=r"BOUNDARY.*x\[0\] x\[1\]"):
        ef.fit(ISING, boundary_spins, method="mcmc", key=KEY)
    with pytest.raises(ef.FitError, match="Row 0 is outside"):
        ef.fit(ISING, 0 * SPINS, method="mcmc", key=KEY)
    with pytest.raises(TypeError, match=r"key=jax\.random\.key"):
        ef.fit(ISING, SPINS, method="mcmc")
    with pytest.raises(TypeError, match="cannot be under jit"):
        jax.jit(lambda: ef.fit(ISING, SPINS, method="mcmc", key=KEY).eta)()


def test_interrupted_fit_resumes_from_its_result(monkeypatch):
    def advance(self, count):
        self.done += count
        if self.done > 64:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress.Progress, "advance", advance)
    with pytest.warns(ef.FitWarning, match="interrupted"):
        interrupted = ef.fit(ISING, SPINS, method="mcmc", key=KEY)
    monkeypatch.undo()
    assert interrupted.status == ef.Status.STEP_LIMIT
    assert_within_mc_error(
        ef.fit(ISING, SPINS, method="mcmc", key=KEY, init=interrupted), ef.fit(ISING, SPINS).eta
    )


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_is_shown_only_on_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    ef.fit(ISING, SPINS, method="mcmc", key=KEY)
    assert ("sweeps" in stream.getvalue()) == is_terminal
