"""What `minimize` returns."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rpropx._core.leaves import PyTree, trainable_zeros
from rpropx._core.precision import widen
from rpropx._minimize import messages
from rpropx._minimize.findings import Finding, Status
from rpropx._minimize.history import History

RUN_STATE_VERSION = 2


class Moved(enum.IntEnum):
    """When the optimizer last moved a coordinate."""

    NEVER = 0
    EARLIER = 1
    JUST_NOW = 2


class Tally(NamedTuple):
    """The counters that decide when a run stops. They carry over from one slice to the next.

    Attributes:
        steps: The updates of all slices, since the optimizer last started afresh.
        idle: The steps since the last progress.
        next_check: The value of `idle` at which the best point is checked.
        probes: The evaluations that the last check took.
        failures: The unusable points in a row, or their limit if the run cannot go on.
        overflowed: Whether the loss fell to -inf, or rose to inf and took the parameters with it.
        finding: What is known about the best point, as a `Finding`.
        noise: The noise of the loss, as the last check measured it.
        milestone: The loss at the last progress.
        start_value, start_size: The loss and the largest coordinate at the start.
        value, grad_norm: Those of the best point when the state was saved. They show whether the
            loss has changed since.
        has_ended: Whether the run had come to its end by then, or had only been cut.
    """

    steps: Array
    idle: Array
    next_check: Array
    probes: Array
    failures: Array
    overflowed: Array
    finding: Array
    noise: Array
    milestone: Array
    start_value: Array
    start_size: Array
    value: Array
    grad_norm: Array
    has_ended: Array


class Validated(NamedTuple):
    """Where `validate` was lowest.

    Attributes:
        params, lowest: That point, and the value there.
        misses: The calls of `validate` since then.
        due: The step, counted over all slices, at which it is called next.
    """

    params: PyTree
    lowest: Array
    misses: Array
    due: Array


class RunState(NamedTuple):
    """What `minimize(..., state=)` needs to continue a run.

    Attributes:
        opt_state: The optimizer's own state.
        current: The point from which the optimizer goes on.
        best: The best point so far.
        reach: The largest magnitude of each coordinate among the best points so far. It gives a
            scale to coordinates that tend to 0.
        moved: For each coordinate, when the optimizer last moved it, as a `Moved`. A bare rpropx
            optimizer holds no coordinate still, so nothing is recorded for it.
        tally: The counters that decide when the run stops.
        validated: A `Validated`, or `None` for a run without `validate`.
        version: The number of this layout, for `upgrade`.
    """

    opt_state: Any
    current: PyTree
    best: PyTree
    reach: PyTree
    moved: PyTree
    tally: Tally
    validated: Validated | None
    version: Array


def fresh_state(opt_state: Any, params: PyTree) -> RunState:
    """The state of a run at `params` that knows nothing of its loss yet."""
    count, flag, number = jnp.zeros((), jnp.int32), jnp.zeros((), bool), jnp.zeros((), float)
    tally = Tally(
        steps=count,
        idle=count,
        next_check=count,
        probes=count,
        failures=count,
        overflowed=flag,
        finding=count + int(Finding.UNCHECKED),
        noise=number,
        milestone=number,
        start_value=number,
        start_size=number,
        value=number + jnp.inf,
        grad_norm=number + jnp.inf,
        has_ended=flag,
    )
    return RunState(
        opt_state=opt_state,
        current=params,
        best=params,
        reach=jax.tree.map(widen, trainable_zeros(params)),
        moved=jax.tree.map(lambda x: jnp.full_like(x, int(Moved.NEVER), jnp.int8), params),
        tally=tally,
        validated=None,
        version=count + RUN_STATE_VERSION,
    )


class Result(NamedTuple):
    """The outcome of `minimize`, as a pytree.

    Attributes:
        params: The best point of the run. With `validate`, the one at which that was lowest.
        value: The loss at `params`.
        grad: Its gradient there, as `jax.grad` gives it. It is `None` for a leaf that is not
            trained, and 0 for a frozen entry of any other.
        aux: The auxiliary output there, or `None` without `has_aux`.
        on_bound: Booleans shaped like `grad`: which entries are on a bound.
        frozen: Likewise, which single entries are frozen or have equal bounds. Both are `None` for
            a run with neither bounds nor such entries.
        steps: The updates that this call made.
        evaluations: How often this call evaluated `fun`: at the start, at each step, in a line
            search, and in the checks behind `success`.
        status: A `Status`, as an integer array.
        success: Whether `params` is a local minimum, as far as the loss's own noise can tell, or
            meets a given `gtol`.
        state: A `RunState`, to continue the run or to read its `step_sizes`.
        history: A `History`, or `None` without `history=True`.
    """

    params: PyTree
    value: Array
    grad: PyTree
    aux: PyTree
    on_bound: PyTree
    frozen: PyTree
    steps: Array
    evaluations: Array
    status: Array
    success: Array
    state: RunState
    history: History | None

    @property
    def message(self) -> str:
        """The status in words, with what to try. For a batch of runs, a count of each status."""
        if np.ndim(self.status) == 0:
            dtypes = [leaf.dtype for leaf in jax.tree.leaves((self.value, self.grad))]
            return messages.message(
                Status(int(self.status)),
                Finding(int(self.state.tally.finding)),
                value=float(self.value),
                start_value=float(self.state.tally.start_value),
                noise=float(self.state.tally.noise),
                bits=min(jnp.finfo(dtype).bits for dtype in dtypes),
            )
        codes, counts = np.unique(np.asarray(self.status), return_counts=True)
        return ", ".join(f"{n} {Status(int(code)).name}" for code, n in zip(codes, counts))

    def __repr__(self) -> str:
        def brief(leaf: Any) -> str:
            if not _is_concrete(leaf):
                return repr(leaf)
            return str(np.asarray(leaf)) if leaf.size <= 8 else f"{leaf.dtype}{list(leaf.shape)}"

        def show(tree: PyTree) -> str:
            return str(jax.tree.map(brief, tree)).replace("'", "")

        names = ("success", "value", "steps", "evaluations", "params")
        rows = {name: show(getattr(self, name)) for name in names}
        if _is_concrete(self.status):
            name = "" if self.status.ndim else f"{Status(int(self.status)).name}: "
            rows = {"status": name + self.message, **rows}
        return "Result(\n" + "".join(f"  {key}: {text}\n" for key, text in rows.items()) + ")"


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
