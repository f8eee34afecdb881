"""When a run checks its best point and when it stops, as a table, and the words for each end."""

import numpy as np
import pytest

from rpropx import Status
from rpropx._minimize import stopping
from rpropx._minimize.findings import Finding
from rpropx._minimize.messages import message
from rpropx._minimize.run import Phase


def given(*flags, finding="UNCHECKED", idle=0, next_check=1000):
    """The facts and the report of a usable point. Each of `flags` turns one of them round."""
    numbers = dict(finding=Finding[finding], idle=idle, next_check=next_check)
    assert set(flags) <= {*stopping.Facts._fields, *stopping.Report._fields}

    def entry(name):
        if name in numbers:
            return np.int32(numbers[name])
        return np.bool_((name in flags) != (name == "is_usable"))

    return [cls._make(map(entry, cls._fields)) for cls in (stopping.Facts, stopping.Report)]


AFTER_A_STEP = [
    (given(idle=9, next_check=10), Phase.STEP),
    (given(idle=10, next_check=10), Phase.PROBE),
    (given("is_out_of_steps"), Phase.LAST_PROBE),
    (given("is_out_of_steps", idle=10, next_check=10), Phase.PROBE),
    (given("has_failed", idle=100, next_check=10), Phase.LAST_PROBE),
    (given("is_usable"), Status.NON_FINITE),
    (given("has_failed", "has_overflowed"), Status.DIVERGED),
    (given("has_gtol", "meets_gtol", "is_out_of_steps", next_check=0), Status.CONVERGED),
]


@pytest.mark.parametrize(("known", "then"), AFTER_A_STEP)
def test_what_follows_a_step(known, then):
    facts, _ = known
    assert stopping.after_step(facts) == then


# What is known, what follows, and whether the best point counts as a `success`.
AFTER_A_CHECK = [
    (given(finding="MINIMUM"), Status.CONVERGED, True),
    (given("is_out_of_steps", finding="LEVEL_MINIMUM"), Status.CONVERGED, True),
    (given("is_out_of_steps", "is_last", finding="MINIMUM"), Status.STEP_LIMIT, True),
    (given("has_failed", "is_last", finding="MINIMUM"), Status.CONVERGED, True),
    (given("has_gtol", "meets_gtol", finding="FLAT"), Status.CONVERGED, True),
    (given("has_gtol", finding="MINIMUM", idle=10), Phase.STEP, True),
    (given("has_gtol", finding="MINIMUM", idle=30), Status.NO_PROGRESS, True),
    (given("has_gtol", "is_out_of_steps", finding="MINIMUM"), Status.STEP_LIMIT, True),
    (given("is_settled", "is_stationary", finding="LOWER", idle=300), Phase.STEP, False),
    (given("is_out_of_steps", finding="LOWER"), Phase.LAST_PROBE, False),
    (given("is_out_of_steps", finding="ROUGH"), Status.STEP_LIMIT, False),
    (given("is_out_of_steps", "is_last", finding="LOWER"), Status.STEP_LIMIT, False),
    (given("is_out_of_steps", "is_last", finding="FLAT", idle=50), Status.STEP_LIMIT, False),
    (given("is_settled", finding="ROUGH", idle=299), Phase.STEP, False),
    (given("is_settled", finding="ROUGH", idle=300), Status.NO_PROGRESS, False),
    (given("is_settled", finding="SLIGHTLY_LOWER", idle=300), Status.NO_PROGRESS, False),
    (given(finding="ROUGH", idle=300), Phase.STEP, False),
    (given("is_stationary", finding="FLAT"), Status.NO_PROGRESS, False),
    (given(finding="FLAT", idle=10), Phase.STEP, False),
    (given(finding="FLAT", idle=50), Status.NO_PROGRESS, False),
    (given(finding="HELD", idle=50), Status.NO_PROGRESS, False),
    (given(finding="UNFINISHED", idle=50), Status.NO_PROGRESS, False),
    (given("has_run_away", finding="LOWER", idle=50), Phase.STEP, False),
    (given("has_run_away", finding="ROUGH"), Phase.STEP, False),
    (given("has_run_away", finding="ROUGH", idle=50), Status.DIVERGED, False),
    (given("has_run_away", "has_failed", "is_last", finding="LOWER"), Status.DIVERGED, False),
    (given("has_run_away", "is_out_of_steps", "is_last"), Status.STEP_LIMIT, False),
    (given("has_run_away", "is_out_of_steps", "is_last", "is_negative"), Status.DIVERGED, False),
    (given("has_failed", "is_last", finding="LOWER"), Status.NON_FINITE, False),
    (given(finding="NON_FINITE", idle=10), Phase.STEP, False),
    (given("is_settled", finding="NON_FINITE", idle=300), Status.NON_FINITE, False),
]


@pytest.mark.parametrize(("known", "then", "success"), AFTER_A_CHECK)
def test_what_follows_a_check(known, then, success):
    facts, report = known
    assert stopping.after_check(facts, report) == then
    assert stopping.is_success(facts, report.finding) == success


@pytest.mark.parametrize(
    ("idle", "probes", "due"),
    [(0, 3, 10), (10, 25, 35), (100, 9, 150), (250, 9, 300), (300, 9, 450)],
)
def test_when_the_next_check_is_due(idle, probes, due):
    assert stopping.next_check(np.int32(idle), np.int32(probes)) == due


@pytest.mark.parametrize("finding", Finding)
@pytest.mark.parametrize("status", Status)
def test_float64_is_never_suggested_in_float64(status, finding):
    assert "float64" not in message(status, finding, value=1, start_value=2, noise=1e-2, bits=64)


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
    words = message(status, finding, value=1, start_value=2, noise=noise, bits=32)
    assert ("float64" in words) == suggested
