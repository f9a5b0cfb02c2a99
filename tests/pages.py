"""Running the code on a page of the manual, and matching what it prints."""

import ast
import contextlib
import dataclasses
import functools
import io
import pathlib
import re
import tempfile
import tokenize

import matplotlib.pyplot as plt
import numpy as np

ROOT = pathlib.Path(__file__).parent.parent
NUMBER = re.compile(r"(?<![\w.^])-?\d+\.?(\d*)(?:e([+-]?\d+))?")


@dataclasses.dataclass
class Statement:
    """One top-level statement of a page, after it has run."""

    source: str
    output: str
    value: object
    """The value of an expression statement, otherwise None."""
    claim: str | None
    """A comment that states the output or the value. One that starts with a lowercase letter is prose."""


@dataclasses.dataclass
class Page:
    statements: list[Statement]
    variables: dict[str, object]
    """The first value bound to each name, so that a later example may reuse the name."""

    def get_statement(self, fragment):
        """Return the first statement whose source contains `fragment`."""
        matches = [statement for statement in self.statements if fragment in statement.source]
        assert matches, f"No statement contains {fragment!r}."
        return matches[0]

    def assert_prints(self, *expected, tolerance=1e-7):
        """Assert that one statement prints these numbers in this order, possibly among others."""
        numbers = np.concatenate([np.ravel(value) for value in expected])
        outputs = [statement.output for statement in self.statements]
        is_printed = any(contains_numbers(output, numbers, tolerance) for output in outputs)
        assert is_printed, f"No statement prints {numbers.tolist()}. The page prints:\n{''.join(outputs)}"

    def assert_prints_text(self, expected):
        assert expected in "".join(statement.output for statement in self.statements)


def parse_numbers(text):
    """Return each number in `text`, with half a unit of its last digit."""
    return [
        (float(match[0]), 0.5 * 10.0 ** (int(match[2] or 0) - len(match[1])))
        for match in NUMBER.finditer(text)
    ]


def contains_numbers(text, expected, tolerance):
    """Return True if `expected` is a subsequence of the numbers in `text`, to the printed precision.

    At least four digits must agree, so that a short number such as 1 does not match 1.4.
    """
    printed = iter(parse_numbers(text))
    return all(
        any(
            abs(value - number) <= min(rounding, 1e-4 * abs(number)) + tolerance * abs(number)
            for value, rounding in printed
        )
        for number in expected
    )


def matches_claim(claim, text):
    """Return True if `claim` quotes `text`, with ... for omissions, or starts with its rounded numbers."""
    quotation = ".*".join(re.escape(fragment.strip()) for fragment in claim.split("..."))
    if re.search(quotation, text, re.DOTALL):
        return True
    numeric = re.fullmatch(r"([-+\d.e\s\[\](),]*[\d.\])])([,:;] [a-z].*)?", claim)
    claimed, printed = parse_numbers(numeric[1]) if numeric else [], parse_numbers(text)
    return 0 < len(claimed) == len(printed) and all(
        abs(value - number) <= rounding
        for (number, rounding), (value, _) in zip(claimed, printed, strict=True)
    )


def read_code(path):
    return "\n".join(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))


def _find_claims(code):
    """Map line numbers to the comments that state a result."""
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    comments = {
        token.start[0]: token.string.lstrip("# ") for token in tokens if token.type == tokenize.COMMENT
    }
    return {line: comment for line, comment in comments.items() if not comment[:1].islower()}


def run_code(code, filename):
    """Run `code` one top-level statement at a time, recording what each prints."""
    page, namespace, claims = Page([], {}), {"__name__": "__main__"}, _find_claims(code)
    for node in ast.parse(code).body:
        is_expression = isinstance(node, ast.Expr)
        tree = ast.Expression(node.value) if is_expression else ast.Module([node], [])
        with contextlib.redirect_stdout(io.StringIO()) as output:
            value = eval(compile(tree, filename, "eval" if is_expression else "exec"), namespace)
        lines = [line for line in claims if node.lineno <= line <= node.end_lineno]
        claim = "...".join(map(claims.get, lines)) if lines and (is_expression or output.getvalue()) else None
        page.statements.append(Statement(ast.get_source_segment(code, node), output.getvalue(), value, claim))
        page.variables = namespace | page.variables
    return page


@functools.cache
def run_page(relative_path):
    """Run the code blocks of a page in a temporary directory, once for each process."""
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        try:
            return run_code(read_code(ROOT / relative_path), relative_path)
        finally:
            plt.close("all")
