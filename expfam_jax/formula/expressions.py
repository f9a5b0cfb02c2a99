"""Evaluating one Python expression of a formula, with the state that it had in the fit.

formulaic keys a transform's state by its source text, and recomputes `x.mean()` for each table. Here each
node of the syntax tree has its own state, and each aggregate keeps the value that it had in the fit.
"""

import ast
import builtins
import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS

from expfam_jax.data import frames
from expfam_jax.formula.parsing import decode_name, encode_name

_BUILTINS = {
    **{kind.__name__: kind for kind in (bool, float, int, object, str)},
    **TRANSFORMS,
    "factor": TRANSFORMS["C"],
    "offset": TRANSFORMS["I"],
}
# On booleans, NumPy's + is OR and its - is an error or NOT. Its * is already correct, and stays boolean.
_ARITHMETIC_OPERATORS = ast.Add, ast.Sub, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.UAdd, ast.USub
_LOGICAL_UFUNCS = "logical_", "bitwise_", "invert", "multiply", "maximum", "minimum"
_LOOKUP_METHODS = "map", "replace", "isin"
_LOOKUP_KEYWORDS = "bins", "knots", "labels", "levels"
_NESTED_SCOPES = ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


class Expression:
    """A factor's code, the values that it takes from `context`, and its fitted state."""

    def __init__(
        self,
        tree: ast.expr,
        column_names: Collection[str],
        context: Mapping[str, Any],
        row_variables: Collection[str],
    ) -> None:
        """Resolve the names in `tree`. `row_variables` are the keys of `context` with a value per row.

        A called name is a function. Any other is a column if the table has one, and unknown names are
        assumed to be columns, so that they are reported as missing.
        """
        nodes = list(ast.walk(tree))
        callees = [node.func for node in nodes if isinstance(node, ast.Call)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        local_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
        local_names |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        lookup_tables = [table for node in nodes for table in _get_lookup_tables(node)]
        self.columns: list[str] = []
        self.context: dict[str, Any] = {}
        for node in names:
            name = decode_name(node.id)
            is_column = node not in callees and (
                node is tree
                or name in column_names
                or (name in row_variables and node not in lookup_tables)
                or not (name in context or name in _BUILTINS or name in local_names)
            )
            if is_column:
                self.columns += [name] * (name not in self.columns)
            elif name in context:
                self.context[name] = _copy_data(context[name])
        self._tree = ast.fix_missing_locations(ast.Expression(_Instrumenter().visit(tree)))
        self._aggregates: dict[int, Any] = {}
        self._transform_states: dict[int, dict[str, Any]] = {}

    def evaluate(self, frame: pd.DataFrame, *, is_fit: bool = False, labels: pd.Index | None = None) -> Any:
        """Evaluate the expression on the columns of `frame`.

        Args:
            frame: rows with no missing value.
            is_fit: True to recompute the state from these rows.
            labels: the index to give the columns, which every intermediate Series must then have. By
                default they are indexed from 0.
        """
        if is_fit:
            self._aggregates, self._transform_states = {}, {}
        index = pd.RangeIndex(len(frame)) if labels is None else labels

        def evaluate_node(node_index: int, compute: Callable[[], Any]) -> Any:
            if node_index in self._aggregates:
                return self._aggregates[node_index]
            value = compute()
            if is_fit and _is_aggregate(value, len(frame)):
                self._aggregates[node_index] = copy.deepcopy(value)
            elif labels is not None:
                _require_labels(value, labels)
            return value

        functions = {**vars(builtins), **_BUILTINS, **self.context}
        namespace = {
            **_BUILTINS,
            **{encode_name(name): value for name, value in self.context.items()},
            **{encode_name(name): frame[name].set_axis(index) for name in self.columns},
            "_evaluate_node": evaluate_node,
            "_call_function": self._call_function,
            "_get_function": lambda name: _get_function(functions, name),
            "_convert_booleans": _convert_booleans,
        }
        with np.errstate(all="ignore"):
            value = eval(compile(self._tree, "<formula>", "eval"), namespace)
        if labels is not None:
            _require_labels(value, labels)
        return value

    def _call_function(
        self, node_index: int, function: Callable[..., Any], /, *args: Any, **options: Any
    ) -> Any:
        if getattr(function, "__is_stateful_transform__", False):
            options["_state"] = self._transform_states.setdefault(node_index, {})
        if isinstance(function, np.ufunc) and not function.__name__.startswith(_LOGICAL_UFUNCS):
            args = tuple(map(_convert_booleans, args))  # np.exp of a boolean would be a float16.
        return function(*args, **options)


class _Instrumenter(ast.NodeTransformer):
    """Routes calls, attributes, subscripts and arithmetic through the hooks of `Expression.evaluate`."""

    def __init__(self) -> None:
        self.node_count = 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _NESTED_SCOPES):  # Its body may run many times, with different values.
            return node
        self.generic_visit(node)
        self.node_count += 1
        node_index = ast.Constant(self.node_count)
        if isinstance(node, ast.BinOp) and isinstance(node.op, _ARITHMETIC_OPERATORS):
            node.left = _build_call("_convert_booleans", node.left)
            node.right = _build_call("_convert_booleans", node.right)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, _ARITHMETIC_OPERATORS):
            node.operand = _build_call("_convert_booleans", node.operand)
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Name):
                node.func = _build_call("_get_function", ast.Constant(decode_name(node.func.id)))
            node.func, node.args = ast.Name("_call_function", ast.Load()), [node_index, node.func, *node.args]
        if isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
            no_arguments = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
            return _build_call("_evaluate_node", node_index, ast.Lambda(no_arguments, node))
        return node


