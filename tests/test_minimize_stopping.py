"""When a run checks its best point and when it stops, as a table, and the words for each end."""

import numpy as np
import pytest

from rpropx import Status
from rpropx._minimize import stopping
from rpropx._minimize.findings import Finding
from rpropx._minimize.messages import message
from rpropx._minimize.run import RUNNING


def facts(*flags, finding="UNCHECKED", idle=0, next_check=1000):
    """The facts of a usable point. Each of `flags` turns one of them round."""
    numbers = dict(finding=Finding[finding], idle=idle, next_check=next_check)
    others = [name for name in stopping.Facts._fields if name not in numbers]
    assert set(flags) <= set(others)
    return stopping.Facts(
        **{name: np.int32(number) for name, number in numbers.items()},
        **{name: np.bool_((name in flags) != (name == "is_usable")) for name in others},
    )


# The facts, and which check is due.
CHECKS = [
    (facts(idle=9, next_check=10), None),
    (facts(idle=10, next_check=10), "regular"),
    (facts("is_stationary"), "regular"),
    (facts("is_stationary", finding="SLIGHTLY_LOWER"), None),
    (facts("is_settled", idle=299), None),
    (facts("is_settled", idle=300), "regular"),
    (facts(idle=300), None),
    (facts("is_out_of_steps"), "last"),
    (facts("is_out_of_steps", finding="LOWER"), "last"),
    (facts("is_out_of_steps", finding="ROUGH"), None),
    (facts("has_failed", idle=100, next_check=10), "last"),
    (facts("has_failed", "is_usable"), None),
    (facts("has_failed", "has_overflowed"), None),
    (facts("has_gtol", "meets_gtol", "is_out_of_steps", next_check=0), None),
]


@pytest.mark.parametrize(("given", "due"), CHECKS)
def test_which_check_is_due(given, due):
    assert stopping.is_check_due(given) == (due == "regular")
    assert stopping.is_last_check_due(given) == (due == "last")


# The facts just after a check, the status, and `success`.
ENDS = [
    (facts(finding="MINIMUM"), Status.CONVERGED, True),
    (facts("is_out_of_steps", finding="LEVEL_MINIMUM"), Status.CONVERGED, True),
    (facts("has_failed", finding="MINIMUM"), Status.CONVERGED, True),
    (facts("has_gtol", "meets_gtol", finding="FLAT"), Status.CONVERGED, True),
    (facts("has_gtol", finding="MINIMUM", idle=10), RUNNING, True),
    (facts("has_gtol", finding="MINIMUM", idle=30), Status.NO_PROGRESS, True),
    (facts("has_gtol", "is_out_of_steps", finding="MINIMUM"), Status.NO_PROGRESS, True),
    (facts("is_settled", "is_stationary", finding="LOWER", idle=300), RUNNING, False),
    (facts("is_out_of_steps", finding="LOWER"), Status.STEP_LIMIT, False),
    (facts("is_settled", finding="ROUGH", idle=299), RUNNING, False),
    (facts("is_settled", finding="ROUGH", idle=300), Status.NO_PROGRESS, False),
    (facts("is_settled", finding="SLIGHTLY_LOWER", idle=300), Status.NO_PROGRESS, False),
    (facts(finding="ROUGH", idle=300), RUNNING, False),
    (facts("is_stationary", finding="FLAT"), Status.NO_PROGRESS, False),
    (facts(finding="FLAT", idle=10), RUNNING, False),
    (facts(finding="FLAT", idle=50), Status.NO_PROGRESS, False),
    (facts(finding="HELD", idle=50), Status.NO_PROGRESS, False),
    (facts("has_run_away", finding="LOWER", idle=50), RUNNING, False),
    (facts("has_run_away", finding="ROUGH"), RUNNING, False),
    (facts("has_run_away", finding="ROUGH", idle=50), Status.DIVERGED, False),
    (facts("has_run_away", "is_out_of_steps", finding="LOWER"), Status.DIVERGED, False),
    (facts("has_overflowed", "has_failed", finding="MINIMUM"), Status.DIVERGED, False),
    (facts("has_failed", "is_usable"), Status.NON_FINITE, False),
    (facts(finding="NON_FINITE", idle=10), RUNNING, False),
    (facts("is_settled", finding="NON_FINITE", idle=300), Status.NON_FINITE, False),
]


@pytest.mark.parametrize(("given", "status", "success"), ENDS)
def test_how_a_run_ends(given, status, success):
    assert stopping.status(given, is_checked=np.True_) == status
    assert stopping.is_success(given) == success


def test_a_run_gives_up_only_on_a_fresh_finding():
    given = facts(finding="FLAT", idle=50)
    assert stopping.status(given, is_checked=np.False_) == RUNNING


@pytest.mark.parametrize("finding", Finding)
@pytest.mark.parametrize("status", Status)
def test_float64_is_never_suggested_in_float64(status, finding):
    assert "float64" not in message(status, finding, value=1, noise=1e-2, bits=64)


@pytest.mark.parametrize(
    ("status", "finding", "noise", "suggested"),
    [
        (Status.CONVERGED, Finding.MINIMUM, 1e-6, False),
        (Status.CONVERGED, Finding.MINIMUM, 1e-2, True),
        (Status.CONVERGED, Finding.MINIMUM, 10, False),
        (Status.NO_PROGRESS, Finding.MINIMUM, 1e-6, True),
        (Status.NO_PROGRESS, Finding.ROUGH, 1e-6, True),
        (Status.NO_PROGRESS, Finding.HELD, 1e-6, False),
    ],
)
def test_float64_is_suggested_where_float32_is_the_limit(status, finding, noise, suggested):
    assert ("float64" in message(status, finding, value=1, noise=noise, bits=32)) == suggested
