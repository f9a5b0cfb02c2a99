"""Statistics that count n-grams, in the form that the forward recursion needs."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from expfam_jax.core.pytree import Pytree, static
from expfam_jax.supports.sites import Sites


class NGramCounts(Pytree):
    """phi counts each n-gram of `order + 1` symbols, which is a context and the symbol that follows it."""

    support: Sites
    order: int = static()
    has_initial_context: bool = static()
    """True if phi starts with an indicator of each initial context."""
    is_independent = True
    """True since the statistics have no redundancy other than the gauge directions."""

    @property
    def symbols(self) -> int:
        """The size of the alphabet."""
        return len(self.support.values)

    @property
    def context_count(self) -> int:
        """The number of sequences of `order` symbols."""
        return self.symbols**self.order

    @property
    def gauge_count(self) -> int:
        """The number of directions of eta that leave the distribution unchanged, such as all ones."""
        return 1 + self.has_initial_context * self.symbols ** max(
            0, 2 * self.order + 1 - self.support.site_count
        )

    @property
    def working_set_size(self) -> int:
        """The number of intermediate values in the projection of one point."""
        return self.support.site_count

    def split(self, vector: Array) -> tuple[Array, Array]:
        """Split a last axis ordered as phi into the initial contexts and a matrix of context by symbol."""
        initial, counts = jnp.split(vector, [self.has_initial_context * self.context_count], axis=-1)
        matrix = counts.reshape(*vector.shape[:-1], self.context_count, self.symbols)
        return initial if self.has_initial_context else jnp.zeros_like(matrix[..., 0]), matrix

    def join(self, initial: Array, matrix: Array) -> Array:
        """Concatenate the two results of `split` into one last axis ordered as phi."""
        counts = matrix.reshape(*matrix.shape[:-2], -1)
        return jnp.concatenate([initial, counts], axis=-1) if self.has_initial_context else counts

    def __call__(self, x: Array) -> Array:
        indices = self._find_indices(x[None])[0]
        return (
            jnp.zeros(self.context_count * (self.symbols + self.has_initial_context), x.dtype)
            .at[indices]
            .add(1)
        )

    def build_projector(self, coefficients: Array) -> Callable[[Array], Array]:
        """Return the function from points to `coefficients · (log h, phi)`."""
        return lambda x: jnp.sum(coefficients[1:][self._find_indices(x)], axis=1)

    def _find_indices(self, x: Array) -> Array:
        """Return for each point the indices of the statistics that it increments."""
        states, ngram_count = self.support._to_states(x), self.support.site_count - self.order
        codes = states[:, :ngram_count]
        for offset in range(1, self.order + 1):
            codes = codes * self.symbols + states[:, offset : offset + ngram_count]
        return (
            jnp.hstack([codes[:, :1] // self.symbols, self.context_count + codes])
            if self.has_initial_context
            else codes
        )