def _build_call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _get_function(functions: Mapping[str, Any], name: str) -> Any:
    if name not in functions:
        raise NameError(f"the function {name!r} is unknown. Pass it as context={{{name!r}: ...}}")
    return functions[name]


def _get_lookup_tables(node: ast.AST) -> list[ast.expr]:
    """Return the children of `node` that are not row-wise whatever their length, as `v` in `g.map(v)`."""
    match node:
        case (
            ast.Subscript(value=ast.Attribute(value=table, attr="loc" | "iloc")) | ast.Subscript(value=table)
        ):
            return [table]
        case ast.Call(func=ast.Attribute(attr=method), args=args) if method in _LOOKUP_METHODS:
            return args
        case ast.keyword(arg=keyword, value=table) if keyword in _LOOKUP_KEYWORDS:
            return [table]
    return []


def _copy_data(value: Any) -> Any:
    """Copy a container, so that the caller's later changes do not reach `predict`."""
    is_container = isinstance(value, np.ndarray | list | dict | set | pd.Series | pd.DataFrame)
    return value.copy() if is_container else value


def _convert_booleans(value: Any) -> Any:
    is_boolean = getattr(getattr(value, "dtype", None), "kind", None) == "b"
    return value.astype(float) if is_boolean else value


def _is_aggregate(value: Any, row_count: int) -> bool:
    """Return whether `value` is data that has no axis along the rows, such as a mean or some quantiles."""
    if isinstance(value, FactorValues):  # It is a proxy, which pandas classifies as a scalar.
        return False
    if isinstance(value, list | tuple):
        return len(value) != row_count and all(map(pd.api.types.is_scalar, value))
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame | pd.Index):
        return row_count not in value.shape
    return pd.api.types.is_scalar(value)


def _require_labels(value: Any, labels: pd.Index) -> None:
    index = frames.get_index(value)
    if index is not None and len(index) == len(labels) and not index.equals(labels):
        raise ValueError(
            "it uses a pandas object whose index differs from the table's, so the pairing of their rows is "
            "ambiguous. Add those values to the table as a column"
        )
