"""The earlier layouts of `RunState`."""

from typing import Any

from rpropx._minimize.result import RunState, fresh_state
from rpropx._upgrade import misfit
from rpropx._upgrade.fit import fit


def from_1(saved: dict[str, Any], like: RunState) -> RunState:
    """Version 1 kept no counters. They start afresh, as they did in each call of that release."""
    same = {}
    for name in ("current", "best", "reach", "opt_state"):
        with misfit.inside(like, name):
            same[name] = fit(saved.get(name), getattr(like, name))
    return fresh_state(same["opt_state"], same["current"])._replace(**same)
