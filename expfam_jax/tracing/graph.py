"""The interpreter of a jaxpr: a flat graph of operations, on which each analysis runs its own rules.

Calls are inlined, short scans are unrolled, and a `cond` becomes a selection among its branches. Equal
operations are one node, so a rule can tell `d * d` from the product of two independent values.
"""

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

Value = TypeVar("Value")

# JAX computes these by cases that join smoothly, or by bit operations. Where it traces one as a call, that is
# kept as one node. The values are the numbers of operands.
ATOMIC_FUNCTIONS = {
    **dict.fromkeys(("erfcinv", "erfcx", "log_ndtr", "logit", "ndtr", "ndtri", "ndtri_exp"), 1),
    **dict.fromkeys(("cosm1", "dawsn", "gamma", "gammasgn", "i0", "i1", "log1mexp", "signbit", "sinc"), 1),
    **dict.fromkeys(("betaln", "hypot", "ldexp", "logaddexp", "logaddexp2", "remainder", "searchsorted"), 2),
}
_CALLS = {"closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
_MAX_UNROLLED_LENGTH = 64
_JAX_DIRECTORY = os.path.dirname(jax.__file__)


class Node(NamedTuple):
    """One array in a program."""

    name: str
    """That of a primitive or of one of `ATOMIC_FUNCTIONS`; or "input" or "literal"."""
    operands: tuple[int, ...]
    """Indices of earlier nodes."""
    shape: tuple[int, ...]
    dtype: Any
    params: Mapping[str, Any]
    """Those of the primitive. A literal has its `value` here, an atomic function its `constants`."""
    equation: tuple[Jaxpr, JaxprEqn] | None = None
    output_index: int = 0

    def get_operand_dtypes(self) -> list[Any]:
        """Return the type of each array that the operation takes."""
        avals: list[Any] = [atom.aval for atom in self.equation[1].invars] if self.equation else []
        return [aval.dtype for aval in avals]

    def compute(self, operands: Sequence[Any]) -> Any:
        """Apply the operation to arrays, by JAX."""
        if self.equation is None:
            return self.params["value"]
        jaxpr, equation = self.equation
        pairs = zip(equation.invars, [*self.params.get("constants", ()), *operands], strict=True)
        inputs = {atom: operand for atom, operand in pairs if not isinstance(atom, Literal)}
        single = jaxpr.replace(constvars=[], invars=list(inputs), outvars=equation.outvars, eqns=[equation])
        return jax.core.eval_jaxpr(single, (), *inputs.values())[self.output_index]


class Graph:
    """The nodes of `jaxpr`, in an order of evaluation that starts with its inputs."""

    def __init__(self, jaxpr: Any) -> None:
        self.nodes = [Node("input", (), aval.shape, aval.dtype, {}) for aval in jaxpr.in_avals]
        self._indices: dict[Hashable, int] = {}
        self.outputs = self._inline(jaxpr, range(len(self.nodes)))

    def evaluate(
        self,
        rule: Callable[[Node, list[Value]], Value],
        known: Mapping[int, Value],
        outputs: Sequence[int],
    ) -> list[Value]:
        """Compute the values of the nodes `outputs` from those that are `known`, by one `rule` a node."""
        values = dict(known)
        for index in self.find_ancestors(outputs, known):
            node = self.nodes[index]
            values[index] = rule(node, [values[operand] for operand in node.operands])
        return [values[index] for index in outputs]

    def find_ancestors(self, outputs: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """Return, in order, `outputs` and the nodes that they need, up to but without the `known` ones."""
        required, excluded = set(outputs), set(known)
        for index in range(max(required, default=-1), -1, -1):
            if index in required and index not in excluded:
                required.update(self.nodes[index].operands)
        return sorted(required - excluded)

    def find_descendants(self, sources: Iterable[int]) -> set[int]:
        """Return `sources` and every node that depends on one of them."""
        descendants = set(sources)
        for index, node in enumerate(self.nodes):
            if not descendants.isdisjoint(node.operands):
                descendants.add(index)
        return descendants

    def extend(self, function: Callable[..., Any], *operands: int) -> list[int]:
        """Add the nodes of a JAX function of the nodes `operands`, and return those of its outputs."""
        types = [jax.ShapeDtypeStruct(self.nodes[index].shape, self.nodes[index].dtype) for index in operands]
        return self._inline(jax.make_jaxpr(function)(*types), operands)

    def _inline(self, program: Any, operands: Iterable[int]) -> list[int]:
        jaxpr = getattr(program, "jaxpr", program)
        constants = [self._add_literal(value, value.dtype) for value in getattr(program, "consts", ())]
        indices = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

        def read(atom: Any) -> int:
            return indices[atom] if isinstance(atom, Var) else self._add_literal(atom.val, atom.aval.dtype)

        for equation in jaxpr.eqns:
            results = self._add_equation(jaxpr, equation, tuple(map(read, equation.invars)))
            indices.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add_equation(self, jaxpr: Jaxpr, equation: JaxprEqn, operands: tuple[int, ...]) -> list[int]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            body = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
            return self._add_atomic_call(jaxpr, equation, body, operands) or self._inline(body, operands)
        if name == "call_hi_primitive":
            primitive: Any = equation.primitive
            return self.extend(functools.partial(primitive.to_lojax, **params), *operands)
        if name == "scan" and 0 < params["length"] <= _MAX_UNROLLED_LENGTH:
            return self._unroll_scan(equation, operands)
        if name == "cond" and not params.get("branches_platforms"):
            cases = [self._inline(branch, operands[1:]) for branch in params["branches"]]
            return [self.extend(lax.select_n, operands[0], *case)[0] for case in zip(*cases, strict=True)]
        if name == "cond":  # its branches compute the same function, each for one platform
            return self._inline(params["branches"][-1], operands[1:])
        if name == "mul" and operands[0] == operands[1]:
            return self.extend(lax.square, operands[0])
        avals: list[Any] = [variable.aval for variable in equation.outvars]
        return [
            self._add_node(
                (name, operands, tuple(params.items()), index),
                Node(name, operands, aval.shape, aval.dtype, params, (jaxpr, equation), index),
            )
            for index, aval in enumerate(avals)
        ]

    def _add_atomic_call(
        self, jaxpr: Jaxpr, equation: JaxprEqn, body: Any, operands: tuple[int, ...]
    ) -> list[int]:
        """Add one node if `body` is one of `ATOMIC_FUNCTIONS`, and otherwise return an empty list."""
        constant_count = equation.params.get("num_consts", 0)
        constants = [self.nodes[index] for index in operands[:constant_count]]
        name = _get_atomic_name(body, constant_count)
        if not name or any(node.name != "literal" for node in constants):
            return []
        aval: Any = equation.outvars[0].aval
        operands = operands[constant_count:]
        params = {"constants": [node.params["value"] for node in constants]}
        node = Node(name, operands, aval.shape, aval.dtype, params, (jaxpr, equation))
        return [self._add_node((name, operands, body), node)]

    def _unroll_scan(self, equation: Any, operands: tuple[int, ...]) -> list[int]:
        """The scanned inputs and outputs come last, and have one more axis than in the body."""
        body, order = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1
        carry_count, fixed_count = (
            sum(outer.aval.ndim == inner.ndim for outer, inner in zip(variables, avals, strict=True))
            for variables, avals in ((equation.outvars, body.out_avals), (equation.invars, body.in_avals))
        )
        constants = operands[: fixed_count - carry_count]
        carry, rows = list(operands[len(constants) : fixed_count]), []
        slices = [self.extend(jnp.unstack, operand) for operand in operands[fixed_count:]]
        for step in range(equation.params["length"])[::order]:
            results = self._inline(body, [*constants, *carry, *(items[step] for items in slices)])
            carry = results[:carry_count]
            rows.append(results[carry_count:])
        return carry + [self.extend(_stack, *column)[0] for column in zip(*rows[::order], strict=True)]

    def _add_literal(self, value: Any, dtype: Any) -> int:
        if isinstance(value, jax.core.Tracer) or jnp.issubdtype(dtype, jax.dtypes.extended):
            return self._add_node(id(value), Node("literal", (), value.shape, dtype, {"value": value}))
        array = np.asarray(value, dtype)
        key = array.dtype, array.shape, array.tobytes()
        return self._add_node(key, Node("literal", (), array.shape, dtype, {"value": array}))

    def _add_node(self, key: Hashable, node: Node) -> int:
        index = self._indices.setdefault(key, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index


def _stack(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)


def _get_atomic_name(program: Any, constant_count: int) -> str:
    """Return the name of the JAX function that `program` was traced from if it is atomic, and else ""."""
    body = getattr(program, "jaxpr", program)
    name, _, location = body.debug_info.func_src_info.partition(" at ")
    name = name.lstrip("_").removesuffix("_impl").removesuffix("_real")
    if name not in ATOMIC_FUNCTIONS or not location.startswith(_JAX_DIRECTORY):
        return ""
    # A derivative keeps the name of its function, but not the signature.
    shapes = [variable.aval.shape for variable in body.invars[constant_count:]]
    if len(shapes) != ATOMIC_FUNCTIONS[name] or len(body.outvars) != 1 or not body.debug_info.arg_names:
        return ""
    # So does a batched function, whose operands may have their axes in another order than its result.
    output_shape = body.outvars[0].aval.shape
    if name == "searchsorted":
        is_aligned = len(shapes[0]) == 1 and shapes[1] == output_shape
    else:
        is_aligned = all(len(shape) in (0, len(output_shape)) for shape in shapes)
    is_transposed = any(equation.primitive.name == "transpose" for equation in body.eqns)
    return name if is_aligned and not is_transposed else ""
