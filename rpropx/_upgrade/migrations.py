"""The layouts of earlier releases, and the way from each to today's.

A state without a `version` field has version 1. To change a layout, give the class an int32 field
`version`, let `init` fill it with the next number, and add a function to `MIGRATIONS`:

    def _some_state_from_1(saved: Fields, like: SomeState) -> SomeState:
        same = kept(saved, like, "origins", "steps")
        return like._replace(**same, rates=jnp.exp(saved["log_rates"]))

    MIGRATIONS = {SomeState: {1: _some_state_from_1}}

Each function leads straight to today's layout. It is traced, for one state without batch axes.
`saved` is the same for every file format: nested dicts of arrays, in which a sequence has the keys
"0", "1" and so on, and `None` and empty nodes are left out. The result is checked against `like`.
Whatever the function takes from `like` starts afresh, and such a function cannot serve an abstract
`like`. Reading shapes, dtypes and `version` is free.
"""

from collections.abc import Callable
from typing import Any

from rpropx._accelerated.state import AcceleratedState
from rpropx._classic.adpbp.state import AdpBPState
from rpropx._classic.full_backtracking import FullBacktrackingState
from rpropx._minibatch.state import MinibatchState
from rpropx._minimize.result import RunState
from rpropx._upgrade import accelerated, classic, minibatch, run_state
from rpropx._upgrade.fields import Fields

type Migration = Callable[[Fields, Any], Any]


# For each state class, the function for each earlier version.
MIGRATIONS: dict[type, dict[int, Migration]] = {
    FullBacktrackingState: {1: classic.full_backtracking_from_1},
    AdpBPState: {1: classic.adpbp_from_1},
    AcceleratedState: {1: accelerated.from_1},
    MinibatchState: {1: minibatch.from_1},
    RunState: {1: run_state.from_1},
}


def current_version(cls: type) -> int:
    return max(MIGRATIONS.get(cls, {}), default=0) + 1
