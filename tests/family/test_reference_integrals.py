"""The grade of each reference integral is pinned: any change fails until it is recorded here."""

import collections

import pytest

from reference import family_of, grade, load

CASES = {case["name"]: case for case in load("log_partition")}
FLAGGED = {
    "gig/edge,shape=1.5,scale=2",
    "interior_pole/at=0.3,power=-0.5",
    "banana/mean=1,sd=2,bend=1,thick=0.0625,quartic=0",
}
"""Cases with NaN for a finite value. Every other is "right", which for a divergent case means log Z = inf."""


def get_expected_grade(name):
    return "flagged" if name in FLAGGED else "right"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_case_has_pinned_grade(name):
    case = CASES[name]
    family, eta = family_of(case), case["eta"]
    tolerances = (1e-8, 1e-6) if case["support"]["dim"] == 1 else (1e-6, 1e-4)
    cumulants = family.log_partition(eta), family.moments(eta), family.fisher(eta)
    assert grade(case, *cumulants, *tolerances) == get_expected_grade(name)


def test_pinned_grades_have_the_documented_counts():
    """These are the counts in docs/limits.md, keyed by (multivariate, tier, grade)."""
    counts = collections.Counter(
        (case["support"]["dim"] > 1, case["tier"], get_expected_grade(name)) for name, case in CASES.items()
    )
    assert counts == {
        (False, "ordinary", "right"): 56,
        (False, "hard", "right"): 40,
        (False, "hard", "flagged"): 2,
        (False, "divergent", "right"): 13,
        (True, "ordinary", "right"): 9,
        (True, "hard", "right"): 5,
        (True, "hard", "flagged"): 1,
        (True, "divergent", "right"): 1,
    }
