"""What `minimize` returns."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rpropx._core.leaves import PyTree
from rpropx._minimize.history import History


class Status(enum.IntEnum):
    """Why a run ended. Compare with `result.status`, also under `jit` and `vmap`."""

    CONVERGED = 0
    NO_PROGRESS = 1
    STEP_LIMIT = 2
    DIVERGED = 3
    NON_FINITE = 4

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "Converged to a stationary point. To look for a lower one, try other starts.",
    Status.NO_PROGRESS: (
        "No further progress at this precision. Try float64 or a larger `gtol`, rescale the "
        "parameters, or smooth any kink in the loss."
    ),
    Status.STEP_LIMIT: (
        "Reached the step limit. Raise `max_steps`, or continue with `state=result.state`."
    ),
    Status.DIVERGED: (
        "Diverged: the loss is unbounded below, or it overflowed. Check its sign, add `bounds` or "
        "a penalty, or lower the learning rate."
    ),
    Status.NON_FINITE: (
        "The loss or its gradient is non-finite (NaN or inf) at the start or wherever the run "
        "tried to go. Start where both are finite, and use `bounds` to stay there."
    ),
}


class RunState(NamedTuple):
    """What `minimize(..., state=)` needs to continue a run.

    Attributes:
        opt_state: The optimizer's own state.
        current: The last point evaluated, from which the run goes on.
        best: The best point evaluated.
        reach: The largest magnitude of each coordinate among the best points so far. It gives the
            stopping tests a scale for coordinates that tend to 0.
    """

    opt_state: Any
    current: PyTree
    best: PyTree
    reach: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The outcome of `minimize`, as a pytree.

    Attributes:
        params: The best point evaluated.
        value: The loss at `params`.
        grad: Its gradient there, as `jax.grad` gives it.
        aux: The auxiliary output there, or `None` without `has_aux`.
        steps: The updates that this call made. It evaluated one more point than that.
        status: A `Status`, as an integer array.
        success: Whether `params` is stationary, to `gtol` or to the precision of its dtype.
        state: A `RunState`, to continue the run or to read its `step_sizes`.
        history: A `History`, or `None` without `history=True`.
    """

    params: PyTree
    value: Array
    grad: PyTree
    aux: PyTree
    steps: Array
    status: Array
    success: Array
    state: RunState
    history: History | None

    @property
    def message(self) -> str:
        """The status in words, with what to try. For a batch of runs, a count of each status."""
        if np.ndim(self.status) == 0:
            return Status(int(self.status)).message
        codes, counts = np.unique(np.asarray(self.status), return_counts=True)
        return ", ".join(f"{n} {Status(int(code)).name}" for code, n in zip(codes, counts))

    def __repr__(self) -> str:
        def brief(leaf: Any) -> str:
            if not _is_concrete(leaf):
                return repr(leaf)
            return str(np.asarray(leaf)) if leaf.size <= 8 else f"{leaf.dtype}{list(leaf.shape)}"

        def show(tree: PyTree) -> str:
            return str(jax.tree.map(brief, tree)).replace("'", "")

        rows = {name: show(getattr(self, name)) for name in ("success", "value", "steps", "params")}
        if _is_concrete(self.status):
            name = "" if self.status.ndim else f"{Status(int(self.status)).name}: "
            rows = {"status": name + self.message, **rows}
        return "Result(\n" + "".join(f"  {key}: {text}\n" for key, text in rows.items()) + ")"


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
