"""Parsing a formula into terms. Column names that are not Python identifiers are replaced by aliases."""

import ast
import keyword
import re
from collections.abc import Sequence
from typing import NamedTuple

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Term, Token

_STRING_PATTERN = r""""[^"]*"|'[^']*'"""
_TOKEN_PATTERN = re.compile(rf"`[^`]*`|{_STRING_PATTERN}|(?<![\w.])[^\W\d][\w.]*")
_ALIAS_PATTERN = re.compile(r"_column_([0-9a-f]*)_")


class Terms(NamedTuple):
    """One side of a formula."""

    terms: list[Term]
    offsets: list[Factor]
    """The `offset(...)` terms, which are not in `terms`."""


def parse_formula(formula: str, column_names: Sequence[str], dot_names: Sequence[str]) -> tuple[Terms, Terms]:
    """Return the left and right sides of `formula`, in which a dot stands for `dot_names`."""
    if not isinstance(formula, str):
        raise TypeError(f'formula must be a string such as "y ~ x", but has type {type(formula).__name__}.')

    def replace_name(match: re.Match[str]) -> str:
        if match[0].startswith("`"):
            return encode_name(match[0][1:-1])
        return encode_name(match[0]) if match[0] in column_names and match[0][0] not in "'\"" else match[0]

    source = _TOKEN_PATTERN.sub(replace_name, formula)
    if re.search(r"-\s*offset\(", re.sub(_STRING_PATTERN, "", source)):  # formulaic would ignore the term.
        raise ValueError(f"The formula {formula!r} subtracts an offset. Write + offset(-...) instead.")
    try:
        left, right = _parse_sides(source, formula, [encode_name(name) for name in dot_names])
    except (FormulaicError, SyntaxError) as error:
        reason = decode_names(str(error).partition("\n")[0])
        raise ValueError(f"The formula {formula!r} cannot be read: {reason}") from error
    left_side, right_side = _split_offsets(left), _split_offsets(right)
    if left_side.offsets:
        raise ValueError(f"The formula {formula!r} has an offset on the left of ~. Move it to the right.")
    return left_side, right_side


def encode_name(name: str) -> str:
    """Return an identifier that stands for the column `name`."""
    is_identifier = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
    return name if is_identifier else f"_column_{name.encode().hex()}_"


def decode_name(identifier: str) -> str:
    """Invert `encode_name`."""
    return _ALIAS_PATTERN.sub(lambda match: bytes.fromhex(match[1]).decode(), identifier)


def decode_names(source: str) -> str:
    """Replace each alias in `source` by its column name, in backticks unless that is an identifier."""

    def replace_alias(match: re.Match[str]) -> str:
        name = decode_name(match[0])
        return name if name.isidentifier() else f"`{name}`"

    return _ALIAS_PATTERN.sub(replace_alias, source)


def get_factor_name(factor: Factor) -> str:
    """Return the name of `factor` in results and messages."""
    return decode_name(factor.expr) if is_lookup(factor) else decode_names(factor.expr)


def is_lookup(factor: Factor) -> bool:
    """Return whether `factor` is a bare column name."""
    return factor.eval_method is Factor.EvalMethod.LOOKUP


def is_literal(factor: Factor) -> bool:
    """Return whether `factor` is a number, such as the 1 of the intercept."""
    return factor.eval_method is Factor.EvalMethod.LITERAL


def parse_factor(factor: Factor) -> ast.expr:
    """Return the syntax tree of a factor that is not a literal. `Q("name")` becomes a column name."""
    if is_lookup(factor):
        return ast.Name(encode_name(factor.expr), ast.Load())
    return _QuotedNames().visit(ast.parse(factor.expr.strip(), mode="eval").body)


class _QuotedNames(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name("Q"), args=[ast.Constant(name)]):
                return ast.Name(encode_name(str(name)), ast.Load())
        return self.generic_visit(node)


def _parse_sides(source: str, formula: str, dot_names: list[str]) -> tuple[list[Term], list[Term]]:
    def parse_source(text: str, names: list[str]) -> tuple[list[Term], list[Term]]:
        parsed = formulaic.Formula(text, _context={"__formulaic_variables_available__": names})
        left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
        if not (isinstance(left, formulaic.SimpleFormula) and isinstance(right, formulaic.SimpleFormula)):
            raise ValueError(f'The formula must have the form "y ~ terms", but is {formula!r}.')
        return list(left), list(right)

    # formulaic misses the response's columns in `center(y)` or `Q("y")`, so its dot is given the others.
    left = parse_source(source, [])[0]
    nodes = [node for term in left for factor in term.factors for node in ast.walk(parse_factor(factor))]
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    response_names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in callees}
    operators = (token for token in tokenize(source) if token.kind is Token.Kind.OPERATOR)
    start = next(token.source_start for token in operators if "~" in token.token)
    names = [name for name in dot_names if name not in response_names]
    return left, parse_source(f"_response_ {source[start:]}", names)[1]


def _split_offsets(terms: list[Term]) -> Terms:
    side = Terms([], [])
    for term in terms:
        trees = [parse_factor(factor) for factor in term.factors]
        calls = [node for tree in trees for node in ast.walk(tree) if _is_offset_call(node)]
        if not calls:
            side.terms.append(term)
        elif calls == trees[:1] == trees:
            side.offsets.append(term.factors[0])
        else:
            name = ":".join(map(get_factor_name, term.factors))
            raise ValueError(
                f"An offset has no coefficient, so it cannot be part of the term {name}. "
                "Put the whole expression inside offset(...), or remove offset to estimate a coefficient."
            )
    return side


def _is_offset_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "offset"
