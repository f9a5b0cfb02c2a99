"""Sharding over the four CPU devices that conftest.py configures."""

import re

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def sharded(array, *spec, explicit=False):
    axis_names = tuple(filter(None, spec))
    axis_types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(axis_names)
    mesh = jax.make_mesh(
        (4,) if len(axis_names) == 1 else (2, 2),
        axis_names,
        axis_types=axis_types,
        devices=jax.devices("cpu"),
    )
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


def collectives(compiled):
    """Return the result type of each collective operation in the `compiled` program."""
    return re.findall(
        r"= (.*) (?:all-reduce|all-gather|all-to-all|collective-permute)\S*\(", compiled.as_text()
    )
