"""The interval rules of operations whose result at an index depends only on their operands at that index."""

from expfam_jax.tracing.intervals import arithmetic, logic, transcendental

RULES = arithmetic.RULES | logic.RULES | transcendental.RULES
