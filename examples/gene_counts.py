"""Which of 20,000 genes differ between two groups? Negative binomial regressions on one design.

The method follows Love, Huber and Anders (2014), with the F reference of Lund and others (2012), which allows
for the dispersions being estimated from few samples.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

import expfam_jax as ef

ef.enable_x64()
# The log dispersions. The first is for Poisson genes: its variance exceeds the mean by a negligible amount.
GRID = np.append(-30, np.linspace(-9, 3, 25))


def simulate_counts(gene_count, sample_count, seed=0):
    """Return counts with a row per gene, the group of each sample, and a mask of the differential genes."""
    rng, group = np.random.default_rng(seed), np.arange(sample_count) % 2
    level, is_differential = np.exp(rng.normal(4, 2, (gene_count, 1))), rng.random(gene_count) < 0.1
    log_fold_change = (
        is_differential[:, None]
        * rng.choice([-1, 1], (gene_count, 1))
        * rng.uniform(0.4, 1.6, (gene_count, 1))
    )
    dispersion = (0.05 + 2 / level) * np.exp(rng.normal(0, 0.6, (gene_count, 1)))
    mean = level * np.exp(log_fold_change * (group - 0.5) + rng.normal(0, 0.3, sample_count))
    return rng.poisson(rng.gamma(1 / dispersion, mean * dispersion)), group, is_differential


def compute_log_size_factors(counts):
    """Return each sample's median log ratio to the geometric mean, over the genes with no zero count."""
    log_counts = np.log(counts[(counts > 0).all(axis=1)])
    return np.median(log_counts - log_counts.mean(axis=1, keepdims=True), axis=0)


@jax.jit
def compute_adjusted_profiles(counts, means, design):
    """Return Cox and Reid's adjusted log likelihood of each gene, at each dispersion of the grid."""
    means = jnp.maximum(means, 1e-6)
    products = (design[:, :, None] * design[:, None]).reshape(len(design), -1)

    def compute_profile(log_dispersion):
        size = jnp.exp(-log_dispersion)
        loglik = ef.named.NegativeBinomial(size).from_params(mean=means).log_prob(counts).sum(axis=1)
        information = (means / (1 + means / size) @ products).reshape(len(means), design.shape[1], -1)
        return loglik - jnp.linalg.slogdet(information)[1] / 2

    return jax.lax.map(compute_profile, GRID).T


def find_maximizers(profiles):
    """Return the maximizer of each row, by parabolic interpolation on the evenly spaced part of `GRID`."""
    max_index = np.argmax(profiles, axis=1)
    center_index = np.clip(max_index, 2, len(GRID) - 2)
    left, center, right = (profiles[np.arange(len(profiles)), center_index + step] for step in (-1, 0, 1))
    curvature = np.minimum(left - 2 * center + right, -1e-12)
    return GRID[max_index] + (max_index == center_index) * (left - right) / (2 * curvature) * (
        GRID[2] - GRID[1]
    )


def shrink_dispersions(profiles, levels, df_residual):
    """Return dispersions shrunk towards a trend in `levels`, and the trend's prior degrees of freedom."""
    gene_estimates = find_maximizers(profiles)
    is_used = (gene_estimates > GRID[1]) & (levels > 1)
    if is_used.mean() < 0.25:  # the counts are approximately Poisson
        return np.zeros(len(gene_estimates)), np.inf
    fit = ef.glm(
        ef.named.Gamma(), 1 / levels[is_used], np.exp(gene_estimates[is_used]), link="identity", throw=False
    )
    intercept, slope = fit.coef if fit.ok else (np.exp(gene_estimates[is_used]).mean(), 0)
    trend = np.log(np.maximum(intercept + slope / levels, np.exp(GRID[1])))
    residuals = (gene_estimates - trend)[is_used & (levels > np.median(levels))]
    residual_variance = (1.4826 * np.median(np.abs(residuals - np.median(residuals)))) ** 2
    prior_variance = max(residual_variance - special.polygamma(1, df_residual / 2), 0.25)
    prior_mean = trend[:, None] - prior_variance / 2  # the trend is a mean, and the prior is on logs
    return np.exp(
        find_maximizers(profiles - (GRID - prior_mean) ** 2 / (2 * prior_variance))
    ), 2 / prior_variance + 1


def compute_differential_expression(counts, group):
    """Return the log fold change, p-value and adjusted p-value of each gene; NaN if all its counts are 0."""
    offset, design = compute_log_size_factors(counts), np.column_stack([np.ones(len(group)), group])
    is_expressed, df_residual = counts.any(axis=1), len(group) - design.shape[1]
    y, levels = counts[is_expressed], (counts[is_expressed] / np.exp(offset)).mean(axis=1)
    initial = ef.glm(ef.named.NegativeBinomial(10.0), group, y, offset=offset, throw=False)
    profiles = np.asarray(compute_adjusted_profiles(1.0 * y, initial.predict(), design))
    dispersions, df_prior = shrink_dispersions(profiles, levels, df_residual)

    with np.errstate(divide="ignore"):  # zero dispersion is an infinite size, the Poisson limit
        full = ef.glm(ef.named.NegativeBinomial(1 / dispersions), group, y, offset=offset, throw=False)
    statistic = ef.likelihood_ratio(full.null, full).statistic
    # Only the variance in excess of the mean is estimated, so Satterthwaite's approximation gives the total
    # variance more degrees of freedom.
    estimated_fraction = dispersions * levels / (1 + dispersions * levels)
    df = np.minimum((df_residual + df_prior) / np.maximum(estimated_fraction, 0.01) ** 2, 1e4)
    outputs = np.full((2, len(counts)), np.nan)
    outputs[:, is_expressed] = full.coef[:, 1], special.betainc(df / 2, 0.5, df / (statistic + df))
    return *outputs, np.asarray(ef.adjust_pvalues(outputs[1]))


if __name__ == "__main__":
    counts, group, is_differential = simulate_counts(20_000, 10)
    log_fold_change, pvalues, adjusted = compute_differential_expression(counts, group)
    is_discovered = adjusted <= 0.05
    print(f"{is_discovered.sum():,} genes found at a nominal false discovery rate of 5%")
    false_fraction, power = np.mean(~is_differential[is_discovered]), np.mean(is_discovered[is_differential])
    print(f"{false_fraction:.1%} of them are false; the power is {power:.1%}")
