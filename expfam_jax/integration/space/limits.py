"""The size limits of numerical integration."""

from expfam_jax.supports import Line, Sites, Support
from expfam_jax.supports.coordinates import CoordinateSystem

# A box has 17 nodes on each axis, and a mesh needs a few times more boxes for each axis.
MAX_DIMENSION = 3
# Each discrete state has its own search for modes, which takes about a millisecond.
MAX_STATE_COUNT = 1024

APPROXIMATIONS = (
    "Fit with method='mcmc', with method='score_matching' on a continuous support, or with "
    "method='pseudolikelihood' on a discrete one. "
    "ef.estimate_log_partition gives log Z, and ef.sample_mcmc gives draws."
)


def is_within_size_limit(support: Support) -> bool:
    """Return True if `support` can be summed or integrated over."""
    if support.is_enumerable or isinstance(support, Line):
        return True
    is_small = support.dimension <= MAX_DIMENSION and CoordinateSystem(support).state_count <= MAX_STATE_COUNT
    return is_small and support._has_coordinates


def check_size_limit(support: Support) -> None:
    """Raise `ValueError` if `support` has no coordinates or is too large to integrate over."""
    system = CoordinateSystem(support)
    if not support._has_coordinates:
        has_sites = any(isinstance(factor, Sites) for factor in support.factors)
        remedy = APPROXIMATIONS if has_sites else "Average over draws, or give a log_partition."
        raise ValueError(f"There is no integration over {support}. {remedy}")
    if not is_within_size_limit(support):
        raise ValueError(
            f"{support} has {system.dimension} free dimensions and {system.state_count:,} listed values, but "
            f"integration reaches {MAX_DIMENSION} and {MAX_STATE_COUNT:,}. {APPROXIMATIONS} "
            "Independent factors can be fitted one by one, and a closed-form log_partition gives log_prob, "
            "moments, fisher and fits in any dimension."
        )
