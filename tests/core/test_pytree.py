"""Core dimensions, as `field` and `Batched` declare them and as `vectorize` uses them."""

import pickle
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax.core.pytree import Batched, Pytree, field, get_core_ndims, static, transient
from expfam_jax.execution.vectorize import get_batch_shape, vectorize


class Affine(Pytree):
    matrix: np.ndarray = field(core_ndim=2)
    offset: np.ndarray = field(core_ndim=1)
    scale: np.ndarray
    """Undeclared, and therefore shared by all batch elements."""
    power: int = static(default=1)

    def apply(self, x):
        chex.assert_rank([self.matrix, self.offset, x], [2, 1, 1])
        return self.scale * (self.matrix @ x + self.offset) ** self.power


class Sample(Pytree):
    x: np.ndarray = field(core_ndim=lambda self: 1 + self.event_ndim)
    moments: tuple = field(core_ndim=lambda self: (self.event_ndim, 2 * self.event_ndim))
    event_ndim: int = static()


class Nested(Pytree):
    affine: Affine
    weights: dict | None = field(core_ndim=0, default=None)


def create_array(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def create_affine(matrix_batch=(), offset_batch=()):
    return Affine(create_array(*matrix_batch, 2, 3), create_array(*offset_batch, 2), create_array(2), power=2)


def apply_with_numpy(affine, x):
    return affine.scale * (np.einsum("...ij,...j->...i", affine.matrix, x) + affine.offset) ** 2


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (np.ones((4, 3)), (2,)),
        ((1.0, None, [np.ones(3)]), (0, 1)),
        (create_affine(), (2, 1, 1)),
        (create_affine((5, 4), (4,)), (2, 1, 1)),
        (Sample(np.ones((5, 9)), (np.ones(5), np.ones(5)), event_ndim=0), (1, 0, 0)),
        (Sample(np.ones((5, 9, 3)), (np.ones((5, 3)), np.ones((5, 3, 3))), event_ndim=1), (2, 1, 2)),
        (Nested(create_affine((5,))), (2, 1, 1)),
        (Nested(create_affine(), {"a": np.ones(5), "b": np.ones(5)}), (2, 1, 1, 0, 0)),
        (Batched((np.ones((5, 3)), np.ones(3)), 1), (1, 1)),
        (Batched((np.ones((5, 3)), np.ones(5)), (1, 0)), (1, 0)),
        ({"a": Batched(np.ones((5, 3)), 1), "b": np.ones((5, 3))}, (1, 2)),
    ],
)
def test_get_core_ndims_returns_one_entry_per_leaf(tree, expected):
    assert get_core_ndims(tree) == expected
    assert len(jax.tree.leaves(tree)) == len(expected)


def test_class_variable_has_no_core_ndims():
    class Labeled(Pytree):
        x: np.ndarray = field(core_ndim=1)
        labels: ClassVar[tuple[str, ...]] = ("a", "b")

    assert get_core_ndims(Labeled(np.ones((5, 3)))) == (1,)


def test_stacking_instances_adds_batch_axis():
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *[Batched(np.ones(3), 1)] * 4)
    assert (get_core_ndims(stacked), get_batch_shape(stacked)) == ((1,), (4,))


@pytest.mark.parametrize(
    ("matrix_batch", "offset_batch", "x_batch"),
    [
        ((), (), ()),
        ((4,), (), ()),
        ((5, 1), (4,), ()),
        ((1,), (1, 1), (5, 4)),
        ((1,), (), ()),
        ((), (), (0,)),
    ],
)
def test_vectorize_broadcasts_like_numpy(matrix_batch, offset_batch, x_batch):
    affine, x = create_affine(matrix_batch, offset_batch), create_array(*x_batch, 3)
    actual, expected = vectorize(Affine.apply, affine, Batched(x, 1)), apply_with_numpy(affine, x)
    assert get_batch_shape((affine, Batched(x, 1))) == expected.shape[:-1]
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-12)


def test_vectorize_shares_undeclared_array_and_batches_every_output():
    x, matrix = create_array(3, 3), create_array(3, 3)
    actual = vectorize(
        lambda row, matrix: {"product": matrix @ row, "trace": jnp.trace(matrix)}, Batched(x, 1), matrix
    )
    expected = {"product": x @ matrix.T, "trace": np.full(3, np.trace(matrix))}
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-12)


def test_vectorize_does_not_repeat_work_along_broadcast_axis():
    compute = lambda a, b: vectorize(lambda a, b: jnp.sin(a) * b, Batched(a, 0), Batched(b, 0))
    equations = jax.make_jaxpr(compute)(np.ones((5, 1)), np.ones(4)).eqns
    assert [equation.outvars[0].aval.size for equation in equations if equation.primitive.name == "sin"] == [
        5
    ]


def test_vectorize_gradient_sums_over_broadcast_axes():
    weights, x = create_array(3), create_array(5, 4, 3)
    compute_total = lambda weights: vectorize(jnp.dot, Batched(weights, 1), Batched(x, 1)).sum()
    chex.assert_trees_all_close(jax.jit(jax.grad(compute_total))(weights), x.sum(axis=(0, 1)), rtol=1e-12)


def test_vectorize_rejects_incompatible_batch_shapes():
    with pytest.raises(ValueError, match=r"\(4,\) and \(5,\) do not broadcast"):
        vectorize(Affine.apply, create_affine((4,)), Batched(np.ones((5, 3)), 1))


class Labeled(Pytree):
    values: jax.Array = field(core_ndim=1)
    label: str = transient(default="")


def test_transient_field_is_outside_the_tree():
    plain = Labeled(np.ones(2))
    labeled = plain._replace(label="a")
    assert jax.tree.structure(labeled) == jax.tree.structure(plain)
    assert get_core_ndims(labeled) == (1,)
    assert jax.tree.map(np.negative, labeled).label == ""
    assert labeled._replace(values=np.zeros(2)).label == ""


def test_transient_field_is_pickled_and_copied():
    labeled = Labeled(np.ones(2))._replace(label="a")
    assert pickle.loads(pickle.dumps(labeled)).label == "a"
    assert Labeled(np.zeros(2))._copy_transient_fields(labeled).label == "a"
