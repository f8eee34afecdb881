"""`accelerated_rprop` takes the steps of the NumPy reference.

Both are shown the points that the library visits, and each keeps its own state. So a difference in
rounding does not send them along different paths, and whole runs can be compared.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from accelerated_reference import Reference
from support import slow

import rpropx

QUICK_COMPILE = True
SIZE = 4  # Most problems have this size, so that they share their compiled updates.
TOLERANCE = 1e-6  # of the longest entry of a step


def derivatives(loss, x):
    """The gradient, exact to rounding, by complex steps. That needs no compilation."""
    return np.array([loss(x + 1e-100j * axis).imag / 1e-100 for axis in np.eye(x.size)])


def steady(loss):
    return lambda x, call: (loss(x), derivatives(loss, x))


def valley(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def slow_bowl(x):
    """A bowl with a flat bottom, which no model fits exactly."""
    return np.sum((np.cumsum(x) - np.array([1, -2, 3, 0.5])) ** 4 * np.array([1, 30, 0.1, 5]))


def winding(x):
    """A valley so narrow that it takes hundreds of steps."""
    return np.sum(1e5 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def decays(x):
    """A fit of two exponentials, which has a plateau wherever a rate is large."""
    times = np.linspace(0.5, 6, 12)
    data = 3 * np.exp(-1.5 * times) + np.exp(-0.2 * times) + 0.01 * np.sin(5 * times)
    return np.sum((x[0] * np.exp(-x[1] * times) + x[2] * np.exp(-x[3] * times) - data) ** 2)


def two_normals(x):
    """The means and log deviations of two samples, which are a millionfold apart in scale."""
    means, deviations = np.array([3e3, 2e-3]), np.array([1e3, 1e-3])
    return np.sum(x[2:] + ((x[:2] - means) ** 2 + deviations**2) * np.exp(-2 * x[2:]) / 2)


def penalized(x):
    """Straight slopes, each of which ends at a steep penalty after a different way."""
    heights = (x - 1) / np.array([1e-3, 0.02, 1, 30]) + np.array([40, 5, 90, 17])
    return np.sum(heights + np.where(heights.real < 1, 1 - heights, 0) ** 4)


def walled(x, call):
    """The valley, with NaN beyond a wall."""
    return (np.nan, np.full(SIZE, np.nan)) if x[3] < 0.1 else steady(valley)(x, call)


def switching(x, call):
    """The valley moves and rises, and later falls."""
    shift, height = (0, 0) if call < 12 else (0.3, 1e4) if call < 30 else (-0.2, -1e4)
    return steady(lambda x: valley(x - shift) + height)(x, call)


def drifting(x, call):
    return steady(lambda x: valley(x - 0.002 * call) + 0.5 * call)(x, call)


def interrupted(x, call):
    """Without a value, only several rejections in a row bring the recheck that finds a drift."""
    return (np.nan, np.full(SIZE, np.nan)) if 12 <= call < 17 else drifting(x, call)


def decayed(x, call):
    """Weight decay is in the gradient, but not in the value."""
    return valley(x), derivatives(valley, x) + 30 * x


def clipped(x, call):
    grad = derivatives(valley, x)
    return valley(x), 0.01 * grad / np.linalg.norm(grad)


def noisy(x, call):
    """The first value is so high that rounding could explain the noise of the others."""
    noise = 0.1 * np.sin(1e5 * x.sum()) if call else 1e24
    return 1e4 + valley(x) + noise, derivatives(valley, x)


class Case(NamedTuple):
    """A run, and the branches of the reference that it must reach."""

    evaluate: Callable
    start: list
    steps: int
    branches: set
    settings: tuple = ()
    has_value: bool = True
    project: Callable = np.asarray
    scale: float = 1.0  # It multiplies each update.


FAR, ON_A_FACE = [-1.2, 1.0, -0.5, 0.8], [-1.2, 0.9, -0.5, 0.8]
BOX = (("bounds", (-1.5, 0.9)),)
# With both models, the limited-memory one takes the first 76 steps.
BOTH = (("memory", 3), ("dense", True))
SECANT = {"BFGS", "BFGS after a cut", "damped", "shortened", "not earned"}
SWITCH = {"jumped up", "jumped down", "rechecked: another loss", "rechecked: the same loss"}
DRIFT = {"rechecked: a drift", "judged by the slopes"}
QUICK = {
    "a valley": Case(
        steady(valley), FAR, 30, SECANT | {"judged by the value", "rejected", "stretched"}
    ),
    "a start at 0": Case(
        steady(valley),
        [0, 0, 0, 0],
        40,
        {"woken", "sign step: a wrong guess", "sign step: innocent", "sign step: too long"},
    ),
    "a derivative that is all rounding": Case(
        steady(lambda x: np.sum((x - np.array([1e-16, 1, 2, 3])) ** 2)),
        [0, 0, 0, 0],
        9,
        {"sign step: beside a wild guess"},
    ),
    "a start near 0": Case(steady(slow_bowl), [1e-6, 1, 2, -1], 50, {"fed"}),
    "a plateau": Case(
        steady(decays), [1, 30, 2, 0.5], 40, {"retreat", "escaped", "sign step: accelerated"}
    ),
    "poor scales": Case(steady(two_normals), [0, 1, 1, -3], 60, {"lost"}),
    "penalties": Case(steady(penalized), [1, 1, 1, 1], 20, {"sign step: barred"}),
    "a wall": Case(walled, FAR, 40, {"not finite"}),
    "a loss that switches": Case(switching, FAR, 50, SWITCH),
    "a loss that drifts": Case(drifting, FAR, 60, DRIFT),
    "weight decay": Case(decayed, [1.1, 1.2, 0.9, 1.0], 66, {"stalled", "doubted"}),
    "a clipped gradient": Case(clipped, FAR, 45, {"the jumps were false alarms"}),
    "a noisy value": Case(noisy, FAR, 50, {"noise", "judged by the slopes"}),
    "a projection": Case(
        steady(valley),
        [-1.2, 0.5, -0.5, 0.6],
        40,
        {"held from outside"},
        project=lambda x: np.minimum(x, 0.6),
    ),
    "a scale follows": Case(walled, FAR, 40, {"made up for a scale"}, scale=3),
    "weight decay follows": Case(
        steady(valley), FAR, 60, {"made up for weight decay"}, project=lambda x: 0.99 * x
    ),
    "bounds": Case(
        steady(slow_bowl),
        ON_A_FACE,
        40,
        {"held by a bound", "ended at a face", "made only in part"},
        BOX,
    ),
    "limited: a valley": Case(steady(valley), FAR, 50, {"refreshed", "pair forgotten"}, BOTH),
    "limited: a wall": Case(walled, FAR, 50, {"not finite"}, BOTH),
    "limited: a loss that switches": Case(switching, FAR, 50, SWITCH, BOTH),
    "limited: a loss that drifts": Case(drifting, FAR, 90, DRIFT | {"hand-over"}, BOTH),
    "the hand-over": Case(steady(winding), FAR, 100, {"hand-over", "BFGS"}, BOTH),
    "limited: a ridge": Case(steady(valley), [0, 1, 0, 1], 10, {"no upward curvature"}, BOTH),
    "uneven scales": Case(steady(decays), [2, 25, 1, 0.1], 6, {"balanced"}, BOTH),
}
# Each of these needs a compilation of its own.
SLOW = {
    "no value": Case(steady(valley), FAR, 40, {"judged by the slopes"}, has_value=False),
    "no value, and a drift": Case(interrupted, FAR, 60, DRIFT, has_value=False),
    "a learning rate": Case(
        steady(slow_bowl), FAR, 40, {"sign step: accelerated"}, (("learning_rate", 1e-4),)
    ),
    "alike": Case(steady(valley), [*FAR, 0.01, 0] * 4, 40, {"alike", "BFGS"}),
    "alike, at 0": Case(steady(valley), [0] * 24, 40, {"alike", "BFGS"}),
    "limited: bounds": Case(
        steady(slow_bowl), ON_A_FACE, 18, {"held by a bound"}, (("dense", False), *BOX)
    ),
}
CASES = QUICK | SLOW


@functools.cache
def compiled(settings):
    optimizer = rpropx.accelerated_rprop(**dict(settings))
    return jax.jit(optimizer.init), jax.jit(optimizer.update)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if name in SLOW else ()) for name in CASES]
)
def test_the_library_takes_the_steps_of_the_reference(name, x64):
    case = CASES[name]
    x = np.array(case.start, float)
    (init, update), reference = compiled(case.settings), Reference(x.size, **dict(case.settings))
    state = init(x)
    for call in range(case.steps):
        value, grad = case.evaluate(x, call)
        value = np.float64(value) if case.has_value else None
        expected = reference.update(x, grad, value)
        move, state = update(grad, state, x, value=value)

        rounding = 4 * np.finfo(float).eps * np.abs(x).max()
        tolerance = TOLERANCE * np.abs(expected - reference.params).max() + rounding
        move = np.asarray(move)
        np.testing.assert_allclose(x + move, expected, 0, tolerance, err_msg=f"at call {call}")
        np.testing.assert_array_equal(state.origins, reference.params)
        x = case.project(x + case.scale * move)
    assert case.branches <= reference.seen


def test_the_cases_reach_every_branch():
    sources = "".join(
        path.read_text("utf-8") for path in Path(__file__).parent.glob("accelerated_reference*.py")
    )
    notes = re.findall(r"seen\.add\((.*?)\)", sources)
    branches = {branch for note in notes for branch in re.findall(r'"(.*?)"', note)}
    assert branches == set().union(*(case.branches for case in CASES.values()))
