"""The classical conjugate pairs: how data update a prior on the conventional parameters."""

import abc
from typing import Any

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.cholesky import cholesky, compute_log_determinant, invert_positive_definite
from expfam_jax.core.pytree import Pytree
from expfam_jax.derived.fixed import Fixed
from expfam_jax.family import Distribution, Family
from expfam_jax.named.base import ParamDict
from expfam_jax.named.categorical import Bernoulli, Binomial, Categorical, Multinomial
from expfam_jax.named.counts import Geometric, Poisson
from expfam_jax.named.dirichlet import Beta, Dirichlet
from expfam_jax.named.exponential import Exponential, Laplace, Pareto, Rayleigh, Weibull
from expfam_jax.named.gamma import Gamma, InverseGamma
from expfam_jax.named.multivariate import MultivariateNormal
from expfam_jax.named.negative_binomial import NegativeBinomial
from expfam_jax.named.normal import LogNormal, Normal
from expfam_jax.named.normal_wishart import NormalGamma, NormalWishart


class ConjugatePair(Pytree, abc.ABC):
    """A likelihood `family` with its conjugate prior family.

    An `accumulator` holds the prior's parameters in a form to which the statistics of data are added.
    """

    family: Any

    @property
    def summary_family(self) -> Any:
        """The family whose `centre` and `spread` summarize the data."""
        return self.family.parts[0] if isinstance(self.family, Fixed) else self.family

    @abc.abstractmethod
    def get_prior_family(self) -> Any:
        """Return the family of the prior and of the posterior."""

    @abc.abstractmethod
    def get_flat_accumulator(self) -> ParamDict:
        """Return the accumulator of a prior density that is constant in eta."""

    @abc.abstractmethod
    def accumulate(self, accumulator: ParamDict, n: Array, centre: Array, spread: Array) -> ParamDict:
        """Return `accumulator` updated with one sample of size `n`."""

    @abc.abstractmethod
    def build_distribution(self, point: Array) -> Distribution:
        """Return the distribution of `family` at `point`, a point or a batch in the prior's support."""

    def get_typical_point(self, distribution: Distribution) -> Array:
        """Return a point at which `distribution`, of the prior family, has a non-negligible density."""
        return distribution.mean()

    def to_accumulator(self, params: ParamDict) -> ParamDict:
        """Convert the prior's `params` to an accumulator."""
        return params

    def to_params(self, accumulator: ParamDict) -> ParamDict:
        """Convert `accumulator` to the prior's parameters."""
        return accumulator


class AdditivePair(ConjugatePair):
    """A pair whose prior is equivalent to pseudo-observations. Their count may be zero or negative."""

    @abc.abstractmethod
    def compute_increments(self, n: Any, centre: Array) -> ParamDict:
        """Return the amounts that a sample of size `n` with mean `centre` adds to the accumulator."""

    @abc.abstractmethod
    def invert_increments(self, increments: ParamDict) -> tuple[Array, Array]:
        """Return the sample size and the sum of phi that give `increments`, which may be batched."""

    def accumulate(self, accumulator: ParamDict, n: Array, centre: Array, spread: Array) -> ParamDict:
        return {
            name: accumulator[name] + increment
            for name, increment in self.compute_increments(n, centre).items()
        }

    def compute_pseudo_observations(self, params: ParamDict) -> tuple[Array, Array]:
        """Return the count of the pseudo-observations of the prior with `params`, and their sum of phi."""
        return self.invert_increments(
            {
                name: value - self.get_flat_accumulator()[name]
                for name, value in self.to_accumulator(params).items()
            }
        )


class _BetaBinomialPair(AdditivePair):
    """A beta prior on the success probability of a Bernoulli or binomial family."""

    def get_prior_family(self) -> Any:
        return Beta()

    def get_flat_accumulator(self) -> ParamDict:
        return {"a": 0.0, "b": 0.0}

    def compute_increments(self, n: Any, centre: Array) -> ParamDict:
        return {"a": n * centre[1], "b": n * centre[0]}

    def invert_increments(self, increments: ParamDict) -> tuple[Array, Array]:
        return (increments["a"] + increments["b"]) / self.family._trial_count, increments["a"][..., None]

    def build_distribution(self, point: Array) -> Distribution:
        return self.family.from_params(p=point)


class _BetaNegativeBinomialPair(_BetaBinomialPair):
    """A beta prior on the success probability of a geometric or negative binomial family."""

    def get_flat_accumulator(self) -> ParamDict:
        return {"a": 1.0, "b": 0.0}

    def compute_increments(self, n: Any, centre: Array) -> ParamDict:
        return {"a": n * getattr(self.family, "successes", 1), "b": n * centre}

    def invert_increments(self, increments: ParamDict) -> tuple[Array, Array]:
        return increments["a"] / getattr(self.family, "successes", 1), increments["b"][..., None]


