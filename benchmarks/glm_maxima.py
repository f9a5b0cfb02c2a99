"""Do regressions with constraints or local maxima reach SciPy's best maximum from 20 random starts?"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

import expfam_jax as ef

FIT_COUNT, START_COUNT, MAX_ROW_COUNT = 1000, 20, 40
# A log likelihood counts as lower only if it is lower by more than this.
TOLERANCE = {"float64": 1e-5, "float32": 1e-2}


class Problem(NamedTuple):
    design: np.ndarray
    """The design matrix, whose first column is ones."""
    y: np.ndarray
    generating_loglik: float


def simulate_negative_binomial(rng, row_count):
    design = np.column_stack([np.ones(row_count), rng.lognormal(size=row_count), rng.normal(size=row_count)])
    coef = np.array([rng.uniform(-1, 2), rng.uniform(2, 9) / design[:, 1].max(), rng.normal(0, 0.3)])
    mean, size = np.exp(design @ coef), np.exp(rng.uniform(-1, 3))
    y = rng.negative_binomial(size, size / (size + mean))
    return Problem(design, y, stats.nbinom.logpmf(y, size, size / (size + mean)).sum())


def simulate_log_binomial(rng, row_count):
    design = np.column_stack([np.ones(row_count), rng.normal(size=row_count), rng.random(row_count) < 0.3])
    z = design @ rng.normal(0, 0.5, 3)
    probability = np.exp(z - z.max()) * rng.uniform(0.5, 1)
    y = 1 * (rng.random(row_count) < probability)
    return Problem(design, y, stats.bernoulli.logpmf(y, probability).sum())


def simulate_identity_poisson(rng, row_count):
    design = np.column_stack(
        [np.ones(row_count), rng.exponential(size=row_count), rng.random(row_count) < 0.3]
    )
    z = design @ rng.normal(0, 2, 3)
    mean = z - z.min() + rng.exponential(0.3)
    y = rng.poisson(mean)
    return Problem(design, y, stats.poisson.logpmf(y, mean).sum())


def simulate_inverse_gaussian(rng, row_count):
    design = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, 2))])
    mean, shape = np.exp(design @ rng.normal(size=3)), np.exp(rng.uniform(-3, 2))
    y = rng.wald(mean, shape)
    return Problem(design, y, stats.invgauss.logpdf(y, mean / shape, scale=shape).sum())


def compute_negative_binomial_loss(params, design, y):
    """Return the negative log likelihood and its gradient. `params[-1]` is the log of the size."""
    z, size = design @ params[:-1], np.exp(params[-1])
    log_ratio, fraction = np.logaddexp(0, z - params[-1]), special.expit(z - params[-1])
    constants = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
    loglik = np.sum(constants + y * (z - params[-1]) - (y + size) * log_ratio)
    score = y - (y + size) * fraction
    size_score = np.sum(size * (special.digamma(y + size) - special.digamma(size) - log_ratio) - score)
    return -loglik, -np.append(score @ design, size_score)


def compute_log_binomial_loss(coef, design, y):
    z = np.minimum(design @ coef, -1e-300)
    complement = np.maximum(-np.expm1(z), 1e-100)
    return -np.sum(np.where(y, z, np.log(complement))), -np.where(y, 1, 1 - 1 / complement) @ design


def compute_identity_poisson_loss(coef, design, y):
    mean = np.maximum(design @ coef, 1e-100)
    return np.sum(mean - y * np.log(mean) + special.gammaln(y + 1)), (1 - y / mean) @ design


def compute_inverse_gaussian_loss(coef, design, y):
    """Return the loss and its gradient at the maximum-likelihood dispersion, which is the mean deviance."""
    ratio = y * np.exp(np.minimum(-design @ coef, 100))
    dispersion = np.mean((ratio - 1) ** 2 / y)
    loss = np.sum(np.log(2 * np.pi * dispersion * y**3) + 1) / 2
    return loss, -((ratio - 1) * ratio / y) @ design / dispersion


class Case(NamedTuple):
    family: ef.Family
    link: str
    simulate: Callable
    compute_loss: Callable
    predictor_sign: int = 0
    """The sign that the link requires of every linear predictor, or 0 if there is no constraint."""

    @property
    def has_size(self):
        return isinstance(self.family, ef.named.NegativeBinomial)


CASES = {
    "negative binomial, log-normal covariate": Case(
        ef.named.NegativeBinomial(), "log", simulate_negative_binomial, compute_negative_binomial_loss
    ),
    "log-binomial": Case(ef.named.Bernoulli(), "log", simulate_log_binomial, compute_log_binomial_loss, -1),
    "identity-link Poisson": Case(
        ef.named.Poisson(), "identity", simulate_identity_poisson, compute_identity_poisson_loss, 1
    ),
    "inverse Gaussian, log link": Case(
        ef.named.InverseGaussian(), "log", simulate_inverse_gaussian, compute_inverse_gaussian_loss
    ),
}


def simulate_problems(case, count, seed=0):
    rng = np.random.default_rng(seed)
    return [case.simulate(rng, rng.integers(10, MAX_ROW_COUNT + 1)) for _ in range(count)]


def maximize_with_scipy(case, problem, start_count=START_COUNT):
    """Return the maximum log likelihood that SLSQP finds at a feasible point, from feasible starts."""
    (design, y, _), sign, rng = problem, case.predictor_sign, np.random.default_rng(0)
    matrix = np.pad(sign * design, ((0, 0), (0, int(case.has_size))))
    constraint = {"type": "ineq", "fun": lambda params: matrix @ params, "jac": lambda _: matrix}
    options = {"constraints": [constraint] if sign else [], "options": {"ftol": 1e-10, "maxiter": 200}}
    if case.has_size:  # beyond this size, the loss above loses digits
        options["bounds"] = [(None, None)] * 3 + [(-10, 13)]
    max_loglik = -np.inf
    for _ in range(start_count):
        start = rng.normal(size=3 + case.has_size) * rng.choice([1, 3])
        start[:3] /= np.maximum(design.std(axis=0), 1)
        start[0] += sign * (rng.uniform(0.1, 1) - np.min(sign * design @ start[:3]))
        with np.errstate(all="ignore"):
            params = optimize.minimize(case.compute_loss, start, (design, y), "SLSQP", True, **options).x
            params[0] -= sign * min(np.min(sign * design @ params[:3]), 0)
            max_loglik = np.fmax(max_loglik, -case.compute_loss(params, design, y)[0])
    return max_loglik


def fit_problems(case, problems, precision="float64"):
    """Fit `problems` as one batch, in which rows of weight 0 pad the shorter problems."""
    pad = lambda array: np.pad(array, [(0, MAX_ROW_COUNT - len(array))] + [(0, 0)] * (array.ndim - 1))
    rows = [(design[:, 1:], y, np.ones(len(y))) for design, y, _ in problems]
    X, y, weights = (np.array(list(map(pad, arrays)), precision) for arrays in zip(*rows, strict=True))
    return ef.glm(case.family, X, y, link=case.link, freq_weights=weights, throw=False)


def count_failures(results, problems, scipy_logliks, precision="float64"):
    """Count the fits without an estimate, and those whose log likelihood is below each reference."""
    has_estimate = np.asarray(results.status) <= ef.Status.BOUNDARY
    loglik = np.asarray(results.loglik) + TOLERANCE[precision]
    generating_logliks = np.array([problem.generating_loglik for problem in problems])
    return {
        "without an estimate": int(np.sum(~has_estimate)),
        "below the generating parameters": int(np.sum(has_estimate & ~(loglik >= generating_logliks))),
        "below SciPy": int(np.sum(has_estimate & ~(loglik >= scipy_logliks))),
    }


def main():
    from harness import PRECISION, report_row, start_report, time_call

    start_report(__doc__)
    for name, case in CASES.items():
        problems = simulate_problems(case, FIT_COUNT)
        fit_batch = functools.partial(fit_problems, case, problems, PRECISION)
        (results, first_seconds), (_, warm_seconds) = time_call(fit_batch), time_call(fit_batch)
        logliks, seconds = time_call(lambda: [maximize_with_scipy(case, problem) for problem in problems])  # noqa: B023
        counts = count_failures(results, problems, logliks, PRECISION)
        accuracy = ", ".join(f"{count} {label}" for label, count in counts.items())
        report_row(
            f"{FIT_COUNT:,} fits: {name}",
            warm_seconds,
            "SciPy",
            seconds,
            accuracy=accuracy,
            first_seconds=first_seconds,
        )


if __name__ == "__main__":
    main()
