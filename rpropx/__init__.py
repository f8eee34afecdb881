"""The Rprop family of optimizers for JAX, as Optax gradient transformations."""

from rpropx import plot
from rpropx._accelerated.api import accelerated_rprop
from rpropx._accelerated.state import AcceleratedState
from rpropx._classic.adpbp.state import AdpBPState
from rpropx._classic.api import (
    adpbp90a,
    adpbp90b,
    irprop_minus,
    irprop_plus,
    irprop_plus_full,
    rprop_minus,
    rprop_plus,
    scale_by_irprop_minus,
    scale_by_rprop_minus,
)
from rpropx._classic.elementwise import RpropState
from rpropx._classic.full_backtracking import FullBacktrackingState
from rpropx._inspect import step_sizes
from rpropx._minibatch.api import minibatch_rprop
from rpropx._minibatch.state import MinibatchState
from rpropx._minimize.api import minimize
from rpropx._minimize.findings import Status
from rpropx._minimize.history import History
from rpropx._minimize.result import Result, RunState
from rpropx._minimize.uncertainty import Uncertainty, uncertainty
from rpropx._upgrade import pickles as _pickles
from rpropx._upgrade.api import upgrade
from rpropx._wrappers.accumulate import AccumulateState, accumulate
from rpropx._wrappers.chunked import chunked
from rpropx._wrappers.with_value import with_value

rprop93 = rprop_plus
rprop94 = rprop_minus
rprop99 = irprop_plus
rprop99d = irprop_minus

__all__ = [
    "AcceleratedState",
    "AccumulateState",
    "AdpBPState",
    "FullBacktrackingState",
    "History",
    "MinibatchState",
    "Result",
    "RpropState",
    "RunState",
    "Status",
    "Uncertainty",
    "accelerated_rprop",
    "accumulate",
    "adpbp90a",
    "adpbp90b",
    "chunked",
    "irprop_minus",
    "irprop_plus",
    "irprop_plus_full",
    "minibatch_rprop",
    "minimize",
    "plot",
    "rprop93",
    "rprop94",
    "rprop99",
    "rprop99d",
    "rprop_minus",
    "rprop_plus",
    "scale_by_irprop_minus",
    "scale_by_rprop_minus",
    "step_sizes",
    "uncertainty",
    "upgrade",
    "with_value",
]

_pickles.register([globals()[name] for name in __all__])
