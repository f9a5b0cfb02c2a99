"""Exact sums for n-gram counts, by recursion along the string."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax.core.pytree import Pytree
from expfam_jax.execution.vectorize import form_symmetric_matrix
from expfam_jax.features.ngram_counts import NGramCounts
from expfam_jax.integration.discrete.magnitudes import differentiate_in_eps, perturb_messages
from expfam_jax.integration.rule import Cumulants


class Chain(Pytree):
    """A Markov chain whose state is the last `order` symbols. Messages are logarithms, to avoid underflow."""

    ngrams: NGramCounts

    def log_partition(self, eta: Array, fields: Array | None = None, eps: Array | None = None) -> Array:
        """Return log Z by the forward recursion.

        `fields` adds a term for each site and symbol, and `eps` is that of `perturb_messages`.
        """
        ngrams, (initial, transitions) = self.ngrams, self.ngrams.split(eta)
        if fields is not None:
            initial += jnp.sum(fields[np.arange(ngrams.order), self._list_context_symbols()], axis=1)

        def step_forward(messages: Array, field: Array | None) -> tuple[Array, Array]:
            ngram_logits = messages[:, None] + (transitions if field is None else transitions + field)
            messages = jax.nn.logsumexp(ngram_logits.reshape(ngrams.symbols, ngrams.context_count), axis=0)
            maximum = lax.stop_gradient(jnp.max(messages))
            return perturb_messages(messages - maximum, eps), maximum

        step_count, remainder = (
            ngrams.support.site_count - ngrams.order,
            None if fields is None else fields[ngrams.order :],
        )
        messages, maxima = lax.scan(
            jax.checkpoint(step_forward, prevent_cse=False), initial, remainder, step_count
        )
        return jnp.sum(maxima) + jax.nn.logsumexp(messages)

    def compute_cumulants(self, eta: Array) -> Cumulants:
        """Return the cumulants, by differentiating the forward recursion."""
        (value, mean), apply_jvp = jax.linearize(jax.value_and_grad(self.log_partition), eta)
        working_set_size = len(eta) + self.ngrams.support.site_count * self.ngrams.context_count
        return Cumulants(
            value, mean, form_symmetric_matrix(lambda vector: apply_jvp(vector)[1], eta, working_set_size)
        )

    def compute_marginals(self, eta: Array) -> Array:
        """Return the probability of each value at each site."""
        fields = jnp.zeros((self.ngrams.support.site_count, self.ngrams.symbols), eta.dtype)
        return jax.grad(self.log_partition, 1)(eta, fields)

    def compute_term_magnitude(self, eta: Array) -> Array:
        """Return the mean of the total magnitude of the messages."""
        return differentiate_in_eps(lambda eps: self.log_partition(eta, eps=eps))

    def draw(self, eta: Array, key: Array, count: int) -> Array:
        """Draw `count` independent strings, each symbol conditional on the previous ones."""
        ngrams, (initial, transitions) = self.ngrams, self.ngrams.split(eta)
        successors = (
            np.arange(transitions.size, dtype=np.int32).reshape(transitions.shape) % ngrams.context_count
        )

        def step_backward(messages: Array, _: None) -> tuple[Array, Array]:
            previous = jax.nn.logsumexp(transitions + messages[successors], axis=1)
            return previous - jnp.max(previous), messages

        def draw_symbol(contexts: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            next_contexts = jnp.asarray(successors)[contexts]
            symbols = jax.random.categorical(step[0], transitions[contexts] + step[1][next_contexts])
            return next_contexts[jnp.arange(count), symbols], symbols

        step_count = ngrams.support.site_count - ngrams.order
        messages, backward_messages = lax.scan(
            step_backward, jnp.zeros_like(initial), None, step_count, reverse=True
        )
        keys = jax.random.split(key, step_count + 1)
        contexts = jax.random.choice(
            keys[0], ngrams.context_count, (count,), p=jax.nn.softmax(initial + messages)
        )
        _, remainder = lax.scan(draw_symbol, contexts.astype(jnp.int32), (keys[1:], backward_messages))
        return ngrams.support._to_points(
            jnp.hstack([jnp.asarray(self._list_context_symbols())[contexts], remainder.T])
        )

    def match_counts(self, moments: Array, floor: float) -> Array:
        """Return the eta of the Markov chain with about the counts `moments`, each increased by `floor`."""
        initial, transitions = self.ngrams.split(jnp.maximum(moments, 0) + floor)
        return self.ngrams.join(
            jnp.log(initial), jnp.log(transitions / jnp.sum(transitions, axis=1, keepdims=True))
        )

    def _list_context_symbols(self) -> np.ndarray:
        """Return the symbols of each context."""
        place_values = self.ngrams.symbols ** np.arange(self.ngrams.order)[::-1]
        return np.arange(self.ngrams.context_count)[:, None] // place_values % self.ngrams.symbols