class _DirichletMultinomialPair(AdditivePair):
    """A Dirichlet prior on the probabilities of a categorical or multinomial family."""

    def get_prior_family(self) -> Any:
        return Dirichlet(self.family.categories)

    def get_flat_accumulator(self) -> ParamDict:
        return {"alpha": 0.0}

    def compute_increments(self, n: Any, centre: Array) -> ParamDict:
        return {"alpha": n * centre}

    def invert_increments(self, increments: ParamDict) -> tuple[Array, Array]:
        return jnp.sum(increments["alpha"], axis=-1) / self.family._trial_count, increments["alpha"][..., 1:]

    def build_distribution(self, point: Array) -> Distribution:
        return self.family.from_params(probs=point)


class _GammaPoissonPair(AdditivePair):
    """A gamma prior on the rate of a Poisson family."""

    def get_prior_family(self) -> Any:
        return Gamma()

    def get_flat_accumulator(self) -> ParamDict:
        return {"shape": 0.0, "rate": 0.0}

    def compute_increments(self, n: Any, centre: Array) -> ParamDict:
        return {"shape": n * centre, "rate": n}

    def invert_increments(self, increments: ParamDict) -> tuple[Array, Array]:
        return increments["rate"], increments["shape"][..., None]

    def build_distribution(self, point: Array) -> Distribution:
        return self.family.from_params(rate=point)


class _GammaRatePair(_GammaPoissonPair):
    """A gamma prior on -eta."""

    def _get_shape(self) -> Any:
        return self.family.values[0] + 1 if isinstance(self.family, Fixed) else 1

    def get_flat_accumulator(self) -> ParamDict:
        return {"shape": 1.0, "rate": 0.0}

    def compute_increments(self, n: Any, centre: Array) -> ParamDict:
        return {"shape": n * self._get_shape(), "rate": n * centre}

    def invert_increments(self, increments: ParamDict) -> tuple[Array, Array]:
        return increments["shape"] / self._get_shape(), increments["rate"][..., None]

    def build_distribution(self, point: Array) -> Distribution:
        return self.family(-point[..., None])


class _InverseGammaScalePair(_GammaRatePair):
    """An inverse gamma prior on -1 / eta."""

    def get_prior_family(self) -> Any:
        return InverseGamma()

    def build_distribution(self, point: Array) -> Distribution:
        return super().build_distribution(1 / point)

    def get_typical_point(self, distribution: Distribution) -> Array:
        return distribution.params["scale"] / distribution.params["shape"]

    def to_accumulator(self, params: ParamDict) -> ParamDict:
        return {"shape": params["shape"], "rate": params["scale"]}

    def to_params(self, accumulator: ParamDict) -> ParamDict:
        return {"shape": accumulator["shape"], "scale": accumulator["rate"]}


class _NormalMeanPair(AdditivePair):
    """A normal prior on the mean of a normal family whose variance is fixed."""

    def _get_variance(self) -> Array:
        return -0.5 / self.family.values[0]

    def get_prior_family(self) -> Any:
        return Normal()

    def get_flat_accumulator(self) -> ParamDict:
        return {"n": 0.0, "total": 0.0}

    def compute_increments(self, n: Any, centre: Array) -> ParamDict:
        return {"n": n, "total": n * centre}

    def invert_increments(self, increments: ParamDict) -> tuple[Array, Array]:
        return increments["n"], increments["total"][..., None]

    def build_distribution(self, point: Array) -> Distribution:
        return self.family((point / self._get_variance())[..., None])

    def to_accumulator(self, params: ParamDict) -> ParamDict:
        return self.compute_increments(self._get_variance() / params["sigma"] ** 2, params["mu"])

    def to_params(self, accumulator: ParamDict) -> ParamDict:
        return {
            "mu": accumulator["total"] / accumulator["n"],
            "sigma": jnp.sqrt(self._get_variance() / accumulator["n"]),
        }


