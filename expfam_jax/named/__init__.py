"""Standard families, most with closed forms. Each is a `Family` with conventional parameters.

`from_params` builds a distribution from the conventional parameters, and `params` returns them.
"""

from expfam_jax.execution.interface import wrap_interface
from expfam_jax.named.categorical import Bernoulli, Binomial, Categorical, Multinomial
from expfam_jax.named.continuous_bernoulli import ContinuousBernoulli
from expfam_jax.named.counts import Geometric, Poisson
from expfam_jax.named.directional import VonMises, VonMisesFisher
from expfam_jax.named.dirichlet import Beta, Dirichlet, GeneralizedDirichlet
from expfam_jax.named.exponential import Exponential, Laplace, Pareto, Rayleigh, Weibull
from expfam_jax.named.gamma import Chi, ChiSquared, Gamma, InverseGamma
from expfam_jax.named.graphical import Ising, MarkovChain, Potts
from expfam_jax.named.inverse_gaussian import InverseGaussian
from expfam_jax.named.multivariate import ComplexNormal, MultivariateNormal
from expfam_jax.named.negative_binomial import NegativeBinomial
from expfam_jax.named.normal import LogNormal, Normal, SoftplusNormal
from expfam_jax.named.normal_wishart import NormalGamma, NormalWishart
from expfam_jax.named.series import ConwayMaxwellPoisson, Logarithmic, Zeta
from expfam_jax.named.wishart import InverseWishart, Wishart

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Chi",
    "ChiSquared",
    "ComplexNormal",
    "ContinuousBernoulli",
    "ConwayMaxwellPoisson",
    "Dirichlet",
    "Exponential",
    "Gamma",
    "GeneralizedDirichlet",
    "Geometric",
    "InverseGamma",
    "InverseGaussian",
    "InverseWishart",
    "Ising",
    "Laplace",
    "LogNormal",
    "Logarithmic",
    "MarkovChain",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "NormalGamma",
    "NormalWishart",
    "Pareto",
    "Poisson",
    "Potts",
    "Rayleigh",
    "SoftplusNormal",
    "VonMises",
    "VonMisesFisher",
    "Weibull",
    "Wishart",
    "Zeta",
]
wrap_interface(globals())
