from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax.execution.batching import Stage, run_stages


class StageResult(NamedTuple):
    value: jax.Array
    pending: jax.Array


def halve_if_even(offset, x):
    return StageResult(x / 2 + offset, x % 2 == 1)


def triple_value(offset, x):
    return StageResult(3 * x + offset, jnp.array(False))


@pytest.mark.parametrize("count", [1, 2, 33, 512, 1500])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_each_batch_element_gets_result_of_its_last_stage(count, transform):
    x = np.random.default_rng(0).integers(0, 1000, count)
    stages = Stage(halve_if_even, 1), Stage(triple_value, None)
    result = transform(lambda x: run_stages(stages, 0.5, x))(x)
    assert np.array_equal(result.value, np.where(x % 2, 3 * x, x / 2) + 0.5)
