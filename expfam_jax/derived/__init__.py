"""Families that are derived from other families, whether those are named or defined by phi."""

from expfam_jax.derived.fixed import fix
from expfam_jax.derived.products import independent
from expfam_jax.derived.transformed import transform
from expfam_jax.derived.truncated import truncate

__all__ = ["fix", "independent", "transform", "truncate"]