class _NormalWishartPair(ConjugatePair):
    """A normal-Wishart prior on the mean and the precision matrix of a multivariate normal family."""

    def get_prior_family(self) -> Any:
        return NormalWishart(self.family.dim)

    def get_flat_accumulator(self) -> ParamDict:
        dim = self.get_prior_family().dim
        return {"mean": jnp.zeros(dim), "count": 0.0, "df": dim + 2.0, "scatter": jnp.zeros((dim, dim))}

    def accumulate(self, accumulator: ParamDict, n: Array, centre: Array, spread: Array) -> ParamDict:
        count, offset = accumulator["count"] + n, centre - accumulator["mean"]
        scatter = accumulator["scatter"] + n * (
            spread + accumulator["count"] / count * jnp.outer(offset, offset)
        )
        return {
            "mean": centre - accumulator["count"] / count * offset,
            "count": count,
            "df": accumulator["df"] + n,
            "scatter": scatter,
        }

    def build_distribution(self, point: Array) -> Distribution:
        dim = self.family.dim
        inverse = jnp.vectorize(invert_positive_definite, signature="(n,n)->(n,n)")
        cov = inverse(point[..., dim:].reshape(*point.shape[:-1], dim, dim))
        return self.family.from_params(mean=point[..., :dim], cov=cov)

    def get_typical_point(self, distribution: Distribution) -> Array:
        return jnp.append(distribution.params["mean"], distribution.mean()[distribution.family.dim :])  # type: ignore[attr-defined]

    def to_accumulator(self, params: ParamDict) -> ParamDict:
        return {name: params[name] for name in ("mean", "count", "df")} | {
            "scatter": invert_positive_definite(params["scale"])
        }

    def to_params(self, accumulator: ParamDict) -> ParamDict:
        return {name: accumulator[name] for name in ("mean", "count", "df")} | {
            "scale": invert_positive_definite(accumulator["scatter"])
        }

    def log_density(self, prior: Distribution, eta: Array) -> Array:
        """Return the log density that `prior` implies for one `eta`, up to a constant."""
        dim = self.get_prior_family().dim
        mean, spread = self.family._expected(self.family._build_params(eta))
        matrix = invert_positive_definite(spread.reshape(dim, dim))
        return prior.log_prob(jnp.append(mean, matrix)) - compute_log_determinant(cholesky(matrix))


class _NormalGammaPair(_NormalWishartPair):
    """A normal-gamma prior on the mean and the precision of a normal or log-normal family."""

    def get_prior_family(self) -> Any:
        return NormalGamma()

    def build_distribution(self, point: Array) -> Distribution:
        return self.family.from_params(mu=point[..., 0], sigma=point[..., 1] ** -0.5)

    def to_accumulator(self, params: ParamDict) -> ParamDict:
        scatter = 2 * params["rate"][None, None]
        return {
            "mean": params["mean"][None],
            "count": params["count"],
            "df": 2 * params["shape"],
            "scatter": scatter,
        }

    def to_params(self, accumulator: ParamDict) -> ParamDict:
        rate = accumulator["scatter"][0, 0] / 2
        return {
            "mean": accumulator["mean"][0],
            "count": accumulator["count"],
            "shape": accumulator["df"] / 2,
            "rate": rate,
        }


_PAIRS: dict[Any, Any] = {
    (Bernoulli, Binomial): _BetaBinomialPair,
    (Geometric, NegativeBinomial): _BetaNegativeBinomialPair,
    (Categorical, Multinomial): _DirichletMultinomialPair,
    Poisson: _GammaPoissonPair,
    (Exponential, Pareto): _GammaRatePair,
    (Laplace, Rayleigh, Weibull): _InverseGammaScalePair,
    (Normal, LogNormal): _NormalGammaPair,
    MultivariateNormal: _NormalWishartPair,
}
_FIXED_PAIRS: dict[Any, Any] = {(Normal, (1,)): _NormalMeanPair, (Gamma, (0,)): _GammaRatePair}


def find_conjugate_pair(family: Family) -> ConjugatePair | None:
    """Return the conjugate pair whose likelihood is `family`, or None if there is none."""
    if isinstance(family, Fixed):
        pair_class = _FIXED_PAIRS.get((type(family.parts[0]), family.fixed_indices))
    else:
        pair_class = next(
            (pair_class for families, pair_class in _PAIRS.items() if isinstance(family, families)), None
        )
    return (
        None if pair_class is None or getattr(family, "covariance", "full") != "full" else pair_class(family)
    )


def require_conjugate_pair(family: Family, prior: Family) -> Any:
    """Return the conjugate pair of the likelihood `family` and the family `prior`.

    Raises:
        TypeError: if they do not form a classical conjugate pair.
    """
    pair = find_conjugate_pair(family)
    if pair is None or repr(pair.get_prior_family()) != repr(prior):
        reason = (
            "has no classical conjugate prior"
            if pair is None
            else f"requires a prior of {pair.get_prior_family()!r}"
        )
        raise TypeError(
            f"prior is a distribution of {prior!r}, but {family!r} {reason}. "
            "For a prior density of eta, pass a function, such as the distribution's log_prob."
        )
    return pair
