"""The earlier layouts of `RunState`."""

from rpropx._minimize.result import RunState, fresh_state
from rpropx._upgrade.fields import Fields, kept


def from_1(saved: Fields, like: RunState) -> RunState:
    """Version 1 kept no counters. They start afresh, as they did in each call of that release."""
    same = kept(saved, like, "current", "best", "reach", "opt_state")
    return fresh_state(same["opt_state"], same["current"])._replace(**same)
