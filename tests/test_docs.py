"""The docstrings' examples, and the results that the README and each page of the manual print."""

import doctest
import importlib
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef

from page_checks import CHECKS
from pages import ROOT, matches_claim, read_code, run_code, run_page

SOURCES = sorted((ROOT / "expfam_jax").glob("**/*.py"))
PAGES = [path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if read_code(path)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [path for path in SOURCES if ">>>" in path.read_text()], ids=lambda path: path.stem
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module, extraglobs={"ef": ef, "jax": jax, "jnp": jnp, "np": np})
    assert attempted > failed == 0


@pytest.mark.slow
@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_page_prints_expected_results(path):
    page = run_page(path.relative_to(ROOT).as_posix())
    for statement in page.statements:
        if statement.claim is not None:
            text = statement.output or str(statement.value)
            assert matches_claim(statement.claim, text), f"{statement.source} gives {text}"
    assert path.name in CHECKS, f"Add the expected output of {path.name} to tests/page_checks.py."
    CHECKS[path.name](page)


def test_every_check_has_a_page():
    assert CHECKS.keys() <= {path.name for path in PAGES}


@pytest.mark.parametrize(
    ("claim", "text", "expected"),
    [
        ("INVALID_DATA: Row 2 ...", "INVALID_DATA: Row 2 is NaN.", True),
        ("INVALID_DATA: Row 3 ...", "INVALID_DATA: Row 2 is NaN.", False),
        ("1.145, which is log pi", "1.1447298", True),
        ("1.144, which is log pi", "1.1447298", False),
        ("10,000 fits: 10,000 OK.", "10,000 fits: 9,999 OK, 1 INACCURATE.", False),
    ],
)
def test_claim_matching(claim, text, expected):
    assert matches_claim(claim, text) == expected


def test_number_matching():
    page = run_code("print('x^2', 0.333333, 7, 1.5e-18)  # 0.33\nprint(1)  # prose", "example")
    assert [statement.claim for statement in page.statements] == ["0.33", None]
    page.assert_prints(1 / 3, 1.5e-18)
    for numbers in ([0.333335], [1.5e-18, 1 / 3], [1.4], [2], [7, 1]):
        with pytest.raises(AssertionError, match="No statement prints"):
            page.assert_prints(numbers)


def test_api_reference_lists_every_public_name():
    documented_names = set(
        re.findall(
            r"^::: expfam_jax\.(\w+)", "".join(map(pathlib.Path.read_text, ROOT.glob("docs/api/*.md"))), re.M
        )
    )
    assert documented_names >= {*ef.__all__, "formula", "plot", "sklearn"}
