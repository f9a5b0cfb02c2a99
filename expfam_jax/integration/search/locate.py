"""The entry to the search: an integrand with its narrow features."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from expfam_jax.core.pytree import Function, is_traced
from expfam_jax.integration.integrand import Integrand
from expfam_jax.integration.search.features import NO_FEATURES, NarrowFeatures
from expfam_jax.integration.search.line_features import Axis, find_line_features, find_series_features
from expfam_jax.integration.search.program import SearchProgram, trace_program
from expfam_jax.integration.search.space_features import find_space_features
from expfam_jax.integration.search.switches import Switches
from expfam_jax.integration.space.limits import is_within_size_limit
from expfam_jax.supports import Line, Space, Support


def locate_features(integrand: Integrand) -> Integrand:
    """Return `integrand` with its `features`, which are searched for unless it has them."""
    if integrand.features is not None:
        return integrand
    return integrand._replace(features=find_features(integrand.functions, integrand.support))


def find_features(functions: Sequence[Function], support: Support) -> NarrowFeatures:
    """Search `support` for the narrow features of `functions` of one point."""
    if not is_searched(support):
        return NO_FEATURES
    program, arrays = trace_program(functions, support)
    traced_nodes = program.graph.find_descendants(1 + i for i, array in enumerate(arrays) if is_traced(array))
    concrete, traced = program.switches.split(traced_nodes)
    return _search(program, concrete, arrays, support).merge(_search(program, traced, arrays, support))


def _search(
    program: SearchProgram, switches: Switches, arrays: list[Any], support: Support
) -> NarrowFeatures:
    if switches.is_empty:
        return NO_FEATURES
    required, key = program.select_arrays(switches, arrays), None
    if not required and not is_traced(support):
        leaves, structure = jax.tree.flatten(support)
        key = switches, structure, *(np.asarray(leaf).tobytes() for leaf in leaves)
    if key in program.last_result:
        return program.last_result[key]
    if isinstance(support, Line):
        axis = Axis(program, switches)
        features = find_line_features(axis, required, support)
        features = features.merge(find_series_features(axis, required, support))
    else:
        features = find_space_features(program, switches, required, support)
    if key is not None:
        program.last_result = {key: features}
    return features


def find_sampled_primitives(integrand: Integrand) -> tuple[str, ...]:
    """Return the operations in phi and h that have no interval rule, and so are only sampled."""
    return trace_program(integrand.functions, integrand.support)[0].unsupported_primitives


def is_searched(support: Support) -> bool:
    """True if integrals over `support` are taken at some of its points only."""
    return isinstance(support, Line | Space) and not support.is_enumerable and is_within_size_limit(support)
