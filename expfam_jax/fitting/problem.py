"""The family and the options that all elements of a batch of fits share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from expfam_jax.core.precision import get_precision
from expfam_jax.core.pytree import Pytree, static
from expfam_jax.inference.estimate import Estimate, History
from expfam_jax.solvers import newton
from expfam_jax.solvers.penalties import Regularizer
from expfam_jax.supports import Line

# The defaults of `max_steps`.
_NEWTON_STEPS, _FIRST_ORDER_STEPS = 500, 20_000
# The maximum number of narrow features that one fit can detect at its observations.
_EXTRA_BREAKPOINT_COUNT = 6


class FitProblem(Pytree):
    """A family, with the options of its fit."""

    family: Any
    """A `Family`, a `FlattenedCurved`, or the `FamilyShape` that a solver on a fixed rule sees."""
    solver: optax.GradientTransformation = static(default=newton())
    max_steps: int = static(default=_NEWTON_STEPS)
    history: bool = static(default=False)
    regularizer: Regularizer | None = None

    @classmethod
    def from_options(cls, family: Any, solver: Any, max_steps: int | None, history: bool) -> "FitProblem":
        """Validate the options that a user passed, and fill in their defaults."""
        solver = newton() if solver is None else solver
        if not isinstance(solver, optax.GradientTransformation):
            raise TypeError(f"solver must be an optax transformation such as ef.newton(), but is {solver!r}.")
        if max_steps is None:
            max_steps = _NEWTON_STEPS if solver == newton() else _FIRST_ORDER_STEPS
        if not isinstance(max_steps, int | np.integer) or max_steps < 1:
            raise ValueError(f"max_steps must be a positive integer, but is {max_steps!r}.")
        return cls(family, solver, int(max_steps), bool(history))

    @property
    def is_default(self) -> bool:
        """True if only the estimate is requested, and not the steps of a particular solver."""
        return self.solver == newton() and not self.history

    @property
    def trace_length(self) -> int:
        """The number of points that the solver records."""
        return self.max_steps * self.history


def build_failed_estimate(problem: FitProblem, reason: Any, n: Array) -> Estimate:
    """Return an estimate of NaN, with the structure that every stage of `problem` returns."""
    size, length, support = problem.family.size, problem.max_steps, problem.family.support
    fill_nan = lambda *shape: jnp.full(shape, jnp.nan, get_precision().dtype)
    is_line = isinstance(support, Line) and not support.is_enumerable
    return Estimate(
        reason=jnp.asarray(reason, jnp.int32),
        row=jnp.int32(0),
        offending_mask=jnp.zeros(size, bool),
        eta=fill_nan(size),
        inverse_fisher=fill_nan(size, size),
        undetermined=jnp.zeros(size, bool),
        loglik=fill_nan(),
        n=n,
        rank=jnp.int32(size),
        steps=jnp.int32(0),
        extra_breakpoints=fill_nan(_EXTRA_BREAKPOINT_COUNT) if is_line else None,
        history=History(fill_nan(length, size), fill_nan(length), fill_nan(length))
        if problem.history
        else None,
    )
